"""The forward kernel of a GRU layer, with the whole time loop inside it."""

from collections.abc import Callable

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
    where,
)
from .dots import dots
from .gru_weights import GATES, ForwardLayout, copy_bias
from .matrices import Matrix
from .recurrence import Run, runs
from .tiles import PackedMatrix
from .tuning import padded, panel_columns

# Fills `rows` rows of cells with left @ W^T + b: (left, cells, rows, which use of W this is).
_Affine = Callable[[Matrix, Matrix, Value, Value], None]


def _packed_affine(
    matrix: Pointer, bias: Pointer, depth: Value, first: Value, stop: Value
) -> _Affine:
    """For the hidden units from `first` to `stop`, given a matrix and a bias in cells."""
    count = ceil_div(stop - first, target().lanes) * GATES
    weights = PackedMatrix(matrix + first * GATES * depth, count, depth)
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


def _gather(
    run: Run,
    x: Pointer,
    strides: tuple[Value, Value],
    inputs: Value,
    steps: tuple[Value, Value],
    gathered: Matrix,
) -> Value:
    """Copies the rows of a range of steps into one float32 matrix, and returns their number."""
    filled = Variable(0)
    for index in loop(*steps):
        step = run.step(index)
        source = run.rows_of(x, step, *strides)
        for row in loop(0, step.rows):
            for at in vectors(0, inputs):
                gathered.row(filled + row)[at.whole] = source.row(row)[at]
        filled += step.rows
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
) -> None:
    """h = n + z (h - n), with r = sigmoid(ar + cr), z = sigmoid(az + cz), n = tanh(an + r cn).

    Here a = x W_input^T + b_input and c = h W_hidden^T + b_hidden. The weights are `packed`,
    or `as_they_lie` (one direction, contiguous). `y` and the gates are (tokens, directions, H).
    """
    lanes, layout, chunk_rows = (
        target().lanes,
        ForwardLayout(inputs, hidden),
        chunk_steps * slice_rows,
    )
    gathered = Matrix(
        scratch + team.index * scratch_stride + 2 * slice_rows * padded(hidden), padded(inputs)
    )
    outputs = y, updates, resets, news, hidden_news, previous

    for run in runs(team, timetable, arrivals, crew_size, slices, directions, steps, batch):
        first, stop = run.crew.share(hidden, lanes)
        width = ceil_div(stop - first, lanes) * panel_columns()  # of this thread's cells in a row
        projected = Matrix(gathered.row(chunk_rows), width)
        recurrent = projected.corner(chunk_rows)
        # Two copies, so that a member may write the next state while another still reads this one.
        states = Matrix(scratch + run.leader * scratch_stride, padded(hidden))
        own = packed + run.direction * layout.size
        project = _packed_affine(own + layout.input_weights, own, inputs, first, stop)
        recur = _packed_affine(
            own + layout.hidden_weights, own + layout.columns, hidden, first, stop
        )
        if input_weights and hidden_weights:
            plain_project = _plain_affine(input_weights, input_bias, inputs, first, stop, hidden)
            plain_recur = _plain_affine(hidden_weights, hidden_bias, hidden, first, stop, hidden)
            project = _one_of(as_they_lie != 0, plain_project, project)
            recur = _one_of(as_they_lie != 0, plain_recur, recur)

        def advance(index: Value, gates: Matrix) -> Value:
            """Takes one step, given its projected inputs, and returns its number of rows."""
            step = run.step(index)
            before, after = (states.corner((index + turn) % 2 * slice_rows) for turn in (0, 1))
            recur(before, recurrent, step.rows, index)
            _activate(gates.start, recurrent.start, step.rows * width)
            for row in loop(0, step.rows):
                token = ((step.token + row) * directions + run.direction) * hidden
                for at in vectors(first, stop):
                    cell = [
                        Span((at.offset - first) * GATES + gate * lanes, lanes)
                        for gate in range(GATES)
                    ]
                    r, z, n = (gates.row(row)[gate] for gate in cell)
                    old, cn = before.row(row)[at.whole], recurrent.row(row)[cell[2]]
                    new = fma(z, old - n, n)
                    # Only `dots` reads a state's padding.
                    after.row(row)[at.whole] = at.fill(new, 0.0) if input_weights else new
                    for output, value in zip(outputs, (new, z, r, n, cn, old), strict=True):
                        if output:
                            (output + token)[at] = value
            # The rows that the next step lacks have ended.
            is_last = index == steps - 1
            for row in loop(
                where(is_last, 0, run.step(where(is_last, index, index + 1)).rows), step.rows
            ):
                for at in vectors(first, stop):
                    run.states_in(final, hidden).row(row)[at] = after.row(row)[at.whole]
            run.barrier.wait()
            return step.rows

        # Both copies, since going backwards through a packed sequence, a row may join at any step.
        for row in loop(0, run.rows):
            for at in vectors(first, stop):
                state = run.states_in(initial, hidden).row(row)[at]
                states.row(row)[at.whole] = states.row(row + slice_rows)[at.whole] = state
        run.barrier.wait()

        for chunk, length in blocks(0, steps, chunk_steps):
            rows = _gather(
                run, x, (time_stride, row_stride), inputs, (chunk, chunk + length), gathered
            )
            project(gathered, projected, rows, constant(0, INT64))
            used = Variable(0)
            for index in loop(chunk, chunk + length):
                used += advance(index, projected.corner(used))
