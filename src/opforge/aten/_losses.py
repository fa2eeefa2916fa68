"""Losses."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch import routing
from ..ops._cross_entropy import MEAN, NONE, SUM, cross_entropy
from ..runtime import internals
from ._composites import on_cpu

_FEWEST_LOGITS = 1 << 19  # below this, stock's two operators gain as much from our log-softmax


def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Any:
    """What is not taken here becomes a log-softmax, which may still be ours."""
    if reason := routing.leave_to_torch(x, weight, cpu_only=True):
        return reason
    is_plain = type(target) in routing.PLAIN_TYPES and not (target.is_nested or target.is_neg())
    if not is_plain or target.dtype != torch.int64:
        return "the targets are not a plain tensor of class indices"
    places = x.shape[:1] + x.shape[2:]
    if x.dim() < 2 or not x.numel() or target.shape != places or reduction not in (NONE, MEAN, SUM):
        return routing.UNUSUAL
    if weight is not None and (weight.dtype != x.dtype or weight.requires_grad):
        return routing.UNUSUAL
    if x.dim() > 2:
        if x.stride(1) != 1:
            return "the classes are not adjacent in memory"
        x, target = x.movedim(1, -1).flatten(0, -2), target.contiguous().flatten()
    loss = cross_entropy(x, target, weight, reduction, ignore_index, smoothing, False)[0]
    return internals.unshared_view(loss, places) if reduction == NONE else loss


LOSSES = [on_cpu("cross_entropy_loss", _cross_entropy, _FEWEST_LOGITS)]
