"""The backward kernels of a recurrent layer. The large products that follow are ordinary GEMMs."""

from ....jit import Int, Pointer, Team, ceil_div, kernel, loop, target, vectors, when, zeros
from ....spec.recurrent import Cell
from ..gemm.matrices import Matrix
from ..gemm.packed import multiplier
from ..tuning import padded, panel_columns
from .cells import ARITHMETIC
from .recurrence import runs
from .weights import backward_size


@kernel
def rnn_backward_kernel(
    team: Team,
    scratch: Pointer,
    packed: Pointer,
    rounded: Pointer | None,
    deltas: Pointer,
    grad_initial: Pointer | None,
    grad_initial_memory: Pointer | None,
    grad_y: Pointer | None,
    grad_final: Pointer | None,
    grad_final_memory: Pointer | None,
    grad_memories: Pointer | None,
    saved_0: Pointer,
    saved_1: Pointer,
    saved_2: Pointer,
    saved_3: Pointer,
    saved_4: Pointer,
    saved_5: Pointer | None,
    timetable: Pointer | None,
    arrivals: Pointer,
    subteam_size: Int,
    slices: Int,
    slice_rows: Int,
    directions: Int,
    is_reversed: Int,
    steps: Int,
    batch: Int,
    hidden: Int,
    time_stride: Int,
    row_stride: Int,
    tokens: Int,
    delta_stride: Int,
    *,
    cell: Cell,
) -> None:
    """Fills `deltas`, (directions, tokens, delta_stride), taking every step of `cell` back.

    Each state has a *carry*, its gradient from the later steps. The first gains dc W_hidden at
    every step. `grad_memories` and the saved values are (tokens, directions, H).
    """
    lanes, depth, count = target().lanes, cell.gates * hidden, len(cell.states)
    carries = [
        Matrix(scratch, padded(hidden)).corner((team.index * count + state) * slice_rows)
        for state in range(count)
    ]
    saved = [*filter(None, (saved_0, saved_1, saved_2, saved_3, saved_4, saved_5))]

    for run in runs(
        team, timetable, arrivals, subteam_size, slices, directions, is_reversed, steps, batch
    ):
        first, stop = run.subteam.share(hidden, panel_columns())
        whole, part = (ceil_div(hidden, lanes), depth), (first, ceil_div(stop - first, lanes))
        floats = packed + run.direction * backward_size(cell, hidden)
        times_weights = multiplier(floats, rounded, run.direction, whole, part)
        for carry, grad in zip(carries, (grad_final, grad_final_memory), strict=False):
            for row in loop(0, run.rows):
                for at in vectors(first, stop):
                    last = run.states_in(grad, hidden).row(row)[at] if grad else zeros(1)
                    carry.row(row)[at.whole] = last

        for index in loop(0, steps):
            step = run.step(steps - 1 - index)
            delta = Matrix(deltas, delta_stride).corner(run.direction * tokens + step.token)
            if grad_y:
                dy = run.rows_of(grad_y + run.direction * hidden, step, time_stride, row_stride)
            for row in loop(0, step.rows):
                token = ((step.token + row) * directions + run.direction) * hidden
                for at in vectors(first, stop):
                    grads = [carry.row(row)[at.whole] for carry in carries]
                    if grad_y:
                        grads[0] += dy.row(row)[at]
                    if grad_memories:
                        grads[1] += (grad_memories + token)[at]
                    values = [(each + token)[at] for each in saved]
                    blocks, earlier = ARITHMETIC[cell].step_back(grads, values)
                    for carry, value in zip(carries, earlier, strict=True):
                        carry.row(row)[at.whole] = value
                    for block, value in enumerate(blocks):
                        (delta.row(row) + block * hidden)[at] = value
            run.barrier.wait()
            with when(index < steps - (0 if grad_initial else 1)):
                own = carries[0].corner(0, first)
                times_weights(delta, own, own, step.rows, index)

        for carry, grad in zip(carries, (grad_initial, grad_initial_memory), strict=False):
            if grad:
                for row in loop(0, run.rows):
                    for at in vectors(first, stop):
                        run.states_in(grad, hidden).row(row)[at] = carry.row(row)[at.whole]


@kernel
def bias_kernel(
    team: Team,
    sums: Pointer,
    grad_input: Pointer | None,
    grad_hidden: Pointer | None,
    hidden: Int,
    *,
    cell: Cell,
) -> None:
    """Deals the column sums of the deltas out to the biases' gradients, (gates * H,)."""
    of_input = [gate + ARITHMETIC[cell].lead for gate in range(cell.gates)]
    of_hidden = [block % cell.gates for block in of_input]
    for grad, blocks in (grad_input, of_input), (grad_hidden, of_hidden):
        if grad:
            for at in vectors(0, hidden):
                for gate, block in enumerate(blocks):
                    (grad + gate * hidden)[at] = (sums + block * hidden)[at]
