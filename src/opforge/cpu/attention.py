"""Launches attention. `opforge.attending` defines the arguments."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import memory, philox
from ..attending import UNLIMITED, Operands, Options, unexpanded
from ..jit import ceil_div
from .attention_backward import BackwardRooms, attention_backward_kernel
from .attention_forward import ForwardRooms, attention_forward_kernel
from .attention_tasks import Sizes
from .axes import with_adjacent_columns
from .gemm import even_block
from .plans import contiguous, remembered
from .sums import plan_sums
from .tuning import (
    ATTENTION_CHUNK_ROWS,
    BACKWARD_BLOCK_KEYS,
    BACKWARD_STRIP_ROWS,
    FORWARD_BLOCK_KEYS,
    FORWARD_STRIP_ROWS,
    panel_columns,
    threads_for,
    tile_rows,
)

_FAR = 1 << 60  # beyond any key, with room left to add positions
_TASKS_PER_THREAD = 4  # or they would not finish together
_FEWEST_SHARED_ROWS = 64  # of a chunk that is cut short for another thread's sake


@remembered
def _plan(shape: tuple[int, ...], longest: int, backward: bool) -> tuple[int, int, Any]:
    """Returns the threads, the scratch of each, and `Sizes`, which begin with `shape`."""
    sequences, key_heads, group, _, keys, width, value_width = shape
    slabs, rows = sequences * key_heads, max(group * longest, 1)
    # Fetching a key takes as long as several rows of arithmetic on it.
    threads = threads_for(slabs * (rows + 4) * keys * (width + value_width) * (1 + backward))
    wanted = 1 if threads == 1 else ceil_div(_TASKS_PER_THREAD * threads, slabs)
    most_rows = min(ATTENTION_CHUNK_ROWS, max(ceil_div(rows, wanted), _FEWEST_SHARED_ROWS))
    chunk_rows = even_block(rows, most_rows, tile_rows())
    parts = ceil_div(rows, chunk_rows)
    most_keys, strip_rows = FORWARD_BLOCK_KEYS, FORWARD_STRIP_ROWS
    if backward:  # where each part costs a copy of two gradients
        parts, most_keys, strip_rows = min(parts, wanted), BACKWARD_BLOCK_KEYS, BACKWARD_STRIP_ROWS
    block_keys = even_block(max(keys, 1), most_keys, panel_columns())
    numbers: Any = *shape, parts, chunk_rows, block_keys, strip_rows
    sizes = Sizes(*numbers)
    return threads, (BackwardRooms if backward else ForwardRooms)(sizes).size, sizes


def _mask(mask: Tensor | None, keys: int) -> tuple[Tensor | None, Sequence[int]]:
    """With adjacent columns, and strides that broadcast it."""
    if mask is None:
        return None, (0, 0, 0)
    if mask.dim() == 0 or mask.shape[-1] == 1 or mask.stride(-1) != 1:
        own = unexpanded(torch.atleast_1d(mask))
        mask = with_adjacent_columns(own, max(keys, own.shape[-1]))
    strides = [stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True)]
    return mask, (0, 0, 0, *strides)[-4:-1]


def _empty(like: Tensor, width: int, order: Sequence[int], dtype: torch.dtype) -> Tensor:
    shape = (*like.shape[:3], width)
    result = memory.empty(tuple([shape[axis] for axis in order]), dtype)
    strides = result.stride()
    return result.as_strided_(shape, [strides[order.index(axis)] for axis in range(4)])


def _spans(options: Options, heads: int) -> Tensor:
    """The query, the key and the score at which each packed sequence starts, and the last ends."""
    scores = itertools.accumulate(heads * rows * columns for rows, columns in options.lengths())
    ends = zip(options.query_ends, options.key_ends, scores, strict=True)
    return torch.tensor([(0, 0, 0), *ends], device="cpu")


def _settings(options: Options) -> tuple[float, ...]:
    dropout = philox.boost(options.p), philox.threshold(options.p)
    reaches = options.before, options.after
    band = [max(-_FAR, reach) if reach < UNLIMITED else _FAR for reach in reaches]
    return options.scale, options.bias_scale, *dropout, *band, options.from_end


class _Launch:
    """The arguments that both passes take. An absent tensor is the address 0."""

    def __init__(self, operands: Operands, options: Options, backward: bool) -> None:
        query, key, value = map(with_adjacent_columns, operands[:3])
        sequences, heads, queries, width = query.shape
        _, key_heads, keys, value_width = value.shape
        longest, spans = queries, None
        if options.query_ends:
            sequences, spans = len(options.query_ends), _spans(options, heads)
            longest, keys = map(max, zip(*options.lengths(), strict=True))
        shape = sequences, key_heads, heads // key_heads, queries, keys, width, value_width
        self._threads, self._scratch, self.sizes = _plan(shape, longest, backward)

        bias, bias_strides = _mask(operands.bias, keys)
        hidden, hidden_strides = _mask(operands.hidden, keys)
        seed, bits = operands.seed, operands.bits
        if bits is not None:  # kernels read a little past the last score
            seed, bits = None, torch.cat([bits.flatten(), bits.new_zeros(philox.MASK_ALIGNMENT)])
        seed = None if seed is None else seed.contiguous()
        self._tensors = spans, query, key, value, bias, hidden, seed, bits
        floats = query.dtype, key.dtype, value.dtype, query.dtype if bias is None else bias.dtype
        self._dtypes = torch.int64, *floats, torch.bool, torch.int64, torch.uint8
        strides = *query.stride()[:3], *key.stride()[:3], *value.stride()[:3]
        self._scalars = *_settings(options), *strides, *bias_strides, *hidden_strides

    def __call__(
        self,
        kernel: Any,
        dtypes: Sequence[torch.dtype],
        tensors: Sequence[Tensor | None],
        *scalars: int,
    ) -> None:
        scratch, claimed = memory.workspace(self._threads * self._scratch), ctypes.c_int64(0)
        kernel.prepare(
            *(self._threads, torch.float32, torch.int64, *self._dtypes, *dtypes),
            *(self._scratch, *self.sizes, *self._scalars, *scalars),
        )(
            scratch.data_ptr(),
            ctypes.addressof(claimed),
            *[0 if each is None else each.data_ptr() for each in (*self._tensors, *tensors)],
        )


def attention_forward(
    operands: Operands, options: Options, as_logarithm: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    query, sink = operands.query, operands.sink
    output = _empty(query, operands.value.shape[3], options.order, options.output_dtype(query))
    peak = memory.empty((*query.shape[:3], 1), torch.float32)
    total = None if as_logarithm else memory.empty(peak.shape, torch.float32)
    if peak.numel():
        sink = None if sink is None else sink.float().contiguous()
        _Launch(operands, options, backward=False)(
            attention_forward_kernel,
            (torch.float32, output.dtype, torch.float32, torch.float32),
            (sink, output, peak, total),
            *output.stride()[:3],
        )
    return output, peak, total


def attention_backward(
    grad: Tensor,
    results: tuple[Tensor, Tensor, Tensor | None],
    operands: Operands,
    options: Options,
    needs_scores: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    dtype, wide = grad.dtype, torch.float32
    grads = [_empty(each, each.shape[3], options.order, dtype) for each in operands[:3]]
    grad_query, grad_key, grad_value = grads
    scores = (*grad.shape[:3], grad_key.shape[2])
    grad_scores = memory.empty(scores, wide).zero_() if needs_scores else None
    if not math.prod(scores):
        return grad_query.zero_(), grad_key.zero_(), grad_value.zero_(), grad_scores

    launch = _Launch(operands, options, backward=True)
    parts = launch.sizes.parts
    partials = [
        memory.empty((parts, each.numel()), wide) if parts > 1 else None for each in grads[1:]
    ]
    rows = [with_adjacent_columns(each) for each in (grad, results[0])]
    launch(
        attention_backward_kernel,
        (dtype, results[0].dtype, wide, wide, dtype, dtype, dtype, wide, wide, wide),
        (*rows, *contiguous(results[1:]), *grads, *partials, grad_scores),
        *[stride for each in (*rows, *grads) for stride in each.stride()[:3]],
        *(grad_key.numel(), grad_value.numel()),
    )
    for shares, whole in zip(partials, grads[1:], strict=True):
        if shares is not None and (size := whole.numel()):
            plan_sums(wide, dtype, parts, size, size)(shares, whole)
    return grad_query, grad_key, grad_value, grad_scores
