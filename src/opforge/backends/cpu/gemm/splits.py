"""How threads share a product: each takes boxes of rows, columns and depth, and never waits."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from ....jit import Int, Team, Value, loop

# The time that a box takes, in multiply-adds, from the parts of (rows, columns, depth).
Cost = Callable[[int, int, int], float]

# Parts of the depth each have their own sums. These may have a sixteenth of the operands' elements,
# or this many for each thread.
_SUMS_PER_THREAD = 1 << 14
_SUMMING_WORK, _LAUNCH_WORK = 32, 1 << 17  # for an element of those sums, and for adding them up


class Sizes(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int


@cache
def _prime_factors(number: int) -> tuple[int, ...]:
    """The largest first."""
    least = next((each for each in range(2, number + 1) if number % each == 0), None)
    return (*_prime_factors(number // least), least) if least else ()


def split(threads: int, sizes: Sizes, cost: Cost) -> tuple[int, int, int]:
    """The parts of (rows, columns, depth) with which the slowest thread finishes soonest.

    Each prime factor of the number of boxes cuts whichever axis gains most by it, if any does.
    """
    batches, rows, columns, depth = sizes
    spare = max((rows + columns) * depth // 16, threads * _SUMS_PER_THREAD // batches)
    most_depth_parts = min(depth, spare // (rows * columns))

    def time(m: int, n: int, k: int) -> float:
        summing = 0 if k == 1 else _SUMMING_WORK * rows * columns / (m * n) + _LAUNCH_WORK / batches
        return cost(m, n, k) + summing

    def cut_into(boxes: int) -> tuple[float, tuple[int, int, int]]:
        best = cost(1, 1, 1), (1, 1, 1)
        for factor in _prime_factors(boxes):
            m, n, k = best[1]
            options = [(m * factor, n, k), (m, n * factor, k), (m, n, k * factor)]
            for parts in options[: 2 + (k * factor <= most_depth_parts)]:
                if (taken := time(*parts)) < best[0]:
                    best = taken, parts
        return best[0] * -(-batches * math.prod(best[1]) // threads), best[1]

    # Each matrix gets as many boxes as share out exactly, or enough for one turn or for many.
    exact = threads // math.gcd(threads, batches)
    counts = max(threads // batches, 1), 1 << (8 * threads // batches).bit_length()
    return min(map(cut_into, {min(exact, count) for count in counts}))[1]


class Boxes(NamedTuple):
    """`Sizes` and their parts, as a kernel takes them."""

    batches: Int
    rows: Int
    columns: Int
    depth: Int
    row_parts: Int
    column_parts: Int
    depth_parts: Int


class Box(NamedTuple):
    batch: Value
    slab: Value  # its matrix in a result of (depth_parts, batches, rows, columns)
    rows: tuple[Value, Value]
    columns: tuple[Value, Value]
    depth: tuple[Value, Value]


def own_boxes(team: Team, boxes: Boxes, row_granule: int, column_granule: int) -> Iterator[Box]:
    batches, rows, columns, depth, row_parts, column_parts, depth_parts = boxes
    for task in loop(*team.share(depth_parts * batches * column_parts * row_parts)):
        slab, box = task // (column_parts * row_parts), task % (column_parts * row_parts)
        yield Box(
            slab % batches,
            slab,
            Team(box % row_parts, row_parts).share(rows, row_granule),
            Team(box // row_parts, column_parts).share(columns, column_granule),
            Team(slab // batches, depth_parts).share(depth),
        )
