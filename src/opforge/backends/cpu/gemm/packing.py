"""Copies a matrix into the layout that register tiles read, zero-padded to whole vectors.

A packed element is a 32-bit *word*. With KR = 1 it is a float32. With KR = 2 it is an int32 that
holds two terms which are neighbours in the depth: two bfloat16, or two int8 widened to int16.
Sizes along the depth count words, which are K steps.
"""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch

from ....jit import (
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
    when,
    where,
)
from ..tuning import LINE_FLOATS
from .matrices import PANEL_VECTORS, Matrix, Panels

_ROWS = 4  # that are copied at a time, which is also the side of a transposed block

_Axis = Literal["rows", "columns"]
_Destination = Callable[[Operand], Matrix]  # where the vector that starts at a column goes


def word_dtype(kr: int) -> torch.dtype:
    return torch.float32 if kr == 1 else torch.int32


class _Run(NamedTuple):
    """Words that are adjacent in the source. With two parts, each has one half of every word."""

    parts: list[Pointer]
    widens_int8: bool = False

    def read(self, at: Span | Operand) -> Value:
        if self.widens_int8:
            return self._read_int8(at if isinstance(at, Span) else Span(at, 1))
        low, *high = (part[at] for part in self.parts)
        return low.view(INT32) >> 16 | high[0].view(INT32) if high else low

    def _read_int8(self, at: Span) -> Value:
        if len(self.parts) == 2:
            low, high = (part[at].to(INT32) for part in self.parts)
            return low & 0xFFFF | high << 16
        terms = Span(2 * at.offset, 2 * at.lanes, None if at.count is None else 2 * at.count)
        return self.parts[0][terms].to(INT16).view(INT32, at.lanes)

    def prefetch(self, offset: Operand) -> None:
        elements_per_word = 2 // len(self.parts) if self.widens_int8 else 1
        for part in self.parts:
            (part + offset * elements_per_word).prefetch()


_Runs = Callable[[Operand], _Run]


def _runs(source: Pointer, stride: Operand, axis: _Axis, paired_axis: _Axis | None) -> _Runs:
    """Returns a function that gives each run. They are counted along `axis`, `stride` apart."""
    is_int8 = bool(paired_axis) and source.dtype is torch.int8
    if paired_axis == axis:
        return lambda index: _Run([source + (2 * index + at) * stride for at in (0, 1)], is_int8)
    dtype = torch.int32 if paired_axis and not is_int8 else source.dtype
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
    """Transposes 16 vectors of 16 lanes: first within each 4 x 4 block, and then the blocks."""
    rows = [row for at in range(0, 16, _ROWS) for row in transpose_groups(square[at : at + _ROWS])]
    halves = [[lane for lane in range(32) if lane // _ROWS % 2 == odd] for odd in (0, 1)]
    for _ in range(2):
        pairs = [(rows[at], rows[at + _ROWS]) for at in range(16) if at // _ROWS % 2 == 0]
        rows = [shuffle(pair, half) for half in halves for pair in pairs]
    return rows


def _transpose(source: _Runs, destination: _Destination, rows: Value, columns: Value) -> None:
    """Packs a column-major matrix, one vector of columns at a time."""
    lanes = target().lanes
    blocked_rows = where(rows < _ROWS, 0, rows)
    for first in loop(0, columns, lanes):
        packed = destination(first)
        present = Span(first, lanes, minimum(columns - first, lanes))
        # Past the last column the loads repeat it, and the stores put zeros in its place.
        lines = [source(minimum(first + lane, columns - 1)) for lane in range(lanes)]

        def store(row: Value, values: list[Value], is_full: bool) -> None:
            for step, value in enumerate(values):
                packed.row(row + step)[Span(0, lanes)] = (
                    value if is_full else present.fill(value, 0)
                )

        for is_full in either(columns - first >= lanes):
            # Sixteen lines may fall in one set of L1, which holds eight, so each is read at once.
            squares = rows - rows % lanes if lanes == LINE_FLOATS else 0
            for row in loop(0, squares, lanes) if lanes == LINE_FLOATS else ():
                for lane in range(lanes):
                    source(first + lanes + lane).prefetch(row)
                store(row, _transposed([line.read(Span(row, lanes)) for line in lines]), is_full)
            for start in loop(squares, blocked_rows, _ROWS):
                row = minimum(start, rows - _ROWS)  # the last round may overlap the one before
                # A line lasts four rounds, so each round asks for a quarter of the next columns.
                for lane in range(0, lanes, 4):
                    source(first + lanes + lane + row // _ROWS % 4).prefetch(row)
                # Loads put each run of four in its group of lanes, so only 4 x 4 shuffles are left.
                runs = [line.read(Span(row, _ROWS)) for line in lines]
                loaded = [concatenate(runs[lane::_ROWS]) for lane in range(_ROWS)]
                store(row, transpose_groups(loaded), is_full)
        for row in loop(blocked_rows, rows):
            store(row, [concatenate([line.read(row) for line in lines])], is_full=False)


@routine
def _pack(
    source: Matrix,
    packed: Panels,
    rows: Int,
    columns: Int,
    vector_stride: Int,
    *,
    paired_axis: _Axis | None,
) -> None:
    def destination(column: Operand) -> Matrix:
        vector = column // target().lanes
        panel = packed.start + vector // PANEL_VECTORS * packed.panel_stride
        return Matrix(panel + vector % PANEL_VECTORS * vector_stride, packed.row_stride)

    for is_row_major in either(source.column_stride == 1):
        if is_row_major:
            runs = _runs(source.start, source.row_stride, "rows", paired_axis)
            _copy(runs, destination, rows, columns)
        else:
            runs = _runs(source.start, source.column_stride, "columns", paired_axis)
            _transpose(runs, destination, rows, columns)


def pack_panels(
    source: Matrix,
    packed: Panels,
    steps: Operand,
    columns: Operand,
    kr: int = 1,
    vector_stride: Value | None = None,
) -> None:
    """Packs a right operand. A `vector_stride` spreads out the vectors of a panel's row."""
    spacing = target().lanes if vector_stride is None else vector_stride
    _pack(source, packed, steps, columns, spacing, paired_axis="rows" if kr == 2 else None)


def panels_or_copy(
    source: Matrix, buffer: Pointer, depth: Value, columns: Value, may_stay: Value
) -> Iterator[Panels]:
    """Yields a right operand in place if it `may_stay` and fills whole vectors, or else packed.

    It may stay only if its columns are adjacent. The caller's body is traced for both cases, since
    the dtype may differ between them.
    """
    for stays in either(may_stay & (columns % target().lanes == 0)):
        panels = Panels.in_place(source) if stays else Panels.packed(buffer, depth)
        if not stays:
            pack_panels(source, panels, depth, columns)
        yield panels


def strip_or_copy(
    source: Matrix, buffer: Matrix, rows: Value, steps: Value, must_copy: Value, kr: int = 1
) -> Matrix:
    """Returns a left operand as words: in place, unless it `must_copy` or has to be widened."""
    buffer = buffer.view(word_dtype(kr))

    def copy() -> None:
        paired_axis = "columns" if kr == 2 else None
        _pack(source, Panels.in_place(buffer), rows, steps, target().lanes, paired_axis=paired_axis)

    if source.start.dtype.itemsize * kr < buffer.start.dtype.itemsize:
        copy()
        return buffer
    with when(must_copy):
        copy()
    words = source.view(word_dtype(kr))._replace(row_stride=source.row_stride // kr)
    return words.unless(must_copy, buffer)
