"""A convolution whose weights are a quantised matrix of (taps * outputs, channels).

Each pixel is rounded once, as a row of a linear layer's input is, and then serves all its taps.
"""

from functools import partial

import torch
from torch import Tensor

from ....jit import (
    INT32,
    Int,
    Pointer,
    Team,
    blocks,
    ceil_div,
    kernel,
    maximum,
    minimum,
    target,
    vectors,
    where,
    zeros,
)
from ....jit.foreign import on_stack
from ....runtime.plans import Layout
from ....runtime.recording import empty, scratch, table
from ....spec.convolution import Convolution, Windows
from ....spec.epilogues import Epilogue
from ....spec.quantised import GROUP, PANEL_ROWS, Format
from ..gemm.matrices import Matrix
from ..gemm.sinks import Result, Sink
from ..gemm.splits import Boxes, Sizes, own_boxes
from ..quantised.inputs import round_rows, row_words, spare_floats
from ..quantised.linear import BLOCK_COLUMNS, multiply_quantised, split_rows
from ..quantised.tiles import multiply_taps
from ..quantised.weights import panel_of, quantised_rows
from ..tuning import ELEMENT_WORK, int8_tile, threads_for
from . import winograd
from .grids import Correlation, Grid, grid_of, is_pointwise, is_within
from .layouts import allocated, in_chunks

__all__ = ["quantised_convolution"]

_BLOCK_ROWS = 96


@kernel
def _round_pixels_kernel(
    team: Team,
    scratch: Pointer,
    input: Pointer,
    packed: Pointer,
    words: Pointer,
    grid: Grid,
    padded: Grid,
    top: Int,
    left: Int,
    images: Int,
    channels: Int,
) -> None:
    """`words` has the padding too, whose rounded form is all zeros."""
    spare = scratch + team.index * spare_floats(Format(0, channels, 8))
    for image, y, start, stop in padded.own_segments(team, images):
        low, row = minimum(maximum(start, left), stop), words + padded.offset(image, y, 0)
        end = where(is_within(y - top, grid.height), left + grid.width, 0)
        high = maximum(minimum(stop, end), low)
        for margin in (start, low), (high, stop):
            for at in vectors(*(each * padded.column_stride for each in margin)):
                row[at] = zeros(at.lanes, INT32)
        source, balance = (
            input + grid.offset(image, y - top, low - left),
            packed.view(torch.float32),
        )
        own = row + low * padded.column_stride
        round_rows(source, balance, spare, own, high - low, channels, grid.column_stride)


@kernel
def _taps_kernel(
    team: Team,
    scratch: Pointer,
    words: Pointer,
    taps: Pointer,
    packed: Pointer,
    bias: Pointer | None,
    residual: Pointer | None,
    out: Pointer,
    boxes: Boxes,
    corners: Grid,
    *,
    epilogue: Epilogue,
) -> None:
    """`corners` has the first word that each output pixel reads."""
    form, sink = Format(0, boxes.depth, 8), Sink(bias, residual, out, boxes.columns, epilogue)
    addend, starts = scratch + team.index * (1 + _BLOCK_ROWS) * BLOCK_COLUMNS, on_stack(_BLOCK_ROWS)
    sums = Matrix(addend + BLOCK_COLUMNS, BLOCK_COLUMNS)
    for box in own_boxes(team, boxes, int8_tile()[0], int8_tile()[1] * PANEL_ROWS):
        for row, height in blocks(*box.rows, _BLOCK_ROWS):
            for step, *place in corners.walk(row, height):
                starts[step] = corners.offset(*place)
            for column, width in blocks(*box.columns, BLOCK_COLUMNS):
                sink.start(addend, column, width)
                weights = panel_of(packed, form, column)
                sizes = height, ceil_div(width, PANEL_ROWS)
                multiply_taps(words, starts, taps, weights, form.depth, addend, sums, sizes)
                sink.finish(sums, row, column, height, width)


def _in_integers(
    input: Tensor, packed: Tensor, form: Format, windows: Windows, result: Result
) -> None:
    (images, height, width, outputs), (down, across) = result.out.shape, windows
    extents = [
        it.inputs(size) + 2 * it.padding for it, size in zip(windows, (height, width), strict=True)
    ]
    words = empty((images, *extents, row_words(form)), torch.int32)
    threads = threads_for(input.numel() * ELEMENT_WORK)
    tensors = scratch(threads * spare_floats(form)), input, packed, words
    grids = *grid_of(input), *extents, *words.stride()[:3], down.padding, across.padding
    _round_pixels_kernel(threads, *tensors, *grids, images, form.depth)
    image, row, column, _ = words.stride()
    taps = [down.taps * across.taps]
    for tap in range(taps[0]):
        i, j = divmod(tap, across.taps)
        shift = i * down.dilation * row + j * across.dilation * column
        taps += shift, tap * outputs // PANEL_ROWS * form.panel_bytes
    sizes = Sizes(1, images * height * width, outputs, form.depth)
    threads = threads_for((sizes.rows + 12) * form.rows * form.depth // 4)
    room = scratch(threads * (1 + _BLOCK_ROWS) * BLOCK_COLUMNS)
    corners = height, width, image, down.stride * row, across.stride * column
    arguments = words, table(taps), packed, *result[:3], *sizes, *split_rows(threads, sizes)
    _taps_kernel(threads, room, *arguments, *corners, epilogue=result.epilogue)


def _prefers_winograd(out: Tensor, channels: int) -> bool:
    """In the units of `winograd.cost`. Decoding takes 400, and scaling a group 16 terms' time."""
    speed = 3.0 if target().has_int16_dots or target().has("dotprod") else 1.9
    in_integers = 9 * out.shape[:3].numel() * (1 + 16 / min(channels, GROUP)) / speed
    method = winograd.fastest_method(out, out.shape[3], channels)
    return winograd.cost(method, out, out.shape[3], channels) + 400 < in_integers


def _convolve(packed: Tensor, how: Convolution, input: Tensor, result: Result) -> None:
    (down, across), out = how.windows, result.out
    form = Format(how.taps * out.shape[3], input.shape[3], 8)
    if is_pointwise(input, out, how.windows):
        return multiply_quantised(input, packed, form, 0, result)
    if how.taps == 1 and down.padding == across.padding == 0:
        windows = down._replace(stride=1), across._replace(stride=1)
        picked = input[:, :: down.stride, :: across.stride]
        return _in_integers(picked, packed, form, windows, result)
    shape = down.taps, across.taps, 1, out.shape[3], form.depth
    if how.is_winograd(*shape[3:]) and _prefers_winograd(out, form.depth):
        filters = (
            quantised_rows(packed, form, None, torch.float32).view(shape).movedim((2, 3), (0, 1))
        )
        return winograd.correlate(Correlation(input, filters, how.windows, result))
    _in_integers(input, packed, form, how.windows, result)


def quantised_convolution(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    how: Convolution,
    layout: Layout,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    result = Result(bias, residual, allocated(layout), epilogue)
    return in_chunks(partial(_convolve, packed, how), x, result, packed.nbytes)
