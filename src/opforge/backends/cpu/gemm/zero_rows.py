"""Finds the rows of a gradient that are all zero, as ignored labels and padding make them.

A product leaves such *dead* rows out, except for the first. That one stands for the others, and so
has NaN wherever they would, from zero times infinity.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import (
    INT64,
    Address,
    Int,
    Pointer,
    Team,
    Value,
    Variable,
    any_lane,
    constant,
    kernel,
    loop,
    magnitude,
    minimum,
    repeat_while,
    target,
    vectors,
    when,
    where,
    zeros,
)
from ....runtime.recording import empty
from ..tuning import LINE_FLOATS, threads_for
from .matrices import Matrix

_LEAST_DEAD_SHARE = 1 / 16  # that repays gathering the live rows
_SCANNED_AT_ONCE = 32 * LINE_FLOATS


class LiveRows(NamedTuple):
    """The rows that a product has to compute. All five are int64."""

    count: Address
    indices: Address  # in ascending order
    places: Address  # for each row, where it or its stand-in is among those
    are_few: Address  # a flag
    are_most: Address  # its opposite


class _Rows(NamedTuple):
    matrix: Matrix
    width: Int

    def is_zero(self, row: Value) -> Value:
        """Reads only the first line of a row that has other values."""
        x = self.matrix.row(row)
        done = Variable(0)
        found = Variable(0)
        for first in repeat_while(done, self.width):
            stop = minimum(first + where(first == 0, LINE_FLOATS, _SCANNED_AT_ONCE), self.width)
            total = Variable(zeros(target().lanes))
            for at in vectors(first, stop):
                total += magnitude(x[at])
            found.set(any_lane(total != 0.0).to(INT64))
            done.set(where(found != 0, self.width, stop))
        return found == 0

    def is_finite(self, row: Value) -> Value:
        x = self.matrix.row(row)
        total = Variable(zeros(target().lanes))
        for at in vectors(0, self.width):
            total += x[at] * 0.0
        return ~any_lane(total != 0.0)


@kernel
def _mark_kernel(team: Team, is_dead: Pointer, first: _Rows, second: _Rows, rows: Int) -> None:
    """Marks the zero rows of one matrix, or the pairs of rows that are zero times finite."""
    pairs = [(first, second), (second, first)] if second.matrix.start else [(first, None)]
    # Threads take turns, since the dead rows tend to be neighbours.
    for row in loop(team.index, rows, team.size):
        is_dead[row] = constant(0, INT64)
        for own, other in pairs:
            with when(own.is_zero(row)):
                is_dead[row] = is_dead[row] | (other.is_finite(row).to(INT64) if other else 1)


@kernel
def _list_kernel(team: Team, is_dead: Pointer, live: LiveRows, rows: Int, most_few: Int) -> None:
    count = Variable(0)
    first_dead = Variable(rows)
    for row in loop(0, rows):
        is_skipped = (is_dead[row] != 0) & (first_dead < row)
        first_dead.set(where(is_dead[row] != 0, minimum(first_dead, row), first_dead))
        live.indices[count.get()] = row
        live.places[row] = where(is_skipped, first_dead, count)
        count += (~is_skipped).to(INT64)
    live.count[0] = count.get()
    live.are_few[0] = (count <= most_few).to(INT64)
    live.are_most[0] = (count > most_few).to(INT64)


def find_live_rows(first: Tensor, second: Tensor | None = None) -> LiveRows:
    """Plans the search of one matrix, or of two whose rows meet in a sum. Columns are adjacent."""
    rows = len(first)
    is_dead, indices, places = (empty((rows,), torch.int64) for _ in range(3))
    count, are_few, are_most = (empty((1,), torch.int64) for _ in range(3))
    live = LiveRows(count, indices, places, are_few, are_most)
    operands = [
        _Rows(Matrix(None, 0), 0) if x is None else _Rows(Matrix(x, x.stride(0)), x.shape[1])
        for x in (first, second)
    ]
    _mark_kernel(threads_for(first.numel()), is_dead, *operands, rows)
    _list_kernel(1, is_dead, live, rows, int(rows * (1 - _LEAST_DEAD_SHARE)))
    return live
