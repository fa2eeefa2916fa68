"""Launches attention. `opforge.spec.attention` defines the arguments."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....runtime import memory
from ....spec import philox
from ....spec.attention import UNLIMITED, Operands, Options, unexpanded
from ..axes import with_adjacent_columns
from ..plans import contiguous
from .backward import attention_backward_kernel
from .forward import attention_forward_kernel, attention_merge_kernel
from .plans import Shape, Split, plan_backward, plan_forward

_FAR = 1 << 60  # beyond any key, with room left to add positions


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


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    """An absent tensor is the address 0."""
    return [0 if each is None else each.data_ptr() for each in tensors]


class _Launch:
    """The arguments that both passes take."""

    def __init__(self, operands: Operands, options: Options) -> None:
        query, key, value = map(with_adjacent_columns, operands[:3])
        sequences, heads, queries, width = query.shape
        _, key_heads, keys, value_width = value.shape
        longest, spans = queries, None
        if options.query_ends:
            sequences, spans = len(options.query_ends), _spans(options, heads)
            longest, keys = map(max, zip(*options.lengths(), strict=True))
        self.shape = Shape(
            sequences, key_heads, heads // key_heads, queries, keys, width, value_width
        )
        self.longest, self.spans = longest, spans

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
        split: Split,
        dtypes: Sequence[torch.dtype],
        tensors: Sequence[Tensor | None],
        *scalars: int,
    ) -> Tensor:
        """Returns the scratch, which begins with the part that threads share."""
        scratch, claimed = memory.workspace(split.scratch_floats), ctypes.c_int64(0)
        kernel.prepare(
            *(split.threads, torch.float32, torch.float32, torch.int64, *self._dtypes, *dtypes),
            *(split.own_floats, *split.sizes, *self._scalars, *scalars),
        )(
            scratch.data_ptr() + 4 * split.shared_floats,
            scratch.data_ptr(),
            ctypes.addressof(claimed),
            *_addresses((*self._tensors, *tensors)),
        )
        return scratch


def attention_forward(
    operands: Operands, options: Options, as_logarithm: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    query, sink = operands.query, operands.sink
    output = _empty(query, operands.value.shape[3], options.order, options.output_dtype(query))
    peak = memory.empty((*query.shape[:3], 1), torch.float32)
    total = None if as_logarithm else memory.empty(peak.shape, torch.float32)
    if peak.numel():
        sink = None if sink is None else sink.float().contiguous()
        launch, wide, strides = _Launch(operands, options), torch.float32, output.stride()[:3]
        split, results = plan_forward(launch.shape, launch.longest), (output, peak, total)
        dtypes = output.dtype, wide, wide
        scratch = launch(
            attention_forward_kernel, split, (wide, *dtypes), (sink, *results), *strides
        )
        # Whatever the size, so that no later size has to wait for the compiler.
        merge = attention_merge_kernel.prepare(
            *(min(split.threads, split.sizes.chunks), wide, torch.int64, *dtypes),
            *(*split.sizes, philox.boost(options.p), *strides),
        )
        if split.sizes.key_parts > 1:
            merge(*_addresses((scratch, launch.spans, *results)))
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

    launch = _Launch(operands, options)
    split = plan_backward(launch.shape, launch.longest, dtype is wide)
    progress = None
    if split.sizes.parts > 1:
        progress = memory.empty((split.sizes.chunks,), torch.int64).zero_()
    rows = [with_adjacent_columns(each) for each in (grad, results[0])]
    launch(
        attention_backward_kernel,
        split,
        (dtype, results[0].dtype, wide, wide, dtype, dtype, dtype, torch.int64, wide),
        (*rows, *contiguous(results[1:]), *grads, progress, grad_scores),
        *[stride for each in (*rows, *grads) for stride in each.stride()[:3]],
    )
    return grad_query, grad_key, grad_value, grad_scores
