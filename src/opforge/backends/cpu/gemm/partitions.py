"""How threads share a product: each takes partitions of its three axes, and never waits."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from ....jit import Int, Split, Team, Value, ceil_div, loop
from .matrices import Extent, Range

# Returns the time that one partition takes, in multiply-adds, given the numbers of parts of the
# rows, the columns and the depth.
Cost = Callable[[int, int, int], float]

# Each part of the depth has sums of its own. These may have a sixteenth of the operands' elements,
# or this many for each thread.
_SUMS_PER_THREAD = 1 << 14
_SUMMING_WORK = 32  # for an element of those sums
_LAUNCH_WORK = 1 << 17  # for the kernel that adds them up
_MOST_FACTORED_PARTS = 4  # for which prime factors alone find the best grid
_PRICE_OF_TASKS = 1.02  # the most by which smaller partitions may slow a launch on equal cores


class ProductShape(NamedTuple):
    """The sizes of a batch of products of (rows, depth) by (depth, columns)."""

    batches: Int
    rows: Int
    columns: Int
    depth: Int


class Partitioning(NamedTuple):
    """A product, and the number of parts into which each of its axes is cut."""

    shape: ProductShape
    parts: Extent

    @property
    def largest(self) -> Extent:
        """The extent of a partition, before it is rounded to any granule."""
        return Extent(*map(ceil_div, self.shape[1:], self.parts))

    @property
    def total(self) -> Int:
        """The number of partitions in all the products of the batch."""
        return self.parts.depth * self.shape.batches * self.parts.columns * self.parts.rows


class Partition(NamedTuple):
    """The ranges of one product of the batch that a thread computes in one go."""

    rows: Range
    columns: Range
    depth: Range
    batch: Int = 0
    result_index: Int = 0  # of its matrix in a result of (depth parts, batches, rows, columns)


@cache
def _prime_factors(number: int) -> tuple[int, ...]:
    """Returns the prime factors, the largest first."""
    least = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return (*_prime_factors(number // least), least) if least else ()


@cache
def _grids(count: int) -> list[tuple[int, int]]:
    """Returns the pairs whose product is at most `count`, and in which neither could be larger."""
    pairs = [(side, count // side) for side in range(1, math.isqrt(count) + 1)]
    return pairs + [pair[::-1] for pair in pairs]


def partitioned(split: Split, shape: ProductShape, cost: Cost) -> Partitioning:
    """Returns the partitioning with which the slowest thread finishes soonest.

    Each prime factor of the number of partitions cuts whichever axis gains most by it, if any does.
    With many threads, a grid that leaves a few of them out may fit the granules better.
    If the split has tasks, there are as many partitions as those allow, unless that costs time.
    """
    threads = split.threads
    batches, rows, columns, depth = shape
    most_sums = max((rows + columns) * depth // 16, threads * _SUMS_PER_THREAD // batches)
    most_depth_parts = min(depth, most_sums // (rows * columns))

    def time(m: int, n: int, k: int) -> float:
        summing = 0 if k == 1 else _SUMMING_WORK * rows * columns / (m * n) + _LAUNCH_WORK / batches
        return cost(m, n, k) + summing

    def cut_into(count: int) -> tuple[float, tuple[int, int, int]]:
        best_time, best_parts = cost(1, 1, 1), (1, 1, 1)
        for factor in _prime_factors(count):
            m, n, k = best_parts
            options = [(m * factor, n, k), (m, n * factor, k)]
            if k * factor <= most_depth_parts:
                options.append((m, n, k * factor))
            for parts in options:
                if (taken := time(*parts)) < best_time:
                    best_time, best_parts = taken, parts
        if count > _MOST_FACTORED_PARTS:
            for k in {1, best_parts[2]}:
                for m, n in _grids(count // k):
                    if (taken := time(m, n, k)) < best_time:
                        best_time, best_parts = taken, (m, n, k)
        rounds = -(-batches * math.prod(best_parts) // threads)
        return best_time * rounds, best_parts

    # Each matrix gets as many partitions as share out exactly, or enough for one round or for many.
    exact = threads // math.gcd(threads, batches)
    counts = max(threads // batches, 1), 1 << (8 * threads // batches).bit_length()
    least_time, parts = min(map(cut_into, {min(exact, count) for count in counts}))
    count = split.tasks // batches
    while count > math.prod(parts):
        time_in_tasks, finer_parts = cut_into(count)
        if time_in_tasks <= _PRICE_OF_TASKS * least_time:
            return Partitioning(shape, Extent(*finer_parts))
        count //= 2
    return Partitioning(shape, Extent(*parts))


def own_partitions(team: Team, partitioning: Partitioning, granules: Extent) -> Iterator[Partition]:
    """Yields this thread's partitions, whose bounds are multiples of the `granules`."""
    shape, parts = partitioning
    per_matrix = parts.columns * parts.rows

    def part(index: Value, count: Value, size: Value, granule: int) -> Range:
        return Team(index, count).share(size, granule)

    for task in loop(*team.share(partitioning.total)):
        matrix = task // per_matrix
        within = task % per_matrix
        yield Partition(
            rows=part(within % parts.rows, parts.rows, shape.rows, granules.rows),
            columns=part(within // parts.rows, parts.columns, shape.columns, granules.columns),
            depth=part(matrix // shape.batches, parts.depth, shape.depth, granules.depth),
            batch=matrix % shape.batches,
            result_index=matrix,
        )
