"""3 x 3 convolutions as 36 products of (tiles, channels) by (channels, outputs).

A tile mixes its pixels, so it would spread NaN and infinity beyond the windows that hold them. A
kernel that meets one therefore sets a flag, and the direct product then does the work again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....jit import (
    INT64,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    combine_all,
    constant,
    fold,
    kernel,
    loop,
    minimum,
    routine,
    target,
    vectors,
    when,
    where,
    zeros,
)
from ....runtime.recording import View, only_if, scratch
from ....spec.convolution import Convolution, Windows
from ....spec.epilogues import Epilogue
from ..copies import contiguous, zeroed
from ..gemm.matrices import Matrix, Panels
from ..gemm.sinks import Sink
from ..gemm.splits import Boxes, Sizes, own_boxes, split
from ..gemm.tiles import Region, bursts_for, multiply
from ..tuning import (
    ELEMENT_WORK,
    LINE_FLOATS,
    MOST_THREADS_IN_FULL_BLOCKS,
    STEP_VECTORS,
    even_block,
    padded,
    panel_columns,
    threads_for,
    tile_rows,
)
from . import direct
from .grids import Correlation, Grid, grid_of
from .transforms import (
    POINTS,
    SIDE,
    TAPS,
    FilterLayout,
    Points,
    tiles_of,
    transform_filters,
    transform_images,
)

PRODUCTS = POINTS * POINTS

# Filters are transformed beforehand for more tiles than this, if they then stay in L3.
_LEAST_SHARING_TILES, _MOST_SHARED_FLOATS = 64, 1 << 20
# The most tiles, outputs and channels in a block. Half or twice as many lose up to a tenth (Zen 3).
_SHARED_BLOCK, _OWN_BLOCK = (32, 288, 256), (64, 288, 128)


def point_stride(floats: Any) -> Any:
    """An odd number of lines, so that the points fall in different sets of the caches."""
    return padded(floats) | LINE_FLOATS


def report_unless_finite(failed: Pointer, total: Value) -> None:
    with when(fold(total - total) != 0.0):
        failed[0] = constant(1, INT64)


class _Blocks(NamedTuple):
    tiles: Int
    outputs: Int
    channels: Int
    bursts: Int


class _Buffers:
    """One thread's scratch. A planner asks for the `size` alone."""

    def __init__(self, sizes: Any, start: Any = 0) -> None:
        tiles, outputs, channels, _ = sizes
        self.blank = start
        self.addend = self.blank + padded(channels + outputs)
        self.staging = self.addend + outputs
        self.inputs = self._points(self.staging + SIDE * SIDE * outputs, tiles, channels)
        self.sums = self._points(self.size, tiles, outputs)
        self.shared_size = self.size  # with filters that were transformed beforehand
        self.filters = self._points(self.size, channels, panel_columns(), is_strip=False)

    def _points(self, start: Any, rows: Any, columns: Any, is_strip: bool = True) -> Points:
        row_stride = point_stride(columns) if is_strip else columns
        points = Points(start, point_stride(rows * row_stride), row_stride)
        self.size = start + PRODUCTS * points.stride
        return points


def _shared_stride(channels: Any, outputs: Any) -> Any:
    return point_stride(ceil_div(outputs, panel_columns()) * channels * panel_columns())


@kernel
def _filters_kernel(
    team: Team, filters: Pointer, shared: Pointer, layout: FilterLayout, channels: Int, outputs: Int
) -> None:
    """`shared` is (points, panels, channels, `panel_columns()`)."""
    panel, parts = panel_columns(), ceil_div(channels, LINE_FLOATS)
    for task in loop(*team.share(ceil_div(outputs, panel) * parts)):
        output, channel = task // parts * panel, task % parts * LINE_FLOATS
        transform_filters(
            layout.moved(filters, output, channel),
            shared + output * channels + channel * panel,
            *(*layout, minimum(channels - channel, LINE_FLOATS), minimum(outputs - output, panel)),
            _shared_stride(channels, outputs),
        )


@routine
def _restore_tile(
    sums: Pointer,
    addend: Pointer,
    pixels: Pointer,
    failed: Pointer,
    stride: Int,
    width: Int,
    pixel_stride: Int,
) -> None:
    """From one row at each point to 4 x 4 rows of whole vectors."""
    lanes = target().lanes
    totals, no_row = [Variable(zeros(lanes)) for _ in range(SIDE)], constant(0, INT64)
    for column in loop(0, width, lanes):
        at = Span(column, lanes)
        for i, j, value in Points(sums, stride, no_row).restored(no_row, at, SIDE):
            (pixels + (i * SIDE + j) * pixel_stride)[at] = value + addend[at]
            totals[i] += value
    report_unless_finite(failed, combine_all(totals))


@kernel
def _winograd_kernel(
    team: Team,
    scratch: Pointer,
    failed: Pointer,
    input: Pointer,
    filters: Pointer,
    shared: Pointer,
    bias: Pointer | None,
    residual: Pointer | None,
    out: Pointer,
    boxes: Boxes,
    block: _Blocks,
    scratch_stride: Int,
    grid: Grid,
    out_grid: Grid,
    top: Int,
    left: Int,
    layout: FilterLayout,
    *,
    epilogue: Epilogue,
) -> None:
    """A box is tiles by outputs. `shared`, if it exists, has the transformed filters.

    They are four times as large as the filters. So with few tiles it does not exist, and each
    panel is transformed into the cache as it is needed, while the next is fetched.
    """
    lanes, panel, tiles = target().lanes, panel_columns(), tiles_of(out_grid)
    own, channels = _Buffers(block, scratch + team.index * scratch_stride), boxes.depth
    sink = Sink(bias, residual, out, boxes.columns, epilogue)
    stride = where(shared.exists, _shared_stride(channels, boxes.columns), own.filters.stride)
    for at in vectors(0, block.channels + block.outputs):
        own.blank[at.whole] = zeros(lanes)

    def add_products(count: Value, first: Value, width: Value, k: Value, depth: Value) -> None:
        """For `count` tiles, `width` outputs from `first`, and `depth` channels from k."""
        right = own.filters.start.unless(shared.exists, shared + first * channels + k * panel)
        for output, columns in blocks(0, width, where(shared.exists, width, panel)):
            with when(~shared.exists):
                source = layout.moved(filters, first + output, k)
                transform_filters(source, right, *layout, depth, columns, stride)
            is_last = output + panel >= width
            following = first + where(is_last, 0, output + panel), k + where(is_last, depth, 0)
            next_panel = layout.region(layout.moved(filters, *following), depth)
            for point in loop(0, PRODUCTS):
                next_point = Region(right + (point + 1) * stride, 1, 4 * depth * columns, 0)
                share = next_panel.part(point, point + 1, constant(PRODUCTS, INT64))
                sums = own.sums.matrix(point).corner(0, output)
                multiply(
                    own.inputs.matrix(point),
                    Panels(right + point * stride, panel, channels * panel),
                    sums.unless(k == 0, Matrix(own.blank, 0)),
                    sums,
                    (count, ceil_div(columns, lanes), depth),
                    share.unless(shared.exists, next_point)._replace(bursts=block.bursts),
                )

    def store(row: Value, image: Value, y: Value, x: Value, first: Value, width: Value) -> None:
        sums, pixels = (
            own.sums.start + row * own.sums.row_stride,
            Matrix(own.staging, block.outputs),
        )
        _restore_tile(sums, own.addend, pixels.start, failed, own.sums.stride, width, block.outputs)
        for i in loop(0, minimum(out_grid.height - y, SIDE)):
            for j in loop(0, minimum(out_grid.width - x, SIDE)):
                offset = out_grid.offset(image, y + i, x + j)
                for at in vectors(0, width, joined=STEP_VECTORS):
                    sink.put(pixels.row(i * SIDE + j)[at.whole], offset, first, at)

    for box in own_boxes(team, boxes, 1, panel):
        for first, width in blocks(*box.columns, block.outputs):
            sink.start(own.addend, first, width)
            for first_tile, count in blocks(*box.rows, block.tiles):
                for k, depth in blocks(0, channels, block.channels):
                    transform_images(
                        *(input + k, own.blank.view(input.dtype), own.inputs.start),
                        *(*grid, *tiles, top, left, first_tile, count, depth, *own.inputs[1:]),
                        side=POINTS,
                    )
                    add_products(count, first, width, k, depth)
                for row, image, y, x in tiles.walk(first_tile, count):
                    store(row, image, y * SIDE, x * SIDE, first, width)


def count_tiles(images: Tensor) -> int:
    return len(images) * ceil_div(images.shape[1], SIDE) * ceil_div(images.shape[2], SIDE)


def suits(windows: Windows, shape: Sequence[int]) -> bool:
    """For filters of this shape."""
    return Convolution(windows, shape[0]).is_winograd(shape[1], shape[4])


def cost(out: Tensor, outputs: int, channels: int) -> float:
    """In multiply-adds, for one vector of filters. Each transform takes about 200."""
    return 200 + count_tiles(out) * (PRODUCTS + 200 / outputs + 200 / channels)


def gains(out: Tensor, filters: Tensor) -> bool:
    return cost(out, *filters.shape[1::3]) < TAPS * TAPS * (out.shape[:3].numel() + 8)


def affordable(limits: Sequence[int], threads: int) -> list[int]:
    """Full blocks take 4 MB of scratch, so many threads get a quarter of that."""
    return [each // (2 if threads > MOST_THREADS_IN_FULL_BLOCKS else 1) for each in limits]


def whole_blocks(total: int, limit: int) -> int:
    """A block size for channels, with which the last block too has a whole line of them."""
    size = even_block(total, limit, LINE_FLOATS)
    return size if not 0 < total % size < LINE_FLOATS else whole_blocks(total, limit + LINE_FLOATS)


def _readable(filters: Tensor) -> Tensor:
    output, row, column, channel = filters.stride()[1:]
    return filters if 1 in (output, channel) or (row, column) == (TAPS, 1) else contiguous(filters)


def _split(threads: int, sizes: Sizes, is_shared: bool) -> tuple[int, int, int]:
    panels = ceil_div(sizes.columns, panel_columns())

    def cost(tile_parts: int, column_parts: int, _: int) -> float:
        """Transforming a tile takes as long as 6 columns, and a panel as 6 tiles."""
        m, n = ceil_div(sizes.rows, tile_parts), ceil_div(panels, column_parts) * panel_columns()
        transforms = 6 * m + (1 if is_shared else 6) * n
        return PRODUCTS * sizes.depth * (m * min(n, sizes.columns) + transforms)

    return split(threads, sizes, cost)


def correlate(work: Correlation) -> None:
    """For one that it `suits`."""
    input, _, windows, result = work
    filters, out, wide = _readable(work.filters), result.out, torch.float32
    _filters_kernel.build(filters.dtype, wide)
    dtypes = wide, torch.int64, input.dtype, filters.dtype, wide, *result.dtypes
    _winograd_kernel.build(*dtypes, epilogue=result.epilogue)
    if not gains(out, filters):
        return direct.correlate(work)
    _, tiles, outputs, channels = sizes = Sizes(1, count_tiles(out), *filters.shape[1::3])
    threads, panel = threads_for(PRODUCTS * (tiles + 6) * outputs * channels), panel_columns()
    layout = *filters.stride()[1:], windows[0].dilation < 0
    shared_floats = PRODUCTS * _shared_stride(channels, outputs)
    is_shared = tiles > _LEAST_SHARING_TILES and shared_floats <= _MOST_SHARED_FLOATS
    shared = scratch(shared_floats) if is_shared else None
    if is_shared:
        workers = threads_for(shared_floats * ELEMENT_WORK)
        _filters_kernel(workers, filters, shared, *layout, channels, outputs)
    parts = _split(threads, sizes, is_shared)
    own_outputs = ceil_div(ceil_div(outputs, panel), parts[1]) * panel
    limits = affordable(_SHARED_BLOCK if is_shared else _OWN_BLOCK, threads)
    block_tiles = even_block(ceil_div(tiles, parts[0]), limits[0], tile_rows())
    block = (
        block_tiles,
        even_block(own_outputs, limits[1], 2 * panel),
        whole_blocks(channels, limits[2]),
        bursts_for(block_tiles, 4 if is_shared else 1),
    )
    buffers = _Buffers(block)
    stride = buffers.shared_size if is_shared else buffers.size
    corner = [min(0, each.dilation) * (TAPS - 1) - each.padding for each in windows]
    failed = zeroed((1,), torch.int64)
    tensors = scratch(threads * stride), failed, input, filters, View(shared, wide), *result[:3]
    numbers = *sizes, *parts, *block, stride, *grid_of(input), *grid_of(out), *corner, *layout
    _winograd_kernel(threads, *tensors, *numbers, epilogue=result.epilogue)
    with only_if(failed):
        direct.correlate(work)
