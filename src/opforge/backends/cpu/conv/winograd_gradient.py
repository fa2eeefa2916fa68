"""The gradient of 3 x 3 filters by F(4 x 4): 36 products of (outputs, tiles) by (tiles, channels).

Any of Winograd's methods mixes the terms of different taps here, and the sparse operands of real
networks leave some taps with no terms at all. So the default precision uses none of them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....jit import (
    Int,
    Pointer,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    kernel,
    loop,
    maximum,
    target,
    vectors,
    zeros,
)
from ....spec.convolution import Windows
from ..gemm.matrices import Extent, Matrix, Panels, panel_columns
from ..gemm.microkernels.table import select
from ..gemm.partitions import Partitioning, ProductShape, own_partitions, partitioned
from ..gemm.prefetching import Region
from ..tuning import LINE_FLOATS, even_block, padded, threads_for
from . import direct
from .gradient_launch import GradientBlocking, launch_gradient
from .grids import Grid
from .methods import F4, TAPS
from .screening import flag_unless_finite
from .transforms import Points, tiles_of, transform_images
from .winograd import affordable, count_tiles, gains, point_stride

_BLOCK = 128, 144, 64  # at most. Half as many outputs and channels lose a tenth (Zen 3)


class _Blocks(NamedTuple):
    outputs: Int
    channels: Int
    tiles: Int


class _Buffers:
    """One thread's scratch. A planner asks for the `size` alone."""

    def __init__(self, sizes: Any, start: Any = 0) -> None:
        outputs, channels, tiles = sizes
        self.blank, self.size = start, start + (outputs + channels)
        self.grads, self.inputs = self._points(tiles, outputs), self._points(tiles, channels)
        self.sums = self._points(outputs, channels)

    def _points(self, rows: Any, columns: Any) -> Points:
        row_stride = point_stride(columns)
        points = Points(self.size, point_stride(rows * row_stride), row_stride)
        self.size = self.size + F4.products * points.stride
        return points


@kernel
def _winograd_gradient_kernel(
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
    """`sums` is (depth_parts, outputs, taps, channels). Each part of the depth has some tiles."""
    lanes, tiles = target().lanes, tiles_of(out_grid, F4)
    own = _Buffers(block, scratch + team.index * scratch_stride)
    for at in vectors(0, block.outputs + block.channels):
        own.blank[at.whole] = zeros(lanes)

    def transform(images: Pointer, size: Value, points: Points, *run: Value) -> Value:
        """Returns where the channels begin. A sliver is transformed with those before it."""
        more, is_input = maximum(lanes - size, 0), points is own.inputs
        place = (*grid, *tiles, top, left) if is_input else (*out_grid, *tiles, 0, 0)
        buffers = images + -more, own.blank.view(images.dtype), points.start
        sizes = *place, *run, size + more, *points[1:]
        transform_images(*buffers, *sizes, method=F4, is_gradient=not is_input)
        return more

    for partition in own_partitions(team, partitioning, Extent(LINE_FLOATS, LINE_FLOATS, 1)):
        for output, height in blocks(*partition.rows, block.outputs):
            for channel, width in blocks(*partition.columns, block.channels):
                for first_tile, count in blocks(*partition.depth, block.tiles):
                    more_outputs = transform(grad + output, height, own.grads, first_tile, count)
                    more_channels = transform(input + channel, width, own.inputs, first_tile, count)
                    for point in loop(0, F4.products):
                        right, total = own.inputs.matrix(point), own.sums.matrix(point)
                        select(torch.float32).multiply(
                            own.grads.matrix(point).corner(0, more_outputs).transposed(),
                            Panels(right.start + more_channels, right.row_stride, panel_columns()),
                            total.unless(first_tile == partition.depth[0], Matrix(own.blank, 0)),
                            total,
                            Extent(height, width, count),
                            Region(own.inputs.matrix(point + 1).start, 1, 4 * own.inputs.stride, 0),
                            is_column_major=True,
                        )
                check = Variable(zeros(lanes))
                for row in loop(0, height):
                    first = (partition.result_index * partitioning.shape.rows + output + row) * (
                        TAPS * TAPS
                    )
                    for at in vectors(0, width):
                        for i, j, value in own.sums.restored(F4, row, at, TAPS):
                            (sums + (first + i * TAPS + j) * partitioning.shape.columns + channel)[
                                at
                            ] = value
                            check += at.fill(value, 0.0)
                flag_unless_finite(failed, check)


def _split(threads: int, sizes: ProductShape) -> tuple[int, int, int]:
    def cost(*parts: int) -> float:
        """Transforming a tile takes as long as 5 rows or columns, and restoring as 5 tiles."""
        m, n = (padded(ceil_div(*pair)) for pair in zip(sizes[1:3], parts, strict=False))
        return F4.products * (ceil_div(sizes.depth, parts[2]) + 5) * (m * n + 5 * (m + n))

    return partitioned(threads, sizes, cost).parts


def filters_gradient(sums: Tensor, grad: Tensor, input: Tensor, windows: Windows) -> None:
    """As the direct one, for filters that Winograd's method `suits`."""
    wide = torch.float32
    _winograd_gradient_kernel.build(wide, torch.int64, grad.dtype, input.dtype, wide)
    if not gains(F4, grad, sums):
        return direct.filters_gradient(sums, grad, input, windows)
    (outputs, channels), tiles = sums.shape[1::3], count_tiles(grad, F4)
    sizes = ProductShape(1, outputs, channels, tiles)
    threads = threads_for(F4.products * (tiles + 5) * outputs * channels)
    parts = _split(threads, sizes)
    own = [ceil_div(*pair) for pair in zip(sizes[1:], parts, strict=True)]
    limits = affordable(_BLOCK, threads)
    block = (
        even_block(padded(own[0]), limits[0], LINE_FLOATS),
        even_block(padded(own[1]), limits[1], LINE_FLOATS),
        even_block(own[2], limits[2], 1),
    )
    blocking = GradientBlocking(threads, sizes, parts, block, _Buffers(block).size)
    launch_gradient(_winograd_gradient_kernel, blocking, sums, grad, input, windows)
