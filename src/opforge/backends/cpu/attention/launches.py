"""Launches attention. `opforge.spec.attention` defines the arguments."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....runtime.memory import dense_strides
from ....runtime.recording import Reinterpreted, empty, scratch, table
from ....spec import philox
from ....spec.attention import UNLIMITED, Operands, Options, unexpanded
from ..copies import (
    all_contiguous,
    converted,
    copy_into,
    fill,
    with_adjacent_columns,
    zeroed,
)
from ..gemm.microkernels.table import allowed_int16, select
from ..tuning import int16_pays_in_attention
from .backward import attention_backward_kernel
from .forward import attention_forward_kernel, attention_merge_kernel
from .plans import Shape, Split, plan_backward, plan_forward

__all__ = ["attention_backward", "attention_forward"]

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
    strides = dense_strides([shape[axis] for axis in order])
    return empty(shape, dtype, [strides[order.index(axis)] for axis in range(4)])


def _spans(options: Options, heads: int) -> Tensor:
    """The query, the key and the score at which each packed sequence starts, and the last ends."""
    scores = itertools.accumulate(heads * rows * columns for rows, columns in options.lengths())
    ends = zip(options.query_ends, options.key_ends, scores, strict=True)
    return table([0, 0, 0, *itertools.chain(*ends)])


def _settings(options: Options) -> tuple[float, ...]:
    dropout = philox.boost(options.p), philox.threshold(options.p)
    reaches = options.before, options.after
    band = [max(-_FAR, reach) if reach < UNLIMITED else _FAR for reach in reaches]
    return options.scale, options.bias_scale, *dropout, *band, options.from_end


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
        self.may_round = bool(allowed_int16()) and int16_pays_in_attention()
        self.longest, self.spans = longest, Reinterpreted(spans, torch.int64)

        bias, bias_strides = _mask(operands.bias, keys)
        hidden, hidden_strides = _mask(operands.hidden, keys)
        seed, bits = all_contiguous((operands.seed, operands.bits))
        if bits is not None:  # kernels read a little past the last score
            padded = zeroed((bits.numel() + philox.MASK_ALIGNMENT,), torch.uint8)
            copy_into(padded[: bits.numel()], bits.view(-1))
            seed, bits = None, padded
        # An absent tensor is the address 0, so these need no specialisations.
        masks = (
            Reinterpreted(bias, query.dtype if bias is None else bias.dtype),
            Reinterpreted(hidden, torch.bool),
        )
        dropout = Reinterpreted(seed, torch.int64), Reinterpreted(bits, torch.uint8)
        self._tensors = self.spans, query, key, value, *masks, *dropout
        strides = *query.stride()[:3], *key.stride()[:3], *value.stride()[:3]
        self._scalars = *_settings(options), *strides, *bias_strides, *hidden_strides

    def __call__(self, kernel: Any, split: Split, tensors: Sequence[Any], *scalars: int) -> Tensor:
        """Returns the scratch that threads share."""
        own, shared = scratch(split.threads * split.own_floats), scratch(split.shared_floats)
        pointers: list[Any] = [own, shared, zeroed((1,), torch.int64), *self._tensors, *tensors]
        for dtype in (
            (torch.float32, torch.int16) if self.may_round else ()
        ):  # so that no later size has to wait for the compiler
            kernel.build(
                *[getattr(each, "dtype", None) for each in pointers], micro_kernel=select(dtype)
            )
        kernel(
            *(split.threads, *pointers),
            *(split.own_floats, *split.sizes, *self._scalars, *scalars),
            micro_kernel=split.micro_kernel,
        )
        return shared


def attention_forward(
    operands: Operands, options: Options, as_logarithm: bool = False, pages: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    query, sink, wide = operands.query, operands.sink, torch.float32
    output = _empty(query, operands.value.shape[3], options.order, options.output_dtype(query))
    peak = empty((*query.shape[:3], 1), wide)
    total = None if as_logarithm else empty(peak.shape, wide)
    if peak.numel():
        sink = None if sink is None else converted(sink, wide)
        launch, strides = _Launch(operands, options), output.stride()[:3]
        split = plan_forward(launch.shape, launch.longest, launch.may_round)
        results = output, peak, Reinterpreted(total, wide)
        tensors = Reinterpreted(sink, wide), *results, *all_contiguous([pages])
        paging = (0, 0) if pages is None else (pages.shape[1], operands.key.shape[2])
        partials = launch(attention_forward_kernel, split, tensors, *strides, *paging)
        # Whatever the size, so that no later size has to wait for the compiler.
        attention_merge_kernel.build(wide, torch.int64, output.dtype, wide, wide)
        if split.sizes.key_parts > 1:
            attention_merge_kernel(
                *(min(split.threads, split.sizes.chunks), partials, launch.spans, *results),
                *(*split.sizes, philox.boost(options.p), *strides),
            )
    return output, peak, total


def attention_backward(
    grad: Tensor,
    results: tuple[Tensor, Tensor, Tensor | None],
    operands: Operands,
    options: Options,
    needs_scores: bool,
    is_part: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The kernel always goes by the `results`, so a part of the keys needs nothing else."""
    dtype, wide = grad.dtype, torch.float32
    grads = [_empty(each, each.shape[3], options.order, dtype) for each in operands[:3]]
    scores = (*grad.shape[:3], operands.key.shape[2])
    grad_scores = zeroed(scores, wide) if needs_scores else None
    if not math.prod(scores):
        return fill(grads[0]), fill(grads[1]), fill(grads[2]), grad_scores

    launch = _Launch(operands, options)
    split = plan_backward(launch.shape, launch.longest, dtype is wide, launch.may_round)
    progress = zeroed((split.sizes.chunks,), torch.int64) if split.sizes.parts > 1 else None
    rows = [with_adjacent_columns(each) for each in (grad, results[0])]
    statistics = [Reinterpreted(each, wide) for each in all_contiguous(results[1:])]
    launch(
        attention_backward_kernel,
        split,
        (
            *rows,
            *statistics,
            *grads,
            Reinterpreted(progress, torch.int64),
            Reinterpreted(grad_scores, wide),
        ),
        *[stride for each in (*rows, *grads) for stride in each.stride()[:3]],
    )
    return grads[0], grads[1], grads[2], grad_scores
