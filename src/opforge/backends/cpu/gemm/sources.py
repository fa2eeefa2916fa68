"""How an operand reaches the tiles: where it lies, or packed for them.

Tiles read float32 places. With `pairs`, a place holds two bfloat16 or int16 terms, and depths count
places.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from ....jit import INT64, Count, Operand, Pointer, Value, constant, either, target, when
from ..tuning import LINE_FLOATS, padded, panel_columns
from .matrices import Matrix, Panels
from .packing import pack, pack_rows
from .tiles import Region


def strip_stride(block_depth: Count) -> Count:
    """One more cache line keeps the rows of a strip in different sets of the L1 cache."""
    return padded(block_depth) + LINE_FLOATS


class LeftSource(Protocol):
    def strip(self, row: Value, k: Value, rows: Value, depth: Value) -> Matrix: ...

    def region(self, row: Value, k: Value, rows: Value, depth: Value) -> Region:
        """The memory that `strip` would read."""


class RightSource(Protocol):
    def packed(self, k: Value, column: Value, depth: Value, columns: Value) -> Panels: ...

    def region(self, k: Value, column: Value, depth: Value, columns: Value) -> Region: ...


class Left(NamedTuple):
    """(rows, depth). It is read a strip of rows at a time, and copied to `buffer` if need be."""

    matrix: Matrix
    buffer: Matrix
    pairs: bool = False

    def _corner(self, row: Value, k: Value) -> Matrix:
        return self.matrix.corner(row, k * (1 + self.pairs))

    def strip(
        self, row: Value, k: Value, rows: Value, depth: Value, moves: Value | None = None
    ) -> Matrix:
        """In place, unless it has to be widened or it `moves`, as it does by default if turned."""
        source, buffer, terms = self._corner(row, k), self.buffer, 1 + self.pairs
        if source.start.dtype.itemsize * terms < torch.float32.itemsize:
            pack_rows(source, buffer, rows, depth, self.pairs)
            return buffer
        assert isinstance(source.row_stride, Value)
        moves = constant(1, INT64) != source.column_stride if moves is None else moves
        moves |= source.row_stride % terms != 0
        with when(moves):
            pack_rows(source, buffer, rows, depth, self.pairs)
        places = source.start.view(torch.float32), source.row_stride // terms, source.column_stride
        return Matrix(*places).unless(moves, buffer)

    def region(self, row: Value, k: Value, rows: Value, depth: Value) -> Region:
        return Region.of(self._corner(row, k), rows, depth * (1 + self.pairs))


class Right(NamedTuple):
    """(depth, columns). It is read a block at a time, in panels."""

    matrix: Matrix
    buffer: Pointer
    pairs: bool = False

    def packed(self, k: Value, column: Operand, depth: Value, columns: Value) -> Panels:
        panels = Panels(self.buffer, panel_columns(), depth * panel_columns())
        source = self.matrix.corner(k * (1 + self.pairs), column)
        pack(source, panels, depth, columns, pairs="rows" if self.pairs else None)
        return panels

    def region(self, k: Value, column: Value, depth: Value, columns: Value) -> Region:
        return Region.of(
            self.matrix.corner(k * (1 + self.pairs), column), depth * (1 + self.pairs), columns
        )

    def block(
        self, k: Value, column: Operand, depth: Value, columns: Value, may_stay: Value
    ) -> Iterator[Panels]:
        """Where it lies if it `may_stay`, which takes adjacent columns, and fills whole vectors.

        The caller's body is traced for both cases, since the block's dtype may differ between them.
        """
        source = self.matrix.corner(k, column)
        for stays in either(may_stay & (columns % target().lanes == 0)):
            if stays:
                yield Panels(source.start, source.row_stride, panel_columns())
            else:
                yield self.packed(k, column, depth, columns)
