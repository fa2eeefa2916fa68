"""Windows over each channel by itself: depthwise convolution, and pooling. Memory bounds them."""

import itertools
import math
from collections.abc import Iterator
from functools import reduce
from operator import and_

import torch
from torch import Tensor

from ....jit import (
    CACHE_LINE,
    FLOAT32,
    INT64,
    Int,
    Pointer,
    Span,
    Split,
    Team,
    Value,
    Variable,
    ceil_div,
    constant,
    either,
    fma,
    kernel,
    loop,
    maximum,
    minimum,
    target,
    vectors,
    when,
    zeros,
)
from ....jit.foreign import on_stack
from ....runtime.recording import empty
from ....spec.convolution import Windows
from ....spec.epilogues import Epilogue
from ..copies import contiguous
from ..gemm.matrices import Range
from ..gemm.sinks import Result, Sink, SinkTensors
from ..generated.arithmetic import larger
from ..rows.sums import sum_rows_into
from ..tuning import ELEMENT_WORK, STEP_VECTORS, split_for
from .grids import Geometry, Grid, is_within
from .problems import Correlation, FilterGradient

_PIXELS = 4  # so many share each load of the weights
_PREFETCH_PIXELS = 2 * _PIXELS  # memory is fetched this far ahead
_TAPS_AT_ONCE = 3  # so many share each load of the gradient


class _PaddedReader:
    """Reads pixels from rows of an image. Beside a row, every channel has the value `outside`."""

    def __init__(self, like: Pointer, grid: Grid, outside: float) -> None:
        lanes = STEP_VECTORS * target().lanes
        self._grid = grid
        self._padding = on_stack(lanes // 2, CACHE_LINE).view(like.dtype)
        self._padding[Span(0, lanes)] = constant(outside, FLOAT32)

    def read(self, row: Pointer, x: Value, at: Span) -> Value:
        pixel = row + at.offset + x * self._grid.column_stride
        source = self._padding.unless(is_within(x, self._grid.width), pixel)
        return source[Span(0, at.lanes, at.count)]


def _rows_read(
    input: Pointer, geometry: Geometry, image: Value, y: Value
) -> Iterator[tuple[Value, Pointer]]:
    """Yields each row of taps of output row y with the input row that it reads, unless padding."""
    for i in loop(0, geometry.down.taps):
        with when(is_within(geometry.input_y(y, i), geometry.grid.height)):
            yield i, input + geometry.grid.offset(image, geometry.input_y(y, i), 0)


@kernel
def _depthwise_kernel(
    team: Team,
    input: Pointer,
    weights: Pointer | None,
    result: SinkTensors,
    geometry: Geometry,
    images: Int,
    channels: Int,
    *,
    epilogue: Epilogue,
) -> None:
    """Correlates with `weights` of (taps, channels), or else takes each window's maximum."""
    grid, out_grid, down, across = geometry
    sink = Sink(*result, channels, epilogue)
    zero = constant(0, INT64)
    reader = _PaddedReader(input, grid, 0.0 if weights else -math.inf)
    step = across.stride * grid.column_stride

    def add_row(
        totals: list[Variable], row: Pointer, i: Value, xs: list[Value], at: Span, is_inner: bool
    ) -> None:
        """Takes in the taps of row i, for the output columns `xs`."""
        offset = Variable(geometry.input_x(xs[0]) * grid.column_stride)
        tap = Variable(i * across.taps * channels)
        for j in loop(0, across.taps):
            weight = (weights + tap)[at] if weights else None
            for pixel, (x, total) in enumerate(zip(xs, totals, strict=True)):
                inner = row + offset + pixel * step
                value = inner[at] if is_inner else reader.read(row, geometry.input_x(x, j), at)
                total.set(larger(total, value) if weight is None else fma(value, weight, total))
            offset += across.dilation * grid.column_stride
            tap += channels

    for image, y, start, stop in out_grid.own_segments(team, images):
        for x in loop(start, stop, _PIXELS):
            # A pixel past the end has the last one's address, and that one is stored after it.
            xs = [minimum(x + pixel, stop - 1) for pixel in range(_PIXELS)]
            offsets = [out_grid.offset(image, y, column) for column in xs]
            ends = itertools.product((x, x + _PIXELS - 1), (0, across.taps - 1))
            reads_no_padding = reduce(
                and_, [is_within(geometry.input_x(column, j), grid.width) for column, j in ends]
            )
            # Earlier pixels have read all but the lowest row.
            lowest = maximum(geometry.input_y(y), geometry.input_y(y, down.taps - 1))
            next_input = input + grid.offset(image, lowest, geometry.input_x(x + _PREFETCH_PIXELS))
            next_out = sink.out + out_grid.offset(image, y, x + _PREFETCH_PIXELS)
            for at in vectors(0, channels, joined=STEP_VECTORS):
                for pixel in range(_PIXELS):
                    (next_input + pixel * step + at.offset).prefetch()
                    (next_out + pixel * out_grid.column_stride + at.offset).prefetch(write=True)
                first = sink.first_sums(zero, at) if weights else zeros(at.lanes) - math.inf
                totals = [Variable(first) for _ in xs]
                for is_inner in either(reads_no_padding):
                    for i, row in _rows_read(input, geometry, image, y):
                        add_row(totals, row, i, xs, at, is_inner)
                for offset, total in reversed([*zip(offsets, totals, strict=True)]):
                    sink.put(total.get(), offset, zero, at)


@kernel
def _depthwise_gradient_kernel(
    team: Team,
    grad: Pointer,
    input: Pointer,
    sums: Pointer,
    geometry: Geometry,
    images: Int,
    channels: Int,
    parts: Int,
) -> None:
    """Computes `sums` of (parts, taps, channels). Each part covers some rows of the gradient."""
    grid, out_grid, down, across = geometry
    reader = _PaddedReader(input, grid, 0.0)
    size = down.taps * across.taps * channels

    def add_row(own: Pointer, grads: Pointer, row: Pointer, i: Value, xs: Range, at: Span) -> None:
        """Adds to the sums of the taps of row i, for this range of output columns."""
        for j in loop(0, across.taps, _TAPS_AT_ONCE):
            totals = [Variable(zeros(at.lanes)) for _ in range(_TAPS_AT_ONCE)]
            for x in loop(*xs):
                factor = (grads + x * out_grid.column_stride)[at]
                for tap, total in enumerate(totals):
                    value = reader.read(row, geometry.input_x(x, j + tap), at)
                    total.set(fma(value, factor, total))
            for tap, total in enumerate(totals):
                with when(j + tap < across.taps):
                    (own + (i * across.taps + j + tap) * channels)[at] += total

    for part in loop(*team.share(parts)):
        own = sums + part * size
        for at in vectors(0, size):
            own[at] = zeros(at.lanes)
        for image, y, start, stop in out_grid.own_segments(Team(part, parts), images):
            grads = grad + out_grid.offset(image, y, 0)
            for at in vectors(0, channels, joined=STEP_VECTORS):
                for i, row in _rows_read(input, geometry, image, y):
                    add_row(own, grads, row, i, (start, stop), at)


def _split(out: Tensor, windows: Windows) -> Split:
    return split_for(out.numel() * (windows[0].taps * windows[1].taps + 8) * ELEMENT_WORK // 16)


def reduce_windows(input: Tensor, weights: Tensor | None, windows: Windows, result: Result) -> None:
    """Plans the weighted sum of each window, or its maximum if there are no weights."""
    out = result.out
    _depthwise_kernel(
        _split(out, windows),
        input,
        weights,
        result.tensors,
        Geometry.of(input, out, windows),
        len(out),
        out.shape[3],
        epilogue=result.epilogue,
    )


def suits(filters: Tensor) -> bool:
    """Says whether the filters have several groups, each of one channel and one output."""
    groups, outputs, _, _, channels = filters.shape
    return groups > 1 and outputs == channels == 1


def correlate(work: Correlation) -> None:
    reduce_windows(work.input, contiguous(work.filters.movedim(0, 4)), work.windows, work.result)


def filters_gradient(work: FilterGradient) -> None:
    sums, grad, input, windows = work
    threads = _split(grad, windows).threads
    # Each part adds its segments one after another, and more parts keep the rounding errors small.
    count = threads * min(ceil_div(grad.shape[:3].numel(), threads << 14), 16)
    parts = empty((count, sums.numel()), torch.float32)
    geometry = Geometry.of(input, grad, windows)
    _depthwise_gradient_kernel(
        threads, grad, input, parts, geometry, len(grad), grad.shape[3], count
    )
    sum_rows_into(sums, parts)
