"""Sources that read only the listed rows of a matrix whose columns are adjacent."""

from collections.abc import Callable
from dataclasses import dataclass

from ....jit import BOOL, Pointer, Value, blocks, constant, loop, minimum, vectors
from ..arena import floats_on_stack
from .blocked import STRIP_ROWS
from .matrices import Extent, Matrix, Panels, Position, panel_columns
from .packing import strip_or_copy
from .sources import Source

_TRANSPOSED_AT_ONCE = 64  # rows, which stay in L1 on their way
_ROWS_AHEAD = 4  # of a right block's prefetches


@dataclass(frozen=True, eq=False)
class ListedRows:
    matrix: Matrix
    indices: Pointer
    count: Value

    def row(self, place: Value) -> Pointer:
        """Returns the row at this place in the list, or the last one beyond its end."""
        return self.matrix.row(self.indices[minimum(place, self.count - 1)])


@dataclass(frozen=True, eq=False)
class LeftRows(Source):
    """A left operand of the listed rows. It gathers strips into the packer's `buffer`."""

    rows: ListedRows
    buffer: Matrix

    def read(self, at: Position, extent: Extent) -> Matrix:
        for step in loop(0, extent.rows):
            source = self.rows.row(at.row + step) + at.k
            upcoming = self.rows.row(at.row + step + STRIP_ROWS) + at.k
            for span in vectors(0, extent.depth):
                (upcoming + span.offset).prefetch(level=2)
                self.buffer.row(step)[span.whole] = source[span]
        return self.buffer


@dataclass(frozen=True, eq=False)
class LeftTerms(Source):
    """A left operand whose terms are the listed rows, which it transposes into `buffer`."""

    rows: ListedRows
    buffer: Matrix

    def read(self, at: Position, extent: Extent) -> Matrix:
        piece = Matrix(floats_on_stack(_TRANSPOSED_AT_ONCE * STRIP_ROWS), STRIP_ROWS)
        for first, count in blocks(0, extent.depth, _TRANSPOSED_AT_ONCE):
            for step in loop(0, count):
                source = self.rows.row(at.k + first + step) + at.row
                for span in vectors(0, extent.rows):
                    (source + STRIP_ROWS + span.offset).prefetch(level=2)
                    piece.row(step)[span.whole] = source[span]
            part = self.buffer.corner(0, first)
            strip_or_copy(piece.transposed(), part, extent.rows, count, constant(1, BOOL))
        return self.buffer


@dataclass(frozen=True, eq=False)
class RightTerms(Source):
    """A right operand whose terms are the listed rows. It packs them into the packer's `panels`."""

    rows: ListedRows
    panels: Callable[[Value], Panels]

    def read(self, at: Position, extent: Extent) -> Panels:
        panels = self.panels(extent.depth)
        for step in loop(0, extent.depth):
            source = self.rows.row(at.k + step) + at.column
            upcoming = self.rows.row(at.k + step + _ROWS_AHEAD) + at.column
            for first, width in blocks(0, extent.columns, panel_columns()):
                packed = panels.from_column(first).from_step(step).start
                for span in vectors(0, width):
                    (upcoming + first + span.offset).prefetch()
                    packed[span.whole] = (source + first)[span]
        return panels
