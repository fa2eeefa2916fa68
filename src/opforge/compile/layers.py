"""The fused inference operators of `torch.nn`'s transformer layers, spelled out for the passes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_BY_KEYS = 1  # the type of a mask that is (batch, keys)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For self-attention alone, as the layers call it. A mask hides where it is not 0."""
    projected = F.linear(query, in_weight, in_bias).unflatten(2, (3, heads, -1))
    q, k, v = projected.permute(2, 0, 3, 1, 4).unbind()
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        hidden = (mask[:, None, None] if mask_type == _BY_KEYS else mask) != 0
        scores = scores + torch.where(hidden, -torch.inf, 0.0).to(scores.dtype)
    weights = scores.softmax(-1)
    output = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, (weights.mean(1) if average_attn_weights else weights) if need_weights else None


def encoder_layer(x: Tensor, *args: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps), norms = args[:6], args[6:9], args[9:13]
    first, second, (mask, mask_type) = args[13:15], args[15:17], args[17:]

    def attend(x: Tensor) -> Tensor:
        return attention(x, x, x, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *first)), *second)

    for block, (gain, shift) in (attend, norms[:2]), (feed_forward, norms[2:]):
        if norm_first:
            x = x + block(F.layer_norm(x, gain.shape, gain, shift, eps))
        else:
            x = F.layer_norm(x + block(x), gain.shape, gain, shift, eps)
    return x.contiguous()
