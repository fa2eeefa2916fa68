"""Copies a matrix into the layout that products read: float32, zero-padded to whole vectors.

A bfloat16 matrix may be packed in pairs instead: each float32 place then holds two neighbours,
along its "rows" or its "columns", and sizes count places. So may an int8 matrix, whose terms are
widened to int16.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ....jit import (
    FLOAT32,
    INT16,
    INT32,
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
    shuffle,
    target,
    transpose_groups,
    vectors,
    where,
)
from ..tuning import LINE_FLOATS, PANEL_VECTORS, panel_columns
from .matrices import Matrix, Panels

_ROWS = 4  # copied at a time, which is also the side of a transposed block

_Destination = Callable[[Operand], Matrix]  # where the vector that starts at a column goes


class _Run(NamedTuple):
    """Places that are adjacent in the source. With two parts, each has one half of every pair."""

    parts: list[Pointer]
    is_int8_pairs: bool = False

    def read(self, at: Span | Operand) -> Value:
        if self.is_int8_pairs:
            return self._read_int8(at if isinstance(at, Span) else Span(at, 1))
        low, *high = (part[at] for part in self.parts)
        return (low.view(INT32) >> 16 | high[0].view(INT32)).view(FLOAT32) if high else low

    def _read_int8(self, at: Span) -> Value:
        if len(self.parts) == 2:
            low, high = (part[at].to(INT32) for part in self.parts)
            return (low & 0xFFFF | high << 16).view(FLOAT32)
        terms = Span(2 * at.offset, 2 * at.lanes, None if at.count is None else 2 * at.count)
        return self.parts[0][terms].to(INT16).view(FLOAT32, at.lanes)

    def prefetch(self, offset: Operand) -> None:
        for part in self.parts:
            (part + offset * (2 // len(self.parts) if self.is_int8_pairs else 1)).prefetch()


_Runs = Callable[[Operand], _Run]


def _runs(source: Pointer, stride: Value, pairs: str | None, axis: str) -> _Runs:
    """`axis` is the one that counts the runs, which lie `stride` apart."""
    is_int8 = bool(pairs) and source.dtype is torch.int8
    if pairs == axis:
        return lambda index: _Run([source + (2 * index + at) * stride for at in (0, 1)], is_int8)
    dtype = torch.float32 if pairs and not is_int8 else source.dtype
    return lambda index: _Run([(source + index * stride).view(dtype)], is_int8)


def _copy(source: _Runs, destination: _Destination, rows: Value, columns: Value) -> None:
    for first in loop(0, rows, _ROWS):
        # Past the last row the copy repeats it, which is harmless and needs no branch.
        block = [minimum(first + step, rows - 1) for step in range(_ROWS)]
        for at in vectors(0, columns):
            packed = destination(at.offset)
            for row in block:
                source(row + 2 * _ROWS).prefetch(at.offset)
                packed.row(row)[Span(0, at.lanes)] = source(row).read(at)


def _transposed(square: list[Value]) -> list[Value]:
    """Of 16 vectors: first each 4 x 4 block in its place, and then the blocks."""
    rows = [
        each for at in range(0, 16, _ROWS) for each in transpose_groups(square[at : at + _ROWS])
    ]
    halves = [[lane for lane in range(32) if lane // _ROWS % 2 == odd] for odd in (0, 1)]
    for _ in range(2):
        pairs = [(rows[at], rows[at + _ROWS]) for at in range(16) if at // _ROWS % 2 == 0]
        rows = [shuffle(pair, half) for half in halves for pair in pairs]
    return rows


def _transpose(source: _Runs, destination: _Destination, rows: Value, columns: Value) -> None:
    lanes, whole_rows = target().lanes, where(rows < _ROWS, 0, rows)
    for first in loop(0, columns, lanes):
        packed, exists = destination(first), Span(first, lanes, minimum(columns - first, lanes))
        # Past the last column the loads repeat it, and `exists` zeroes them.
        lines = [source(minimum(first + lane, columns - 1)) for lane in range(lanes)]
        for is_full in either(columns - first >= lanes):
            # Sixteen lines may fall in one set of L1, which holds eight, so each is read at once.
            squares = rows - rows % lanes if lanes == LINE_FLOATS else 0
            for row in loop(0, squares, lanes) if lanes == LINE_FLOATS else ():
                for lane in range(lanes):
                    source(first + lanes + lane).prefetch(row)
                square = _transposed([line.read(Span(row, lanes)) for line in lines])
                for step, value in enumerate(square):
                    packed.row(row + step)[Span(0, lanes)] = (
                        value if is_full else exists.fill(value, 0.0)
                    )
            for start in loop(squares, whole_rows, _ROWS):
                row = minimum(start, rows - _ROWS)  # the last round may overlap the one before
                # A line lasts four rounds, so each round asks for a quarter of the next columns.
                for lane in range(0, lanes, 4):
                    source(first + lanes + lane + row // _ROWS % 4).prefetch(row)
                # Loads put each run of four in its group of lanes, so only 4 x 4 shuffles are left.
                runs = [line.read(Span(row, _ROWS)) for line in lines]
                loaded = [concatenate(runs[lane::_ROWS]) for lane in range(_ROWS)]
                for step, value in enumerate(transpose_groups(loaded)):
                    packed.row(row + step)[Span(0, lanes)] = (
                        value if is_full else exists.fill(value, 0.0)
                    )
        for row in loop(whole_rows, rows):
            values = concatenate([line.read(row) for line in lines])
            packed.row(row)[Span(0, lanes)] = exists.fill(values, 0.0)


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
    *,
    pairs: str | None,
) -> None:
    def destination(column: Operand) -> Matrix:
        vector = column // target().lanes
        offset = vector // PANEL_VECTORS * panel_stride + vector % PANEL_VECTORS * vector_stride
        return Matrix(packed + offset, packed_row_stride)

    for by_rows in either(column_stride == 1):
        if by_rows:
            _copy(_runs(source, row_stride, pairs, "rows"), destination, rows, columns)
        else:
            _transpose(_runs(source, column_stride, pairs, "columns"), destination, rows, columns)


def pack(
    source: Matrix,
    packed: Panels,
    rows: Operand,
    columns: Operand,
    vector_stride: Value | None = None,
    pairs: str | None = None,
) -> None:
    """The vectors of a panel's row are adjacent, unless a `vector_stride` spreads them."""
    spacing = target().lanes if vector_stride is None else vector_stride
    _pack(source.start, packed.start, rows, columns, *source[1:], *packed[1:], spacing, pairs=pairs)


def pack_rows(
    source: Matrix, packed: Matrix, rows: Operand, columns: Operand, pairs: bool = False
) -> None:
    """Packs into plain rows, as the left operand of a product is read."""
    panels = Panels(packed.start, packed.row_stride, panel_columns())
    pack(source, panels, rows, columns, pairs="columns" if pairs else None)
