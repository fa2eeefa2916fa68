"""The order of a recurrent layer's steps, and how threads share them. Nothing here knows the cell.

A *run* is one direction over one slice of the batch. Runs are independent, so the best split
gives each thread its own. With too few rows for that, or weights too large for one core's cache,
a *subteam* of threads shares a run: each takes some hidden units, and all meet at every step.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import (
    CACHE_LINE,
    Address,
    Barrier,
    Int,
    Pointer,
    Team,
    Value,
    ceil_div,
    loop,
    max_barrier_threads,
    maximum,
    minimum,
    target,
    when,
    where,
)
from ....runtime.recording import table
from ....spec.recurrent import Layer
from ..copies import zeroed
from ..gemm.matrices import Matrix
from ..tuning import int16_pays, threads_for

_SLICE_ROWS = 64  # enough to hide fetching weights from L3, and few enough for gates to stay in L2
_COUNTER_BYTES = 2 * CACHE_LINE  # prefetchers fetch lines in pairs


class SequenceRows(NamedTuple):
    """A padded or a packed sequence, whose features are adjacent."""

    start: Address
    time_stride: Int
    row_stride: Int

    @staticmethod
    def of(sequence: Tensor | None) -> "SequenceRows":
        if sequence is None:
            return SequenceRows(None, 0, 0)
        return SequenceRows(sequence, sequence.stride(0), sequence.stride(-2))


class Schedule(NamedTuple):
    """Who runs what in one launch of a time loop.

    Only a packed sequence has a `timetable`. That has the first token of each step and the end of
    the last, and then the first row of each slice and the end of the last.
    """

    timetable: Address
    arrivals: Address  # a barrier's counter for each subteam
    subteam_size: Int
    slices: Int
    slice_rows: Int  # the most in any slice
    directions: Int
    is_reversed: Int  # whether the first direction is the one that reads time backwards
    steps: Int
    batch: Int

    def own_runs(self, team: Team) -> Iterator["Run"]:
        """Yields this thread's runs. Subteams form from the threads granted, so none is absent."""
        bounds = self.timetable and self.timetable + self.steps + 1
        size = minimum(self.subteam_size, team.size)
        subteams = Team(team.index // size, team.size // size)
        subteam = Team(team.index % size, size)
        barrier = Barrier(subteam, self.arrivals + subteams.index * _COUNTER_BYTES)
        with when(subteams.index < subteams.size):
            for run in loop(*subteams.share(self.directions * self.slices)):
                part = run % self.slices
                if bounds:
                    first, stop = bounds[part], bounds[part + 1]
                else:
                    first, stop = Team(part, self.slices).share(self.batch)
                leader = subteams.index * size
                yield Run(self, run // self.slices, first, stop - first, subteam, leader, barrier)


class TimeStep(NamedTuple):
    time: Value
    token: Value  # the index of the run's first row among all tokens
    rows: Value


@dataclass(frozen=True, eq=False)
class Run:
    schedule: Schedule
    direction: Value
    first_row: Value
    rows: Value
    subteam: Team
    leader: Value  # the subteam's first thread, whose scratch holds what the members share
    barrier: Barrier

    def step(self, index: Value) -> TimeStep:
        """Returns the step with this index in the run's direction."""
        schedule = self.schedule
        time = where(self.direction == schedule.is_reversed, index, schedule.steps - 1 - index)
        if not schedule.timetable:
            return TimeStep(time, time * schedule.batch + self.first_row, self.rows)
        token = schedule.timetable[time] + self.first_row
        rows = maximum(minimum(schedule.timetable[time + 1] - token, self.rows), 0)
        return TimeStep(time, token, rows)

    def rows_after(self, index: Value) -> Value:
        """Returns how many rows go on to the next step. The others have ended."""
        is_last = index == self.schedule.steps - 1
        return where(is_last, 0, self.step(where(is_last, index, index + 1)).rows)

    def rows_of(self, sequence: SequenceRows, step: TimeStep) -> Matrix:
        start, time_stride, row_stride = sequence
        if self.schedule.timetable:
            return Matrix(start, row_stride).corner(step.token)
        return Matrix(start + step.time * time_stride, row_stride).corner(self.first_row)

    def states_in(self, states: Pointer, hidden: Value) -> Matrix:
        """Returns this run's rows of a contiguous (directions, B, H) tensor."""
        return Matrix(states, hidden).corner(self.direction * self.schedule.batch + self.first_row)


class StepProduct(NamedTuple):
    """What a step computes for each row: (inputs + hidden) terms for each gate of each unit."""

    gates: int
    inputs: int
    hidden: int
    granule: int  # a subteam shares the hidden units in multiples of this


class _Sharing(NamedTuple):
    threads: int
    subteam_size: int
    slices: int


def _fastest_sharing(threads: int, directions: int, batch: int, product: StepProduct) -> _Sharing:
    """Picks the subteam size that makes a step shortest."""
    gates, inputs, hidden, granule = product

    def with_subteams_of(size: int) -> _Sharing:
        subteams = threads // size
        fewest = subteams // math.gcd(subteams, directions)  # that give each subteam as many runs
        slices = min(batch, fewest * ceil_div(batch, fewest * _SLICE_ROWS))
        return _Sharing(min(subteams, directions * slices) * size, size, slices)

    def step_time(option: _Sharing) -> float:
        """Returns the time of a step, in multiply-adds."""
        rows = ceil_div(batch, option.slices)
        columns = gates * min(hidden, ceil_div(hidden, option.subteam_size * granule) * granule)
        is_cached = 4 * columns * hidden < 0.8 * target().l2_bytes
        # A weight arrives from L2 as slowly as 2 rows use it, and from L3 as 5. Prefetching hides
        # most of a fetch from L3 behind the arithmetic, but not all.
        per_weight = max(rows, 2) if is_cached else max(rows + 2, 5)
        # The barrier, and each row of the state crossing between cores, as measured on Zen 3.
        meeting = 0 if option.subteam_size == 1 else 18_000 + (16 + 64 * (rows - 1)) * hidden
        rounds = ceil_div(directions * option.slices, option.threads // option.subteam_size)
        return rounds * (columns * (per_weight * hidden + rows * (inputs + 32)) + meeting)

    sizes = range(1, min(threads, ceil_div(hidden, 32)) + 1)
    return min(map(with_subteams_of, sizes), key=step_time)


def _balanced_cuts(batch_sizes: Sequence[int], slices: int) -> list[int]:
    """Returns the bounds of slices with equal tokens. Long sequences come first in a batch."""
    ascending = batch_sizes[::-1]
    lengths = (len(ascending) - bisect.bisect_right(ascending, row) for row in range(ascending[-1]))
    tokens = list(itertools.accumulate(lengths, initial=0))
    return [bisect.bisect_left(tokens, tokens[-1] * cut / slices) for cut in range(slices + 1)]


def count_tokens(layer: Layer) -> int:
    return layer.x.shape[:-1].numel()


def plan_schedule(layer: Layer, product: StepProduct) -> tuple[int, Schedule]:
    """Returns the number of threads, and how they share the layer."""
    gates, inputs, hidden, _ = product
    directions, batch, _ = layer.states[0].shape
    batch_sizes = layer.batch_sizes
    steps = len(layer.x if batch_sizes is None else batch_sizes)
    work = directions * (count_tokens(layer) + 4 * steps) * gates * hidden * (inputs + hidden + 64)
    most_threads = min(threads_for(work), max_barrier_threads())
    threads, subteam_size, slices = _fastest_sharing(most_threads, directions, batch, product)
    slice_rows = ceil_div(batch, slices)
    timetable = None
    if batch_sizes is not None:
        cuts = _balanced_cuts(batch_sizes, slices)
        slice_rows = max(stop - start for start, stop in itertools.pairwise(cuts))
        timetable = table([*itertools.accumulate(batch_sizes, initial=0), *cuts])
    return threads, Schedule(
        timetable,
        zeroed((threads * _COUNTER_BYTES,), torch.uint8),
        subteam_size,
        slices,
        slice_rows,
        directions,
        layer.is_reversed,
        steps,
        batch,
    )


def int16_pays_in_steps(layer: Layer, threads: int, schedule: Schedule) -> bool:
    """Says whether rounding the weights pays.

    The margins are twice those of a product, since few threads round the weights while the rest
    wait, and each member of a subteam rounds the whole state for itself.
    """
    hidden = layer.states[0].shape[2]
    rows = schedule.directions * count_tokens(layer) // (2 * threads)
    return int16_pays(rows, hidden // schedule.subteam_size // 2, layer.cell.gates * hidden)
