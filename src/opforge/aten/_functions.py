"""Takes over `F.linear_cross_entropy`, which is Python and so has no entry in the dispatcher."""

from functools import wraps
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..dispatch import costs, explaining, routing
from ..ops.rows import _linear_cross_entropy
from ..runtime import internals

_STOCK: Any = getattr(F, "linear_cross_entropy", None)  # which came with torch 2.12
_FEWEST_LOGITS = costs.least_size("cross_entropy", costs.WITH_AUTOGRAD)


def _may_take(input: Any, linear_weight: Any, target: Any, options: dict[str, Any]) -> bool:
    if not explaining.is_accelerated or internals.is_observed() or internals.has_function_mode():
        return False
    tensors = [input, linear_weight, target]
    tensors += [
        options[name] for name in ("linear_bias", "weight") if options.get(name) is not None
    ]
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        return False
    if routing.leave_to_torch(*tensors, has_indices=True, cpu_only=True) or not input.numel():
        return False
    return target.numel() * linear_weight.shape[:1].numel() >= _FEWEST_LOGITS


@wraps(_STOCK)
def _ours(input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    loss = None
    if _may_take(input, linear_weight, target, options):
        loss = _linear_cross_entropy.attempt(input, linear_weight, target, **options)
    return _STOCK(input, linear_weight, target, **options) if loss is None else loss


def switch(enabled: bool) -> None:
    """Puts our function in PyTorch's place or takes it away, unless another has patched that."""
    before, after = (_STOCK, _ours) if enabled else (_ours, _STOCK)
    if _STOCK and vars(F)["linear_cross_entropy"] is before:
        vars(F)["linear_cross_entropy"] = after
