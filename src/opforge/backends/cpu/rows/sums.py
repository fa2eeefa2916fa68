"""Column sums: bias gradients, and the last step of any sum that threads took in parts."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import (
    Address,
    Int,
    Pointer,
    Team,
    blocks,
    ceil_div,
    combine_all,
    either,
    kernel,
    loop,
    minimum,
    vectors,
    zeros,
)
from ....runtime import recording
from ..tuning import ELEMENT_WORK, padded, threads_for

__all__ = ["column_sums"]

_COLUMNS = 1024  # the most in a pass: two float32 rows of them stay in L1
_ROWS = 8  # summed in a register; more rows at once would be more streams than are prefetched
_BLOCK = 64 * _ROWS  # rows summed apart from the total, which keeps rounding errors small
_THREAD_FLOATS = 2 * _COLUMNS  # a thread's scratch: a row for the total, and one for the block


class _Summed(NamedTuple):
    """A matrix with adjacent columns, and how its sums are cut into tasks."""

    start: Address
    rows: Int
    columns: Int
    row_stride: Int
    parts: Int  # the ranges of rows, each of which has its own row of sums
    pass_columns: Int  # the columns of one task

    @staticmethod
    def of(matrix: Tensor, parts: int, pass_columns: int) -> "_Summed":
        rows, columns = matrix.shape
        return _Summed(matrix, rows, columns, matrix.stride(0), parts, pass_columns)


@kernel
def _column_sums_kernel(team: Team, scratch: Pointer, summed: _Summed, sums: Pointer) -> None:
    """Sums each part's rows into a row of `sums`, which is (parts, columns)."""
    matrix, rows, columns, row_stride, parts, pass_columns = summed
    total = scratch + team.index * _THREAD_FLOATS
    partial = total + _COLUMNS
    passes = ceil_div(columns, pass_columns)
    for task in loop(*team.share(parts * passes)):
        part = task // passes
        column = task % passes * pass_columns
        width = minimum(columns - column, pass_columns)
        for at in vectors(0, width):
            total[at.whole] = partial[at.whole] = zeros(at.lanes)
        for block, length in blocks(*Team(part, parts).share(rows), _BLOCK):
            for first, height in blocks(block, block + length, _ROWS):
                source = matrix + first * row_stride + column
                for full in either(height == _ROWS):
                    for at in vectors(0, width):
                        if full:
                            terms = [(source + row * row_stride)[at] for row in range(_ROWS)]
                            partial[at.whole] += combine_all(terms)
                        else:
                            for row in loop(0, height):
                                partial[at.whole] += (source + row * row_stride)[at]
            for at in vectors(0, width):
                total[at.whole] += partial[at.whole]
                partial[at.whole] = zeros(at.lanes)
        for at in vectors(0, width):
            (sums + part * columns + column)[at] = total[at.whole]


def sum_rows_into(sums: Tensor, matrix: Tensor) -> Tensor:
    """Adds up the rows of a matrix with adjacent columns, into a contiguous tensor of any shape."""
    rows, columns = matrix.shape
    wide = torch.float32
    threads = threads_for(rows * columns * ELEMENT_WORK // 8)
    scratch = recording.scratch(threads * _THREAD_FLOATS)
    # Every variant is built now, so that no later size has to wait for the compiler.
    for dtypes in (matrix.dtype, sums.dtype), (matrix.dtype, wide), (wide, sums.dtype):
        _column_sums_kernel.build(wide, *dtypes)
    if threads > 1 and rows >= 2 * _ROWS * threads:
        parts = recording.empty((threads, columns), wide)
        _column_sums_kernel(threads, scratch, _Summed.of(matrix, threads, _COLUMNS), parts)
        matrix = parts
    narrow = min(padded(ceil_div(max(columns, 1), threads)), _COLUMNS)  # a pass for every thread
    _column_sums_kernel(threads, scratch, _Summed.of(matrix, 1, narrow), sums)
    return sums


def column_sums(matrix: Tensor) -> Tensor:
    return sum_rows_into(recording.empty(matrix.shape[1:], matrix.dtype), matrix)
