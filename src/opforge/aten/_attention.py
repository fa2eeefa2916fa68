"""`scaled_dot_product_attention`, which on a CPU has a fused kernel and a plain path.

The kernel is a leaf, which we replace. The plain path takes every call with dropout or a learnt
mask, and returns its weights too, so we step in above it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..dispatch import routing
from ..ops import _attention
from ..runtime import internals, memory
from ..spec import philox
from ..spec.attention import HEADS_FIRST, UNLIMITED, Operands, Options, unexpanded
from ._records import CPU_COMPOSITE, CPU_LEAF, Override

_NAME = "scaled_dot_product_attention"
_FUSED = "_scaled_dot_product_flash_attention_for_cpu"
_SEQUENCE_FIRST = 0, 2, 1, 3

# A call costs us about 80 us more than it does PyTorch, and a recorded one several times that.
_FEWEST_PLAIN_SCORES = 1 << 15
_LEAST_WORK_PER_THREAD = 1 << 23  # multiply-adds
_SLOW_DECODING = 16  # stock's kernel is that much slower for one query in 16 bits, unless native


def _has_sizes(query: Tensor, key: Tensor) -> bool:
    """If they were symbolic, comparing them would leave a guard."""
    is_plain = type(query) in routing.PLAIN_TYPES and not (query.is_nested or key.is_nested)
    return is_plain and key.dim() >= 2 and query.dim() >= 2


def _is_small_for_plain(query: Tensor, key: Tensor, *_: Any) -> bool:
    return (
        _has_sizes(query, key) and query.shape[:-1].numel() * key.shape[-2] < _FEWEST_PLAIN_SCORES
    )


def _is_small_for_fused(query: Tensor, key: Tensor, *_: Any) -> bool:
    if not _has_sizes(query, key):
        return False
    shape = query.shape
    # Fetching a key counts as four queries, and a score's softmax as sixteen features. Past 64 of
    # those, stock's products near the peak, and ever less of the work is there to gain on.
    per_score = shape[-1] + 16 if shape[-1] <= 64 else 80 * (64 / shape[-1]) ** 2
    work = shape[:-2].numel() * (shape[-2] + 4) * key.shape[-2] * per_score
    if shape[-2] == 1 and query.dtype is not torch.float32:
        work *= _SLOW_DECODING
    # Stock gives a thread at least 32 queries of a head, so with few of those the others idle.
    threads = min(torch.get_num_threads(), shape[:-1].numel() // min(shape[-2] or 1, 32))
    return work < _LEAST_WORK_PER_THREAD * max(threads, 2)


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
    mask: Tensor | None = None,
    p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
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


def _attend(query: Tensor, key: Tensor, value: Tensor, *others: Any, **named: Any) -> Any:
    mask, drops = others[0] if others else None, _drops(query, key, value, *others)
    if not query.is_cpu:
        return ""
    if mask is not None and (type(mask) not in routing.PLAIN_TYPES or not mask.is_cpu):
        return ""
    floats = query, key, value, None if mask is None or mask.dtype is torch.bool else mask
    if routing.leave_to_torch(*floats, cpu_only=True, allows_dual=drops):
        return ""  # the operators that stock goes on to will say why
    if not internals.takes_plain_attention(query, key, value, *others, **named):
        return ""
    # With dropout, the choice decides the mask, so it follows neither threads nor settings. Stock's
    # plain path multiplies in float32.
    if reason := routing.prefers_torch(query, 0, torch.float32, is_steady=drops):
        return reason
    run = partial(_plain_path, query, key, value, *others, **named)
    if internals.is_transformed():
        with routing.reference_only(routing.TRANSFORMED):
            output = run()
    else:
        output = routing.without_recovery(run)
    return routing.UNUSUAL if output is None else output


def _fused_obstacle(tensors: Sequence[Tensor], p: float, mask: Tensor | None) -> str | None:
    """Why the fused kernel's call should stay with PyTorch, if it should."""
    query, _, value, *_ = tensors
    if reason := routing.leave_to_torch(*tensors, mask, cpu_only=True):
        return reason
    if p or not all(each.dim() == 4 and each.numel() for each in tensors):
        return routing.UNUSUAL
    if query.shape[3] != value.shape[3]:
        return routing.UNUSUAL
    if mask is not None and (mask.dim() not in (2, 4) or mask.dtype not in _bias_dtypes(query)):
        return routing.UNUSUAL
    return routing.prefers_torch(query, 0)


def _laid_out_as_stock(result: Tensor) -> Tensor:
    """Inductor insists on these strides, even along axes of size 1."""
    _, heads, rows, width = result.shape
    return result.as_strided_(result.shape, (rows * heads * width, width, heads * width, 1))


def _fused_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if reason := _fused_obstacle((query, key, value), p, attn_mask):
        return reason
    strides = torch.empty_like(query, device="meta").stride()
    if strides[3] != 1:
        return routing.UNUSUAL
    order = (*sorted(range(3), key=strides.__getitem__, reverse=True), 3)
    operands = Operands(query, key, value, attn_mask)
    options = _options(query, 0.0, is_causal, scale, order)
    backend, _ = _attention.route_forward(_NAME, *operands, *options)
    output, logarithms, _ = backend.attention_forward(operands, options, True)
    batch, heads, rows, _ = query.shape
    laid_out = logarithms.new_empty_strided((batch, heads, rows), (rows * heads, 1, heads))
    return output.as_strided_(output.shape, strides), laid_out.copy_(logarithms[..., 0])


def _fused_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logarithms: Tensor,
    p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if reason := _fused_obstacle((query, key, value, grad, output), p, attn_mask):
        return reason
    operands = Operands(query, key, value, attn_mask)
    results = output, logarithms[..., None], None
    options = _options(query, 0.0, is_causal, scale, _SEQUENCE_FIRST)
    backend, _ = _attention.route_backward(f"{_NAME}_backward", grad, *results, *operands, *options)
    grads = backend.attention_backward(grad, results, operands, options, False)[:3]
    return tuple(map(_laid_out_as_stock, grads))


ATTENTION = [
    Override(_NAME, _attend, _is_small_for_plain, CPU_COMPOSITE, draws=_drops),
    Override(_FUSED, _fused_forward, _is_small_for_fused, CPU_LEAF),
    Override(
        f"{_FUSED}_backward", _fused_backward, lambda _, *args: _is_small_for_fused(*args), CPU_LEAF
    ),
]
