"""The time loop of a recurrent layer, and how threads share it. Nothing here knows the cell.

A *run* is one direction over one slice of the batch. Runs are independent, so the best split
gives each thread its own. With too few rows for that, or weights too large for one core's cache,
a *crew* of threads shares a run: each member takes some hidden units, and all meet at every step.
"""

import bisect
import ctypes
import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import (
    CACHE_LINE,
    Barrier,
    Pointer,
    Team,
    Value,
    ceil_div,
    kernel,
    loop,
    max_barrier_threads,
    maximum,
    minimum,
    when,
    where,
)
from ..gemm.matrices import Matrix
from ..plans import Plan
from ..tuning import L2_BYTES, threads_for

_SLICE_ROWS = 64  # enough to hide fetching weights from L3, and few enough for gates to stay in L2
_COUNTER_BYTES = 2 * CACHE_LINE  # prefetchers fetch lines in pairs


class Steps(NamedTuple):
    count: int  # type: ignore[assignment]
    batch: int
    tokens: int
    batch_sizes: tuple[int, ...] | None  # if the sequence is packed
    is_reversed: bool  # whether the first direction is the one that reads time backwards

    @staticmethod
    def of(sequence: Tensor, batch_sizes: Tensor | None, batch: int, is_reversed: bool) -> "Steps":
        if batch_sizes is None:
            return Steps(sequence.shape[0], batch, sequence.shape[0] * batch, None, is_reversed)
        sizes = tuple(batch_sizes.tolist())
        return Steps(len(sizes), batch, sequence.shape[0], sizes, is_reversed)


def with_adjacent_features(sequence: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """A sequence, padded or packed, and its (time, row) strides. Copied only if it has to be."""
    if sequence.stride(-1) != 1 and sequence.shape[-1] > 1:
        sequence = sequence.contiguous()
    strides = sequence.stride()
    return sequence, (strides[0], strides[-2])


class _Split(NamedTuple):
    threads: int
    crew_size: int
    slices: int


class Product(NamedTuple):
    """What a step computes for each row: (inputs + hidden) terms for each gate of each unit."""

    gates: int
    inputs: int
    hidden: int
    granule: int  # a crew shares the hidden units in multiples of this


def _split(threads: int, directions: int, batch: int, product: Product) -> _Split:
    """Picks the crew size that makes a step shortest."""
    gates, inputs, hidden, granule = product

    def with_crews_of(size: int) -> _Split:
        crews = threads // size
        fewest = crews // math.gcd(crews, directions)  # that give each crew as many runs
        slices = min(batch, fewest * ceil_div(batch, fewest * _SLICE_ROWS))
        return _Split(min(crews, directions * slices) * size, size, slices)

    def step_time(option: _Split) -> float:
        """In multiply-adds. A weight arrives from L2 as slowly as 2 rows use it, from L3 as 5."""
        rows = ceil_div(batch, option.slices)
        columns = gates * min(hidden, ceil_div(hidden, option.crew_size * granule) * granule)
        is_cached = 4 * columns * hidden < 0.8 * L2_BYTES
        # Prefetching hides most of a fetch from L3 behind the arithmetic, but not all.
        per_weight = max(rows, 2) if is_cached else max(rows + 2, 5)
        # The barrier, and each row of the state crossing between cores, as measured on Zen 3.
        meeting = 0 if option.crew_size == 1 else 18_000 + (16 + 64 * (rows - 1)) * hidden
        turns = ceil_div(directions * option.slices, option.threads // option.crew_size)
        return turns * (columns * (per_weight * hidden + rows * (inputs + 32)) + meeting)

    return min(map(with_crews_of, range(1, min(threads, ceil_div(hidden, 32)) + 1)), key=step_time)


def _balanced_cuts(batch_sizes: Sequence[int], slices: int) -> list[int]:
    """Long sequences come first, so slices with equal tokens have unequal rows."""
    ascending = batch_sizes[::-1]
    lengths = (len(ascending) - bisect.bisect_right(ascending, row) for row in range(ascending[-1]))
    tokens = list(itertools.accumulate(lengths, initial=0))
    return [bisect.bisect_left(tokens, tokens[-1] * cut / slices) for cut in range(slices + 1)]


class Schedule:
    """Who runs what in one launch of a time loop."""

    def __init__(self, steps: Steps, directions: int, product: Product) -> None:
        gates, inputs, hidden, _ = product
        work = (
            directions * (steps.tokens + 4 * steps.count) * gates * hidden * (inputs + hidden + 64)
        )
        self.threads, self._crew_size, slices = _split(
            min(threads_for(work), max_barrier_threads()), directions, steps.batch, product
        )
        self.slice_rows = ceil_div(steps.batch, slices)  # the most in any slice
        self._timetable = None
        if steps.batch_sizes is not None:
            cuts = _balanced_cuts(steps.batch_sizes, slices)
            self.slice_rows = max(stop - start for start, stop in itertools.pairwise(cuts))
            self._timetable = array(
                "q", [*itertools.accumulate(steps.batch_sizes, initial=0), *cuts]
            )
        self._scalars = (
            self._crew_size,
            slices,
            self.slice_rows,
            directions,
            steps.is_reversed,
            steps.count,
            steps.batch,
        )

    def prepare(
        self,
        time_loop: kernel,
        dtypes: Sequence[torch.dtype | None],
        scalars: Sequence[int],
        **constants: object,
    ) -> Plan:
        """Adds the arguments for `runs` to a kernel's own. The plan counts only their scratch."""
        timetable, meets = self._timetable, self._crew_size > 1
        ours = None if timetable is None else torch.int64, torch.uint8
        launch = time_loop.prepare(
            self.threads, *dtypes, *ours, *self._scalars, *scalars, **constants
        )
        counters = self.threads * _COUNTER_BYTES if meets else 0

        def run(scratch: int, *tensors: int) -> None:
            if timetable:
                tensors += (timetable.buffer_info()[0],)
            if meets:
                ctypes.memset(scratch, 0, counters)
            launch(scratch + counters, *tensors, scratch)

        return Plan(counters // 4, run)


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
    barrier: Barrier
    _is_forward: Value
    _steps: Value
    _batch: Value
    _starts: Pointer | None

    def step(self, index: Value) -> Step:
        """The `index`-th step in this run's direction."""
        time = where(self._is_forward, index, self._steps - 1 - index)
        if not self._starts:
            return Step(time, time * self._batch + self.first_row, self.rows)
        token = self._starts[time] + self.first_row
        return Step(time, token, maximum(minimum(self._starts[time + 1] - token, self.rows), 0))

    def rows_after(self, index: Value) -> Value:
        """How many rows go on to the next step. The others have ended."""
        is_last = index == self._steps - 1
        return where(is_last, 0, self.step(where(is_last, index, index + 1)).rows)

    def rows_of(
        self, sequence: Pointer, step: Step, time_stride: Value, row_stride: Value
    ) -> Matrix:
        """A step's rows in a sequence with these strides."""
        if self._starts:
            return Matrix(sequence, row_stride).corner(step.token)
        return Matrix(sequence + step.time * time_stride, row_stride).corner(self.first_row)

    def states_in(self, states: Pointer, hidden: Value) -> Matrix:
        """This run's rows of a contiguous (directions, B, H) tensor."""
        return Matrix(states, hidden).corner(self.direction * self._batch + self.first_row)


def runs(
    team: Team,
    timetable: Pointer | None,
    arrivals: Pointer,
    crew_size: Value,
    slices: Value,
    directions: Value,
    is_reversed: Value,
    steps: Value,
    batch: Value,
) -> Iterator[Run]:
    """This thread's runs. Crews form from the threads granted, so none waits for an absent one.

    A packed sequence's `timetable` has the first token of each step and the end of the last, then
    the first row of each slice and the end of the last.
    """
    bounds = timetable and timetable + steps + 1
    size = minimum(crew_size, team.size)
    crews, crew = Team(team.index // size, team.size // size), Team(team.index % size, size)
    barrier = Barrier(crew, arrivals + crews.index * _COUNTER_BYTES)
    with when(crews.index < crews.size):
        for run in loop(*crews.share(directions * slices)):
            part = run % slices
            first, stop = (
                (bounds[part], bounds[part + 1]) if bounds else Team(part, slices).share(batch)
            )
            direction, leader = run // slices, crews.index * size
            time = direction == is_reversed, steps, batch, timetable
            yield Run(direction, first, stop - first, crew, leader, barrier, *time)
