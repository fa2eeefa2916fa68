"""Cross-entropy of (rows, classes) logits, before the rows' losses are reduced."""

import torch
from torch import Tensor

from .log_softmax import log_softmax_forward
from .precision import rounded, widened

__all__ = ["cross_entropy_backward", "cross_entropy_forward"]


def _class_weights(like: Tensor, weight: Tensor | None) -> Tensor:
    return like.new_ones(like.shape[1]) if weight is None else widened(weight)


def _picks(target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Whether each row counts, and its class, or any class if it does not. Both are (rows, 1)."""
    counts = target[:, None] != ignore_index
    return counts, target[:, None].where(counts, 0)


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
    counts, classes = _picks(target, ignore_index)
    shares = weight.expand_as(log_prob).gather(1, classes)
    losses = -shares * log_prob.gather(1, classes)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * (weight * log_prob).mean(1, keepdim=True)
    losses, shares = (rounded(each.where(counts, 0)[:, 0], each.dtype) for each in (losses, shares))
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
    """`grad`, with one element or one for each row, over `divisor` is the losses' gradient.

    With `overwrites`, a back end may put its result in `log_prob`, which is contiguous.
    """
    probabilities = widened(log_prob).exp()
    weight = _class_weights(probabilities, weight)
    counts, classes = _picks(target, ignore_index)
    is_target = torch.arange(weight.shape[0], device=target.device) == classes
    labels = (weight * (1 - smoothing)).where(is_target, 0)
    if smoothing:
        labels = labels + weight * smoothing / weight.shape[0]
    factors = widened(grad).reshape(-1, 1).where(counts, 0) / divisor.where(counts, 1)
    return rounded(factors * (probabilities * labels.sum(1, keepdim=True) - labels), log_prob.dtype)
