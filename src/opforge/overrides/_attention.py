"""The path that `scaled_dot_product_attention` takes where PyTorch has no fused kernel.

On a CPU, that is every call with dropout. By then any mask is additive.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .. import routing
from ..ops._add_softmax_dropout import add_softmax_dropout, covers
from ._records import TRAINING_COMPOSITE, Override

_FEWEST_SCORES = 1 << 13


def _is_small(query: Tensor, key: Tensor, *_: Any) -> bool:
    if type(query) not in routing.PLAIN_TYPES or query.is_nested or key.is_nested or key.dim() < 2:
        return False  # sizes may be symbolic or absent, and comparing them would leave a guard
    return query.shape[:-1].numel() * key.shape[-2] < _FEWEST_SCORES


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    """Contiguous, or the product would copy it again."""
    return tensor.clone(memory_format=torch.contiguous_format).mul_(factor)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Returns the output and the weights. Like stock, it works in float32."""
    if reason := routing.leave_to_torch(query, key, value, mask):
        return reason
    dtype, tensors = query.dtype, (query, key, value)
    if dropout_mask is not None or not 0 <= p < 1 or (is_causal and mask is not None):
        return routing.UNUSUAL
    if any(each.dim() < 2 + enable_gqa or not each.numel() for each in tensors):
        return routing.UNUSUAL
    if enable_gqa and (query.size(-3) % key.size(-3) or query.size(-3) % value.size(-3)):
        return routing.UNUSUAL
    if mask is not None and not covers((*query.shape[:-1], key.shape[-2]), mask):
        return routing.UNUSUAL

    query, key, value = (each.float() for each in tensors)
    if enable_gqa:
        key, value = (
            each.repeat_interleave(query.size(-3) // each.size(-3), -3) for each in (key, value)
        )
    if is_causal:
        mask = query.new_full((query.size(-2), key.size(-2)), -math.inf).triu_(1)
    scale = query.size(-1) ** -0.5 if scale is None else scale
    # Each factor takes half the scale, as in stock. The scores then overflow no sooner, and the
    # backward pass keeps copies, which leaves the caller free to change the query and the key.
    root = math.sqrt(abs(scale))
    scores = torch.matmul(_scaled(query, math.copysign(root, scale)), _scaled(key, root).mT)
    weights = add_softmax_dropout(scores, mask, 1.0, p, -1, hides_rows=True)
    return torch.matmul(weights, value).to(dtype), weights.to(dtype)


ATTENTION = Override(
    "_scaled_dot_product_attention_math", _attention, _is_small, TRAINING_COMPOSITE
)
