"""The fused inference operators of `torch.nn`'s transformer layers, spelled out for the passes."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..nn import _transformer

_KEY_PADDING = 1  # the `mask_type` of a mask that is (batch, keys)


def self_attention(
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
) -> _transformer.Attended:
    """Stands in for `_native_multi_head_attention`, whose mask hides wherever it is not 0."""
    layer = _transformer.MultiHeadAttention(
        heads, (width, width, width), [in_weight], in_bias, out_weight, out_bias, batch_first=True
    )
    masks = []
    if mask is not None:
        masks.append((mask[:, None, None] if mask_type == _KEY_PADDING else mask) != 0)
    # A query that sees no key must give NaN, as the plain softmax does. If the weights then go
    # unused, `find_attention` fuses it.
    output, weights = layer.attend(query, key, value, masks, need_weights=True)
    if weights is None or not need_weights:
        return output, None
    return output, weights.mean(1) if average_attn_weights else weights


def encoder_layer(src: Tensor, *args: Any) -> Tensor:
    """Stands in for `_transformer_encoder_layer_fwd`."""
    attention = args[:6]  # the width, the heads, and the two projections' weights and biases
    use_gelu, norm_first, eps = args[6:9]
    norm1, norm2, linear1, linear2 = (args[first : first + 2] for first in range(9, 17, 2))
    mask, mask_type = args[17:]

    def attend(x: Tensor) -> Tensor:
        call: Any = x, x, x, *attention, mask, False, False, mask_type  # without the weights
        return self_attention(*call)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = F.gelu if use_gelu else F.relu
        return F.linear(activation(F.linear(x, *linear1)), *linear2)

    def norm(gain: Tensor, shift: Tensor, x: Tensor) -> Tensor:
        return F.layer_norm(x, gain.shape, gain, shift, eps)

    blocks = (attend, partial(norm, *norm1)), (feed_forward, partial(norm, *norm2))
    return _transformer.encoder_layer(src, blocks, norm_first).contiguous()
