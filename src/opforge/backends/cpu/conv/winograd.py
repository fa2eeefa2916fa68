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
    Split,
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
from ..arena import Arena, ThreadScratch, clear, odd_lines
from ..copies import contiguous, zeroed
from ..gemm.matrices import Extent, Matrix, Panels, panel_columns, whole_panels
from ..gemm.microkernels.table import select
from ..gemm.partitions import Partitioning, ProductShape, own_partitions, partitioned
from ..gemm.prefetching import Region, bursts_for
from ..gemm.sinks import Sink, SinkTensors
from ..tuning import ELEMENT_WORK, LINE_FLOATS, STEP_VECTORS, affordable, even_block, split_for
from . import direct
from .grids import Geometry
from .methods import F2, F4, TAPS, Method
from .problems import Correlation
from .screening import (
    build_windows_screen,
    flag_unless_finite,
    screen_windows,
    unless_failed,
)
from .transforms import Filters, PaddedImages, Points, transform_filters, transform_images

_TILE_GRANULE = 4  # at which threads cut the tiles: fewer rows wait for the filters to arrive
# Filters are transformed beforehand for more tiles than this, if they then stay in L3.
_LEAST_SHARING_TILES = 64
_MOST_SHARED_FLOATS = 1 << 20
# The most tiles, outputs and channels in a block. Half or twice as many lose up to a tenth (Zen 3).
_SHARED_BLOCK = {F2: (48, 288, 256), F4: (32, 288, 256)}
_OWN_BLOCK = {F2: (128, 288, 128), F4: (64, 288, 128)}
# A transform of a tile or of a filter takes as long as this many multiply-adds.
_TRANSFORM_WORK = {F2: 80, F4: 200}


class _WinogradSizes(NamedTuple):
    """The sizes of a block, and the `bursts` of its prefetches."""

    tiles: Int
    outputs: Int
    channels: Int
    bursts: Int


class _WinogradWorkspace:
    """One thread's buffers. A planner asks for the sizes alone."""

    def __init__(self, method: Method, sizes: _WinogradSizes, start: Any = 0) -> None:
        tiles, outputs, channels, _ = sizes
        arena = Arena(start)
        self.blank = arena.take(channels + outputs)  # zeros, for the padding and the first sums
        self.bias_row = arena.take(outputs)
        self.tile_pixels = Matrix(arena.take(method.side**2 * outputs), outputs)
        self.inputs = Points.take(arena, method, tiles, odd_lines(channels))
        self.sums = Points.take(arena, method, tiles, odd_lines(outputs))
        self.size_without_filters = arena.size
        self.filters = Points.take(arena, method, channels, panel_columns())
        self.size = arena.size


def _shared_stride(channels: Any, outputs: Any) -> Any:
    """Returns the stride between the points of the filters that all threads share."""
    return odd_lines(whole_panels(outputs) * channels)


@kernel
def _filters_kernel(
    team: Team,
    filters: Filters,
    shared: Pointer,
    failed: Pointer,
    channels: Int,
    outputs: Int,
    *,
    method: Method,
) -> None:
    """Transforms the filters into `shared`, as (points, panels, channels, `panel_columns()`)."""
    panel = panel_columns()
    parts = channels // LINE_FLOATS  # the last of which also takes the remainder
    for task in loop(*team.share(ceil_div(outputs, panel) * parts)):
        output = task // parts * panel
        channel = task % parts * LINE_FLOATS
        transform_filters(
            filters.corner(output, channel),
            shared + output * channels + channel * panel,
            _shared_stride(channels, outputs),
            failed,
            where(task % parts == parts - 1, channels - channel, LINE_FLOATS),
            minimum(outputs - output, panel),
            method=method,
        )


@routine
def _restore_tile(
    sums: Pointer,
    point_stride: Int,
    bias_row: Pointer,
    pixels: Matrix,
    failed: Pointer,
    width: Int,
    *,
    method: Method,
) -> None:
    """Turns one row at each point into a row of whole vectors for each pixel of a tile."""
    lanes = target().lanes
    side = method.side
    zero = constant(0, INT64)
    totals = [Variable(zeros(lanes)) for _ in range(side)]
    for column in loop(0, width, lanes):
        at = Span(column, lanes)
        for i, j, value in Points(sums, point_stride, zero).restored(method, zero, at, side):
            pixels.row(i * side + j)[at] = value + bias_row[at]
            totals[i] += value
    flag_unless_finite(failed, combine_all(totals))


@kernel
def _winograd_kernel(
    team: Team,
    scratch: ThreadScratch,
    failed: Pointer,
    input: Pointer,
    geometry: Geometry,
    filters: Filters,
    shared: Pointer,
    result: SinkTensors,
    partitioning: Partitioning,
    sizes: _WinogradSizes,
    *,
    method: Method,
    epilogue: Epilogue,
) -> None:
    """Computes partitions of tiles by outputs. `shared`, if it exists, has the transformed filters.

    They are up to four times as large as the filters. So with few tiles it does not exist, and
    each panel is transformed into the cache as it is needed, while the next is fetched.
    """
    panel = panel_columns()
    side = method.side
    _, _, outputs, channels = partitioning.shape
    out_grid = geometry.out_grid
    tiles = out_grid.in_tiles(side, side)
    own = _WinogradWorkspace(method, sizes, scratch.of_thread(team.thread))
    images = PaddedImages.of(input, own.blank, geometry)
    sink = Sink(*result, outputs, epilogue)
    point_stride = where(shared.exists, _shared_stride(channels, outputs), own.filters.stride)
    clear(own.blank, sizes.channels + sizes.outputs)

    def add_products(extent: Extent, first: Value, k: Value) -> None:
        """Multiplies the transformed tiles by the filters from output `first` and channel k."""
        count, width, depth = extent
        right = own.filters.start.unless(shared.exists, shared + first * channels + k * panel)
        for output, columns in blocks(0, width, where(shared.exists, width, panel)):
            with when(~shared.exists):
                source = filters.corner(first + output, k)
                transform_filters(
                    source, right, point_stride, failed, depth, columns, method=method
                )
            is_last = output + panel >= width
            next_output = first + where(is_last, 0, output + panel)
            next_panel = filters.corner(next_output, k + where(is_last, depth, 0)).region(depth)
            for point in loop(0, unless_failed(failed, method.products)):
                next_point = Region.of_floats(right + (point + 1) * point_stride, depth * columns)
                share = next_panel.part(point, point + 1, constant(method.products, INT64))
                sums = own.sums.matrix(point).corner(0, output)
                select(torch.float32).multiply(
                    own.inputs.matrix(point),
                    Panels(right + point * point_stride, panel, channels * panel),
                    sums.unless(k == 0, Matrix(own.blank, 0)),
                    sums,
                    Extent(count, columns, depth),
                    share.unless(shared.exists, next_point)._replace(bursts=sizes.bursts),
                )

    def store_tile(
        row: Value, image: Value, y: Value, x: Value, first: Value, width: Value
    ) -> None:
        """Stores the tile at (image, y, x) from this row of the sums, from output `first`."""
        sums = own.sums.start + row * own.sums.row_stride
        pixels = own.tile_pixels
        _restore_tile(sums, own.sums.stride, own.bias_row, pixels, failed, width, method=method)
        for i in loop(0, minimum(out_grid.height - y, side)):
            for j in loop(0, minimum(out_grid.width - x, side)):
                offset = out_grid.offset(image, y + i, x + j)
                for at in vectors(0, width, joined=STEP_VECTORS):
                    sink.put(pixels.row(i * side + j)[at.whole], offset, first, at)

    for partition in own_partitions(team, partitioning, Extent(_TILE_GRANULE, panel, 1)):
        for first, width in blocks(*partition.columns, sizes.outputs):
            sink.start(own.bias_row, first, width)
            for tile, count in blocks(*partition.rows, sizes.tiles):
                for k, depth in blocks(0, unless_failed(failed, channels), sizes.channels):
                    source = images.from_channel(k)
                    transform_images(source, own.inputs, tiles, tile, count, depth, method=method)
                    add_products(Extent(count, width, depth), first, k)
                for row, image, y, x in tiles.walk(tile, unless_failed(failed, count)):
                    store_tile(row, image, y * side, x * side, first, width)


def count_tiles(images: Tensor, method: Method) -> int:
    count, height, width, _ = images.shape
    return count * ceil_div(height, method.side) * ceil_div(width, method.side)


def suits(windows: Windows, shape: Sequence[int]) -> bool:
    """Says whether Winograd's methods can serve these windows, with filters of this shape."""
    return Convolution(windows, shape[0]).is_winograd(shape[1], shape[4])


def allowed_methods() -> tuple[Method, ...]:
    """Omits F(4 x 4), which mixes terms of different outputs, unless the user allows rounding."""
    return (F2, F4) if internals.allows_rounding(direct.OPERATION) else (F2,)


def cost(method: Method, out: Tensor, channels: int) -> float:
    """Returns the time in multiply-adds, for one vector of filters."""
    transform = _TRANSFORM_WORK[method]
    for_a_tile = method.products + transform / out.shape[3] + transform / channels
    return transform + count_tiles(out, method) * for_a_tile


def fastest_method(out: Tensor, channels: int) -> Method:
    return min(allowed_methods(), key=lambda method: cost(method, out, channels))


def beats_direct(method: Method, out: Tensor, channels: int) -> bool:
    return cost(method, out, channels) < TAPS * TAPS * (out.shape[:3].numel() + 8)


def _channel_block(total: int, limit: int) -> int:
    """Returns a block size with which the last block too has a whole cache line of channels."""
    size = even_block(total, limit, LINE_FLOATS)
    return _channel_block(total, limit + LINE_FLOATS) if 0 < total % size < LINE_FLOATS else size


def _filters_of(work: Correlation) -> Filters:
    """Returns the filters for a kernel, and copies them first if their layout is not one of its."""
    filters = work.filters
    _, output, row, column, channel = filters.stride()
    if 1 not in (output, channel) and (row, column) != (TAPS, 1):
        filters = contiguous(filters)
        _, output, row, column, channel = filters.stride()
    return Filters(filters, output, row, column, channel, work.windows[0].dilation < 0)


def _share_filters(method: Method, filters: Filters, shape: ProductShape, failed: Tensor) -> Any:
    """Transforms the filters for all threads and returns them, or None if that does not pay."""
    _, tiles, outputs, channels = shape
    floats = method.products * _shared_stride(channels, outputs)
    if tiles <= _LEAST_SHARING_TILES or floats > _MOST_SHARED_FLOATS:
        return None
    shared = scratch(floats)
    split = split_for(floats * ELEMENT_WORK)
    _filters_kernel(split, filters, shared, failed, channels, outputs, method=method)
    return shared


def _partition(method: Method, split: Split, shape: ProductShape, is_shared: bool) -> Partitioning:
    panels = ceil_div(shape.columns, panel_columns())

    def time(tile_parts: int, output_parts: int, _: int) -> float:
        # Transforming a tile takes as long as 6 columns, and a panel as 6 tiles.
        m = ceil_div(shape.rows, tile_parts * _TILE_GRANULE) * _TILE_GRANULE
        n = ceil_div(panels, output_parts) * panel_columns()
        transforms = 6 * m + (1 if is_shared else 6) * n
        return method.products * shape.depth * (m * min(n, shape.columns) + transforms)

    return partitioned(split, shape, time)


def _block_sizes(
    method: Method, threads: int, partitioning: Partitioning, is_shared: bool
) -> _WinogradSizes:
    shape, parts = partitioning
    panel = panel_columns()
    mr = select(torch.float32).mr
    limits = (_SHARED_BLOCK if is_shared else _OWN_BLOCK)[method]
    most_tiles, most_outputs, most_channels = (affordable(limit, threads) for limit in limits)
    own_tiles = ceil_div(shape.rows, parts.rows * _TILE_GRANULE) * _TILE_GRANULE
    tiles = even_block(min(own_tiles, shape.rows), most_tiles, mr)
    own_outputs = ceil_div(ceil_div(shape.columns, panel), parts.columns) * panel
    return _WinogradSizes(
        tiles,
        even_block(own_outputs, most_outputs, 2 * panel),
        _channel_block(shape.depth, most_channels),
        bursts_for(tiles // mr, 4 if is_shared else 1),
    )


def _build(method: Method, work: Correlation) -> None:
    input, filters, _, result = work
    build_windows_screen(input.dtype)
    _filters_kernel.build(filters.dtype, torch.float32, torch.int64, method=method)
    dtypes = torch.float32, torch.int64, input.dtype, filters.dtype, torch.float32, *result.dtypes
    _winograd_kernel.build(*dtypes, method=method, epilogue=result.epilogue)


def _launch(method: Method, work: Correlation, failed: Tensor) -> None:
    input, _, windows, result = work
    tiles = count_tiles(result.out, method)
    outputs, channels = result.out.shape[3], input.shape[3]
    shape = ProductShape(1, tiles, outputs, channels)
    filters = _filters_of(work)
    shared = _share_filters(method, filters, shape, failed)
    is_shared = shared is not None
    split = split_for(method.products * (tiles + 6) * outputs * channels)
    partitioning = _partition(method, split, shape, is_shared)
    split = split.within(partitioning.total)
    threads = split.threads
    sizes = _block_sizes(method, threads, partitioning, is_shared)
    workspace = _WinogradWorkspace(method, sizes)
    words = workspace.size_without_filters if is_shared else workspace.size
    _winograd_kernel(
        split,
        ThreadScratch.allocate(threads, words),
        failed,
        input,
        Geometry.of(input, result.out, windows),
        filters,
        Reinterpreted(shared, torch.float32),
        result.tensors,
        partitioning,
        sizes,
        method=method,
        epilogue=result.epilogue,
    )


def correlate(work: Correlation) -> None:
    """Plans a correlation that Winograd's methods suit, by the fastest way that is allowed."""
    for method in allowed_methods():  # so that no later size has to wait for the compiler
        _build(method, work)
    channels = work.input.shape[3]
    method = fastest_method(work.result.out, channels)
    if not beats_direct(method, work.result.out, channels):
        return direct.correlate(work)
    failed = zeroed((1,), torch.int64)
    unsuitable = screen_windows(work, failed) if method == F2 else None
    _launch(method, work, failed)
    if unsuitable:  # listed pixels need staging, and so may get smaller blocks than the whole layer
        with only_if(unsuitable.length):
            direct.correlate(work, unsuitable)
    with only_if(failed):
        direct.correlate(work)
