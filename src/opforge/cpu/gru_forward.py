"""The forward kernel of a GRU layer, with the whole time loop inside it."""

from ..jit import (
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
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
from .recurrence import runs
from .tiles import block_vectors, multiply_packed
from .tuning import padded, panel_columns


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


@kernel
def gru_forward_kernel(
    team: Team,
    x: Pointer,
    initial: Pointer,
    y: Pointer,
    final: Pointer,
    scratch: Pointer,
    packed: Pointer | None,
    input_weights: Pointer | None,
    hidden_weights: Pointer | None,
    input_bias: Pointer | None,
    hidden_bias: Pointer | None,
    updates: Pointer | None,
    resets: Pointer | None,
    news: Pointer | None,
    hidden_news: Pointer | None,
    previous: Pointer | None,
    starts: Pointer | None,
    bounds: Pointer | None,
    arrivals: Pointer | None,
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
) -> None:
    """h = n + z (h - n), with r = sigmoid(ar + cr), z = sigmoid(az + cz), n = tanh(an + r cn).

    Here a = x W_input^T + b_input and c = h W_hidden^T + b_hidden. The weights are `packed`, or
    else one direction's, contiguous, as they lie. `y` and the gates are (tokens, directions, H).
    """
    lanes, layout = target().lanes, ForwardLayout(inputs, hidden)
    state_stride, input_stride = padded(hidden), padded(inputs)
    state_size, chunk_rows = slice_rows * state_stride, chunk_steps * slice_rows
    gathered = scratch + team.index * scratch_stride + 2 * state_size
    projected = gathered + chunk_rows * input_stride
    recurrent = projected + chunk_rows * layout.columns
    input_block, hidden_block = block_vectors(inputs), block_vectors(hidden)

    for run in runs(team, starts, bounds, arrivals, crew_size, slices, directions, steps, batch):
        first, stop = run.crew.share(hidden, lanes)
        width = ceil_div(stop - first, lanes) * panel_columns()  # of this thread's cells in a row
        # Two copies, so that a member may write the next state while another still reads this one.
        states = scratch + run.leader * scratch_stride
        first_state = (run.direction * batch + run.first_row) * hidden

        def affine(left: Pointer, rows: Value, cells: Pointer, index: Value | None) -> None:
            """Fills `cells` with c for step `index`, or with a if there is no index."""
            is_input = index is None
            depth, stride = (inputs, input_stride) if is_input else (hidden, state_stride)
            if packed:
                own = packed + run.direction * layout.size
                bias = own + (0 if is_input else layout.columns) + first * GATES
                matrix = own + (layout.input_weights if is_input else layout.hidden_weights)
                multiply_packed(
                    *((left, stride), matrix + first * GATES * depth, (bias, 0), (cells, width)),
                    *(rows, width // lanes, depth, input_block if is_input else hidden_block),
                    backwards=None if index is None else index % 2 == 1,
                )
                return
            weights, biases = (
                (input_weights, input_bias) if is_input else (hidden_weights, hidden_bias)
            )
            assert weights
            for row in loop(0, rows):
                copy_bias(biases, cells + row * width, first, stop, hidden)
            for gate in loop(0, GATES):
                units = weights + (gate * hidden + first) * depth
                strides = stride, depth, width, panel_columns()
                dots(left, units, cells + gate * lanes, rows, stop - first, depth, *strides)

        for row in loop(0, run.rows):
            for at in vectors(first, stop):
                state = states + row * state_stride
                state[at.whole] = (state + state_size)[at.whole] = (
                    initial + first_state + row * hidden
                )[at]
        run.meet()

        for chunk, length in blocks(0, steps, chunk_steps):
            filled = Variable(0)
            for index in loop(chunk, chunk + length):
                step = run.step(index)
                for row in loop(0, step.rows):
                    source = x + run.offset(step, time_stride, row_stride) + row * row_stride
                    for at in vectors(0, inputs):
                        (gathered + (filled + row) * input_stride)[at.whole] = source[at]
                filled += step.rows
            affine(gathered, filled.get(), projected, None)

            filled.set(0)
            for index in loop(chunk, chunk + length):
                step, gates = run.step(index), projected + filled * width
                before, after = (states + (index + turn) % 2 * state_size for turn in (0, 1))
                affine(before, step.rows, recurrent, index)
                _activate(gates, recurrent, step.rows * width)
                for row in loop(0, step.rows):
                    token = ((step.token + row) * directions + run.direction) * hidden
                    for at in vectors(first, stop):
                        cell = row * width + (at.offset - first) * GATES
                        r, z, n = (gates[Span(cell + gate * lanes, lanes)] for gate in range(GATES))
                        old = (before + row * state_stride)[at.whole]
                        new = fma(z, old - n, n)
                        (after + row * state_stride)[at.whole] = (
                            new if packed else at.fill(new, 0.0)
                        )
                        (y + token)[at] = new
                        cn = recurrent[Span(cell + 2 * lanes, lanes)]
                        for saved, value in zip(
                            (updates, resets, news, hidden_news, previous),
                            (z, r, n, cn, old),
                            strict=True,
                        ):
                            if saved:
                                (saved + token)[at] = value
                # Rows that the next step lacks have ended.
                is_last = index == steps - 1
                continuing = where(is_last, 0, run.step(where(is_last, index, index + 1)).rows)
                for row in loop(continuing, step.rows):
                    for at in vectors(first, stop):
                        (final + first_state + row * hidden)[at] = (after + row * state_stride)[
                            at.whole
                        ]
                filled += step.rows
                run.meet()
