"""Brings images and filters to the points of a Winograd method, and sums back from them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ....jit import (
    CACHE_LINE,
    INT64,
    Int,
    Operand,
    Pointer,
    Span,
    Value,
    blocks,
    ceil_div,
    either,
    loop,
    minimum,
    routine,
    target,
    where,
)
from ....jit.foreign import on_stack
from ..gemm.matrices import Matrix, Panels, panel_columns
from ..gemm.packing import pack_panels
from ..gemm.prefetching import Region
from .grids import Grid, is_within
from .methods import F2, TAPS, Method, on_both_axes
from .screening import FilterScreen


class Points(NamedTuple):
    """A float32 matrix for each point."""

    start: Pointer
    stride: Value
    row_stride: Value

    def matrix(self, point: Value) -> Matrix:
        return Matrix(self.start + point * self.stride, self.row_stride)

    def restored(
        self, method: Method, row: Value, at: Span, count: int
    ) -> Iterator[tuple[int, int, Value]]:
        """Applies E.T to one vector, which gives a tile of outputs or a filter's gradient."""
        first = self.start + row * self.row_stride
        return on_both_axes(
            lambda line: method.evaluate_transposed(line, count),
            method.points,
            lambda i, j: (first + (i * method.points + j) * self.stride)[at.whole],
        )


def tiles_of(grid: Grid, method: Method) -> Grid:
    height, width = (ceil_div(size, method.side) for size in (grid.height, grid.width))
    return grid._replace(height=height, width=width)


@routine
def transform_images(
    images: Pointer,
    blank: Pointer,
    points: Pointer,
    grid: Grid,
    tiles: Grid,
    top: Int,
    left: Int,
    first_tile: Int,
    count: Int,
    channels: Int,
    point_stride: Int,
    row_stride: Int,
    *,
    method: Method,
    is_gradient: bool = False,
) -> None:
    """Gives each tile a row at each point: I.T of its inputs, or E of its outputs' gradients.

    The first tile begins at (top, left). There is at least a vector of channels, and `blank` has
    as many zeros, which stand for the padding.
    """
    transform = method.evaluate if is_gradient else method.interpolate_transposed
    side = method.side if is_gradient else method.points
    lanes = target().lanes
    for step, image, tile_y, tile_x in tiles.walk(first_tile, count):
        pixels = {}
        for i, j in itertools.product(range(side), repeat=2):
            y, x = tile_y * method.side + top + i, tile_x * method.side + left + j
            is_inside = is_within(y, grid.height) & is_within(x, grid.width)
            pixels[i, j] = blank.unless(is_inside, images + grid.offset(image, y, x))
        for channel in loop(0, channels, lanes):
            at = Span(minimum(channel, channels - lanes), lanes)  # the last may overlap
            first = points + step * row_stride
            for i, j, value in on_both_axes(transform, side, lambda i, j: pixels[i, j][at]):
                (first + (i * method.points + j) * point_stride)[at] = value


class FilterLayout(NamedTuple):
    """The strides of filters, and whether their taps run backwards."""

    output: Int
    row: Int
    column: Int
    channel: Int
    is_flipped: Int

    def moved(self, filters: Pointer, output: Operand, channel: Operand) -> Pointer:
        return filters + self.output * output + self.channel * channel

    def region(self, filters: Pointer, channels: Value) -> Region:
        """The memory of a panel, if it lies as either of PyTorch's formats does."""
        taps, size = TAPS * TAPS, filters.dtype.itemsize
        is_last = (self.channel == 1) & (self.output == taps * self.column)
        runs = where(is_last, taps, (self.channel == taps).to(INT64)) * panel_columns()
        length, stride = (
            where(is_last, 1, taps) * channels,
            where(is_last, self.column, self.output),
        )
        return Region(filters, runs, length * size, stride * size)


_PACKED_CHANNELS = 16  # at a time, which stay in L1


@routine
def transform_filters(
    filters: Pointer,
    points: Pointer,
    failed: Pointer,
    layout: FilterLayout,
    channels: Int,
    outputs: Int,
    point_stride: Int,
    *,
    method: Method,
) -> None:
    """Gives each point one panel of (channels, outputs): E of the filters.

    Either their outputs or their channels are adjacent, or else their taps are. For F(2 x 2) it
    sets `failed` if they are unsuitable, which takes at least a line of channels to tell.
    """
    lanes, panel, taps = target().lanes, panel_columns(), TAPS * TAPS
    packed = on_stack(_PACKED_CHANNELS * taps * panel // 2, CACHE_LINE).view(torch.float32)
    by_taps = (layout.output == 1) | (layout.channel == 1)
    is_one_run = layout.channel == taps
    screens = {output: FilterScreen() for output in range(0, panel, lanes)}
    for first, count in blocks(0, channels, _PACKED_CHANNELS):
        # Whichever way it is read, the buffer becomes (channels, taps, outputs).
        source = filters + first * layout.channel
        for each_tap in either(by_taps):
            if each_tap:
                for tap in loop(0, taps):
                    start = source + tap // TAPS * layout.row + tap % TAPS * layout.column
                    rows = Panels(packed + tap * panel, taps * panel, 0)
                    pack_panels(Matrix(start, layout.channel, layout.output), rows, count, outputs)
                continue
            for channel, joined in blocks(0, count, where(is_one_run, count, 1)):
                rows = Panels(packed + channel * taps * panel, panel, 0)
                start = source + channel * layout.channel
                pack_panels(Matrix(start, 1, layout.output), rows, joined * taps, outputs)
        corner = packed + where(layout.is_flipped != 0, (taps - 1) * panel, 0)
        step = where(layout.is_flipped != 0, -panel, panel)
        for output, screen in screens.items():
            at = Span(output, lanes)
            for channel in loop(0, where(output < outputs, count, 0)):
                own = corner + channel * taps * panel
                weights = [(own + tap * step)[at] for tap in range(taps)]
                if method == F2:
                    screen.add(weights)
                row = points + (first + channel) * panel
                values = on_both_axes(method.evaluate, TAPS, lambda i, j: weights[i * TAPS + j])
                for i, j, value in values:
                    (row + (i * method.points + j) * point_stride)[at] = value
    for screen in screens.values() if method == F2 else ():
        screen.flag_if_unsuitable(failed)
