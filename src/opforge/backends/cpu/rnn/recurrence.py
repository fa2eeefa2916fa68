"""The time loop of a recurrent layer, and how threads share it. Nothing here knows the cell.

A *run* is one direction over one slice of the batch. Runs are independent, so the best split
gives each thread its own. With too few rows for that, or weights too large for one core's cache,
a *subteam* of threads shares a run: each takes some hidden units, and all meet at every step.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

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
from ....runtime.recording import table
from ....spec.recurrent import Layer
from ..copies import zeroed
from ..gemm.matrices import Matrix
from ..tuning import L2_BYTES, repays_rounding, threads_for

_SLICE_ROWS = 64  # enough to hide fetching weights from L3, and few enough for gates to stay in L2
_COUNTER_BYTES = 2 * CACHE_LINE  # prefetchers fetch lines in pairs


class Steps(NamedTuple):
    count: int  # type: ignore[assignment]
    batch: int
    tokens: int
    batch_sizes: Sequence[int] | None  # if the sequence is packed
    is_reversed: bool  # whether the first direction is the one that reads time backwards

    @staticmethod
    def of(layer: Layer) -> "Steps":
        length, batch, sizes = len(layer.x), layer.states[0].shape[1], layer.batch_sizes
        count, tokens = (length, length * batch) if sizes is None else (len(sizes), length)
        return Steps(count, batch, tokens, sizes, layer.is_reversed)


class _Split(NamedTuple):
    threads: int
    subteam_size: int
    slices: int


class Product(NamedTuple):
    """What a step computes for each row: (inputs + hidden) terms for each gate of each unit."""

    gates: int
    inputs: int
    hidden: int
    granule: int  # a subteam shares the hidden units in multiples of this


def _split(threads: int, directions: int, batch: int, product: Product) -> _Split:
    """Picks the subteam size that makes a step shortest."""
    gates, inputs, hidden, granule = product

    def with_subteams_of(size: int) -> _Split:
        subteams = threads // size
        fewest = subteams // math.gcd(subteams, directions)  # that give each subteam as many runs
        slices = min(batch, fewest * ceil_div(batch, fewest * _SLICE_ROWS))
        return _Split(min(subteams, directions * slices) * size, size, slices)

    def step_time(option: _Split) -> float:
        """In multiply-adds. A weight arrives from L2 as slowly as 2 rows use it, from L3 as 5."""
        rows = ceil_div(batch, option.slices)
        columns = gates * min(hidden, ceil_div(hidden, option.subteam_size * granule) * granule)
        is_cached = 4 * columns * hidden < 0.8 * L2_BYTES
        # Prefetching hides most of a fetch from L3 behind the arithmetic, but not all.
        per_weight = max(rows, 2) if is_cached else max(rows + 2, 5)
        # The barrier, and each row of the state crossing between cores, as measured on Zen 3.
        meeting = 0 if option.subteam_size == 1 else 18_000 + (16 + 64 * (rows - 1)) * hidden
        turns = ceil_div(directions * option.slices, option.threads // option.subteam_size)
        return turns * (columns * (per_weight * hidden + rows * (inputs + 32)) + meeting)

    return min(
        map(with_subteams_of, range(1, min(threads, ceil_div(hidden, 32)) + 1)), key=step_time
    )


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
        self.threads, self._subteam_size, slices = _split(
            min(threads_for(work), max_barrier_threads()), directions, steps.batch, product
        )
        self.slice_rows = ceil_div(steps.batch, slices)  # the most in any slice
        self._timetable = None
        if steps.batch_sizes is not None:
            cuts = _balanced_cuts(steps.batch_sizes, slices)
            self.slice_rows = max(stop - start for start, stop in itertools.pairwise(cuts))
            self._timetable = table([*itertools.accumulate(steps.batch_sizes, initial=0), *cuts])
        self._tokens, self._product = directions * steps.tokens, product
        self._scalars = (
            self._subteam_size,
            slices,
            self.slice_rows,
            directions,
            steps.is_reversed,
            steps.count,
            steps.batch,
        )

    def repays_rounding(self) -> bool:
        """Few threads round the weights while the rest wait, and each rounds its own operand."""
        gates, _, hidden, _ = self._product
        return repays_rounding(
            self._tokens // (2 * self.threads), hidden // self._subteam_size // 2, gates * hidden
        )

    def launch(
        self, time_loop: kernel, tensors: Sequence[Any], scalars: Sequence[int], **constants: object
    ) -> None:
        """Adds the arguments for `runs` to a kernel's own."""
        arrivals = zeroed((self.threads * _COUNTER_BYTES,), torch.uint8)
        time_loop(
            self.threads, *tensors, self._timetable, arrivals, *self._scalars, *scalars, **constants
        )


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
    subteam: Team
    leader: Value  # the subteam's first thread, whose scratch holds what the members share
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
    subteam_size: Value,
    slices: Value,
    directions: Value,
    is_reversed: Value,
    steps: Value,
    batch: Value,
) -> Iterator[Run]:
    """This thread's runs. Subteams form from the threads granted, so none waits for an absent one.

    A packed sequence's `timetable` has the first token of each step and the end of the last, then
    the first row of each slice and the end of the last.
    """
    bounds = timetable and timetable + steps + 1
    size = minimum(subteam_size, team.size)
    subteams, subteam = Team(team.index // size, team.size // size), Team(team.index % size, size)
    barrier = Barrier(subteam, arrivals + subteams.index * _COUNTER_BYTES)
    with when(subteams.index < subteams.size):
        for run in loop(*subteams.share(directions * slices)):
            part = run % slices
            first, stop = (
                (bounds[part], bounds[part + 1]) if bounds else Team(part, slices).share(batch)
            )
            direction, leader = run // slices, subteams.index * size
            time = direction == is_reversed, steps, batch, timetable
            yield Run(direction, first, stop - first, subteam, leader, barrier, *time)
