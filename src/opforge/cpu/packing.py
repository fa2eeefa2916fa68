"""Copies a matrix into the layout that products read: float32, zero-padded to whole vectors."""

from collections.abc import Callable

from ..jit import (
    Int,
    Operand,
    Pointer,
    Span,
    Value,
    concatenate,
    either,
    loop,
    minimum,
    routine,
    target,
    transpose_groups,
    vectors,
)
from .matrices import Matrix, Panels
from .tuning import PANEL_VECTORS, panel_columns

_ROWS = 4  # copied at a time, which is also the side of a transposed block

_Destination = Callable[[Operand], Matrix]  # where the vector that starts at a column goes


def _copy(source: Matrix, destination: _Destination, rows: Value, columns: Value) -> None:
    for first in loop(0, rows, _ROWS):
        # Past the last row the copy repeats it, which is harmless and needs no branch.
        block = [minimum(first + step, rows - 1) for step in range(_ROWS)]
        for at in vectors(0, columns):
            packed = destination(at.offset)
            for row in block:
                (source.row(row + 2 * _ROWS) + at.offset).prefetch()
                packed.row(row)[Span(0, at.lanes)] = source.row(row)[at]


def _transpose(source: Matrix, destination: _Destination, rows: Value, columns: Value) -> None:
    lanes, whole_rows = target().lanes, rows - rows % _ROWS
    for first in loop(0, columns, lanes):
        packed, exists = destination(first), Span(first, lanes, minimum(columns - first, lanes))
        # Past the last column the loads repeat it, and `exists` zeroes them.
        lines = [
            source.corner(0, minimum(first + lane, columns - 1)).start for lane in range(lanes)
        ]
        for is_full in either(columns - first >= lanes):
            for row in loop(0, whole_rows, _ROWS):
                # A line lasts four rounds, so each round asks for a quarter of the next columns.
                for lane in range(0, lanes, 4):
                    (
                        source.corner(0, first + lanes + lane + row // _ROWS % 4).start + row
                    ).prefetch()
                # Loads put each run of four in its group of lanes, so only 4 x 4 shuffles are left.
                runs = [line[Span(row, _ROWS)] for line in lines]
                loaded = [concatenate(runs[lane::_ROWS]) for lane in range(_ROWS)]
                for step, value in enumerate(transpose_groups(loaded)):
                    packed.row(row + step)[Span(0, lanes)] = (
                        value if is_full else exists.fill(value, 0.0)
                    )
        for row in loop(whole_rows, rows):
            packed.row(row)[Span(0, lanes)] = exists.fill(
                concatenate([line[row] for line in lines]), 0.0
            )


@routine
def _pack(
    source: Pointer,
    packed: Pointer,
    rows: Int,
    columns: Int,
    row_stride: Int,
    column_stride: Int,
    packed_row_stride: Int,
    panel_stride: Int,
    vector_stride: Int,
) -> None:
    def destination(column: Operand) -> Matrix:
        vector = column // target().lanes
        offset = vector // PANEL_VECTORS * panel_stride + vector % PANEL_VECTORS * vector_stride
        return Matrix(packed + offset, packed_row_stride)

    for by_rows in either(column_stride == 1):
        move = _copy if by_rows else _transpose
        move(Matrix(source, row_stride, column_stride), destination, rows, columns)


def pack(
    source: Matrix,
    packed: Panels,
    rows: Operand,
    columns: Operand,
    vector_stride: Value | None = None,
) -> None:
    """The vectors of a panel's row are adjacent, unless a `vector_stride` spreads them."""
    spacing = target().lanes if vector_stride is None else vector_stride
    _pack(source.start, packed.start, rows, columns, *source[1:], *packed[1:], spacing)


def pack_rows(source: Matrix, packed: Matrix, rows: Operand, columns: Operand) -> None:
    """Packs into plain rows, as the left operand of a product is read."""
    pack(source, Panels(packed.start, packed.row_stride, panel_columns()), rows, columns)
