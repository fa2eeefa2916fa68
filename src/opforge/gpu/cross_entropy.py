"""Cross-entropy: the log-softmax kernels, in float32, around PyTorch's `nll_loss`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .log_softmax import log_softmax_backward, log_softmax_forward


def _class_weights(like: Tensor, weight: Tensor | None) -> Tensor:
    return like.new_ones(like.shape[1], dtype=torch.float32) if weight is None else weight.float()


def _at_targets(table: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """Each row's element for its class, or 0 if the row is ignored."""
    return -F.nll_loss(table, target, reduction="none", ignore_index=ignore_index)


def cross_entropy_forward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    keeps_log_prob: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    log_prob, weight = log_softmax_forward(logits.float(), 1), _class_weights(logits, weight)
    shares = _at_targets(weight.expand_as(logits), target, ignore_index)
    losses = -shares * _at_targets(log_prob, target, ignore_index)
    if smoothing:
        evenly = (log_prob * weight).mean(1).masked_fill_(target == ignore_index, 0)
        losses = (1 - smoothing) * losses - smoothing * evenly
    return losses, shares, log_prob.to(logits.dtype) if keeps_log_prob else None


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
    weight, is_ignored = _class_weights(log_prob, weight), target == ignore_index
    factors = torch.where(is_ignored, 0, -grad.float() / divisor)[:, None]
    classes = target.masked_fill(is_ignored, 0)[:, None]
    grad_log_prob = factors * (weight * smoothing / len(weight))
    grad_log_prob.scatter_add_(1, classes, factors * weight[classes] * (1 - smoothing))
    return log_softmax_backward(grad_log_prob, log_prob, 1, log_prob.dtype)
