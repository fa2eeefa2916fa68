"""Where the driver keeps its running sums, and what it does with the complete ones."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ....jit import Pointer, Value, when, where
from .matrices import Extent, Matrix, Position
from .sinks import Sink

ALL_ROWS = 1 << 60  # an MC with which the rows are one block


class Progress(NamedTuple):
    """Where a block stands among those that add to the same sums."""

    top: Value  # the first of the MC rows
    is_first: Value  # among the blocks of the depth
    is_last: Value


class Output(Protocol):
    def most_rows(self, columns: Value, mc: Value) -> Value:
        """Returns how many rows of this width may have running sums at a time."""
        return mc

    def begin(self, at: Position, extent: Extent, progress: Progress) -> tuple[Matrix, Matrix]:
        """Returns what a call of the tiles adds its products to, and where it stores the sums."""

    def end(self, sums: Matrix, at: Position, extent: Extent, progress: Progress) -> None:
        """Is called after the tiles, with the sums that they have stored."""
        return


@dataclass(frozen=True, eq=False)
class MatrixOutput(Output):
    """Leaves addend + left @ right in a float32 matrix that is padded for the tiles."""

    addend: Matrix
    product: Matrix

    def begin(self, at: Position, extent: Extent, progress: Progress) -> tuple[Matrix, Matrix]:
        sums = self.product.corner(at.row, at.column)
        return sums.unless(progress.is_first, self.addend.corner(at.row, at.column)), sums


@dataclass(frozen=True, eq=False)
class SinkOutput(Output):
    """Keeps the sums in a sink's result if that can hold them, and otherwise *stages* them.

    `staging` has room for MC rows, or for a strip if one block covers the depth. `bias_row` has
    room for the columns of one call of the tiles.
    """

    sink: Sink
    bias_row: Pointer
    staging: Matrix
    column_granule: int
    always_stages: bool = False

    def _is_staged(self, columns: Value) -> Value:
        return ~self.sink.holds_sums(columns, self.column_granule) | self.always_stages

    def most_rows(self, columns: Value, mc: Value) -> Value:
        return where(self._is_staged(columns), mc, ALL_ROWS)

    def begin(self, at: Position, extent: Extent, progress: Progress) -> tuple[Matrix, Matrix]:
        with when(progress.is_first):
            self.sink.start(self.bias_row, at.column, extent.columns)
        is_only_block = progress.is_first & progress.is_last
        staged = self.staging.corner(where(is_only_block, 0, at.row - progress.top))
        sums = self.sink.sums_at(at.row, at.column).unless(self._is_staged(extent.columns), staged)
        return sums.unless(progress.is_first, Matrix(self.bias_row, 0)), sums

    def end(self, sums: Matrix, at: Position, extent: Extent, progress: Progress) -> None:
        has_work = self._is_staged(extent.columns) | bool(self.sink.epilogue)
        with when(progress.is_last & has_work):
            self.sink.finish(sums, at.row, at.column, extent.rows, extent.columns)
