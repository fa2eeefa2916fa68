"""3 x 3 convolutions as a product of (tiles, channels) by (channels, outputs) at each point.

The direct product takes over where the method would be inaccurate, as `screening.py` explains. Once
the flag `failed` has given it the whole layer, these kernels stop early.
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
from ....runtime import internals
from ....runtime.recording import Reinterpreted, only_if, scratch
from ....spec.convolution import Convolution, Windows
from ....spec.epilogues import Epilogue
from ..copies import contiguous, zeroed
from ..gemm.matrices import Extent, Matrix, Panels, panel_columns
from ..gemm.microkernels.table import select
from ..gemm.partitions import Partitioning, ProductShape, own_partitions, partitioned
from ..gemm.prefetching import Region, bursts_for
from ..gemm.sinks import Result, Sink
from ..tuning import (
    ELEMENT_WORK,
    LINE_FLOATS,
    MOST_THREADS_IN_FULL_BLOCKS,
    STEP_VECTORS,
    even_block,
    padded,
    threads_for,
)
from . import direct
from .grids import Correlation, Grid, grid_of
from .methods import F2, F4, TAPS, Method
from .screening import build_windows_screen, flag_unless_finite, screen_windows
from .transforms import FilterLayout, Points, tiles_of, transform_filters, transform_images

# Filters are transformed beforehand for more tiles than this, if they then stay in L3.
_LEAST_SHARING_TILES, _MOST_SHARED_FLOATS = 64, 1 << 20
# The most tiles, outputs and channels in a block. Half or twice as many lose up to a tenth (Zen 3).
_SHARED_BLOCK = {F2: (48, 288, 256), F4: (32, 288, 256)}
_OWN_BLOCK = {F2: (128, 288, 128), F4: (64, 288, 128)}
# A transform of a tile or of a filter takes as long as this many multiply-adds.
_TRANSFORM_WORK = {F2: 80, F4: 200}


def point_stride(floats: Any) -> Any:
    """An odd number of lines, so that the points fall in different sets of the caches."""
    return padded(floats) | LINE_FLOATS


class _Blocks(NamedTuple):
    tiles: Int
    outputs: Int
    channels: Int
    bursts: Int


class _Buffers:
    """One thread's scratch. A planner asks for the `size` alone."""

    def __init__(self, method: Method, sizes: Any, start: Any = 0) -> None:
        tiles, outputs, channels, _ = sizes
        self._products = method.products
        self.blank = start
        self.addend = self.blank + padded(channels + outputs)
        self.staging = self.addend + outputs
        self.inputs = self._points(self.staging + method.side**2 * outputs, tiles, channels)
        self.sums = self._points(self.size, tiles, outputs)
        self.shared_size = self.size  # with filters that were transformed beforehand
        self.filters = self._points(self.size, channels, panel_columns(), is_strip=False)

    def _points(self, start: Any, rows: Any, columns: Any, is_strip: bool = True) -> Points:
        row_stride = point_stride(columns) if is_strip else columns
        points = Points(start, point_stride(rows * row_stride), row_stride)
        self.size = start + self._products * points.stride
        return points


def _shared_stride(channels: Any, outputs: Any) -> Any:
    return point_stride(ceil_div(outputs, panel_columns()) * channels * panel_columns())


@kernel
def _filters_kernel(
    team: Team,
    filters: Pointer,
    shared: Pointer,
    failed: Pointer,
    layout: FilterLayout,
    channels: Int,
    outputs: Int,
    *,
    method: Method,
) -> None:
    """`shared` is (points, panels, channels, `panel_columns()`)."""
    panel, parts = panel_columns(), channels // LINE_FLOATS
    for task in loop(*team.share(ceil_div(outputs, panel) * parts)):
        output, channel = task // parts * panel, task % parts * LINE_FLOATS
        count = where(task % parts == parts - 1, channels - channel, LINE_FLOATS)
        transform_filters(
            layout.moved(filters, output, channel),
            shared + output * channels + channel * panel,
            *(failed, *layout, count, minimum(outputs - output, panel)),
            _shared_stride(channels, outputs),
            method=method,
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
    *,
    method: Method,
) -> None:
    """Turns one row at each point into a row of whole vectors for each pixel of a tile."""
    lanes, side = target().lanes, method.side
    totals, no_row = [Variable(zeros(lanes)) for _ in range(side)], constant(0, INT64)
    for column in loop(0, width, lanes):
        at = Span(column, lanes)
        for i, j, value in Points(sums, stride, no_row).restored(method, no_row, at, side):
            (pixels + (i * side + j) * pixel_stride)[at] = value + addend[at]
            totals[i] += value
    flag_unless_finite(failed, combine_all(totals))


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
    partitioning: Partitioning,
    block: _Blocks,
    scratch_stride: Int,
    grid: Grid,
    out_grid: Grid,
    top: Int,
    left: Int,
    layout: FilterLayout,
    *,
    method: Method,
    epilogue: Epilogue,
) -> None:
    """A box is tiles by outputs. `shared`, if it exists, has the transformed filters.

    They are up to four times as large as the filters. So with few tiles it does not exist, and
    each panel is transformed into the cache as it is needed, while the next is fetched.
    """
    lanes, panel = target().lanes, panel_columns()
    side, tiles = method.side, tiles_of(out_grid, method)
    own, channels = (
        _Buffers(method, block, scratch + team.index * scratch_stride),
        partitioning.shape.depth,
    )
    sink = Sink(bias, residual, out, partitioning.shape.columns, epilogue)
    stride = where(
        shared.exists, _shared_stride(channels, partitioning.shape.columns), own.filters.stride
    )
    for at in vectors(0, block.channels + block.outputs):
        own.blank[at.whole] = zeros(lanes)

    def add_products(count: Value, first: Value, width: Value, k: Value, depth: Value) -> None:
        """For `count` tiles, `width` outputs from `first`, and `depth` channels from k."""
        right = own.filters.start.unless(shared.exists, shared + first * channels + k * panel)
        for output, columns in blocks(0, width, where(shared.exists, width, panel)):
            with when(~shared.exists):
                source = layout.moved(filters, first + output, k)
                transform_filters(
                    source, right, failed, *layout, depth, columns, stride, method=method
                )
            is_last = output + panel >= width
            following = first + where(is_last, 0, output + panel), k + where(is_last, depth, 0)
            next_panel = layout.region(layout.moved(filters, *following), depth)
            for point in loop(0, where(failed[0] == 0, method.products, 0)):
                next_point = Region(right + (point + 1) * stride, 1, 4 * depth * columns, 0)
                share = next_panel.part(point, point + 1, constant(method.products, INT64))
                sums = own.sums.matrix(point).corner(0, output)
                select(torch.float32).multiply(
                    own.inputs.matrix(point),
                    Panels(right + point * stride, panel, channels * panel),
                    sums.unless(k == 0, Matrix(own.blank, 0)),
                    sums,
                    Extent(count, columns, depth),
                    share.unless(shared.exists, next_point)._replace(bursts=block.bursts),
                )

    def store(row: Value, image: Value, y: Value, x: Value, first: Value, width: Value) -> None:
        sums, pixels = (
            own.sums.start + row * own.sums.row_stride,
            Matrix(own.staging, block.outputs),
        )
        sizes = own.sums.stride, width, block.outputs
        _restore_tile(sums, own.addend, pixels.start, failed, *sizes, method=method)
        for i in loop(0, minimum(out_grid.height - y, side)):
            for j in loop(0, minimum(out_grid.width - x, side)):
                offset = out_grid.offset(image, y + i, x + j)
                for at in vectors(0, width, joined=STEP_VECTORS):
                    sink.put(pixels.row(i * side + j)[at.whole], offset, first, at)

    for partition in own_partitions(team, partitioning, Extent(1, panel, 1)):
        for first, width in blocks(*partition.columns, block.outputs):
            sink.start(own.addend, first, width)
            for first_tile, count in blocks(*partition.rows, block.tiles):
                for k, depth in blocks(0, where(failed[0] == 0, channels, 0), block.channels):
                    transform_images(
                        *(input + k, own.blank.view(input.dtype), own.inputs.start),
                        *(*grid, *tiles, top, left, first_tile, count, depth, *own.inputs[1:]),
                        method=method,
                    )
                    add_products(count, first, width, k, depth)
                for row, image, y, x in tiles.walk(first_tile, where(failed[0] == 0, count, 0)):
                    store(row, image, y * side, x * side, first, width)


def count_tiles(images: Tensor, method: Method) -> int:
    count, height, width, _ = images.shape
    return count * ceil_div(height, method.side) * ceil_div(width, method.side)


def suits(windows: Windows, shape: Sequence[int]) -> bool:
    """Says whether Winograd's methods can serve these windows, with filters of this shape."""
    return Convolution(windows, shape[0]).is_winograd(shape[1], shape[4])


def allowed_methods() -> tuple[Method, ...]:
    """F(4 x 4) mixes the terms of different outputs, so it needs the user's precision setting."""
    return (F2, F4) if internals.allows_rounding(direct.OPERATION) else (F2,)


def cost(method: Method, out: Tensor, outputs: int, channels: int) -> float:
    """Returns the time in multiply-adds, for one vector of filters."""
    transform = _TRANSFORM_WORK[method]
    for_a_tile = method.products + transform / outputs + transform / channels
    return transform + count_tiles(out, method) * for_a_tile


def fastest_method(out: Tensor, outputs: int, channels: int) -> Method:
    return min(allowed_methods(), key=lambda method: cost(method, out, outputs, channels))


def gains(method: Method, out: Tensor, filters: Tensor) -> bool:
    """Says whether the method is faster than the direct product."""
    return cost(method, out, *filters.shape[1::3]) < TAPS * TAPS * (out.shape[:3].numel() + 8)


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


def _split(
    method: Method, threads: int, sizes: ProductShape, is_shared: bool
) -> tuple[int, int, int]:
    panels = ceil_div(sizes.columns, panel_columns())

    def cost(tile_parts: int, column_parts: int, _: int) -> float:
        """Transforming a tile takes as long as 6 columns, and a panel as 6 tiles."""
        m, n = ceil_div(sizes.rows, tile_parts), ceil_div(panels, column_parts) * panel_columns()
        transforms = 6 * m + (1 if is_shared else 6) * n
        return method.products * sizes.depth * (m * min(n, sizes.columns) + transforms)

    return partitioned(threads, sizes, cost).parts


def _build(method: Method, input: torch.dtype, filters: torch.dtype, result: Result) -> None:
    wide, flag = torch.float32, torch.int64
    build_windows_screen(input)
    _filters_kernel.build(filters, wide, flag, method=method)
    dtypes = wide, flag, input, filters, wide, *result.dtypes
    _winograd_kernel.build(*dtypes, method=method, epilogue=result.epilogue)


def _share_filters(method: Method, filters: Tensor, layout: Sequence[int], failed: Tensor) -> Any:
    """Transforms the filters for all threads and returns them, or None if they would leave L3."""
    outputs, channels = filters.shape[1::3]
    floats = method.products * _shared_stride(channels, outputs)
    if floats > _MOST_SHARED_FLOATS:
        return None
    threads, shared = threads_for(floats * ELEMENT_WORK), scratch(floats)
    _filters_kernel(threads, filters, shared, failed, *layout, channels, outputs, method=method)
    return shared


def _launch(method: Method, work: Correlation, corner: Sequence[int], failed: Tensor) -> None:
    input, _, windows, result = work
    filters, out = _readable(work.filters), result.out
    _, tiles, outputs, channels = sizes = ProductShape(
        1, count_tiles(out, method), *filters.shape[1::3]
    )
    layout = *filters.stride()[1:], windows[0].dilation < 0
    has_many_tiles = tiles > _LEAST_SHARING_TILES
    shared = _share_filters(method, filters, layout, failed) if has_many_tiles else None
    is_shared = shared is not None
    threads = threads_for(method.products * (tiles + 6) * outputs * channels)
    parts = _split(method, threads, sizes, is_shared)
    panel = panel_columns()
    own_outputs = ceil_div(ceil_div(outputs, panel), parts[1]) * panel
    limits = affordable((_SHARED_BLOCK if is_shared else _OWN_BLOCK)[method], threads)
    block_tiles = even_block(ceil_div(tiles, parts[0]), limits[0], select(torch.float32).mr)
    block = (
        block_tiles,
        even_block(own_outputs, limits[1], 2 * panel),
        whole_blocks(channels, limits[2]),
        bursts_for(block_tiles // select(torch.float32).mr, 4 if is_shared else 1),
    )
    buffers = _Buffers(method, block)
    stride = buffers.shared_size if is_shared else buffers.size
    operands = input, filters, Reinterpreted(shared, torch.float32)
    tensors = scratch(threads * stride), failed, *operands, *result[:3]
    numbers = *sizes, *parts, *block, stride, *grid_of(input), *grid_of(out), *corner, *layout
    _winograd_kernel(threads, *tensors, *numbers, method=method, epilogue=result.epilogue)


def correlate(work: Correlation) -> None:
    """Plans a correlation that Winograd's methods suit, by the fastest way that is allowed."""
    for method in allowed_methods():  # so that no later size has to wait for the compiler
        _build(method, work.input.dtype, work.filters.dtype, work.result)
    method = fastest_method(work.result.out, *work.filters.shape[1::3])
    if not gains(method, work.result.out, work.filters):
        return direct.correlate(work)
    failed = zeroed((1,), torch.int64)
    corner = [min(0, each.dilation) * (TAPS - 1) - each.padding for each in work.windows]
    listed = screen_windows(failed, work.input, work.result.out, corner) if method == F2 else None
    _launch(method, work, corner, failed)
    if listed:
        with only_if(listed.length):
            direct.correlate(work, listed)
    with only_if(failed):
        direct.correlate(work)
