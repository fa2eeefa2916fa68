"""A matrix in memory, as a kernel sees it."""

from typing import NamedTuple

from ..jit import Operand, Pointer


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


class Panels(NamedTuple):
    """The right operand of a product: its columns cut into panels of `PANEL_VECTORS` vectors."""

    start: Pointer
    row_stride: Operand
    panel_stride: Operand
