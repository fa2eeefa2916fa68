"""Takes over `scaled_dot_product_attention`, which on a CPU has a fused kernel and a plain path.

The kernel is a leaf, which we replace. The plain path takes every call with dropout or a learnt
mask, and returns its weights too, so we step in above it.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import Backend
from ..dispatch import costs, routing, takeovers
from ..dispatch.declaring import declare
from ..dispatch.planning import Declined, decline_if
from ..ops.attention import _attention
from ..runtime import internals, memory
from ..spec import philox
from ..spec.attention import HEADS_FIRST, SEQUENCE_FIRST, UNLIMITED, Operands, Options, unexpanded

_NAME = "scaled_dot_product_attention"
_FUSED = "aten::_scaled_dot_product_flash_attention_for_cpu"

_FEWEST_PLAIN_SCORES = costs.least_size("plain_attention", costs.WITH_AUTOGRAD)


def _has_sizes(query: Tensor, key: Tensor) -> bool:
    """Returns whether their sizes can be compared. Comparing symbolic ones would leave a guard."""
    is_plain = type(query) in routing.PLAIN_TYPES and not (query.is_nested or key.is_nested)
    return is_plain and key.dim() >= 2 and query.dim() >= 2


def _is_small_for_plain(query: Tensor, key: Tensor, *_: Any) -> bool:
    return (
        _has_sizes(query, key) and query.shape[:-1].numel() * key.shape[-2] < _FEWEST_PLAIN_SCORES
    )


def _is_small_for_fused(query: Tensor, key: Tensor, *_: Any) -> bool:
    return _has_sizes(query, key) and costs.is_small_fused_attention(query, key.shape[-2])


def options_for(
    query: Tensor, p: float, is_causal: bool, scale: float | None, order: Sequence[int]
) -> Options:
    """Translates stock's arguments. `order` is that of the results' axes in memory."""
    scale = int(query.shape[-1]) ** -0.5 if scale is None else scale
    return Options(scale, p=p, after=0 if is_causal else UNLIMITED, order=order)


def bias_and_hidden(mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Translates stock's mask, which is either a bias or true where a key can be seen."""
    return (None, ~mask) if mask is not None and mask.dtype is torch.bool else (mask, None)


def order_of_axes(strides: Sequence[int]) -> tuple[int, ...]:
    """Returns the axes of a result with these strides, outermost first, with the features last."""
    return (*sorted(range(3), key=strides.__getitem__, reverse=True), 3)


def _as_heads(tensors: Sequence[Tensor], enable_gqa: bool) -> list[Tensor] | None:
    """Returns the query, the key and the value with four axes, unless they broadcast oddly."""
    if not all(2 + enable_gqa <= x.dim() <= 4 and x.numel() for x in tensors):
        return None
    query, key, value = (x[(None,) * (4 - x.dim())] for x in tensors)
    if key.shape[0] not in (1, len(query)) or value.shape[:3] != key.shape[:3]:
        return None
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        return None
    return [query, *(x.expand(len(query), -1, -1, -1) for x in (key, value))]


def _bias_dtypes(query: Tensor) -> tuple[torch.dtype, ...]:
    return torch.float32, query.dtype


def _copy(tensor: Tensor) -> Tensor:
    if internals.is_observed():  # a tracer would take the pool's memory for a constant
        return tensor.clone(memory_format=torch.contiguous_format)
    return memory.empty(tensor.shape, tensor.dtype).copy_(tensor)


def _plain_path(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor | None:
    """Returns what stock's plain path would, or None if the arguments are unusual."""
    rank = max(query.dim(), key.dim(), value.dim())
    heads = _as_heads((query, key, value), enable_gqa)
    if heads is None or not 0 <= p < 1:
        return None
    _attention.check_heads(*heads)
    options = options_for(query, p, is_causal, scale, HEADS_FIRST)
    if mask is not None:
        if is_causal or mask.dim() > rank or mask.dtype not in (torch.bool, *_bias_dtypes(query)):
            return None
        shapes = _attention.score_shapes(heads[0], heads[1], options)
        _attention.check_covers(shapes, False, attn_mask=mask)
        mask = mask if mask.requires_grad else unexpanded(mask)
    bias, hidden = bias_and_hidden(mask)

    # Stock's backward pass keeps only copies, which leaves the caller free to change any of these.
    if needs_grad := internals.needs_grad(*heads, bias):
        heads = list(map(_copy, heads))
        bias = None if bias is None else _copy(bias)
    seed = philox.new_seed(query.device) if p else None
    operands = Operands(heads[0], heads[1], heads[2], bias, None, hidden, seed)
    output = _attention.attention(_NAME, *operands, *options)[0]
    output = output if rank == 4 else internals.unshared_view(output, output.shape[-rank:])
    return _copy(output) if needs_grad and output.dtype is torch.float32 else output


def _drops(query: Tensor, *others: Any) -> bool:
    """Returns whether the call has dropout. The dispatcher leaves out the defaults at the end."""
    return len(others) > 3 and others[3] > 0 and query.is_cpu


def _stock_takes_plain_path(*args: Any, **kwargs: Any) -> bool:
    """Returns False if stock goes on to its fused kernel, whose call `explain()` then records."""
    try:
        return internals.takes_plain_attention(*args, **kwargs)
    except RuntimeError:
        return True


@declare(
    f"aten::{_NAME}",
    is_composite=True,
    cpu_only=True,
    is_small=_is_small_for_plain,
    draws=_drops,
    is_explained=_stock_takes_plain_path,
)
def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Any) -> Any:
    """Returns our result in place of the plain path's, or the reason to leave it to PyTorch."""
    args: tuple[Any, ...] = query, key, value, mask, *others
    if not query.is_cpu:
        return ""
    if mask is not None and (type(mask) not in routing.PLAIN_TYPES or not mask.is_cpu):
        return ""
    drops = _drops(*args)
    floats = query, key, value, None if mask is None or mask.dtype is torch.bool else mask
    if routing.leave_to_torch(*floats, cpu_only=True, allows_dual=drops):
        return ""  # the operators that stock goes on to will say why
    if not internals.takes_plain_attention(*args[:-2], scale=args[-2], enable_gqa=args[-1]):
        return ""
    # With dropout, the choice decides the mask, so it follows neither threads nor settings. Stock's
    # plain path multiplies in float32.
    if routing.is_automatic() and (reason := costs.loses_to_torch(torch.float32, 0, drops)):
        return reason
    is_transformed = internals.is_transformed()
    with routing.reference_only(routing.TRANSFORMED) if is_transformed else nullcontext():
        output = _plain_path(*args)
    return routing.UNUSUAL if output is None else output


def _check_fused(tensors: Sequence[Tensor], p: float, mask: Tensor | None) -> None:
    """Raises `Declined` unless we should run this call of the fused kernel, in either pass."""
    query, _, value, *_ = tensors
    is_usual = (
        not p
        and all(tensor.dim() == 4 and tensor.numel() for tensor in tensors)
        and query.shape[3] == value.shape[3]
        and (mask is None or (mask.dim() in (2, 4) and mask.dtype in _bias_dtypes(query)))
    )
    if not is_usual:
        raise Declined(routing.UNUSUAL)
    decline_if(costs.loses_to_torch, query.dtype, 0)


def _laid_out_as_stock(grad: Tensor) -> Tensor:
    """Gives a gradient the strides that Inductor insists on, even along axes of size 1."""
    _, heads, rows, width = grad.shape
    return grad.as_strided_(grad.shape, (rows * heads * width, width, heads * width, 1))


@declare(_FUSED, label=_NAME, cpu_only=True, is_small=_is_small_for_fused)
def _fused_forward(
    backend: Backend, query: Tensor, key: Tensor, value: Tensor, *others: Any
) -> Any:
    """Returns the output and each row's log-sum-exp, with the strides of stock's."""
    p, is_causal, mask, scale = others
    _check_fused((query, key, value), p, mask)
    strides = internals.strides_like(query)
    if strides[3] != 1:
        raise Declined(routing.UNUSUAL)
    operands = Operands(query, key, value, mask)
    options = options_for(query, 0.0, is_causal, scale, order_of_axes(strides))
    _attention.check_forward(operands, options)
    output, log_sums, _ = backend.attention_forward(operands, options, True)
    _, heads, rows, _ = query.shape
    log_sums = backend.converted(log_sums[..., 0], log_sums.dtype, (rows * heads, 1, heads))
    return output.as_strided_(output.shape, strides), log_sums


@declare(
    f"{_FUSED}_backward",
    label=f"{_NAME}_backward",
    cpu_only=True,
    is_small=lambda _, *args: _is_small_for_fused(*args),
)
def _fused_backward(backend: Backend, grad: Tensor, *others: Any) -> Any:
    query, key, value, output, log_sums, p, is_causal, mask, scale = others
    _check_fused((query, key, value, grad, output), p, mask)
    results = output, log_sums[..., None], None
    operands = Operands(query, key, value, mask)
    options = options_for(query, 0.0, is_causal, scale, SEQUENCE_FIRST)
    _attention.check_backward(grad, results, operands, options)
    grads = backend.attention_backward(grad, results, operands, options, False)[:3]
    return tuple(map(_laid_out_as_stock, grads))


def attend_in_inference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Returns what `F.scaled_dot_product_attention` would under `accelerate()`, without that."""
    args = query, key, value, attn_mask, dropout_p, is_causal
    is_usual = (
        not internals.is_more_than_arithmetic(*args)
        and query.is_cpu
        and not internals.takes_plain_attention(*args, scale=scale, enable_gqa=enable_gqa)
    )
    if is_usual:
        bias = attn_mask
        if bias is not None and bias.dtype is torch.bool:
            bias = torch.where(bias, query.new_zeros(()), -math.inf)
        options = {"attn_mask": bias, "scale": scale}
        fused = query, key, value, dropout_p, is_causal
        result = takeovers.attempt(_fused_forward, fused, options, _is_small_for_fused(*fused))
        if type(result) is not str:
            return result[0]
    return F.scaled_dot_product_attention(*args, scale=scale, enable_gqa=enable_gqa)
