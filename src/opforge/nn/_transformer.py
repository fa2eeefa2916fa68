"""The formulas of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.

PyTorch runs each as one operator or one function, which hides the products and the attention
within. Frozen, quantised and compiled models reach our kernels through these formulas instead.
"""

import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Block = Callable[[Tensor], Tensor]
Attended = tuple[Tensor, Tensor | None]  # the output, and the weights if they were asked for

_STOCK_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


class Substitutes(NamedTuple):
    """What to call in place of PyTorch's functions. None stands for PyTorch's own."""

    linear: Callable[..., Tensor] | None = None
    dropout: Callable[..., Tensor] | None = None
    scaled_dot_product_attention: Callable[..., Tensor] | None = None


class MultiHeadAttention(NamedTuple):
    heads: int
    widths: tuple[int, int, int]  # of the query, the key and the value
    in_weights: Sequence[Tensor]  # one for each of those, or a single one that stacks the three
    in_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None
    batch_first: bool
    dropout: float = 0.0
    learnt_token: tuple[Tensor, Tensor] | None = None  # a key and a value that follow the others
    has_zero_token: bool = False  # and then a key and a value of zeros
    substitutes: Substitutes = Substitutes()

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """Returns the three projections, with one product for inputs that are the same tensor."""
        linear = self.substitutes.linear or F.linear
        weights, bias = self.in_weights, self.in_bias
        is_stacked = len(weights) == 1
        if is_stacked and query is key is value:
            return linear(query, weights[0], bias).chunk(3, -1)
        width = self.widths[0]
        sizes = [width, 2 * width] if is_stacked and key is value else [width] * 3
        weights = weights[0].split(sizes) if is_stacked else weights
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        q, *others = map(linear, (query, key, value), weights, biases)
        return q, *(others[0].chunk(2, -1) if len(others) == 1 else others)

    def _as_batch_first(self, x: Tensor) -> Tensor:
        if x.dim() == 2:
            return x[None]
        return x if self.batch_first else x.transpose(0, 1)

    def _split_heads(self, x: Tensor) -> Tensor:
        """Returns a view as (batch, heads, tokens, features)."""
        return self._as_batch_first(x).unflatten(2, (self.heads, -1)).transpose(1, 2)

    def _with_extra_tokens(self, x: Tensor, which: int) -> Tensor:
        """Appends to the heads of the key, which is 0, or to those of the value, which is 1."""
        if self.learnt_token:
            token = self.learnt_token[which].reshape(1, self.heads, 1, -1)
            x = torch.cat([x, token.expand(x.shape[0], -1, -1, -1)], 2)
        return F.pad(x, (0, 0, 0, 1)) if self.has_zero_token else x

    def _bias(self, masks: Sequence[Tensor], dtype: torch.dtype) -> Tensor | None:
        """Returns what the masks add to the scores. No mask hides an extra token."""
        if not masks:
            return None
        first, *others = (
            torch.where(mask, -torch.inf, 0.0).to(dtype) if mask.dtype is torch.bool else mask
            for mask in masks
        )
        bias = sum(others, first)
        extra_tokens = bool(self.learnt_token) + self.has_zero_token
        return F.pad(bias, (0, extra_tokens)) if extra_tokens else bias

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        masks: Sequence[Tensor],
        need_weights: bool,
        is_causal: bool = False,
    ) -> Attended:
        """Returns the output and, with `need_weights`, the weights of each head. Checks nothing.

        Each mask broadcasts to (batch, heads, queries, keys). It hides where it is true, or is
        added to the scores. `is_causal` is for a call with neither masks nor `need_weights`.
        """
        linear, dropout, fused = self.substitutes
        q, k, v = map(self._split_heads, self._project(query, key, value))
        k = self._with_extra_tokens(k, 0)
        v = self._with_extra_tokens(v, 1)
        bias = self._bias(masks, q.dtype)
        if need_weights:
            scores = (q * q.shape[-1] ** -0.5) @ k.mT
            weights = (scores if bias is None else scores + bias.to(scores.dtype)).softmax(-1)
            if self.dropout:
                weights = (dropout or F.dropout)(weights, self.dropout)
            mixed = weights @ v
        else:
            weights = None
            fused = fused or F.scaled_dot_product_attention
            mixed = fused(q, k, v, bias, self.dropout, is_causal)
        tokens = mixed.transpose(1, 2)
        tokens = tokens[0] if query.dim() == 2 else self._as_batch_first(tokens)
        return (linear or F.linear)(tokens.flatten(-2), self.out_weight, self.out_bias), weights

    def _fits(self, inputs: Sequence[Tensor], padding: Tensor | None, mask: Tensor | None) -> bool:
        """Returns whether the query, the key, the value and the masks have valid shapes."""
        rank = inputs[0].dim()
        if rank not in (2, 3) or any(x.is_nested or x.dim() != rank for x in inputs):
            return False
        shapes = [self._as_batch_first(x).shape for x in inputs]
        batch, queries, _ = shapes[0]
        keys = shapes[1][1]
        expected: list[tuple[int, ...]] = [
            (batch, *sizes) for sizes in zip((queries, keys, keys), self.widths, strict=True)
        ]
        if padding is not None:
            shapes.append(padding.shape)
            expected.append((batch, keys) if rank == 3 else (keys,))
        if mask is not None:
            shapes.append(mask.shape)
            expected.append(
                (queries, keys) if mask.dim() == 2 else (batch * self.heads, queries, keys)
            )
        return shapes == expected and 0 not in (batch, queries, keys)

    def attempt(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> Attended | None:
        """Returns what the module's forward does, or None if the call is unusual or wrong.

        As in PyTorch, `is_causal` only says what `attn_mask` holds.
        """
        fits = self._fits((query, key, value), key_padding_mask, attn_mask)
        if not fits or (is_causal and attn_mask is None):
            return None
        is_causal = is_causal and key_padding_mask is None and not need_weights
        masks = []
        if key_padding_mask is not None:
            masks.append(key_padding_mask[..., None, None, :])
        if attn_mask is not None and not is_causal:
            is_shared = attn_mask.dim() == 2
            masks.append(attn_mask if is_shared else attn_mask.unflatten(0, (-1, self.heads)))
        dtypes = torch.bool, query.dtype, query.dtype if need_weights else torch.float32
        if any(mask.dtype not in dtypes for mask in masks):
            return None
        output, weights = self.attend(query, key, value, masks, need_weights, is_causal)
        if weights is None:
            return output, None
        weights = weights.mean(1) if average_attn_weights else weights
        return output, weights[0] if query.dim() == 2 else weights


def _learnt_token(holder: Any) -> tuple[Tensor, Tensor] | None:
    return None if holder.bias_k is None else (holder.bias_k, holder.bias_v)


def _in_weights(holder: Any) -> Sequence[Tensor]:
    if (stacked := holder.in_proj_weight) is not None:
        return [stacked]
    return holder.q_proj_weight, holder.k_proj_weight, holder.v_proj_weight


def layer_of(module: Any, substitutes: Substitutes) -> MultiHeadAttention:
    """Returns what an `nn.MultiheadAttention` holds now."""
    out = module.out_proj
    return MultiHeadAttention(
        module.num_heads,
        (module.embed_dim, module.kdim, module.vdim),
        _in_weights(module),
        module.in_proj_bias,
        out.weight,
        out.bias,
        module.batch_first,
        module.dropout if module.training else 0.0,
        _learnt_token(module),
        module.add_zero_attn,
        substitutes,
    )


def attempt_functional(substitutes: Substitutes, *args: Any, **kwargs: Any) -> Attended | None:
    """Returns what `F.multi_head_attention_forward` does, or None if the call is unusual."""
    bound = _STOCK_SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    given = SimpleNamespace(**bound.arguments)
    if given.use_separate_proj_weight:
        given.in_proj_weight = None
    weights = _in_weights(given)
    width = given.embed_dim_to_check
    tokens = [token for token in (given.bias_k, given.bias_v) if token is not None]
    is_unusual = (
        given.static_k is not None
        or given.static_v is not None
        or len(tokens) == 1
        or any(token.shape not in ((width,), (1, width), (1, 1, width)) for token in tokens)
        or any(weight is None for weight in weights)
    )
    if is_unusual:
        return None
    _, key_width, value_width = [weight.shape[1] for weight in weights] * (3 // len(weights))
    layer = MultiHeadAttention(
        given.num_heads,
        (width, key_width, value_width),
        weights,
        given.in_proj_bias,
        given.out_proj_weight,
        given.out_proj_bias,
        False,
        given.dropout_p if given.training else 0.0,
        _learnt_token(given),
        given.add_zero_attn,
        substitutes,
    )
    masking = given.key_padding_mask, given.need_weights, given.attn_mask
    flags = given.average_attn_weights, given.is_causal
    return layer.attempt(given.query, given.key, given.value, *masking, *flags)


def encoder_layer(x: Tensor, blocks: Sequence[tuple[Block, Block]], norm_first: bool) -> Tensor:
    """Runs the attention and the feed-forward block, each of which comes with its layer norm."""
    for block, norm in blocks:
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x
