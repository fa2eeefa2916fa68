"""The forward kernel of a GRU layer, with the whole time loop inside it."""

from collections.abc import Callable

import torch

from ..jit import (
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
    fma,
    kernel,
    loop,
    sigmoid,
    tanh,
    target,
    vectors,
)
from .dots import dots
from .gru_weights import GATES, ForwardLayout, copy_bias
from .matrices import Matrix
from .recurrence import runs
from .tiles import PackedMatrix
from .tuning import padded, panel_columns

STATE_COPIES = 4

# Fills `rows` rows of cells with left @ W^T + b: (left, cells, rows, which use of W this is).
_Affine = Callable[[Matrix, Matrix, Value, Value], None]


def _packed_affine(
    matrix: Pointer, bias: Pointer, depth: Value, first: Value, stop: Value, pairs: bool
) -> _Affine:
    """For the hidden units from `first` to `stop`, given a matrix and a bias in cells."""
    count = ceil_div(stop - first, target().lanes) * GATES
    weights = PackedMatrix(matrix + first * GATES * depth, count, depth, pairs)
    biases = Matrix(bias + first * GATES, 0)
    return lambda left, cells, rows, turn: weights.multiply(left, biases, cells, rows, turn)


def _plain_affine(
    matrix: Pointer, bias: Pointer | None, depth: Value, first: Value, stop: Value, hidden: Value
) -> _Affine:
    """The same from weights as they lie, (3H, depth)."""

    def affine(left: Matrix, cells: Matrix, rows: Value, _: Value) -> None:
        for row in loop(0, rows):
            copy_bias(bias, cells.row(row), first, stop, hidden)
        for gate in loop(0, GATES):
            units, sums = (
                Matrix(matrix, depth).corner(gate * hidden + first),
                cells.corner(0, gate * target().lanes),
            )
            dots(left, units, sums, (rows, stop - first, depth), panel_columns())

    return affine


def _one_of(condition: Value, if_true: _Affine, if_false: _Affine) -> _Affine:
    def affine(left: Matrix, cells: Matrix, rows: Value, turn: Value) -> None:
        for holds in either(condition):
            (if_true if holds else if_false)(left, cells, rows, turn)

    return affine


def _activate(projected: Pointer, recurrent: Pointer, floats: Value) -> None:
    """Turns cells of (ar, az, an) in `projected` into (r, z, n), given (cr, cz, cn).

    Each pass is one long chain of dependent instructions. Kept apart, they are short enough for
    the processor to overlap several cells.
    """
    lanes = target().lanes
    for cell in loop(0, floats, panel_columns()):
        for gate in Span(cell, lanes), Span(cell + lanes, lanes):
            projected[gate] = sigmoid(projected[gate] + recurrent[gate])
    for cell in loop(0, floats, panel_columns()):
        reset, new = Span(cell, lanes), Span(cell + 2 * lanes, lanes)
        projected[new] = tanh(fma(projected[reset], recurrent[new], projected[new]))


class _States:
    """A run's state in float32, and for products in pairs also rounded to bfloat16.

    Each has two copies, so that a member of a crew may write one while another reads the other.
    """

    def __init__(self, start: Pointer, rows: Value, hidden: Value, pairs: bool) -> None:
        self._all, self._rows, self._pairs = Matrix(start, padded(hidden)), rows, pairs

    def before(self, step: Value) -> Matrix:
        return self._all.corner(step % 2 * self._rows)

    def operand(self, step: Value) -> Matrix:
        return self.before(step).corner(2 * self._rows) if self._pairs else self.before(step)

    def set(self, step: Value, row: Value, at: Span, state: Value) -> None:
        state = at.fill(state, 0.0)  # `dots` reads the padding
        self.before(step).row(row)[at.whole] = state
        if self._pairs:
            self.operand(step).row(row).view(torch.bfloat16)[at.whole] = state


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
def gru_forward_kernel(
    team: Team,
    scratch: Pointer,
    x: Pointer,
    initial: Pointer,
    y: Pointer,
    final: Pointer,
    packed: Pointer,
    input_weights: Pointer | None,
    hidden_weights: Pointer | None,
    input_bias: Pointer | None,
    hidden_bias: Pointer | None,
    updates: Pointer | None,
    resets: Pointer | None,
    news: Pointer | None,
    hidden_news: Pointer | None,
    previous: Pointer | None,
    timetable: Pointer | None,
    arrivals: Pointer,
    crew_size: Int,
    slices: Int,
    slice_rows: Int,
    directions: Int,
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
    pairs: bool,
) -> None:
    """h = n + z (h - n), with r = sigmoid(ar + cr), z = sigmoid(az + cz), n = tanh(an + r cn).

    Here a = x W_input^T + b_input and c = h W_hidden^T + b_hidden. The weights are `packed`,
    or `as_they_lie` (one direction, contiguous). `y` and the gates are (tokens, directions, H).
    A thread's scratch has the states, a chunk of steps' inputs, their a, and one step's c.
    """
    lanes, layout = target().lanes, ForwardLayout.of(inputs, hidden, pairs)
    state_floats, chunk_rows = STATE_COPIES * slice_rows * padded(hidden), chunk_steps * slice_rows
    gathered = Matrix(scratch + team.index * scratch_stride + state_floats, padded(inputs))
    outputs = y, updates, resets, news, hidden_news, previous

    for run in runs(team, timetable, arrivals, crew_size, slices, directions, steps, batch):
        first, stop = units = run.crew.share(hidden, lanes)
        width = ceil_div(stop - first, lanes) * panel_columns()  # of this thread's cells in a row
        projected = Matrix(gathered.row(chunk_rows), width)
        recurrent = projected.corner(chunk_rows)
        states = _States(scratch + run.leader * scratch_stride, slice_rows, hidden, pairs)

        own = packed + run.direction * layout.size
        project = _packed_affine(own + layout.input_weights, own, layout.input_depth, *units, pairs)
        recur = _packed_affine(
            own + layout.hidden_weights, own + layout.columns, layout.hidden_depth, *units, pairs
        )
        if input_weights and hidden_weights and not pairs:
            plain_project = _plain_affine(input_weights, input_bias, inputs, *units, hidden)
            plain_recur = _plain_affine(hidden_weights, hidden_bias, hidden, *units, hidden)
            project = _one_of(as_they_lie != 0, plain_project, project)
            recur = _one_of(as_they_lie != 0, plain_recur, recur)

        def inputs_at(index: Value) -> tuple[Matrix, Value]:
            step = run.step(index)
            return run.rows_of(x, step, time_stride, row_stride), step.rows

        def advance(index: Value, gates: Matrix) -> Value:
            """Takes one step, given its projected inputs, and returns its number of rows."""
            step = run.step(index)
            recur(states.operand(index), recurrent, step.rows, index)
            _activate(gates.start, recurrent.start, step.rows * width)
            for row in loop(0, step.rows):
                token = ((step.token + row) * directions + run.direction) * hidden
                for at in vectors(*units):
                    cell = (at.offset - first) * GATES
                    reset, update, new = (Span(cell + gate * lanes, lanes) for gate in range(GATES))
                    r, z, n = (gates.row(row)[gate] for gate in (reset, update, new))
                    old, cn = states.before(index).row(row)[at.whole], recurrent.row(row)[new]
                    h = fma(z, old - n, n)
                    states.set(index + 1, row, at, h)
                    for output, value in zip(outputs, (h, z, r, n, cn, old), strict=True):
                        if output:
                            (output + token)[at] = value
            for row in loop(run.rows_after(index), step.rows):
                for at in vectors(*units):
                    last = states.before(index + 1).row(row)[at.whole]
                    run.states_in(final, hidden).row(row)[at] = last
            run.barrier.wait()
            return step.rows

        # Both copies, since going backwards through a packed sequence, a row may join at any step.
        for copy in loop(0, 2):
            for row in loop(0, run.rows):
                for at in vectors(*units):
                    states.set(copy, row, at, run.states_in(initial, hidden).row(row)[at])
        run.barrier.wait()

        for chunk, length in blocks(0, steps, chunk_steps):
            rows = _gather(inputs_at, chunk, chunk + length, layout.input_depth, gathered, pairs)
            project(gathered, projected, rows, constant(0, INT64))
            used = Variable(0)
            for index in loop(chunk, chunk + length):
                used += advance(index, projected.corner(used))
