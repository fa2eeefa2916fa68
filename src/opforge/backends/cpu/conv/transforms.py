"""The transforms of Winograd's F(4 x 4, 3 x 3), which takes 36 products in place of 144.

Along one axis, multiplying polynomials of 3 and 4 coefficients is evaluating both at 6 *points*,
multiplying there, and interpolating. A correlation is the transpose of that, so with E for
evaluation and I for interpolation, and since each is linear in each operand:

    outputs  = E.T ((I.T inputs) * (E filter))
    filter's = E.T ((I.T inputs) * (E outputs'))        for the gradients

The points are 0, +-2/3, +-3/2 and infinity. Their powers stay near 1, which keeps the error near
1e-6. A *tile* is 4 x 4 outputs, and reads 6 x 6 inputs. Vectors run along channels.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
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
    fma,
    loop,
    minimum,
    routine,
    target,
    where,
)
from ....jit.foreign import on_stack
from ..gemm.matrices import Matrix, Panels
from ..gemm.packing import pack
from ..gemm.tiles import Region
from ..tuning import panel_columns
from .grids import Grid, is_within

TAPS, SIDE, POINTS = 3, 4, 6

_PAIRS = 2 / 3, 3 / 2  # each stands for itself and its negative, and their product is 1
# What I.T leaves out for each pair: one over the product of its distances to the other points.
_NORMS = [1 / (2 * t * t * (t * t - 1 / (t * t))) for t in _PAIRS]

Line = Sequence[Value]


def _combination(values: Line, weights: Sequence[float]) -> Value:
    total = values[0] if weights[0] == 1 else values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total = total + value if weight == 1 else fma(value, weight, total)
    return total


def _interpolation_transposed(d: Line) -> Line:
    """Each point takes the coefficients of the polynomial that is 0 at all the others."""
    middle = -math.fsum(t * t for t in _PAIRS)
    first, last = (fma(d[at + 2], middle, d[at] + d[at + 4]) for at in (0, 1))
    results: list[Value] = []
    for t in _PAIRS:
        even, odd = fma(d[2], -1 / (t * t), d[4]), fma(d[1], -1 / (t * t), d[3])
        results += fma(odd, t, even), fma(odd, -t, even)
    return first, *results, last


def _evaluation(coefficients: Line) -> Line:
    """A filter also takes the `_NORMS`."""
    results, count = list[Value](), len(coefficients)
    for t, norm in zip(_PAIRS, _NORMS if count == TAPS else (1, 1), strict=True):
        even = _combination(coefficients[::2], [norm, norm * t * t])
        odd = _combination(coefficients[1::2], [1, t * t][: count // 2])
        results += fma(odd, norm * t, even), fma(odd, -norm * t, even)
    return coefficients[0], *results, coefficients[-1]


def _evaluation_transposed(m: Line, count: int) -> Line:
    norms = _NORMS if count == TAPS else (1, 1)
    parts = [m[1] + m[2], m[3] + m[4]], [m[1] - m[2], m[3] - m[4]]
    results = []
    for power in range(count):
        end = [m[0]] if power == 0 else [m[-1]] if power == count - 1 else []
        weights = [norm * t**power for t, norm in zip(_PAIRS, norms, strict=True)]
        results.append(_combination([*end, *parts[power % 2]], [*[1] * len(end), *weights]))
    return results


def _on_both_axes(
    transform: Callable[[Line], Line], side: int, read: Callable[[int, int], Value]
) -> Iterator[tuple[int, int, Value]]:
    """Yields (row, column, value), a column at a time."""
    rows = [transform([read(i, j) for j in range(side)]) for i in range(side)]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(transform(column)):
            yield i, j, value


class Points(NamedTuple):
    """A float32 matrix for each of the 36 points."""

    start: Pointer
    stride: Value
    row_stride: Value

    def matrix(self, point: Value) -> Matrix:
        return Matrix(self.start + point * self.stride, self.row_stride)

    def restored(self, row: Value, at: Span, count: int) -> Iterator[tuple[int, int, Value]]:
        """E.T of one vector, which gives a tile of outputs or a filter's gradient."""
        first = self.start + row * self.row_stride
        return _on_both_axes(
            lambda line: _evaluation_transposed(line, count),
            POINTS,
            lambda i, j: (first + (i * POINTS + j) * self.stride)[at.whole],
        )


def tiles_of(grid: Grid) -> Grid:
    return grid._replace(height=ceil_div(grid.height, SIDE), width=ceil_div(grid.width, SIDE))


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
    side: int,
) -> None:
    """Gives each tile a row at each point: I.T of its inputs, or E of its outputs' gradients.

    The first tile begins at (top, left). There is at least a vector of channels, and `blank` has
    as many zeros, which stand for the padding.
    """
    transform = _interpolation_transposed if side == POINTS else _evaluation
    lanes = target().lanes
    for step, image, tile_y, tile_x in tiles.walk(first_tile, count):
        pixels = {}
        for i, j in itertools.product(range(side), repeat=2):
            y, x = tile_y * SIDE + top + i, tile_x * SIDE + left + j
            is_inside = is_within(y, grid.height) & is_within(x, grid.width)
            pixels[i, j] = blank.unless(is_inside, images + grid.offset(image, y, x))
        for channel in loop(0, channels, lanes):
            at = Span(minimum(channel, channels - lanes), lanes)  # the last may overlap
            first = points + step * row_stride
            for i, j, value in _on_both_axes(transform, side, lambda i, j: pixels[i, j][at]):
                (first + (i * POINTS + j) * point_stride)[at] = value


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
    layout: FilterLayout,
    channels: Int,
    outputs: Int,
    point_stride: Int,
) -> None:
    """Gives each point one panel of (channels, outputs): E of the filters.

    Either their outputs or their channels are adjacent, or else their taps are.
    """
    lanes, panel, taps = target().lanes, panel_columns(), TAPS * TAPS
    packed = on_stack(_PACKED_CHANNELS * taps * panel // 2, CACHE_LINE).view(torch.float32)
    by_taps = (layout.output == 1) | (layout.channel == 1)
    is_one_run = layout.channel == taps
    for first, count in blocks(0, channels, _PACKED_CHANNELS):
        # Whichever way it is read, the buffer becomes (channels, taps, outputs).
        source = filters + first * layout.channel
        for each_tap in either(by_taps):
            if each_tap:
                for tap in loop(0, taps):
                    start = source + tap // TAPS * layout.row + tap % TAPS * layout.column
                    rows = Panels(packed + tap * panel, taps * panel, 0)
                    pack(Matrix(start, layout.channel, layout.output), rows, count, outputs)
                continue
            for channel, joined in blocks(0, count, where(is_one_run, count, 1)):
                rows = Panels(packed + channel * taps * panel, panel, 0)
                start = source + channel * layout.channel
                pack(Matrix(start, 1, layout.output), rows, joined * taps, outputs)
        corner = packed + where(layout.is_flipped != 0, (taps - 1) * panel, 0)
        step = where(layout.is_flipped != 0, -panel, panel)
        for channel in loop(0, count):
            for output in loop(0, outputs, lanes):
                own, at = corner + channel * taps * panel, Span(output, lanes)
                row = points + (first + channel) * panel
                values = _on_both_axes(
                    _evaluation, TAPS, lambda i, j: (own + (i * TAPS + j) * step)[at]
                )
                for i, j, value in values:
                    (row + (i * POINTS + j) * point_stride)[at] = value
