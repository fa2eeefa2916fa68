"""Windows over each channel by itself: depthwise convolution, and pooling. Memory bounds them."""

import itertools
import math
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
    Team,
    Value,
    Variable,
    blocks,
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
from ..gemm.sinks import Result, Sink
from ..generated.arithmetic import larger
from ..rows.sums import sum_rows_into
from ..tuning import ELEMENT_WORK, STEP_VECTORS, threads_for
from .grids import Correlation, Grid, Slide, geometry_of, is_within

_PIXELS = 4  # that share each load of the weights
_AHEAD = 2 * _PIXELS  # by which memory is fetched
_TAPS = 3  # that share each load of the gradient


class _Row:
    """One row of an image. Outside it, every channel has the value `outside`."""

    def __init__(self, like: Pointer, grid: Grid, outside: float) -> None:
        lanes = STEP_VECTORS * target().lanes
        self._grid, self._padding = grid, on_stack(lanes // 2, CACHE_LINE).view(like.dtype)
        self._padding[Span(0, lanes)] = constant(outside, FLOAT32)

    def read(self, start: Pointer, x: Value, at: Span) -> Value:
        pixel = start + at.offset + x * self._grid.column_stride
        source = self._padding.unless(is_within(x, self._grid.width), pixel)
        return source[Span(0, at.lanes, at.count)]


@kernel
def _depthwise_kernel(
    team: Team,
    input: Pointer,
    weights: Pointer | None,
    bias: Pointer | None,
    residual: Pointer | None,
    out: Pointer,
    grid: Grid,
    out_grid: Grid,
    down: Slide,
    across: Slide,
    images: Int,
    channels: Int,
    *,
    epilogue: Epilogue,
) -> None:
    """`weights` are (taps, channels). Without them, each output is the largest in its window."""
    sink, zero = Sink(bias, residual, out, channels, epilogue), constant(0, INT64)
    row, step = _Row(input, grid, 0.0 if weights else -math.inf), across.stride * grid.column_stride

    def add_row(
        totals: list[Variable], line: Pointer, i: Value, xs: list[Value], at: Span, is_inner: bool
    ) -> None:
        place, tap = (
            Variable(across.reads(xs[0]) * grid.column_stride),
            Variable(i * across.taps * channels),
        )
        for j in loop(0, across.taps):
            weight = (weights + tap)[at] if weights else None
            for pixel, (x, total) in enumerate(zip(xs, totals, strict=True)):
                inner = line + place + pixel * step
                value = inner[at] if is_inner else row.read(line, across.reads(x, j), at)
                total.set(larger(total, value) if weight is None else fma(value, weight, total))
            place += across.dilation * grid.column_stride
            tap += channels

    for image, y, start, stop in out_grid.own_segments(team, images):
        for x in loop(start, stop, _PIXELS):
            # A pixel past the end has the last one's place, and that is stored after it.
            xs = [minimum(x + pixel, stop - 1) for pixel in range(_PIXELS)]
            places = [out_grid.offset(image, y, each) for each in xs]
            ends = itertools.product((x, x + _PIXELS - 1), (zero, across.taps - 1))
            reads_no_padding = reduce(
                and_, [is_within(across.reads(*it), grid.width) for it in ends]
            )
            # Earlier pixels have read all but the lowest row.
            lowest = maximum(down.reads(y), down.reads(y, down.taps - 1))
            next_input = input + grid.offset(image, lowest, across.reads(x + _AHEAD))
            next_out = out + out_grid.offset(image, y, x + _AHEAD)
            for at in vectors(0, channels, joined=STEP_VECTORS):
                for pixel in range(_PIXELS):
                    (next_input + pixel * step + at.offset).prefetch()
                    (next_out + pixel * out_grid.column_stride + at.offset).prefetch(write=True)
                first = sink.first_sums(zero, at) if weights else zeros(at.lanes) - math.inf
                totals = [Variable(first) for _ in xs]
                for is_inner in either(reads_no_padding):
                    for i in loop(0, down.taps):
                        with when(is_within(down.reads(y, i), grid.height)):
                            line = input + grid.offset(image, down.reads(y, i), 0)
                            add_row(totals, line, i, xs, at, is_inner)
                for place, total in reversed([*zip(places, totals, strict=True)]):
                    sink.put(total.get(), place, zero, at)


@kernel
def _depthwise_gradient_kernel(
    team: Team,
    grad: Pointer,
    input: Pointer,
    sums: Pointer,
    grid: Grid,
    out_grid: Grid,
    down: Slide,
    across: Slide,
    images: Int,
    channels: Int,
    parts: Int,
) -> None:
    """`sums` is (parts, taps, channels), and each part covers some rows of the gradient."""
    row, size = _Row(input, grid, 0.0), down.taps * across.taps * channels
    for part in loop(*team.share(parts)):
        own = sums + part * size
        for at in vectors(0, size):
            own[at] = zeros(at.lanes)
        for image, y, start, stop in out_grid.own_segments(Team(part, parts), images):
            grads = grad + out_grid.offset(image, y, 0)
            for at in vectors(0, channels, joined=STEP_VECTORS):
                for i in loop(0, down.taps):
                    with when(is_within(down.reads(y, i), grid.height)):
                        line = input + grid.offset(image, down.reads(y, i), 0)
                        for j, count in blocks(0, across.taps, _TAPS):
                            totals = [Variable(zeros(at.lanes)) for _ in range(_TAPS)]
                            for x in loop(start, stop):
                                factor = (grads + x * out_grid.column_stride)[at]
                                for tap, total in enumerate(totals):
                                    total.set(
                                        fma(
                                            row.read(line, across.reads(x, j + tap), at),
                                            factor,
                                            total,
                                        )
                                    )
                            for tap, total in enumerate(totals):
                                with when(count > tap):
                                    (own + (i * across.taps + j + tap) * channels)[at] += total


def _threads(out: Tensor, windows: Windows) -> int:
    return threads_for(out.numel() * (windows[0].taps * windows[1].taps + 8) * ELEMENT_WORK // 16)


def slide(input: Tensor, weights: Tensor | None, windows: Windows, result: Result) -> None:
    out = result.out
    _depthwise_kernel(
        *(_threads(out, windows), input, weights, *result[:3]),
        *(*geometry_of(input, out, windows), len(out), out.shape[3]),
        epilogue=result.epilogue,
    )


def suits(filters: Tensor) -> bool:
    return filters.shape[1] == filters.shape[4] == 1 < len(filters)


def correlate(work: Correlation) -> None:
    slide(work.input, contiguous(work.filters.movedim(0, 4)), work.windows, work.result)


def filters_gradient(sums: Tensor, grad: Tensor, input: Tensor, windows: Windows) -> None:
    """As the direct one, but the groups are the adjacent axis of `sums`."""
    threads = _threads(grad, windows)
    # Each part adds its segments one after another, and more parts keep the rounding errors small.
    count = threads * min(ceil_div(grad.shape[:3].numel(), threads << 14), 16)
    parts = empty((count, sums.numel()), torch.float32)
    numbers = *geometry_of(input, grad, windows), len(grad), grad.shape[3], count
    _depthwise_gradient_kernel(threads, grad, input, parts, *numbers)
    sum_rows_into(sums, parts)
