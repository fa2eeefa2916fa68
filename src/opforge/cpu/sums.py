"""Column sums: bias gradients, and the last step of any sum that threads took in parts."""

import torch
from torch import Tensor

from .. import memory
from ..jit import (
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
from .tuning import ELEMENT_WORK, threads_for

_COLUMNS = 1024  # a pass's columns: two float32 rows of them stay in L1
_ROWS = 8  # summed in a register; more rows at once would be more streams than are prefetched
_BLOCK = 64 * _ROWS  # rows summed apart from the total, which keeps rounding errors small


@kernel
def _column_sums_kernel(
    team: Team,
    matrix: Pointer,
    sums: Pointer,
    scratch: Pointer,
    rows: Int,
    columns: Int,
    row_stride: Int,
    parts: Int,
) -> None:
    """Sums each of `parts` ranges of rows of (rows, columns) into a row of `sums`."""
    total = scratch + team.index * (2 * _COLUMNS)
    partial = total + _COLUMNS
    passes = ceil_div(columns, _COLUMNS)
    for task in loop(*team.share(parts * passes)):
        part, column = task // passes, task % passes * _COLUMNS
        width = minimum(columns - column, _COLUMNS)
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
    """`matrix` is (rows, columns) with adjacent columns. `sums` is contiguous and has a row's size."""
    rows, columns = matrix.shape
    threads = threads_for(rows * columns * ELEMENT_WORK // 8)
    parts = threads if rows >= 2 * _ROWS * threads else 1
    partials = memory.empty((parts, columns), torch.float32) if parts > 1 else sums
    scratch = memory.workspace(threads * 2 * _COLUMNS)
    _column_sums_kernel(threads, matrix, partials, scratch, rows, columns, matrix.stride(0), parts)
    if parts > 1:
        _column_sums_kernel(threads, partials, sums, scratch, parts, columns, columns, 1)
    return sums
