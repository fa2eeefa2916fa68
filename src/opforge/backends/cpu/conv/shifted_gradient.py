"""The gradient of 3 x 3 filters as plain sums, with each pixel packed once and not once for a tap.

A *chunk* of an image and of its gradient are copied into rows of the same pitch. A tap then reads
the same input as every other tap, shifted by a constant. The input lies in a plane for each vector
of channels, so that three neighbouring pixels are one row of a panel, and the rows of taps are
three panels. The gradient is zero in the two spare columns of each row. Zero times infinity would
make a NaN there, so a sum that is not finite leaves the work to the direct product.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....jit import (
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    kernel,
    loop,
    minimum,
    target,
    vectors,
    zeros,
)
from ....spec.convolution import Windows
from ..gemm.matrices import Extent, Matrix, Panels
from ..gemm.microkernels.table import select
from ..gemm.partitions import Partitioning, ProductShape, own_partitions, partitioned
from ..gemm.prefetching import Region
from ..tuning import LINE_FLOATS, STEP_VECTORS, even_block, padded, threads_for
from . import direct
from .gradient_launch import GradientBlocking, launch_gradient
from .grids import Grid, is_within
from .methods import TAPS
from .screening import flag_unless_finite
from .winograd import affordable, point_stride

_SPARE = TAPS - 1  # rows and columns of a chunk's input, beyond those of its gradient
_BLOCK = 128, 128  # the most outputs and channels
_CHUNK_PIXELS, _CHUNK_COLUMNS = 256, 64  # at most, so that a plane stays in L1
_GATHERING_WORK = 80  # multiply-adds that the direct product spends on bringing in each term


class _Blocks(NamedTuple):
    outputs: Int
    channels: Int
    rows: Int
    columns: Int


class _Buffers:
    """One thread's scratch. A planner asks for the `size` alone."""

    def __init__(self, sizes: Any, start: Any = 0) -> None:
        outputs, channels, rows, columns = sizes
        self.pitch = columns + _SPARE
        self.blank = start
        self.blank_size = outputs + channels + TAPS * TAPS * LINE_FLOATS
        self.grads = Matrix(self.blank + self.blank_size, point_stride(outputs))
        self.planes = self.grads.row(rows * self.pitch)
        self.plane_pixels = (rows + _SPARE) * self.pitch | 1  # odd, to spread over the cache's sets
        self.sums = self.planes + self.plane_pixels * channels  # (vectors, outputs, taps, lanes)
        self.size = self.sums + outputs * channels * (TAPS * TAPS)


@kernel
def _shifted_gradient_kernel(
    team: Team,
    scratch: Pointer,
    failed: Pointer,
    grad: Pointer,
    input: Pointer,
    sums: Pointer,
    partitioning: Partitioning,
    block: _Blocks,
    scratch_stride: Int,
    grid: Grid,
    out_grid: Grid,
    top: Int,
    left: Int,
) -> None:
    """`sums` is (depth_parts, outputs, taps, channels). Each part of the depth has some chunks."""
    lanes, taps = target().lanes, TAPS * TAPS
    own = _Buffers(block, scratch + team.index * scratch_stride)
    chunks = out_grid._replace(
        height=ceil_div(out_grid.height, block.rows), width=ceil_div(out_grid.width, block.columns)
    )
    for at in vectors(0, own.blank_size):
        own.blank[at.whole] = zeros(lanes)

    def pack_grad(first: Pointer, x: Value, rows: Value, outputs: Value) -> None:
        columns = minimum(out_grid.width - x, block.columns)
        for i in loop(0, rows):
            for j in loop(0, own.pitch):
                pixel = first + out_grid.offset(0, i, x + j)
                source = own.blank.view(grad.dtype).unless(j < columns, pixel)
                for at in vectors(0, outputs, joined=STEP_VECTORS):
                    own.grads.row(i * own.pitch + j)[at.whole] = source[at]

    def pack_input(image: Pointer, y: Value, x: Value, rows: Value, channels: Value) -> None:
        for i in loop(0, rows + _SPARE):
            for j in loop(0, own.pitch):
                is_inside = is_within(y + i, grid.height) & is_within(x + j, grid.width)
                pixel = image + grid.offset(0, y + i, x + j)
                source = own.blank.view(input.dtype).unless(is_inside, pixel)
                packed = own.planes + (i * own.pitch + j) * lanes
                for at in vectors(0, channels):
                    packed[Span(at.offset * own.plane_pixels, lanes)] = source[at]

    def sums_of(channel: Any) -> Matrix:
        return Matrix(own.sums + block.outputs * channel * taps, taps * lanes)

    for partition in own_partitions(team, partitioning, Extent(LINE_FLOATS, LINE_FLOATS, 1)):
        for output, height in blocks(*partition.rows, block.outputs):
            for channel, width in blocks(*partition.columns, block.channels):
                count = partition.depth[1] - partition.depth[0]
                for step, image, chunk_y, chunk_x in chunks.walk(partition.depth[0], count):
                    y, x = chunk_y * block.rows, chunk_x * block.columns
                    rows = minimum(out_grid.height - y, block.rows)
                    pack_grad(grad + out_grid.offset(image, y, 0) + output, x, rows, height)
                    own_image = input + grid.offset(image, 0, 0) + channel
                    pack_input(own_image, y + top, x + left, rows, width)
                    for first in loop(0, width, lanes):
                        plane = own.planes + first * own.plane_pixels
                        next_plane = plane + lanes * own.plane_pixels
                        select(torch.float32).multiply(
                            own.grads.transposed(),
                            Panels(plane, lanes, own.pitch * lanes),
                            sums_of(first).unless(step == 0, Matrix(own.blank, 0)),
                            sums_of(first),
                            Extent(height, taps * lanes, rows * own.pitch - _SPARE),
                            Region(next_plane, 1, 4 * lanes * own.plane_pixels, 0),
                            is_column_major=True,
                        )
                check = Variable(zeros(lanes))
                for row in loop(0, height):
                    filter = (
                        partition.result_index * partitioning.shape.rows + output + row
                    ) * taps
                    for at in vectors(0, width):
                        for tap in range(taps):
                            value = sums_of(at.offset).row(row)[Span(tap * lanes, lanes)]
                            (sums + (filter + tap) * partitioning.shape.columns + channel)[at] = (
                                value
                            )
                            check += value
                flag_unless_finite(failed, check)


def _split(threads: int, sizes: ProductShape, chunk_pixels: int) -> tuple[int, int, int]:
    def cost(output_parts: int, channel_parts: int, chunk_parts: int) -> float:
        """Packing an element takes as long as 16 multiply-adds."""
        outputs = padded(ceil_div(sizes.rows, output_parts))
        channels = padded(ceil_div(sizes.columns, channel_parts))
        for_a_pixel = TAPS * TAPS * outputs * channels + 16 * (outputs + channels)
        return ceil_div(sizes.depth, chunk_parts) * chunk_pixels * for_a_pixel

    return partitioned(threads, sizes, cost).parts


def filters_gradient(sums: Tensor, grad: Tensor, input: Tensor, windows: Windows) -> None:
    """Plans what the direct one does, for 3 x 3 windows with a stride and a dilation of 1."""
    wide, taps = torch.float32, TAPS * TAPS
    _shifted_gradient_kernel.build(wide, torch.int64, grad.dtype, input.dtype, wide)
    images, height, width, outputs = grad.shape
    channels = input.shape[3]
    columns = even_block(width, _CHUNK_COLUMNS, 1)
    rows = even_block(height, _CHUNK_PIXELS // (columns + _SPARE), 1)
    if _SPARE / columns > _GATHERING_WORK / outputs:
        return direct.filters_gradient(sums, grad, input, windows)

    chunks = images * ceil_div(height, rows) * ceil_div(width, columns)
    threads = threads_for(grad.numel() * taps * channels)
    sizes = ProductShape(1, outputs, channels, chunks)
    parts = _split(threads, sizes, rows * columns)
    most_outputs, most_channels = affordable(_BLOCK, threads)
    block = (
        even_block(padded(ceil_div(outputs, parts[0])), most_outputs, LINE_FLOATS),
        even_block(padded(ceil_div(channels, parts[1])), most_channels, LINE_FLOATS),
        rows,
        columns,
    )
    blocking = GradientBlocking(threads, sizes, parts, block, padded(_Buffers(block).size))
    launch_gradient(_shifted_gradient_kernel, blocking, sums, grad, input, windows)
