"""`scaled_dot_product_attention`, which on a CPU has a fused kernel and a plain path.

The kernel is a leaf, which we replace. The plain path takes every call with dropout or a learnt
mask, and returns its weights too, so we step in above it.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ..dispatch import costs, routing
from ..dispatch.planning import Declined, decline_if
from ..dispatch.takeovers import CPU_COMPOSITE, CPU_LEAF, TakeOver, take_over
from ..ops.attention import _attention
from ..runtime import internals, memory
from ..spec import philox
from ..spec.attention import HEADS_FIRST, SEQUENCE_FIRST, UNLIMITED, Operands, Options, unexpanded

_NAME = "scaled_dot_product_attention"
_FUSED = "_scaled_dot_product_flash_attention_for_cpu"

_FEWEST_PLAIN_SCORES = costs.PLAIN_ATTENTION.least(costs.WITH_AUTOGRAD)


def _has_sizes(query: Tensor, key: Tensor) -> bool:
    """If they were symbolic, comparing them would leave a guard."""
    is_plain = type(query) in routing.PLAIN_TYPES and not (query.is_nested or key.is_nested)
    return is_plain and key.dim() >= 2 and query.dim() >= 2


def _is_small_for_plain(query: Tensor, key: Tensor, *_: Any) -> bool:
    return (
        _has_sizes(query, key) and query.shape[:-1].numel() * key.shape[-2] < _FEWEST_PLAIN_SCORES
    )


def _is_small_for_fused(query: Tensor, key: Tensor, *_: Any) -> bool:
    return _has_sizes(query, key) and costs.is_small_fused_attention(query, key.shape[-2])


def _options(
    query: Tensor, p: float, is_causal: bool, scale: float | None, order: Sequence[int]
) -> Options:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return Options(scale, p=p, after=0 if is_causal else UNLIMITED, order=order)


def _as_heads(tensors: Sequence[Tensor], enable_gqa: bool) -> list[Tensor] | None:
    """The query, the key and the value with four axes, if they broadcast in an ordinary way."""
    if not all(2 + enable_gqa <= each.dim() <= 4 and each.numel() for each in tensors):
        return None
    query, key, value = (each[(None,) * (4 - each.dim())] for each in tensors)
    if key.shape[0] not in (1, len(query)) or value.shape[:3] != key.shape[:3]:
        return None
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        return None
    return [query, *(each.expand(len(query), -1, -1, -1) for each in (key, value))]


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
    """None if the arguments are unusual."""
    rank = max(query.dim(), key.dim(), value.dim())
    heads = _as_heads((query, key, value), enable_gqa)
    if heads is None or not 0 <= p < 1:
        return None
    _attention.check_heads(*heads)
    options, bias, hidden = _options(query, p, is_causal, scale, HEADS_FIRST), None, None
    if mask is not None:
        if is_causal or mask.dim() > rank or mask.dtype not in (torch.bool, *_bias_dtypes(query)):
            return None
        shapes = _attention.score_shapes(heads[0], heads[1], options)
        _attention.check_covers(shapes, False, attn_mask=mask)
        mask = mask if mask.requires_grad else unexpanded(mask)
        bias, hidden = (None, ~mask) if mask.dtype is torch.bool else (mask, None)

    # Stock's backward pass keeps only copies, which leaves the caller free to change any of these.
    if is_recorded := internals.needs_grad(*heads, bias):
        heads, bias = list(map(_copy, heads)), None if bias is None else _copy(bias)
    seed = philox.new_seed(query.device) if p else None
    operands = Operands(heads[0], heads[1], heads[2], bias, None, hidden, seed)
    output = _attention.attention(_NAME, *operands, *options)[0]
    output = output if rank == 4 else internals.unshared_view(output, output.shape[-rank:])
    return _copy(output) if is_recorded and output.dtype is torch.float32 else output


def _drops(query: Tensor, *others: Any) -> bool:
    """The dispatcher leaves out the arguments at the end that have their defaults."""
    return len(others) > 3 and others[3] > 0 and query.is_cpu


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Any) -> Any:
    args: tuple[Any, ...] = query, key, value, mask, *others
    if not query.is_cpu:
        return ""
    if mask is not None and (type(mask) not in routing.PLAIN_TYPES or not mask.is_cpu):
        return ""
    floats = query, key, value, None if mask is None or mask.dtype is torch.bool else mask
    if routing.leave_to_torch(*floats, cpu_only=True, allows_dual=_drops(*args)):
        return ""  # the operators that stock goes on to will say why
    if not internals.takes_plain_attention(*args[:-2], scale=args[-2], enable_gqa=args[-1]):
        return ""
    # With dropout, the choice decides the mask, so it follows neither threads nor settings. Stock's
    # plain path multiplies in float32.
    if routing.is_automatic() and (reason := costs.loses_to_torch(torch.float32, 0, _drops(*args))):
        return reason
    with (
        routing.reference_only(routing.TRANSFORMED) if internals.is_transformed() else nullcontext()
    ):
        output = _plain_path(*args)
    return routing.UNUSUAL if output is None else output


def _has_no_leaf(*args: Any, **kwargs: Any) -> bool:
    """If stock goes on to its fused kernel, that call has the record."""
    try:
        return internals.takes_plain_attention(*args, **kwargs)
    except RuntimeError:
        return True


TakeOver(
    _NAME,
    keys=CPU_COMPOSITE,
    is_small=_is_small_for_plain,
    run=_attend,
    draws=_drops,
    is_explained=_has_no_leaf,
)


def _check_fused(tensors: Sequence[Tensor], p: float, mask: Tensor | None) -> None:
    query, _, value, *_ = tensors
    is_usual = not p and all(each.dim() == 4 and each.numel() for each in tensors)
    is_usual = is_usual and query.shape[3] == value.shape[3]
    if mask is not None and (mask.dim() not in (2, 4) or mask.dtype not in _bias_dtypes(query)):
        is_usual = False
    if not is_usual:
        raise Declined(routing.UNUSUAL)
    decline_if(costs.loses_to_torch, query.dtype, 0)


def _laid_out_as_stock(result: Tensor) -> Tensor:
    """Inductor insists on these strides, even along axes of size 1."""
    _, heads, rows, width = result.shape
    return result.as_strided_(result.shape, (rows * heads * width, width, heads * width, 1))


@take_over(_FUSED, _NAME, keys=CPU_LEAF, is_small=_is_small_for_fused, cpu_only=True)
def _fused_forward(backend: Any, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Any:
    p, is_causal, mask, scale = others
    _check_fused((query, key, value), p, mask)
    strides = internals.strides_like(query)
    if strides[3] != 1:
        raise Declined(routing.UNUSUAL)
    order = (*sorted(range(3), key=strides.__getitem__, reverse=True), 3)
    call = Operands(query, key, value, mask), _options(query, 0.0, is_causal, scale, order)
    _attention.check_forward(*call)
    output, logarithms, _ = backend.attention_forward(*call, True)
    _, heads, rows, _ = query.shape
    laid_out = backend.converted(logarithms[..., 0], logarithms.dtype, (rows * heads, 1, heads))
    return output.as_strided_(output.shape, strides), laid_out


@take_over(
    f"{_FUSED}_backward",
    f"{_NAME}_backward",
    keys=CPU_LEAF,
    is_small=lambda _, *args: _is_small_for_fused(*args),
    cpu_only=True,
)
def _fused_backward(backend: Any, grad: Tensor, *others: Any) -> Any:
    query, key, value, output, logarithms, p, is_causal, mask, scale = others
    _check_fused((query, key, value, grad, output), p, mask)
    results, operands = (output, logarithms[..., None], None), Operands(query, key, value, mask)
    options = _options(query, 0.0, is_causal, scale, SEQUENCE_FIRST)
    _attention.check_backward(grad, results, operands, options)
    grads = backend.attention_backward(grad, results, operands, options, False)[:3]
    return tuple(map(_laid_out_as_stock, grads))
