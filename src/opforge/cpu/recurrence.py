"""The time loop of a recurrent layer, and how threads share it. Nothing here knows the cell.

A *run* is one direction over one slice of the batch. Runs are independent, so the best split
gives each thread its own. With too few rows for that, or weights too large for one core's cache,
a *crew* of threads shares a run: each member takes some hidden units, and all meet at every step.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..jit import (
    CACHE_LINE,
    Barrier,
    Pointer,
    Team,
    Value,
    ceil_div,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from .tuning import L2_BYTES

_SLICE_ROWS = 64  # enough to hide fetching weights from L3, and few enough for gates to stay in L2
_COUNTER_STRIDE = 2 * CACHE_LINE // 8  # int64 values: prefetchers fetch lines in pairs


class Split(NamedTuple):
    threads: int
    crew_size: int
    slices: int

    def new_barriers(self) -> Tensor | None:
        """The counters on which the crews of one launch meet."""
        if self.crew_size == 1:
            return None
        return torch.zeros(self.threads * _COUNTER_STRIDE, dtype=torch.int64, device="cpu")


@lru_cache(maxsize=4096)
def split(threads: int, directions: int, batch: int, gates: int, inputs: int, hidden: int) -> Split:
    """Picks the crew size that makes a step shortest."""

    def with_crews_of(size: int) -> Split:
        crews = threads // size
        fewest = crews // math.gcd(crews, directions)  # that give each crew as many runs
        slices = min(batch, fewest * ceil_div(batch, fewest * _SLICE_ROWS))
        return Split(min(crews, directions * slices) * size, size, slices)

    def step_time(option: Split) -> float:
        """In multiply-adds. A weight arrives from L2 as slowly as 2 rows use it, from L3 as 5."""
        rows, columns = ceil_div(batch, option.slices), gates * hidden / option.crew_size
        fetch = 2 if 4 * columns * hidden < 0.8 * L2_BYTES else 5
        meeting = 0 if option.crew_size == 1 else 12_000 + 16 * rows * hidden
        turns = ceil_div(directions * option.slices, option.threads // option.crew_size)
        return turns * (columns * (max(rows, fetch) * hidden + rows * (inputs + 32)) + meeting)

    return min(map(with_crews_of, range(1, min(threads, ceil_div(hidden, 32)) + 1)), key=step_time)


class Schedule(NamedTuple):
    starts: Tensor | None  # (T + 1,), the first token of each step, if the sequence is packed
    bounds: Tensor | None  # (slices + 1,), the first row of each slice, likewise
    slice_rows: int  # the most in any slice


def schedule(plan: Split, batch: int, batch_sizes: Tensor | None) -> Schedule:
    if batch_sizes is None:
        return Schedule(None, None, ceil_div(batch, plan.slices))
    sizes = batch_sizes.tolist()
    cuts = _balanced_cuts(sizes, plan.slices)
    starts = torch.nn.functional.pad(batch_sizes.cumsum(0), (1, 0))
    longest = max(stop - start for start, stop in itertools.pairwise(cuts))
    return Schedule(starts, starts.new_tensor(cuts), longest)


def with_adjacent_features(sequence: Tensor) -> tuple[Tensor, int, int]:
    """A sequence, padded or packed, and its (time, row) strides. Copied only if it has to be."""
    if sequence.stride(-1) != 1 and sequence.shape[-1] > 1:
        sequence = sequence.contiguous()
    return sequence, sequence.stride(0), sequence.stride(-2)


def _balanced_cuts(batch_sizes: list[int], slices: int) -> list[int]:
    """Long sequences come first, so slices with equal tokens have unequal rows."""
    ascending = batch_sizes[::-1]
    lengths = (len(ascending) - bisect.bisect_right(ascending, row) for row in range(ascending[-1]))
    tokens = list(itertools.accumulate(lengths, initial=0))
    return [bisect.bisect_left(tokens, tokens[-1] * cut / slices) for cut in range(slices + 1)]


@dataclass(frozen=True, eq=False)
class Step:
    time: Value
    token: Value  # the index of the run's first row among all tokens
    rows: Value


@dataclass(frozen=True, eq=False)
class Run:
    direction: Value
    first_row: Value
    rows: Value
    crew: Team
    leader: Value  # the crew's first thread, whose scratch holds what the members share
    barrier: Barrier | None
    _steps: Value
    _batch: Value
    _starts: Pointer | None

    def step(self, index: Value) -> Step:
        """The `index`-th step in this run's direction."""
        time = where(self.direction == 0, index, self._steps - 1 - index)
        if not self._starts:
            return Step(time, time * self._batch + self.first_row, self.rows)
        token = self._starts[time] + self.first_row
        return Step(time, token, maximum(minimum(self._starts[time + 1] - token, self.rows), 0))

    def offset(self, step: Step, time_stride: Value, row_stride: Value) -> Value:
        """Where a step's first row lies in a sequence with these strides."""
        if self._starts:
            return step.token * row_stride
        return step.time * time_stride + self.first_row * row_stride

    def meet(self) -> None:
        if self.barrier:
            self.barrier.wait()


def runs(
    team: Team,
    starts: Pointer | None,
    bounds: Pointer | None,
    arrivals: Pointer | None,
    crew_size: Value,
    slices: Value,
    directions: Value,
    steps: Value,
    batch: Value,
) -> Iterator[Run]:
    """This thread's runs. Crews form from the threads granted, so none waits for an absent one."""
    size = minimum(crew_size, team.size)
    crews, crew = Team(team.index // size, team.size // size), Team(team.index % size, size)
    barrier = arrivals and Barrier(crew, arrivals + crews.index * _COUNTER_STRIDE)
    with when(crews.index < crews.size):
        for run in loop(*crews.share(directions * slices)):
            part = run % slices
            first, stop = (
                (bounds[part], bounds[part + 1]) if bounds else Team(part, slices).share(batch)
            )
            leader = crews.index * size
            yield Run(
                run // slices, first, stop - first, crew, leader, barrier, steps, batch, starts
            )
