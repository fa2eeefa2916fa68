"""The pixels of a batch of images, and the windows over them, as a kernel sees them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ....jit import (
    INT64,
    Address,
    Int,
    Operand,
    Team,
    Value,
    Variable,
    ceil_div,
    constant,
    loop,
    minimum,
    when,
    where,
)
from ....spec.convolution import Window, Windows

_SEGMENT = 64  # pixels of a row that make a task


class Grid(NamedTuple):
    """The size of each image of a batch, and the strides of the pixels."""

    height: Int
    width: Int
    image_stride: Int
    row_stride: Int
    column_stride: Int

    def offset(self, image: Operand, y: Operand, x: Operand) -> Value:
        return self.image_stride * image + self.row_stride * y + self.column_stride * x

    def coordinates_of(self, pixel: Value) -> tuple[Value, Value, Value]:
        """Returns (image, y, x) for an index among the pixels of all images."""
        row = pixel // self.width
        return row // self.height, row % self.height, pixel % self.width

    def walk(self, first: Value, count: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Yields (step, image, y, x) for so many pixels, and divides only for the first."""
        image, y, x = map(Variable, self.coordinates_of(first))
        for step in loop(0, count):
            yield step, image.get(), y.get(), x.get()
            x += 1
            with when(x == self.width):
                is_last_row = y + 1 == self.height
                x.set(0)
                y.set(where(is_last_row, 0, y + 1))
                image.set(where(is_last_row, image + 1, image))

    def own_segments(
        self, team: Team, images: Value
    ) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Yields this thread's pixels as segments of rows: (image, y, first x, stop x)."""
        segments = self._replace(width=ceil_div(self.width, _SEGMENT))
        first, last = team.share(images * segments.height * segments.width)
        for _, image, y, segment in segments.walk(first, last - first):
            yield image, y, segment * _SEGMENT, minimum((segment + 1) * _SEGMENT, self.width)

    def in_tiles(self, height: Any, width: Any) -> "Grid":
        """Returns a grid to walk, with a pixel for each tile of this size. Ignore its strides."""
        return self._replace(
            height=ceil_div(self.height, height), width=ceil_div(self.width, width)
        )

    def contains(self, y: Value, x: Value) -> Value:
        return is_within(y, self.height) & is_within(x, self.width)

    @property
    def even_stride(self) -> Value:
        """The stride of the pixels of all images, or 0 if they are not evenly spaced."""
        is_even = self.row_stride == self.width * self.column_stride
        is_even &= self.image_stride == self.height * self.row_stride
        return where(is_even, self.column_stride, 0)

    def offset_of(self, pixel: Value) -> Value:
        offset = Variable(pixel * self.column_stride)
        with when(self.even_stride == 0):
            offset.set(self.offset(*self.coordinates_of(pixel)))
        return offset.get()


def grid_of(images: Tensor) -> Grid:
    """Returns the images' grid. An axis of size 1 gets the stride that keeps the pixels even."""
    count, height, width, channels = images.shape
    image, row, column, _ = images.stride()
    if width <= 1:
        column = row if height > 1 else image if count > 1 else channels
    if height <= 1:
        row = width * column
    if count <= 1:
        image = height * row
    return Grid(height, width, image, row, column)


def is_even(images: Tensor) -> bool:
    """Says whether the pixels of all the images are evenly spaced, as a matrix's rows are."""
    height, width, image, row, column = grid_of(images)
    return (image, row) == (height * row, width * column)


def is_within(position: Value, size: Value) -> Value:
    return (position >= 0) & (position < size)


def is_pointwise(input: Tensor, out: Tensor, windows: Windows) -> bool:
    """Says whether each output reads just the input pixel that has its own coordinates."""
    is_plain = all((window.taps, window.stride, window.padding) == (1, 1, 0) for window in windows)
    return is_plain and input.shape[1:3] == out.shape[1:3]


def _position_read(window: Window, output: Value, tap: Operand) -> Value:
    return output * window.stride - window.padding + window.dilation * tap


class Geometry(NamedTuple):
    """The pixels of an input and of its output, and the windows that connect them."""

    grid: Grid
    out_grid: Grid
    down: Window
    across: Window

    @staticmethod
    def of(input: Tensor, out: Tensor, windows: Windows) -> "Geometry":
        down, across = windows
        return Geometry(grid_of(input), grid_of(out), down, across)

    def input_y(self, y: Value, i: Operand = 0) -> Value:
        """Returns the input row that output row y reads with its taps of row i."""
        return _position_read(self.down, y, i)

    def input_x(self, x: Value, j: Operand = 0) -> Value:
        """Returns the input column that output column x reads with its taps of column j."""
        return _position_read(self.across, x, j)

    def corner(self) -> tuple[Value, Value]:
        """Returns the top and the left of the first output's window, which may run backwards."""
        zero = constant(0, INT64)
        top = minimum(self.input_y(zero), self.input_y(zero, self.down.taps - 1))
        left = minimum(self.input_x(zero), self.input_x(zero, self.across.taps - 1))
        return top, left


class PixelList(NamedTuple):
    """Some pixels of a result, which an earlier launch chooses."""

    indices: Address  # int32, among the pixels of all images
    length: Address  # one int64
