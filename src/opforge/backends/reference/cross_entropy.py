"""Cross-entropy of (rows, classes) logits, before the rows' losses are reduced."""

import torch
from torch import Tensor

from .log_softmax import log_softmax_forward
from .precision import rounded, widened

__all__ = ["cross_entropy_backward", "cross_entropy_forward"]


def _class_weights(like: Tensor, weight: Tensor | None) -> Tensor:
    return like.new_ones(like.shape[1]) if weight is None else widened(weight)


def _picks(target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Returns whether each row counts, and its class, or 0 if it does not. Both are (rows, 1)."""
    is_counted = target[:, None] != ignore_index
    return is_counted, target[:, None].where(is_counted, 0)


def cross_entropy_forward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    keeps_log_prob: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns each row's loss and share in a mean, in float32 or better, and the log-softmax."""
    log_prob = log_softmax_forward(widened(logits), 1)
    weight = _class_weights(log_prob, weight)
    is_counted, classes = _picks(target, ignore_index)
    shares = weight.expand_as(log_prob).gather(1, classes)
    losses = -shares * log_prob.gather(1, classes)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * (weight * log_prob).mean(1, keepdim=True)
    losses = rounded(losses.where(is_counted, 0)[:, 0], losses.dtype)
    shares = rounded(shares.where(is_counted, 0)[:, 0], shares.dtype)
    return losses, shares, rounded(log_prob, logits.dtype) if keeps_log_prob else None


def cross_entropy_backward(
    grad: Tensor,
    divisor: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    overwrites: bool = False,
) -> Tensor:
    """Returns the gradient of the logits, where that of the losses is grad / divisor.

    `grad` has one element, or one for each row. With `overwrites`, a back end may put its result in
    `log_prob`, which is contiguous.
    """
    probabilities = widened(log_prob).exp()
    weight = _class_weights(probabilities, weight)
    is_counted, classes = _picks(target, ignore_index)
    is_target = torch.arange(weight.shape[0], device=target.device) == classes
    labels = (weight * (1 - smoothing)).where(is_target, 0)
    if smoothing:
        labels = labels + weight * smoothing / weight.shape[0]
    factors = widened(grad).reshape(-1, 1).where(is_counted, 0) / divisor.where(is_counted, 1)
    return rounded(factors * (probabilities * labels.sum(1, keepdim=True) - labels), log_prob.dtype)
