"""The gradient of 3 x 3 filters as plain sums, with each pixel packed once and not once for a tap.

A rectangular *section* of an image and of its gradient are copied into rows of the same pitch. A
tap then reads the same input as every other tap, shifted by a constant. The input lies in a plane
for each vector of channels, so that three neighbouring pixels are one row of a panel, and the rows
of taps are three panels. The gradient is zero in the two spare columns of each row. Zero times
infinity would make a NaN there, so a sum that is not finite leaves the work to the direct product.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ....jit import (
    Int,
    Operand,
    Pointer,
    Span,
    Split,
    Team,
    Value,
    ceil_div,
    kernel,
    loop,
    minimum,
    target,
    vectors,
)
from ..arena import Arena, clear, odd_lines
from ..gemm.matrices import Extent, Matrix, Panels
from ..gemm.microkernels.table import select
from ..gemm.partitions import Partitioning, ProductShape, partitioned
from ..gemm.prefetching import Region
from ..tuning import LINE_FLOATS, STEP_VECTORS, even_block, padded, split_for
from . import direct
from .gradient_launch import GradientLaunch, block_side, build_gradient, plan_gradient
from .methods import TAPS
from .problems import FilterGradient

_SPARE = TAPS - 1  # rows and columns of a section's input, beyond those of its gradient
_MOST_BLOCK_SIDE = 128  # outputs or channels
# These limit a section, so that a plane stays in L1.
_MOST_SECTION_PIXELS = 256
_MOST_SECTION_COLUMNS = 64
_GATHERING_WORK = 80  # multiply-adds that the direct product spends on bringing in each term


class _ShiftedSizes(NamedTuple):
    """The outputs and channels of a block, and the rows and columns of a section."""

    outputs: Int
    channels: Int
    rows: Int
    columns: Int


class _ShiftedWorkspace:
    """One thread's buffers. A planner asks for the `size` alone."""

    def __init__(self, sizes: _ShiftedSizes, start: Any = 0) -> None:
        outputs, channels, rows, columns = sizes
        arena = Arena(start)
        self.pitch = columns + _SPARE
        self.blank_size = outputs + channels + TAPS * TAPS * LINE_FLOATS
        self.blank = arena.take(self.blank_size)  # zeros, for the padding and the first sums
        grad_stride = odd_lines(outputs)
        self.grads = Matrix(arena.take(rows * self.pitch * grad_stride), grad_stride)
        self.plane_pixels = (rows + _SPARE) * self.pitch | 1  # odd, to spread over the cache's sets
        self.planes = arena.take(self.plane_pixels * channels)
        self.sums = arena.take(outputs * channels * (TAPS * TAPS))  # (planes, outputs, taps, lanes)
        self.size = arena.size


@kernel
def _shifted_gradient_kernel(team: Team, launch: GradientLaunch, sizes: _ShiftedSizes) -> None:
    """Computes the sums over each part of the depth, which is a range of sections."""
    lanes = target().lanes
    taps = TAPS * TAPS
    grid, out_grid, _, _ = launch.geometry
    top, left = launch.geometry.corner()
    sections = out_grid.in_tiles(sizes.rows, sizes.columns)
    own = _ShiftedWorkspace(sizes, launch.scratch.of_thread(team.thread))
    clear(own.blank, own.blank_size)

    def pack_grad(first_row: Pointer, x: Value, rows: Value, outputs: Value) -> None:
        columns = minimum(out_grid.width - x, sizes.columns)
        for i in loop(0, rows):
            for j in loop(0, own.pitch):
                pixel = first_row + out_grid.offset(0, i, x + j)
                source = own.blank.view(pixel.dtype).unless(j < columns, pixel)
                for at in vectors(0, outputs, joined=STEP_VECTORS):
                    own.grads.row(i * own.pitch + j)[at.whole] = source[at]

    def pack_input(image: Pointer, y: Value, x: Value, rows: Value, channels: Value) -> None:
        for i in loop(0, rows + _SPARE):
            for j in loop(0, own.pitch):
                is_inside = grid.contains(y + i, x + j)
                pixel = image + grid.offset(0, y + i, x + j)
                source = own.blank.view(pixel.dtype).unless(is_inside, pixel)
                packed = own.planes + (i * own.pitch + j) * lanes
                for at in vectors(0, channels):
                    packed[Span(at.offset * own.plane_pixels, lanes)] = source[at]

    def plane_sums(channel: Operand) -> Matrix:
        return Matrix(own.sums + sizes.outputs * channel * taps, taps * lanes)

    def tap_sums(row: Value, at: Span) -> Iterator[tuple[int, int, Value]]:
        for tap in range(taps):
            yield tap // TAPS, tap % TAPS, plane_sums(at.offset).row(row)[Span(tap * lanes, lanes)]

    for block in launch.own_blocks(team, sizes.outputs, sizes.channels):
        first, stop = block.depth
        for step, image, section_y, section_x in sections.walk(first, stop - first):
            y, x = section_y * sizes.rows, section_x * sizes.columns
            rows = minimum(out_grid.height - y, sizes.rows)
            grad = launch.grad + out_grid.offset(image, y, 0) + block.first_output
            pack_grad(grad, x, rows, block.outputs)
            input = launch.input + grid.offset(image, 0, 0) + block.first_channel
            pack_input(input, y + top, x + left, rows, block.channels)
            for channel in loop(0, block.channels, lanes):
                plane = own.planes + channel * own.plane_pixels
                plane_floats = lanes * own.plane_pixels
                sums = plane_sums(channel)
                select(torch.float32).multiply(
                    own.grads.transposed(),
                    Panels(plane, lanes, own.pitch * lanes),
                    sums.unless(step == 0, Matrix(own.blank, 0)),
                    sums,
                    Extent(block.outputs, taps * lanes, rows * own.pitch - _SPARE),
                    Region.of_floats(plane + plane_floats, plane_floats),
                    is_column_major=True,
                )
        launch.store(block, tap_sums)


def _partition(split: Split, shape: ProductShape, section_pixels: int) -> Partitioning:
    def time(output_parts: int, channel_parts: int, section_parts: int) -> float:
        # Packing an element takes as long as 16 multiply-adds.
        outputs = padded(ceil_div(shape.rows, output_parts))
        channels = padded(ceil_div(shape.columns, channel_parts))
        for_a_pixel = TAPS * TAPS * outputs * channels + 16 * (outputs + channels)
        return ceil_div(shape.depth, section_parts) * section_pixels * for_a_pixel

    return partitioned(split, shape, time)


def filters_gradient(work: FilterGradient) -> None:
    """Plans the gradient for 3 x 3 windows with a stride and a dilation of 1."""
    build_gradient(_shifted_gradient_kernel, work)
    images, height, width, outputs = work.grad.shape
    channels = work.input.shape[3]
    columns = even_block(width, _MOST_SECTION_COLUMNS, 1)
    rows = even_block(height, _MOST_SECTION_PIXELS // (columns + _SPARE), 1)
    if _SPARE / columns > _GATHERING_WORK / outputs:  # the spare columns cost more than they save
        return direct.filters_gradient(work)

    sections = images * ceil_div(height, rows) * ceil_div(width, columns)
    split = split_for(work.grad.numel() * TAPS * TAPS * channels)
    threads = split.threads
    partitioning = _partition(split, ProductShape(1, outputs, channels, sections), rows * columns)
    largest = partitioning.largest
    sizes = _ShiftedSizes(
        block_side(largest.rows, _MOST_BLOCK_SIDE, threads),
        block_side(largest.columns, _MOST_BLOCK_SIDE, threads),
        rows,
        columns,
    )
    words = _ShiftedWorkspace(sizes).size
    plan_gradient(_shifted_gradient_kernel, work, split, partitioning, sizes, words)
