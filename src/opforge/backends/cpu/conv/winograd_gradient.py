"""The gradient of 3 x 3 filters by F(4 x 4): 36 products of (outputs, tiles) by (tiles, channels).

Any of Winograd's methods mixes the terms of different taps here, and the sparse operands of real
networks leave some taps with no terms at all. So the default precision uses none of them.
"""

from typing import Any, NamedTuple

import torch

from ....jit import Int, Split, Team, blocks, ceil_div, kernel, loop, maximum, target
from ..arena import Arena, clear, odd_lines
from ..gemm.matrices import Extent, Matrix, Panels
from ..gemm.microkernels.table import select
from ..gemm.partitions import Partitioning, ProductShape, partitioned
from ..gemm.prefetching import Region
from ..tuning import affordable, even_block, padded, split_for
from . import direct
from .gradient_launch import GradientLaunch, block_side, build_gradient, plan_gradient
from .methods import F4, TAPS
from .problems import FilterGradient
from .transforms import PaddedImages, Points, transform_images
from .winograd import beats_direct, count_tiles

# These limit a block. Half as many outputs and channels lose a tenth (Zen 3).
_MOST_OUTPUTS = 128
_MOST_CHANNELS = 144
_MOST_TILES = 64


class _WinogradGradientSizes(NamedTuple):
    outputs: Int
    channels: Int
    tiles: Int


class _WinogradGradientWorkspace:
    """One thread's buffers. A planner asks for the `size` alone."""

    def __init__(self, sizes: _WinogradGradientSizes, start: Any = 0) -> None:
        outputs, channels, tiles = sizes
        arena = Arena(start)
        self.blank = arena.take(outputs + channels)  # zeros, for the padding and the first sums
        self.grads = Points.take(arena, F4, tiles, odd_lines(outputs))
        self.inputs = Points.take(arena, F4, tiles, odd_lines(channels))
        self.sums = Points.take(arena, F4, outputs, odd_lines(channels))
        self.size = arena.size


@kernel
def _winograd_gradient_kernel(
    team: Team, launch: GradientLaunch, sizes: _WinogradGradientSizes
) -> None:
    """Computes the sums over each part of the depth, which is a range of tiles."""
    out_grid = launch.geometry.out_grid
    tiles = out_grid.in_tiles(F4.side, F4.side)
    own = _WinogradGradientWorkspace(sizes, launch.scratch.of_thread(team.thread))
    grads = PaddedImages(launch.grad, own.blank.view(launch.grad.dtype), out_grid)
    inputs = PaddedImages.of(launch.input, own.blank, launch.geometry)
    clear(own.blank, sizes.outputs + sizes.channels)

    for block in launch.own_blocks(team, sizes.outputs, sizes.channels):
        # A block that is narrower than a vector is transformed with some channels before it.
        extra_outputs = maximum(target().lanes - block.outputs, 0)
        extra_channels = maximum(target().lanes - block.channels, 0)
        for tile, count in blocks(*block.depth, sizes.tiles):
            source = grads.from_channel(block.first_output - extra_outputs)
            width = block.outputs + extra_outputs
            transform_images(
                source, own.grads, tiles, tile, count, width, method=F4, is_gradient=True
            )
            source = inputs.from_channel(block.first_channel - extra_channels)
            width = block.channels + extra_channels
            transform_images(source, own.inputs, tiles, tile, count, width, method=F4)
            for point in loop(0, F4.products):
                sums = own.sums.matrix(point)
                select(torch.float32).multiply(
                    own.grads.matrix(point).corner(0, extra_outputs).transposed(),
                    Panels.in_place(own.inputs.matrix(point).corner(0, extra_channels)),
                    sums.unless(tile == block.depth[0], Matrix(own.blank, 0)),
                    sums,
                    Extent(block.outputs, block.channels, count),
                    Region.of_floats(own.inputs.matrix(point + 1).start, own.inputs.stride),
                    is_column_major=True,
                )
        launch.store(block, lambda row, at: own.sums.restored(F4, row, at, TAPS))


def _partition(split: Split, shape: ProductShape) -> Partitioning:
    def time(output_parts: int, channel_parts: int, tile_parts: int) -> float:
        # Transforming a tile takes as long as 5 rows or columns, and restoring as 5 tiles.
        m = padded(ceil_div(shape.rows, output_parts))
        n = padded(ceil_div(shape.columns, channel_parts))
        return F4.products * (ceil_div(shape.depth, tile_parts) + 5) * (m * n + 5 * (m + n))

    return partitioned(split, shape, time)


def filters_gradient(work: FilterGradient) -> None:
    """Plans the gradient of filters that `winograd.suits`, by F(4 x 4) if that is faster."""
    build_gradient(_winograd_gradient_kernel, work)
    outputs, channels = work.grad.shape[3], work.input.shape[3]
    if not beats_direct(F4, work.grad, channels):
        return direct.filters_gradient(work)
    tiles = count_tiles(work.grad, F4)
    split = split_for(F4.products * (tiles + 5) * outputs * channels)
    threads = split.threads
    partitioning = _partition(split, ProductShape(1, outputs, channels, tiles))
    largest = partitioning.largest
    sizes = _WinogradGradientSizes(
        block_side(largest.rows, _MOST_OUTPUTS, threads),
        block_side(largest.columns, _MOST_CHANNELS, threads),
        even_block(largest.depth, affordable(_MOST_TILES, threads), 1),
    )
    words = _WinogradGradientWorkspace(sizes).size
    plan_gradient(_winograd_gradient_kernel, work, split, partitioning, sizes, words)
