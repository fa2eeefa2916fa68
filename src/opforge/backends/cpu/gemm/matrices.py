"""Matrices in memory, as a kernel sees them, and the coordinates of a product."""

from typing import NamedTuple

import torch

from ....jit import Address, Count, Int, Operand, Pointer, Value, ceil_div, target, where

# A packed panel is this many vectors wide. A row of the register tile then needs three sums, and
# three vectors also hold a GRU's three gates for the same hidden units.
PANEL_VECTORS = 3

Range = tuple[Value, Value]  # a start and a stop


def panel_columns() -> int:
    """Returns the width of a packed panel, which is NR for every micro-kernel that reads those."""
    return PANEL_VECTORS * target().lanes


def whole_panels(columns: Count) -> Count:
    return ceil_div(columns, panel_columns()) * panel_columns()


class Position(NamedTuple):
    """The first row, column and term of a part of a product."""

    row: Int
    column: Int
    k: Int


class Extent(NamedTuple):
    """The sizes M, N and K of a product, or of a part of one."""

    rows: Int
    columns: Int
    depth: Int


class Matrix(NamedTuple):
    """A strided matrix. One of its strides is 1."""

    start: Address
    row_stride: Int
    column_stride: Int = 1

    def row(self, index: Operand) -> Pointer:
        return self.start + index * self.row_stride

    def corner(self, row: Operand, column: Operand = 0) -> "Matrix":
        """Returns the submatrix that begins at this element."""
        return self._replace(start=self.row(row) + column * self.column_stride)

    def transposed(self) -> "Matrix":
        return Matrix(self.start, self.column_stride, self.row_stride)

    def row_major(self) -> "Matrix":
        """Returns a matrix whose column stride is 1, with that fact known at compile time."""
        return Matrix(self.start, self.row_stride)

    def view(self, dtype: torch.dtype) -> "Matrix":
        return self._replace(start=self.start.view(dtype))

    def unless(self, condition: Value, other: "Matrix") -> "Matrix":
        """Returns this matrix, or `other` where `condition` holds."""
        return Matrix(
            self.start.unless(condition, other.start),
            where(condition, other.row_stride, self.row_stride),
            where(condition, other.column_stride, self.column_stride),
        )


class MatrixBatch(NamedTuple):
    """A batch of matrices, as a planner passes it to a kernel."""

    start: Address
    batch_stride: Int
    row_stride: Int
    column_stride: Int

    def matrix(self, index: Operand) -> Matrix:
        return Matrix(self.start + index * self.batch_stride, self.row_stride, self.column_stride)

    def transposed(self) -> "MatrixBatch":
        return MatrixBatch(self.start, self.batch_stride, self.column_stride, self.row_stride)


class Panels(NamedTuple):
    """The right operand of a product, with its columns cut into panels of `panel_columns()`.

    A row of a panel holds one K step: a word for each column, which has KR terms.
    """

    start: Pointer
    row_stride: Operand
    panel_stride: Operand

    @staticmethod
    def packed(start: Pointer, steps: Operand) -> "Panels":
        """Returns contiguous panels of this many K steps."""
        return Panels(start, panel_columns(), steps * panel_columns())

    @staticmethod
    def in_place(matrix: Matrix) -> "Panels":
        """Returns a view of a matrix whose columns are adjacent."""
        return Panels(matrix.start, matrix.row_stride, panel_columns())

    def from_column(self, column: Value) -> "Panels":
        """Returns the panels from this column on, which must begin one."""
        return self._replace(start=self.start + column // panel_columns() * self.panel_stride)

    def from_step(self, step: Operand) -> "Panels":
        return self._replace(start=self.start + step * self.row_stride)
