"""The forward pass, whose online softmax rescales a row's sums whenever its peak has risen.

A row's *peak* is its highest score so far, and its *total* is its sum of exp(score - peak).
"""

import math
from typing import Any, NamedTuple

from ....jit import (
    FLOAT32,
    Address,
    Float,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    combine_all,
    concatenate,
    constant,
    either,
    exp_nonpositive,
    fma,
    fold,
    kernel,
    log,
    loop,
    maximum,
    minimum,
    routine,
    split,
    target,
    vectors,
    when,
    where,
    zeros,
)
from ..gemm.dots import add_dots
from ..gemm.matrices import Extent, Matrix
from ..gemm.microkernels.record import MicroKernel
from ..gemm.packing import panels_or_copy
from ..pointwise.dropout import is_kept
from ..tuning import MOST_UNPACKED_QUERIES, STEP_VECTORS, padded
from .mainloop import AttentionInputs, AttentionLaunch, Mainloop, Prefetched, clear_lines
from .masks import KeptBits, StripScores, step_floats
from .tasks import HeadTensor, SequenceTables, Task, TaskGrid
from .workspace import AttentionWorkspace, QueryStrip


def log_sum_exp(peak: Value, total: Value) -> Value:
    """Returns a row's log-sum-exp, or 0 if it sees no key."""
    return where(total == 0.0, 0.0, peak + log(total))


class AttentionResults(NamedTuple):
    """If `totals` has the address 0, `peaks` holds log-sum-exps."""

    output: HeadTensor
    peaks: Address
    totals: Address

    def store(
        self, task: Task, row: Value, peak: Value, total: Value, sums: Pointer, boost: Value
    ) -> None:
        """Normalises and stores one row of the task's chunk."""
        factor = where(total == 0.0, 0.0, boost / total).broadcast(target().lanes)
        output = task.row(self.output, task.top + row)
        for at in vectors(0, self.output.width):
            output[at] = sums[at] * factor
        index = task.statistic_index(task.top + row)
        with when(self.totals.exists):
            self.peaks[index] = peak
            self.totals[index] = total
        with when(~self.totals.exists):
            self.peaks[index] = log_sum_exp(peak, total)


class ForwardTensors(NamedTuple):
    sink: Address
    results: AttentionResults
    partials: Address  # what the tasks leave in place of the results, if the keys are split


class ForwardWorkspace(AttentionWorkspace):
    def __init__(self, grid: TaskGrid, micro_kernel: MicroKernel, start: Any = 0) -> None:
        super().__init__(grid, micro_kernel, start)
        self.totals = self.take(grid.chunk_rows * target().lanes)  # folded at the very end
        self.new_peaks = self.take(grid.strip_rows)
        self.sums = self.matrix(grid.chunk_rows, grid.shape.value_dim)
        self.values = self.panels(grid.block_keys, grid.shape.value_dim)


class _SoftmaxState(NamedTuple):
    """The running state of a strip's rows."""

    peaks: Address
    new_peaks: Address
    totals: Address  # a vector for each row
    sums: Matrix
    value_dim: Int


def partial_floats(grid: TaskGrid) -> Int:
    """Returns the size of one task's partial results: each row's peak, total and sums."""
    return padded(grid.chunk_rows * (2 + grid.shape.value_dim))


def _partial_row(partials: Pointer, grid: TaskGrid, task: Value, row: Value) -> Pointer:
    return partials + task * partial_floats(grid) + row * (2 + grid.shape.value_dim)


def finite(peak: Value) -> Value:
    """Returns what to subtract from a row's scores, so that a row of -inf does not become NaN."""
    return where(peak == -math.inf, 0.0, peak)


@routine
def _online_softmax(scores: StripScores, state: _SoftmaxState, kept: KeptBits) -> None:
    """Turns scores into exp(score - peak), or 0 if dropped, and updates their rows' state."""
    lanes = target().lanes
    step = step_floats()
    # All peaks come first, so that no exponential has to wait for a fold.
    for row in loop(0, scores.height):
        own = scores.row(row)
        peak = Variable(state.peaks[row].broadcast(step))
        for column in loop(0, scores.width, step):
            peak.set(maximum(peak, own[Span(column, step)]))
        state.new_peaks[row] = fold(peak, maximum)
    for drops in either(kept.bits.exists):
        for row in loop(0, scores.height):
            own = scores.row(row)
            total = Variable(zeros(step))
            new_peak = finite(state.new_peaks[row].broadcast(lanes))
            first_bit = kept.starts[row]
            shift = concatenate([new_peak] * STEP_VECTORS)
            for column in loop(0, scores.width, step):
                at = Span(column, step)
                weight = exp_nonpositive(own[at] - shift)
                total += weight
                if drops:
                    weight = where(is_kept(kept.bits, first_bit, at, True), weight, 0.0)
                own[at] = weight
            rescale = exp_nonpositive(state.peaks[row] - new_peak)
            at = Span(row * lanes, lanes)
            added = combine_all(split(total, STEP_VECTORS))
            state.totals[at] = fma(state.totals[at], rescale, added)
            state.peaks[row] = state.new_peaks[row]
            first = row * state.sums.row_stride
            for offset in loop(first, first + state.value_dim, lanes):
                state.sums.start[Span(offset, lanes)] *= rescale


@kernel
def attention_forward_kernel(
    team: Team,
    launch: AttentionLaunch,
    inputs: AttentionInputs,
    tensors: ForwardTensors,
    *,
    micro_kernel: MicroKernel,
) -> None:
    lanes = target().lanes
    grid = launch.grid
    head_dim, value_dim = grid.shape.head_dim, grid.shape.value_dim
    workspace = ForwardWorkspace(grid, micro_kernel, launch.scratch.of_thread(team.thread))
    scores, sums = workspace.scores, workspace.sums
    prefetched = Prefetched([inputs.query], [inputs.key, inputs.value], [tensors.results.output])
    mainloop = Mainloop(launch, inputs, workspace, prefetched)

    def begin(task: Task) -> None:
        clear_lines(sums.start, task.height * sums.row_stride)
        clear_lines(workspace.totals, task.height * lanes)
        for row in loop(0, task.height):
            workspace.peaks[row] = constant(-math.inf, FLOAT32)
            with when(tensors.sink.exists & (task.key_split == 0)):
                workspace.peaks[row] = sink = tensors.sink[task.head(task.top + row)]
                workspace.totals[row * lanes] = exp_nonpositive(sink - finite(sink))

    def compute_weights(task: Task, strip: QueryStrip, is_thin: Value) -> None:
        with when(is_thin):
            clear_lines(scores.start, strip.height * scores.row_stride)
            queries = workspace.queries.corner(strip.row)
            keys = task.key_rows(inputs.key, strip.key)
            add_dots(queries, keys, scores, Extent(strip.height, strip.width, head_dim), lanes)
        with when(~is_thin):
            workspace.by_keys.multiply(strip, scores, mainloop.upcoming(strip))
        masked = mainloop.mask(strip)
        state = _SoftmaxState(
            peaks=workspace.peaks + strip.row,
            new_peaks=workspace.new_peaks,
            totals=workspace.totals + strip.row * lanes,
            sums=sums.corner(strip.row),
            value_dim=value_dim,
        )
        _online_softmax(masked, state, mainloop.kept(strip))

    def finish(task: Task) -> None:
        for row in loop(0, task.height):
            peak = workspace.peaks[row]
            total = fold(workspace.totals[Span(row * lanes, lanes)])
            with when(grid.key_splits == 1):
                tensors.results.store(task, row, peak, total, sums.row(row), inputs.dropout.boost)
            with when(grid.key_splits > 1):
                partial = _partial_row(tensors.partials, grid, task.index, row)
                partial[0], partial[1] = peak, total
                for at in vectors(0, value_dim):
                    (partial + 2)[at] = sums.row(row)[at.whole]

    for task in mainloop.tasks(team):
        begin(task)
        # A few rows read the keys and the values where they lie. Their dot products end in a fold,
        # which only long ones make up for.
        is_thin = task.height <= minimum(1 + head_dim // 8, MOST_UNPACKED_QUERIES)
        low, high = mainloop.visible_keys(task.chunk)
        start, stop = Team(task.key_split, grid.key_splits).share(maximum(high - low, 0), lanes)
        for first, count in mainloop.key_blocks(low + start, low + stop):
            with when(~is_thin):
                workspace.by_keys.pack(task.key_rows(inputs.key, first), task.height, count)
            values = task.key_rows(inputs.value, first)
            for block in panels_or_copy(values, workspace.values, count, value_dim, is_thin):
                for strip in mainloop.strips():
                    compute_weights(task, strip, is_thin)
                    mainloop.accumulate(strip, scores, block, sums, value_dim)
        finish(task)


@kernel
def attention_merge_kernel(
    team: Team, grid: TaskGrid, starts: Pointer, tensors: ForwardTensors, boost: Float
) -> None:
    """Rescales each row's partial results to their highest peak, and adds them up in the first."""
    for chunk in loop(*team.share(grid.chunks)):
        task = Task(chunk * grid.key_splits, grid, SequenceTables(starts), tensors.partials)
        for row in loop(0, task.height):

            def of_split(key_split: Int) -> Pointer:
                return _partial_row(tensors.partials, grid, task.index + key_split, row)

            merged = of_split(0)
            peak = Variable(merged[0])
            for key_split in loop(1, grid.key_splits):
                peak.set(maximum(peak, of_split(key_split)[0]))
            for key_split in loop(0, grid.key_splits):
                partial = of_split(key_split)
                rescale = exp_nonpositive(partial[0] - finite(peak)).broadcast(target().lanes)
                for at in vectors(1, 2 + grid.shape.value_dim):
                    merged[at] = fma(partial[at], rescale, where(key_split == 0, 0.0, merged[at]))
            tensors.results.store(task, row, peak.get(), merged[1], merged + 2, boost)
