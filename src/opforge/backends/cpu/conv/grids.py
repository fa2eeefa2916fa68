"""The pixels of a batch of images, and the windows over them, as a kernel sees them."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ....jit import (
    Address,
    Int,
    Operand,
    Team,
    Value,
    Variable,
    ceil_div,
    loop,
    minimum,
    when,
    where,
)
from ....spec.convolution import Window, Windows
from ..gemm.sinks import Result

_SEGMENT = 64  # pixels of a row that make a task


class Grid(NamedTuple):
    height: Int
    width: Int
    image_stride: Int
    row_stride: Int
    column_stride: Int

    def offset(self, image: Operand, y: Operand, x: Operand) -> Value:
        return self.image_stride * image + self.row_stride * y + self.column_stride * x

    def place_of(self, pixel: Value) -> tuple[Value, Value, Value]:
        row = pixel // self.width
        return row // self.height, row % self.height, pixel % self.width

    def walk(self, first: Value, count: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Yields (step, image, y, x) for so many pixels, and divides only for the first."""
        image, y, x = map(Variable, self.place_of(first))
        for step in loop(0, count):
            yield step, image.get(), y.get(), x.get()
            x += 1
            with when(x == self.width):
                is_last = y + 1 == self.height
                x.set(0)
                y.set(where(is_last, 0, y + 1))
                image.set(where(is_last, image + 1, image))

    def own_segments(
        self, team: Team, images: Value
    ) -> Iterator[tuple[Value, Value, Value, Value]]:
        """This thread's pixels, as (image, y, start, stop)."""
        segments = self._replace(width=ceil_div(self.width, _SEGMENT))
        first, last = team.share(images * segments.height * segments.width)
        for _, image, y, segment in segments.walk(first, last - first):
            yield image, y, segment * _SEGMENT, minimum((segment + 1) * _SEGMENT, self.width)

    @property
    def even_stride(self) -> Value:
        is_even = self.row_stride == self.width * self.column_stride
        is_even &= self.image_stride == self.height * self.row_stride
        return where(is_even, self.column_stride, 0)

    def offset_of(self, row: Value) -> Value:
        offset = Variable(row * self.column_stride)
        with when(self.even_stride == 0):
            offset.set(self.offset(*self.place_of(row)))
        return offset.get()


def grid_of(images: Tensor) -> Grid:
    """Returns the images' grid. An axis of size 1 gets the stride that keeps the pixels even."""
    (count, height, width, channels), (image, row, column, _) = images.shape, images.stride()
    column = column if width > 1 else row if height > 1 else image if count > 1 else channels
    row = row if height > 1 else width * column
    return Grid(height, width, image if count > 1 else height * row, row, column)


def is_even(images: Tensor) -> bool:
    height, width, image, row, column = grid_of(images)
    return (image, row) == (height * row, width * column)


class Slide(NamedTuple):
    """A `Window`."""

    taps: Int
    stride: Int
    padding: Int
    dilation: Int

    def reads(self, output: Value, tap: Operand = 0) -> Value:
        return output * self.stride - self.padding + self.dilation * tap


class Geometry(NamedTuple):
    """The pixels of an input and of its output, and the windows that connect them."""

    grid: Grid
    out_grid: Grid
    down: Slide
    across: Slide

    @staticmethod
    def of(input: Tensor, out: Tensor, windows: Windows) -> "Geometry":
        return Geometry(grid_of(input), grid_of(out), Slide(*windows[0]), Slide(*windows[1]))


def is_within(position: Value, size: Value) -> Value:
    return (position >= 0) & (position < size)


class PixelList(NamedTuple):
    """Some pixels of a result, which an earlier launch chooses."""

    indices: Address  # int32, among the pixels of all images
    length: Address  # one int64


class Correlation(NamedTuple):
    """What every convolution and each input gradient comes down to.

        out[n, y, x, g, o] = sum of input[n, down.reads(y, i), across.reads(x, j), g, c]
                                  * filters[g, o, i, j, c]

    where (g, o) and (g, c) are the channels. The residual lies as `out` does.
    """

    input: Tensor
    filters: Tensor
    windows: Windows
    result: Result


def geometry_of(input: Tensor, out: Tensor, windows: Windows) -> tuple[int, ...]:
    """The fields of two `Grid`s and of two `Slide`s."""
    return *grid_of(input), *grid_of(out), *windows[0], *windows[1]


def is_pointwise(input: Tensor, out: Tensor, windows: Windows) -> bool:
    """Whether each output reads just the pixel at its own place."""
    is_plain = all(each[:3] == Window(1, 1, 0, 1)[:3] for each in windows)
    return is_plain and input.shape[1:3] == out.shape[1:3]
