"""Brings images and filters to the points of a Winograd method, and sums back from them."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....jit import (
    INT64,
    Address,
    Int,
    Operand,
    Pointer,
    Span,
    Value,
    blocks,
    either,
    loop,
    minimum,
    routine,
    target,
    where,
)
from ..arena import Arena, floats_on_stack, odd_lines
from ..gemm.matrices import Matrix, Panels, panel_columns
from ..gemm.packing import pack_panels
from ..gemm.prefetching import Region
from .grids import Geometry, Grid
from .methods import F2, TAPS, Method, on_both_axes
from .screening import FilterScreen

_PACKED_CHANNELS = 16  # so many channels of a panel of filters are packed at a time, and stay in L1


class Points(NamedTuple):
    """A float32 matrix for each point."""

    start: Pointer
    stride: Value
    row_stride: Value

    @staticmethod
    def take(arena: Arena, method: Method, rows: Any, row_stride: Any) -> "Points":
        stride = odd_lines(rows * row_stride)
        return Points(arena.take(method.products * stride), stride, row_stride)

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


class PaddedImages(NamedTuple):
    """Images with zeros around them. The first tile begins at (top, left)."""

    start: Pointer
    blank: Pointer  # a pixel of zeros, which stands for the padding
    grid: Grid
    top: Operand = 0
    left: Operand = 0

    @staticmethod
    def of(input: Pointer, blank: Pointer, geometry: Geometry) -> "PaddedImages":
        top, left = geometry.corner()
        return PaddedImages(input, blank.view(input.dtype), geometry.grid, top, left)

    def from_channel(self, channel: Value) -> "PaddedImages":
        return self._replace(start=self.start + channel)

    def pixel(self, image: Value, y: Value, x: Value) -> Pointer:
        is_inside = self.grid.contains(y, x)
        return self.blank.unless(is_inside, self.start + self.grid.offset(image, y, x))


@routine
def transform_images(
    images: PaddedImages,
    points: Points,
    tiles: Grid,
    first_tile: Int,
    count: Int,
    channels: Int,
    *,
    method: Method,
    is_gradient: bool = False,
) -> None:
    """Gives each tile a row at each point: I.T of its inputs, or E of its outputs' gradients.

    There must be at least a vector of channels.
    """
    transform = method.evaluate if is_gradient else method.interpolate_transposed
    side = method.side if is_gradient else method.points
    lanes = target().lanes
    for step, image, tile_y, tile_x in tiles.walk(first_tile, count):
        pixels = {}
        for i, j in itertools.product(range(side), repeat=2):
            y = tile_y * method.side + images.top + i
            x = tile_x * method.side + images.left + j
            pixels[i, j] = images.pixel(image, y, x)
        for channel in loop(0, channels, lanes):
            at = Span(minimum(channel, channels - lanes), lanes)  # the last may overlap
            first = points.start + step * points.row_stride
            for i, j, value in on_both_axes(transform, side, lambda i, j: pixels[i, j][at]):
                (first + (i * method.points + j) * points.stride)[at] = value


class Filters(NamedTuple):
    """3 x 3 filters. Either their outputs or their channels are adjacent, or else their taps."""

    start: Address
    output_stride: Int
    row_stride: Int
    column_stride: Int
    channel_stride: Int
    is_flipped: Int  # whether the taps run backwards

    def corner(self, output: Operand, channel: Operand) -> "Filters":
        start = self.start + self.output_stride * output + self.channel_stride * channel
        return self._replace(start=start)

    def region(self, channels: Value) -> Region:
        """Returns the first panel's memory if it lies in either of PyTorch's formats, else none."""
        taps = TAPS * TAPS
        itemsize = self.start.dtype.itemsize
        is_channels_last = self.channel_stride == 1
        is_channels_last &= self.output_stride == taps * self.column_stride
        runs_per_output = where(is_channels_last, taps, (self.channel_stride == taps).to(INT64))
        length = where(is_channels_last, 1, taps) * channels
        stride = where(is_channels_last, self.column_stride, self.output_stride)
        runs = runs_per_output * panel_columns()
        return Region(self.start, runs, length * itemsize, stride * itemsize)

    def pack(self, packed: Pointer, channels: Value, outputs: Value) -> None:
        """Copies at most a panel of outputs to float32, as (channels, taps, `panel_columns()`)."""
        panel = panel_columns()
        taps = TAPS * TAPS
        for by_taps in either((self.output_stride == 1) | (self.channel_stride == 1)):
            if by_taps:
                for tap in loop(0, taps):
                    start = self.start + tap // TAPS * self.row_stride
                    start += tap % TAPS * self.column_stride
                    source = Matrix(start, self.channel_stride, self.output_stride)
                    rows = Panels(packed + tap * panel, taps * panel, 0)
                    pack_panels(source, rows, channels, outputs)
            else:
                adjacent_channels = where(self.channel_stride == taps, channels, 1)
                for channel, count in blocks(0, channels, adjacent_channels):
                    start = self.start + channel * self.channel_stride
                    rows = Panels(packed + channel * taps * panel, panel, 0)
                    pack_panels(Matrix(start, 1, self.output_stride), rows, count * taps, outputs)


@routine
def transform_filters(
    filters: Filters,
    points: Pointer,
    point_stride: Int,
    failed: Pointer,
    channels: Int,
    outputs: Int,
    *,
    method: Method,
) -> None:
    """Gives each point one panel of (channels, outputs): E of the filters.

    For F(2 x 2) it also screens them, which takes at least a cache line of channels.
    """
    lanes = target().lanes
    panel = panel_columns()
    taps = TAPS * TAPS
    packed = floats_on_stack(_PACKED_CHANNELS * taps * panel)
    screens = {output: FilterScreen() for output in range(0, panel, lanes)}
    for first, count in blocks(0, channels, _PACKED_CHANNELS):
        filters.corner(0, first).pack(packed, count, outputs)
        first_tap = packed + where(filters.is_flipped != 0, (taps - 1) * panel, 0)
        step = where(filters.is_flipped != 0, -panel, panel)
        for output, screen in screens.items():
            at = Span(output, lanes)
            for channel in loop(0, where(output < outputs, count, 0)):
                own = first_tap + channel * taps * panel
                weights = [(own + tap * step)[at] for tap in range(taps)]
                if method == F2:
                    screen.add(weights)
                row = points + (first + channel) * panel
                values = on_both_axes(method.evaluate, TAPS, lambda i, j: weights[i * TAPS + j])
                for i, j, value in values:
                    (row + (i * method.points + j) * point_stride)[at] = value
    if method == F2:
        for screen in screens.values():
            screen.flag_if_unsuitable(failed)
