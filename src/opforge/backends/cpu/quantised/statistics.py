"""Measures the columns of a matrix that is about to be quantised."""

from collections.abc import Iterator
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....jit import (
    FLOAT32,
    INT32,
    INT64,
    Address,
    Int,
    Pointer,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    combine_all,
    constant,
    fma,
    fold,
    kernel,
    loop,
    magnitude,
    maximum,
    minimum,
    routine,
    sqrt,
    target,
    vectors,
    zeros,
)
from ....runtime.recording import empty, scratch
from ....spec.quantised import PANEL_ROWS
from ..arena import ThreadScratch, clear, row_stride
from ..copies import copy_block
from ..gemm.matrices import Matrix
from ..tuning import ELEMENT_WORK, LINE_FLOATS, padded, threads_for

__all__ = ["column_statistics"]

_STATISTICS = 3
# The rows are cut into parts by their number alone, so that no sum depends on the threads.
_MOST_PARTS = 128
_LEAST_PART_ROWS = 4 * PANEL_ROWS
_PEAK_LIMIT = 2.0**120  # within which both a peak and its inverse are normal numbers
_CHAINS = 4


@routine
def _stage(source: Matrix, staged: Pointer, rows: Int, depth: Int) -> None:
    start = constant(0, INT64)
    copy_block(source, Matrix(staged, row_stride(depth)), start, rows, start, depth)


class FloatRows(NamedTuple):
    """A matrix of any floats and strides, which is read through one panel's worth of scratch."""

    start: Address
    row_stride: Int
    column_stride: Int
    rows: Int
    depth: Int

    @staticmethod
    def of(matrix: Tensor) -> "FloatRows":
        return FloatRows(matrix, *matrix.stride(), *matrix.shape)

    @property
    def scratch_floats(self) -> Any:
        return PANEL_ROWS * row_stride(self.depth)

    def read(self, first: Value, stop: Value, staged: Pointer) -> Iterator[tuple[Value, Pointer]]:
        """Yields the index and the float32 values of each of these rows that exists."""
        source = Matrix(self.start, self.row_stride, self.column_stride)
        for top, count in blocks(first, minimum(stop, self.rows), PANEL_ROWS):
            _stage(source.corner(top), staged, count, self.depth)
            for row in loop(0, count):
                yield top + row, staged + row * row_stride(self.depth)


def _higher(first: Value, second: Value) -> Value:
    """Compares magnitudes as integers. Of floats, LLVM would make a slow masked store on AVX2."""
    return maximum(first.view(INT32), second.view(INT32)).view(FLOAT32)


@routine
def _add_row(row: Pointer, totals: Matrix, depth: Int) -> None:
    """Scales a row to length 1, and adds it to the statistics. Infinity makes them NaN."""
    lanes = target().lanes
    peaks = [Variable(zeros(lanes)) for _ in range(_CHAINS)]
    for at in vectors(0, depth, unroll=_CHAINS):
        peaks[at.slot].set(maximum(peaks[at.slot], magnitude(row[at])))
    peak = fold(combine_all(peaks, maximum), maximum)
    shrink = 1.0 / minimum(maximum(peak, 1 / _PEAK_LIMIT), _PEAK_LIMIT)
    squares = [Variable(zeros(lanes)) for _ in range(_CHAINS)]
    for at in vectors(0, depth, unroll=_CHAINS):
        shrunk = row[at] * shrink
        squares[at.slot].set(fma(shrunk, shrunk, squares[at.slot]))
    inverse_length = 1.0 / sqrt(maximum(fold(combine_all(squares)), 1 / _PEAK_LIMIT))
    sums, sums_of_squares, column_peaks = map(totals.row, range(_STATISTICS))
    for at in vectors(0, depth):
        unit = row[at] * shrink * inverse_length
        sums[at.whole] = sums[at.whole] + unit
        sums_of_squares[at.whole] = fma(unit, unit, sums_of_squares[at.whole])
        column_peaks[at.whole] = _higher(column_peaks[at.whole], magnitude(unit))


def _totals(partials: Pointer, part: Value, depth: Value) -> Matrix:
    return Matrix(partials + part * _STATISTICS * padded(depth), padded(depth))


@kernel
def _measure_kernel(
    team: Team, staging: ThreadScratch, matrix: FloatRows, partials: Pointer, part_rows: Int
) -> None:
    staged = staging.of_thread(team.thread)
    for part in loop(*team.share(ceil_div(matrix.rows, part_rows))):
        totals = _totals(partials, part, matrix.depth)
        clear(totals.start, _STATISTICS * totals.row_stride)
        for _, row in matrix.read(part * part_rows, (part + 1) * part_rows, staged):
            _add_row(row, totals, matrix.depth)


@kernel
def _combine_kernel(team: Team, partials: Pointer, out: Pointer, parts: Int, depth: Int) -> None:
    start, stop = team.share(depth, LINE_FLOATS)
    first = _totals(partials, constant(0, INT64), depth)
    for index, combine in enumerate((add, add, _higher)):
        total = first.row(index)
        for part in loop(1, parts):
            other = _totals(partials, part, depth).row(index)
            for at in vectors(start, stop):
                total[at.whole] = combine(total[at.whole], other[at.whole])
        for at in vectors(start, stop):
            (out + index * depth)[at] = total[at.whole]


def column_statistics(matrix: Tensor) -> Tensor:
    rows, depth = matrix.shape
    source = FloatRows.of(matrix)
    part_rows = max(ceil_div(rows, _MOST_PARTS * PANEL_ROWS) * PANEL_ROWS, _LEAST_PART_ROWS)
    parts = ceil_div(rows, part_rows)
    partials = scratch(parts * _STATISTICS * padded(depth))
    threads = min(threads_for(matrix.numel() * ELEMENT_WORK), parts)
    staging = ThreadScratch.allocate(threads, source.scratch_floats)
    _measure_kernel(threads, staging, source, partials, part_rows)
    out = empty((_STATISTICS, depth), torch.float32)
    _combine_kernel(threads_for(partials.numel() * ELEMENT_WORK), partials, out, parts, depth)
    return out
