"""The forward pass of `nn.MultiheadAttention`, with a given function for its projections."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def _projected(linear: Linear, module: Any, *inputs: Tensor) -> list[Tensor]:
    weight, bias = module.in_proj_weight, module.in_proj_bias
    if weight is not None and inputs[0] is inputs[1] is inputs[2]:
        return list(linear(inputs[0], weight, bias).chunk(3, -1))
    own = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    weights, biases = (
        own if weight is None else weight.chunk(3),
        [None] * 3 if bias is None else bias.chunk(3),
    )
    return list(map(linear, inputs, weights, biases))


def _is_usual(
    module: Any, inputs: list[Tensor], padding: Tensor | None, mask: Tensor | None
) -> bool:
    """The inputs are (batch, length, features)."""
    (batch, queries, _), keys = inputs[0].shape, inputs[1].shape[1]
    shapes = (
        (batch, queries, module.embed_dim),
        (batch, keys, module.kdim),
        (batch, keys, module.vdim),
    )
    given = [each for each in (padding, mask) if each is not None]
    return (
        all(
            each.shape == shape and each.numel() for each, shape in zip(inputs, shapes, strict=True)
        )
        and (padding is None or padding.shape == (batch, keys))
        and (
            mask is None
            or mask.shape in ((queries, keys), (batch * module.num_heads, queries, keys))
        )
        and all(each.dtype in (torch.bool, inputs[0].dtype) for each in given)
    )


def attend(
    linear: Linear,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None] | None:
    """None if the call is unusual or wrong. `is_causal` only says what `attn_mask` holds."""
    has_extras = (
        module.bias_k is not None or module.add_zero_attn or (module.training and module.dropout)
    )
    if has_extras or any(each.is_nested or each.dim() != 3 for each in (query, key, value)):
        return None

    def batch_first(x: Tensor) -> Tensor:
        return x if module.batch_first else x.transpose(0, 1)

    inputs = list(map(batch_first, (query, key, value)))
    if not _is_usual(module, inputs, key_padding_mask, attn_mask) or (
        is_causal and attn_mask is None
    ):
        return None
    q, k, v = (
        batch_first(each).unflatten(2, (module.num_heads, -1)).transpose(1, 2)
        for each in _projected(linear, module, query, key, value)
    )
    is_causal, masks = is_causal and key_padding_mask is None and not need_weights, []
    if key_padding_mask is not None:
        masks.append(key_padding_mask[:, None, None])
    if attn_mask is not None and not is_causal:
        masks.append(attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, q.shape[:2]))
    biases = [
        (torch.where(each, -torch.inf, 0) if each.dtype == torch.bool else each).to(q.dtype)
        for each in masks
    ]
    bias, weights = sum(biases[1:], biases[0]) if biases else None, None
    if need_weights:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        weights = (scores if bias is None else scores + bias).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal)
    joined = batch_first(mixed.transpose(1, 2)).flatten(2)
    return linear(joined, module.out_proj.weight, module.out_proj.bias), weights
