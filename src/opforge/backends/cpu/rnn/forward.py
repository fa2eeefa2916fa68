"""The forward kernel of a recurrent layer, with the whole time loop inside it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ....jit import (
    INT64,
    Address,
    Int,
    Span,
    Team,
    Value,
    Variable,
    blocks,
    constant,
    kernel,
    loop,
    vectors,
)
from ....spec.recurrent import Cell
from ..arena import Arena, ThreadScratch
from ..gemm.matrices import Extent, Matrix
from ..gemm.microkernels.record import MicroKernel
from ..tuning import padded
from . import projections
from .cells import ARITHMETIC, gate_spans
from .projections import OwnUnits, Projection, QuantisedBuffers
from .schedule import Run, Schedule, SequenceRows
from .weights import DirectionWeights, PackedLayer, gate_columns, unit_granule


class ForwardSizes(NamedTuple):
    inputs: Int
    hidden: Int
    deepest: Int  # the larger of those two
    chunk_steps: Int  # whose inputs are projected together


class LayerWeights(NamedTuple):
    """A layer's weights, which are read in one of three forms.

    Quantised ones are read as they are `stored`, and the second direction's are `reverse`. Floats
    are read `packed`, unless there is one direction, which is contiguous, and it `is_unpacked`.
    """

    stored: DirectionWeights
    reverse: DirectionWeights
    packed: PackedLayer
    is_unpacked: Int


class ForwardResults(NamedTuple):
    """`y` and the saved values are (tokens, directions, H)."""

    y: Address
    final_states: Sequence[Address]
    saved: Sequence[Address]


class _States:
    """A run's states in float32. For a product in bfloat16, the first is also kept in that.

    The first state has two copies of each form, so that a member of a subteam may write one while
    another reads the other. Of a second state, each member reads only its own units.
    """

    def __init__(self, cell: Cell, arena: Arena, rows: Int, hidden: Int, in_bf16: bool) -> None:
        def matrix(copies: int) -> Matrix:
            return Matrix(arena.take(copies * rows * padded(hidden)), padded(hidden))

        self._rows = rows
        self._first = matrix(2)
        self._bf16 = matrix(2) if in_bf16 else None
        self._others = [matrix(1) for _ in cell.states[1:]]

    def _before(self, step: Value) -> list[Matrix]:
        return [self._first.corner(step % 2 * self._rows), *self._others]

    def operand(self, step: Value) -> Matrix:
        """Returns the first state before this step, in the words that the product reads."""
        return (self._bf16 or self._first).corner(step % 2 * self._rows)

    def get(self, step: Value, row: Value, at: Span) -> list[Value]:
        return [state.row(row)[at.whole] for state in self._before(step)]

    def set(self, step: Value, row: Value, at: Span, values: Sequence[Value]) -> None:
        values = [at.fill(value, 0.0) for value in values]  # `add_dots` reads the padding
        for state, value in zip(self._before(step), values, strict=True):
            state.row(row)[at.whole] = value
        if self._bf16:
            self.operand(step).row(row).view(torch.bfloat16)[at.whole] = values[0]


class StepBuffers:
    """One thread's scratch. A planner asks for the `size` alone."""

    def __init__(
        self, cell: Cell, micro_kernel: MicroKernel, sizes: ForwardSizes, rows: Int, start: Any = 0
    ) -> None:
        arena = Arena(start)
        chunk_rows = sizes.chunk_steps * rows
        columns = gate_columns(sizes.hidden, cell.gates)
        self.states = _States(cell, arena, rows, sizes.hidden, micro_kernel.kind == "bf16")
        self.inputs = Matrix(arena.take(chunk_rows * padded(sizes.inputs)), padded(sizes.inputs))
        self.projected = arena.take(chunk_rows * columns)  # a = x W_input^T + b_input
        self.recurrent = arena.take(rows * columns)  # one step's c = h W_hidden^T + b_hidden
        if micro_kernel.weights:
            most = Extent(chunk_rows, sizes.hidden, sizes.deepest)
            self.quantised = QuantisedBuffers(micro_kernel, arena, most)
        self.size = arena.size


def _projections(
    micro_kernel: MicroKernel,
    weights: LayerWeights,
    direction: Value,
    units: OwnUnits,
    buffers: StepBuffers,
) -> list[Projection]:
    """Returns the projections of the input and of the state."""
    stored, reverse, packed, is_unpacked = weights
    if micro_kernel.weights:
        stored = stored.unless(direction == 1, reverse)
    found = []
    for matrix, bias, matrices, packed_bias in (
        (stored.input, stored.input_bias, packed.input, packed.input_bias),
        (stored.hidden, stored.hidden_bias, packed.hidden, packed.hidden_bias),
    ):
        depth = matrices.depth
        if micro_kernel.weights:
            found.append(projections.from_quantised(matrix, bias, depth, units, buffers.quantised))
            continue
        own_bias = packed_bias + direction * matrices.stride
        project = projections.from_packed(micro_kernel, matrices, direction, own_bias, units)
        if micro_kernel.kr == 1:
            by_dots = projections.from_unpacked(matrix, bias, depth, units)
            project = projections.one_of(is_unpacked != 0, by_dots, project)
        found.append(project)
    return found


def _gather(
    run: Run, x: SequenceRows, steps: tuple[Value, Value], words: Value, kr: int, inputs: Matrix
) -> Value:
    """Copies the inputs of a range of steps into one matrix, and returns its number of rows."""
    filled = Variable(0)
    for index in loop(*steps):
        step = run.step(index)
        source = run.rows_of(x, step)
        for row in loop(0, step.rows):
            features = source.row(row).view(torch.float32) if kr == 2 else source.row(row)
            for at in vectors(0, words):
                inputs.row(filled + row)[at.whole] = features[at]
        filled += step.rows
    return filled.get()


@kernel
def rnn_forward_kernel(
    team: Team,
    scratch: ThreadScratch,
    schedule: Schedule,
    x: SequenceRows,
    initial_states: Sequence[Address],
    weights: LayerWeights,
    results: ForwardResults,
    sizes: ForwardSizes,
    *,
    cell: Cell,
    micro_kernel: MicroKernel,
) -> None:
    """Takes every step of `cell`. Inputs are projected for a chunk of steps at a time."""
    hidden = sizes.hidden
    arithmetic = ARITHMETIC[cell]

    def buffers_of(thread: Value) -> StepBuffers:
        start = scratch.of_thread(thread)
        return StepBuffers(cell, micro_kernel, sizes, schedule.slice_rows, start)

    buffers = buffers_of(team.index)
    for run in schedule.own_runs(team):
        first, stop = run.subteam.share(hidden, unit_granule(cell.gates))
        units = OwnUnits(first, stop, hidden, cell.gates)
        width = gate_columns(stop - first, cell.gates)
        projected = Matrix(buffers.projected, width)
        recurrent = Matrix(buffers.recurrent, width)
        states = buffers_of(run.leader).states
        project, recur = _projections(micro_kernel, weights, run.direction, units, buffers)

        def advance(index: Value, gates: Matrix) -> Value:
            """Takes one step, given its projected inputs, and returns its number of rows."""
            step = run.step(index)
            recur(states.operand(index), recurrent, step.rows, index)
            arithmetic.activate(gates.start, recurrent.start, step.rows * width)
            for row in loop(0, step.rows):
                token = ((step.token + row) * schedule.directions + run.direction) * hidden
                for at in vectors(first, stop):
                    spans = gate_spans((at.offset - first) * cell.gates, cell.gates)
                    a = [gates.row(row)[span] for span in spans]
                    c = [recurrent.row(row)[span] for span in spans]
                    old = states.get(index, row, at)
                    new, saved = arithmetic.step(a, c, old)
                    states.set(index + 1, row, at, new)
                    (results.y + token)[at] = new[0]
                    for output, value in zip(results.saved, (*saved, old[0]), strict=False):
                        (output + token)[at] = value
            for row in loop(run.rows_after(index), step.rows):
                for at in vectors(first, stop):
                    values = states.get(index + 1, row, at)
                    for final, value in zip(results.final_states, values, strict=True):
                        run.states_in(final, hidden).row(row)[at] = value
            run.barrier.wait()
            return step.rows

        # Both copies, since going backwards through a packed sequence, a row may join at any step.
        for copy in loop(0, 2):
            for row in loop(0, run.rows):
                for at in vectors(first, stop):
                    values = [run.states_in(state, hidden).row(row)[at] for state in initial_states]
                    states.set(copy, row, at, values)
        run.barrier.wait()

        kr = micro_kernel.depth_granule
        for chunk, length in blocks(0, schedule.steps, sizes.chunk_steps):
            rows = _gather(run, x, (chunk, chunk + length), sizes.inputs // kr, kr, buffers.inputs)
            project(buffers.inputs, projected, rows, constant(0, INT64))
            used = Variable(0)
            for index in loop(chunk, chunk + length):
                used += advance(index, projected.corner(used))
