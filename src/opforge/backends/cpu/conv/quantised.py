"""A convolution whose weights are a quantised matrix of (taps * outputs, channels).

Each pixel is rounded once, as a row of a linear layer's input is, and then serves all its taps.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ....jit import (
    INT32,
    Int,
    Pointer,
    Team,
    kernel,
    maximum,
    minimum,
    vectors,
    where,
    zeros,
)
from ....jit.foreign import on_stack
from ....runtime.plans import Layout
from ....runtime.recording import empty, table
from ....spec.convolution import Convolution, Windows
from ....spec.epilogues import Epilogue
from ....spec.quantised import GROUP, INT8_WEIGHTS, PANEL_ROWS, QuantisedForm
from ..arena import ThreadScratch
from ..gemm.matrices import Extent, Matrix, Position
from ..gemm.microkernels.int8 import Int8Strip
from ..gemm.microkernels.int8_inputs import round_rows, row_words, scratch_floats
from ..gemm.microkernels.record import Instruction, MicroKernel
from ..gemm.microkernels.table import for_weights
from ..gemm.partitions import Partitioning, ProductShape, own_partitions
from ..gemm.sinks import Result, Sink, SinkTensors
from ..gemm.sources import Source
from ..quantised.linear import multiply_quantised
from ..quantised.product import (
    QuantisedWeights,
    QuantisedWorkspace,
    granules,
    partition_quantised,
    quantised_split,
)
from ..quantised.rows import quantised_rows
from ..tuning import ELEMENT_WORK, split_for
from . import winograd
from .grids import Geometry, Grid, is_pointwise, is_within
from .layouts import allocated, in_chunks
from .problems import Correlation

__all__ = ["quantised_convolution"]

_STRIP_ROWS = 96


@kernel
def _round_pixels_kernel(
    team: Team,
    scratch: ThreadScratch,
    input: Pointer,
    packed: Pointer,
    words: Pointer,
    geometry: Geometry,
    images: Int,
    channels: Int,
    *,
    instruction: Instruction,
) -> None:
    """Packs each pixel into `words`, which is the geometry's output and has the padding too.

    A packed pixel of zeros is all zeros.
    """
    grid, padded, down, across = geometry
    top, left = down.padding, across.padding
    balance = packed.view(torch.float32)
    for image, y, start, stop in padded.own_segments(team, images):
        row = words + padded.offset(image, y, 0)
        end = where(is_within(y - top, grid.height), left + grid.width, 0)
        # Of this segment, the columns from `low` to `high` lie in the image.
        low = minimum(maximum(start, left), stop)
        high = maximum(minimum(stop, end), low)
        for first, last in (start, low), (high, stop):
            for at in vectors(first * padded.column_stride, last * padded.column_stride):
                row[at] = zeros(at.lanes, INT32)
        round_rows(
            Matrix(input + grid.offset(image, y - top, low - left), grid.column_stride),
            balance,
            scratch.of_thread(team.thread),
            row + low * padded.column_stride,
            high - low,
            channels,
            instruction=instruction,
        )


@dataclass(frozen=True, eq=False)
class _PackedPixels(Source):
    """The patches of packed pixels. `corners` has the first word that each output pixel reads."""

    words: Pointer
    taps: Pointer
    corners: Grid

    def read(self, at: Position, extent: Extent) -> Int8Strip:
        starts = on_stack(_STRIP_ROWS)
        for step, image, y, x in self.corners.walk(at.row, extent.rows):
            starts[step] = self.corners.offset(image, y, x)
        return Int8Strip(self.words, starts, self.taps)


@kernel
def _taps_kernel(
    team: Team,
    scratch: ThreadScratch,
    words: Pointer,
    taps: Pointer,
    corners: Grid,
    packed: Pointer,
    result: SinkTensors,
    partitioning: Partitioning,
    *,
    micro_kernel: MicroKernel,
    epilogue: Epilogue,
) -> None:
    """Multiplies the packed pixels by the quantised weights, summing over the taps.

    `taps` has their number, and then for each its offset in `words` and its offset in `packed`.
    """
    shape = partitioning.shape
    own = scratch.of_thread(team.thread)
    workspace = QuantisedWorkspace(
        micro_kernel, _STRIP_ROWS, shape.depth, own, packs_input=False, taps=taps[0]
    )
    driver = workspace.driver(
        _PackedPixels(words, taps, corners),
        QuantisedWeights.of(micro_kernel, packed, shape.depth),
        Sink(*result, shape.columns, epilogue),
    )
    for partition in own_partitions(team, partitioning, granules(micro_kernel)):
        driver.multiply(partition)


def _packed_pixels(input: Tensor, packed: Tensor, windows: Windows, out: Tensor) -> Tensor:
    """Returns the padded images as (images, height, width, packed row)."""
    images, channels = len(input), input.shape[3]
    down, across = windows
    height = down.inputs(out.shape[1]) + 2 * down.padding
    width = across.inputs(out.shape[2]) + 2 * across.padding
    words = empty((images, height, width, row_words(channels)), torch.int32)
    split = split_for(input.numel() * ELEMENT_WORK)
    _round_pixels_kernel(
        split,
        ThreadScratch.allocate(split.threads, scratch_floats(channels)),
        input,
        packed,
        words,
        Geometry.of(input, words, windows),
        images,
        channels,
        instruction=for_weights(INT8_WEIGHTS).instruction,
    )
    return words


def _in_int8(
    input: Tensor, packed: Tensor, form: QuantisedForm, windows: Windows, result: Result
) -> None:
    images, height, width, outputs = result.out.shape
    down, across = windows
    words = _packed_pixels(input, packed, windows, result.out)
    image_stride, row_stride, column_stride, _ = words.stride()
    count = down.taps * across.taps
    taps = [count]
    for tap in range(count):
        i, j = divmod(tap, across.taps)
        shift = i * down.dilation * row_stride + j * across.dilation * column_stride
        taps += shift, tap * outputs // PANEL_ROWS * form.panel_bytes

    micro_kernel = for_weights(INT8_WEIGHTS)
    shape = ProductShape(1, images * height * width, outputs, form.depth)
    split = quantised_split(shape.rows, form.rows * form.depth)
    partitioning = partition_quantised(split, shape, micro_kernel)
    split = split.within(partitioning.total)
    workspace = QuantisedWorkspace(
        micro_kernel, _STRIP_ROWS, form.depth, packs_input=False, taps=count
    )
    _taps_kernel(
        split,
        ThreadScratch.allocate(split.threads, workspace.size),
        words,
        table(taps),
        Grid(height, width, image_stride, down.stride * row_stride, across.stride * column_stride),
        packed,
        result.tensors,
        partitioning,
        micro_kernel=micro_kernel,
        epilogue=result.epilogue,
    )


def _prefers_winograd(out: Tensor, channels: int) -> bool:
    """Says whether it is faster to decode the weights and use Winograd's method in float32.

    In the units of `winograd.cost`, decoding takes 400. Scaling a group takes as long as 16 terms.
    """
    speed = 3.0 if for_weights(INT8_WEIGHTS).instruction.is_native else 1.9
    in_int8 = 9 * out.shape[:3].numel() * (1 + 16 / min(channels, GROUP)) / speed
    method = winograd.fastest_method(out, channels)
    return winograd.cost(method, out, channels) + 400 < in_int8


def _convolve(packed: Tensor, how: Convolution, input: Tensor, result: Result) -> None:
    down, across = how.windows
    out = result.out
    form = QuantisedForm(how.taps * out.shape[3], input.shape[3], INT8_WEIGHTS)
    if is_pointwise(input, out, how.windows):
        return multiply_quantised(input, packed, form, 0, result)
    if how.taps == 1 and down.padding == across.padding == 0:
        windows = down._replace(stride=1), across._replace(stride=1)
        picked = input[:, :: down.stride, :: across.stride]
        return _in_int8(picked, packed, form, windows, result)
    outputs, channels = out.shape[3], input.shape[3]
    if how.is_winograd(outputs, channels) and _prefers_winograd(out, channels):
        decoded = quantised_rows(packed, form, None, torch.float32)
        filters = decoded.view(down.taps, across.taps, 1, outputs, channels).movedim((2, 3), (0, 1))
        return winograd.correlate(Correlation(input, filters, how.windows, result))
    _in_int8(input, packed, form, how.windows, result)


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
