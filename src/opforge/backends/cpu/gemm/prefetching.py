"""Fetches the operands that a product needs next, a few lines at a time while its tiles compute."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ....jit import (
    CACHE_LINE,
    INT64,
    Count,
    Operand,
    Pointer,
    Value,
    Variable,
    constant,
    maximum,
    minimum,
    repeat_while,
    where,
)
from ....jit.foreign import at_address
from .matrices import Matrix, panel_columns

# A full tile pauses after this many K steps to ask for a burst of lines. That is a line every 24
# cycles, which is about what one core gets from memory.
STEPS_BETWEEN_PREFETCHES = 32
_BURST_BYTES = 8 * CACHE_LINE


class Region(NamedTuple):
    """Memory that will be needed soon: `runs` runs of `length` bytes, `stride` bytes apart."""

    start: Pointer
    runs: Operand
    length: Operand
    stride: Operand
    bursts: Operand = 1  # that a tile asks for in each of its pauses

    @staticmethod
    def empty() -> "Region":
        return Region(at_address(constant(0, INT64), torch.uint8), 0, 0, 0)

    @staticmethod
    def of_floats(start: Pointer, count: Operand) -> "Region":
        return Region(start, 1, count * torch.float32.itemsize, 0)

    @staticmethod
    def of(matrix: Matrix, rows: Value, columns: Value) -> "Region":
        is_row_major = constant(1, INT64) == matrix.column_stride
        itemsize = matrix.start.dtype.itemsize
        return Region(
            matrix.start,
            runs=where(is_row_major, rows, columns),
            length=where(is_row_major, columns, rows) * itemsize,
            stride=where(is_row_major, matrix.row_stride, matrix.column_stride) * itemsize,
        )

    def in_bytes(self) -> "Region":
        return self._replace(start=self.start.view(torch.uint8))

    def only_if(self, condition: Value) -> "Region":
        return self._replace(runs=where(condition, self.runs, 0))

    def part(self, start: Value, stop: Value, whole: Value) -> "Region":
        """Returns the runs from the fraction start / whole to the fraction stop / whole."""
        first = self.runs * start // whole
        last = self.runs * stop // whole
        return self._replace(start=self.in_bytes().start + first * self.stride, runs=last - first)

    def unless(self, condition: Value, other: "Region") -> "Region":
        """Returns this region, or `other` where `condition` holds."""
        start = self.in_bytes().start.unless(condition, other.in_bytes().start)
        sizes = (where(condition, *pair) for pair in zip(other[1:], self[1:], strict=True))
        return Region(start, *sizes)


def bursts_for(tiles: Count, word_bytes: int) -> Count:
    """Returns the bursts per pause that fetch the next block while this one is multiplied.

    `tiles` tiles use each panel, and a word of a panel is read from `word_bytes` of memory.
    """
    used = STEPS_BETWEEN_PREFETCHES * panel_columns() * word_bytes
    asked = (maximum(tiles, 1) if isinstance(tiles, Value) else max(tiles, 1)) * _BURST_BYTES
    return (asked + (used - 1)) // asked


def prefetcher(region: Region) -> Callable[[], None]:
    """Returns a function that emits one pause, which goes on where the last one stopped."""
    start, runs, length, stride, bursts = region
    run = Variable(0)
    offset = Variable(0)

    def pause() -> None:
        burst = Variable(where(run < runs, 0, bursts))
        for done in repeat_while(burst, bursts):
            for line in range(0, _BURST_BYTES, CACHE_LINE):
                (start + run * stride + minimum(offset + line, length - 1)).prefetch(level=2)
            ends_run = offset + _BURST_BYTES >= length
            run.set(run + ends_run.to(INT64))
            offset.set(where(ends_run, 0, offset + _BURST_BYTES))
            burst.set(where(run < runs, done + 1, bursts))

    return pause


class RegionQueue:
    """Shares several regions among the products that run before they are needed."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = regions
        self._current = Variable(0)
        self._taken_runs = Variable(0)

    def take(self, runs: Value) -> Region:
        """Returns at most this many of the runs that are left."""
        region = self._regions[0]._replace(runs=0, length=0, stride=0)
        for index, other in enumerate(self._regions):
            region = region.unless(self._current == index, other)
        taken = self._taken_runs.get()
        ends_region = taken + runs >= region.runs
        self._current += ends_region.to(INT64)
        self._taken_runs.set(where(ends_region, 0, taken + runs))
        start = region.start + taken * region.stride
        return region._replace(start=start, runs=minimum(region.runs - taken, runs))
