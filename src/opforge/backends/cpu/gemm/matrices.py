"""A matrix in memory, as a kernel sees it."""

from typing import NamedTuple

import torch

from ....jit import Int, Operand, Pointer, Value, where


class Matrix(NamedTuple):
    """One of its strides is 1."""

    start: Pointer
    row_stride: Operand
    column_stride: Operand = 1

    def row(self, index: Operand) -> Pointer:
        return self.start + index * self.row_stride

    def corner(self, row: Operand, column: Operand = 0) -> "Matrix":
        """The part from this element on."""
        return self._replace(start=self.row(row) + column * self.column_stride)

    def view(self, dtype: torch.dtype) -> "Matrix":
        return self._replace(start=self.start.view(dtype))

    def unless(self, condition: Value, other: "Matrix") -> "Matrix":
        """This matrix, or `other` where `condition` holds."""
        strides = (where(condition, *pair) for pair in zip(other[1:], self[1:], strict=True))
        return Matrix(self.start.unless(condition, other.start), *strides)


class Strides(NamedTuple):
    """Those of a batch of matrices, as a kernel takes them."""

    batch: Int
    row: Int
    column: Int

    def matrix(self, start: Pointer, index: Value) -> Matrix:
        return Matrix(start + index * self.batch, self.row, self.column)


class Panels(NamedTuple):
    """The right operand of a product: its columns cut into panels of `PANEL_VECTORS` vectors."""

    start: Pointer
    row_stride: Operand
    panel_stride: Operand
