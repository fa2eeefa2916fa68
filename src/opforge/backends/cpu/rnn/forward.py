"""The forward kernel of a recurrent layer, with the whole time loop inside it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....jit import (
    INT64,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    constant,
    either,
    kernel,
    loop,
    target,
    vectors,
    where,
    zeros,
)
from ....spec.quantised import PANEL_ROWS, Format
from ....spec.recurrent import Cell
from ..gemm.dots import dots
from ..gemm.matrices import Matrix
from ..gemm.packed import multiplier
from ..quantised.inputs import round_rows
from ..quantised.linear import BLOCK_COLUMNS, Buffers
from ..quantised.tiles import multiply
from ..quantised.weights import panel_of
from ..tuning import padded
from .cells import ARITHMETIC, gate_spans
from .recurrence import runs
from .weights import ForwardLayout, copy_bias

# Fills `rows` rows of cells with left @ W^T + b: (left, cells, rows, which use of W this is).
_Affine = Callable[[Matrix, Matrix, Value, Value], None]


def _packed_affine(
    matrix: Pointer,
    rounded: Pointer | None,
    bias: Pointer,
    direction: Value,
    depth: Value,
    units: tuple[Value, Value],
    layout: ForwardLayout[Value],
    pairs: bool,
) -> _Affine:
    """For a range of hidden units, given a matrix and a bias in cells."""
    (first, stop), gates = units, layout.gates
    part = first * gates, ceil_div(stop - first, target().lanes) * gates
    times_weights = multiplier(matrix, rounded, direction, (layout.vectors, depth), part, pairs)
    biases = Matrix(bias + first * gates, 0)
    return lambda left, cells, rows, turn: times_weights(left, biases, cells, rows, turn)


def _plain_affine(
    matrix: Pointer,
    bias: Pointer | None,
    depth: Value,
    units: tuple[Value, Value],
    layout: ForwardLayout[Value],
) -> _Affine:
    """The same from weights as they lie, (gates * H, depth)."""
    (first, stop), lanes = units, target().lanes

    def affine(left: Matrix, cells: Matrix, rows: Value, _: Value) -> None:
        for row in loop(0, rows):
            copy_bias(bias, cells.row(row), first, stop, layout)
        for gate in loop(0, layout.gates):
            own = Matrix(matrix, depth).corner(gate * layout.hidden + first)
            sums = cells.corner(0, gate * lanes)
            dots(left, own, sums, (rows, stop - first, depth), layout.gates * lanes)

    return affine


def _quantised_affine(
    packed: Pointer,
    bias: Pointer | None,
    form: Format,
    units: tuple[Value, Value],
    layout: ForwardLayout[Value],
    buffers: Buffers,
) -> _Affine:
    """The same from quantised weights, in which a gate may begin anywhere in a panel."""
    (first, stop), gates, words = units, layout.gates, buffers.words.view(torch.int32)
    sums = Matrix(buffers.staging, BLOCK_COLUMNS)

    def affine(left: Matrix, cells: Matrix, rows: Value, _: Value) -> None:
        balance = packed.view(torch.float32)
        round_rows(left.start, balance, buffers.spare, words, rows, form.depth, left.row_stride)
        for start in range(0, BLOCK_COLUMNS, target().lanes):
            buffers.addend[Span(start, target().lanes)] = zeros(1)
        for gate in loop(0, gates):
            skipped = (gate * layout.hidden + first) % PANEL_ROWS
            most = where(skipped == 0, BLOCK_COLUMNS, BLOCK_COLUMNS - PANEL_ROWS)
            for unit, count in blocks(first, stop, most):
                column = gate * layout.hidden + unit
                sizes = rows, ceil_div(skipped + count, PANEL_ROWS)
                multiply(
                    words,
                    panel_of(packed, form, column),
                    form,
                    buffers.addend,
                    sums,
                    sizes,
                    buffers.widened,
                )
                for row in loop(0, rows):
                    for at in vectors(0, count):
                        value = (sums.row(row) + skipped)[at]
                        place = (unit - first + at.offset) * gates + gate * at.lanes
                        cells.row(row)[Span(place, at.lanes)] = (
                            value + (bias + column)[at] if bias else value
                        )

    return affine


def _one_of(condition: Value, if_true: _Affine, if_false: _Affine) -> _Affine:
    def affine(left: Matrix, cells: Matrix, rows: Value, turn: Value) -> None:
        for holds in either(condition):
            (if_true if holds else if_false)(left, cells, rows, turn)

    return affine


class States:
    """A run's states in float32, and for products in pairs the first also rounded to bfloat16.

    The first has two copies of each form, so that a member of a subteam may write one while another
    reads the other. Of a second state, each member reads only its own units.
    """

    def __init__(self, cell: Cell, start: Pointer, rows: Value, hidden: Value, pairs: bool) -> None:
        self._all, self._rows, self._pairs = Matrix(start, padded(hidden)), rows, pairs
        self._others = [self._all.corner(copy * rows) for copy in range(4, States.copies(cell))]

    @staticmethod
    def copies(cell: Cell) -> int:
        return 4 + len(cell.states[1:])

    def _before(self, step: Value) -> list[Matrix]:
        return [self._all.corner(step % 2 * self._rows), *self._others]

    def operand(self, step: Value) -> Matrix:
        first = self._before(step)[0]
        return first.corner(2 * self._rows) if self._pairs else first

    def get(self, step: Value, row: Value, at: Span) -> list[Value]:
        return [state.row(row)[at.whole] for state in self._before(step)]

    def set(self, step: Value, row: Value, at: Span, values: Sequence[Value]) -> None:
        values = [at.fill(value, 0.0) for value in values]  # `dots` reads the padding
        for state, value in zip(self._before(step), values, strict=True):
            state.row(row)[at.whole] = value
        if self._pairs:
            self.operand(step).row(row).view(torch.bfloat16)[at.whole] = values[0]


def _gather(
    rows_at: Callable[[Value], tuple[Matrix, Value]],
    first: Value,
    stop: Value,
    depth: Value,
    gathered: Matrix,
    pairs: bool,
) -> Value:
    """Copies the inputs of a range of steps into one matrix, and returns its number of rows."""
    filled = Variable(0)
    for index in loop(first, stop):
        source, rows = rows_at(index)
        for row in loop(0, rows):
            features = source.row(row).view(torch.float32) if pairs else source.row(row)
            for at in vectors(0, depth):
                gathered.row(filled + row)[at.whole] = features[at]
        filled += rows
    return filled.get()


@kernel
def rnn_forward_kernel(
    team: Team,
    scratch: Pointer,
    y: Pointer,
    final: Pointer,
    final_memory: Pointer | None,
    x: Pointer,
    initial: Pointer,
    initial_memory: Pointer | None,
    input_weights: Pointer | None,
    hidden_weights: Pointer | None,
    input_bias: Pointer | None,
    hidden_bias: Pointer | None,
    reverse_input_weights: Pointer | None,
    reverse_hidden_weights: Pointer | None,
    reverse_input_bias: Pointer | None,
    reverse_hidden_bias: Pointer | None,
    saved_0: Pointer | None,
    saved_1: Pointer | None,
    saved_2: Pointer | None,
    saved_3: Pointer | None,
    saved_4: Pointer | None,
    saved_5: Pointer | None,
    packed: Pointer,
    rounded_input_weights: Pointer | None,
    rounded_hidden_weights: Pointer | None,
    timetable: Pointer | None,
    arrivals: Pointer,
    subteam_size: Int,
    slices: Int,
    slice_rows: Int,
    directions: Int,
    is_reversed: Int,
    steps: Int,
    batch: Int,
    inputs: Int,
    hidden: Int,
    time_stride: Int,
    row_stride: Int,
    chunk_steps: Int,
    scratch_stride: Int,
    as_they_lie: Int,
    *,
    cell: Cell,
    pairs: bool,
    bits: int,
) -> None:
    """Takes every step of `cell`, which uses as many of the states and saved values as it has.

    The weights are `packed`, and perhaps rounded too, or `as_they_lie` (one direction, contiguous).
    With `bits` they are quantised, and both directions are read where they lie. `y` and the saved
    values are (tokens, directions, H). A thread's scratch has the states, a chunk of steps' inputs,
    their a = x W_input^T + b_input, one step's c = h W_hidden^T + b_hidden, and then any `Buffers`.
    """
    lanes, layout = target().lanes, ForwardLayout.of(cell, inputs, hidden, pairs)
    state_floats = States.copies(cell) * slice_rows * padded(hidden)
    gathered = Matrix(scratch + team.index * scratch_stride + state_floats, padded(inputs))
    chunk_rows, arithmetic = chunk_steps * slice_rows, ARITHMETIC[cell]
    initials = [*filter(None, (initial, initial_memory))]
    finals = [*filter(None, (final, final_memory))]
    outputs = [*filter(None, (y, saved_0, saved_1, saved_2, saved_3, saved_4, saved_5))]

    for run in runs(
        team, timetable, arrivals, subteam_size, slices, directions, is_reversed, steps, batch
    ):
        first, stop = units = run.subteam.share(hidden, layout.granule)
        width = (
            ceil_div(stop - first, lanes) * cell.gates * lanes
        )  # of this thread's cells in a row
        projected = Matrix(gathered.row(chunk_rows), width)
        recurrent = projected.corner(chunk_rows)
        states = States(cell, scratch + run.leader * scratch_stride, slice_rows, hidden, pairs)

        own = packed + run.direction * layout.size
        project, recur = (
            _packed_affine(own + matrix, rounded, bias, run.direction, depth, units, layout, pairs)
            for matrix, rounded, bias, depth in (
                (layout.input_weights, rounded_input_weights, own, layout.input_depth),
                (
                    layout.hidden_weights,
                    rounded_hidden_weights,
                    own + layout.columns,
                    layout.hidden_depth,
                ),
            )
        )
        if bits:
            forwards = input_weights, hidden_weights, input_bias, hidden_bias
            reverses = (
                reverse_input_weights,
                reverse_hidden_weights,
                reverse_input_bias,
                reverse_hidden_bias,
            )
            given: list[Any] = [
                forward.unless(run.direction == 1, reverse) if forward and reverse else forward
                for forward, reverse in zip(forwards, reverses, strict=True)
            ]
            project, recur = (
                _quantised_affine(
                    matrix,
                    bias,
                    form,
                    units,
                    layout,
                    Buffers(form, chunk_rows, recurrent.row(slice_rows)),
                )
                for matrix, bias, form in zip(
                    given[:2],
                    given[2:],
                    (Format(0, inputs, bits), Format(0, hidden, bits)),
                    strict=True,
                )
            )
        elif input_weights and hidden_weights and not pairs:
            plain_project = _plain_affine(input_weights, input_bias, inputs, units, layout)
            plain_recur = _plain_affine(hidden_weights, hidden_bias, hidden, units, layout)
            project = _one_of(as_they_lie != 0, plain_project, project)
            recur = _one_of(as_they_lie != 0, plain_recur, recur)

        def inputs_at(index: Value) -> tuple[Matrix, Value]:
            step = run.step(index)
            return run.rows_of(x, step, time_stride, row_stride), step.rows

        def advance(index: Value, gates: Matrix) -> Value:
            """Takes one step, given its projected inputs, and returns its number of rows."""
            step = run.step(index)
            recur(states.operand(index), recurrent, step.rows, index)
            arithmetic.activate(gates.start, recurrent.start, step.rows * width)
            for row in loop(0, step.rows):
                token = ((step.token + row) * directions + run.direction) * hidden
                for at in vectors(*units):
                    places = gate_spans((at.offset - first) * cell.gates, cell.gates)
                    a, c = ([each.row(row)[gate] for gate in places] for each in (gates, recurrent))
                    old = states.get(index, row, at)
                    new, saved = arithmetic.step(a, c, old)
                    states.set(index + 1, row, at, new)
                    for output, value in zip(outputs, (new[0], *saved, old[0]), strict=False):
                        (output + token)[at] = value
            for row in loop(run.rows_after(index), step.rows):
                for at in vectors(*units):
                    for last, value in zip(finals, states.get(index + 1, row, at), strict=True):
                        run.states_in(last, hidden).row(row)[at] = value
            run.barrier.wait()
            return step.rows

        # Both copies, since going backwards through a packed sequence, a row may join at any step.
        for copy in loop(0, 2):
            for row in loop(0, run.rows):
                for at in vectors(*units):
                    values = [run.states_in(each, hidden).row(row)[at] for each in initials]
                    states.set(copy, row, at, values)
        run.barrier.wait()

        for chunk, length in blocks(0, steps, chunk_steps):
            rows = _gather(inputs_at, chunk, chunk + length, layout.input_depth, gathered, pairs)
            project(gathered, projected, rows, constant(0, INT64))
            used = Variable(0)
            for index in loop(chunk, chunk + length):
                used += advance(index, projected.corner(used))
