"""The backward kernels of a GRU layer. The large products that follow them are ordinary GEMMs."""

from ..jit import Int, Pointer, Team, ceil_div, fma, kernel, loop, target, vectors, when, zeros
from .gru_weights import GATES, backward_size
from .matrices import Matrix
from .recurrence import runs
from .tiles import PackedMatrix
from .tuning import padded, panel_columns


@kernel
def gru_backward_kernel(
    team: Team,
    scratch: Pointer,
    packed: Pointer,
    deltas: Pointer,
    grad_initial: Pointer | None,
    grad_y: Pointer | None,
    grad_final: Pointer | None,
    updates: Pointer,
    resets: Pointer,
    news: Pointer,
    hidden_news: Pointer,
    previous: Pointer,
    timetable: Pointer | None,
    arrivals: Pointer,
    crew_size: Int,
    slices: Int,
    slice_rows: Int,
    directions: Int,
    steps: Int,
    batch: Int,
    hidden: Int,
    time_stride: Int,
    row_stride: Int,
    tokens: Int,
    delta_stride: Int,
) -> None:
    """Fills `deltas`, (directions, tokens, delta_stride), with rows of [dn r, dr, dz, dn].

    The first three blocks are the gradient of the hidden product, and the last three of the input
    product. With d = carry + grad_y:
        dn = d (1 - z)(1 - n^2)      dz = d (h - n) z (1 - z)      dr = dn cn r (1 - r)
        carry = d z + [dn r, dr, dz] W_hidden
    """
    carries, depth = Matrix(scratch, padded(hidden)).corner(team.index * slice_rows), GATES * hidden
    gates = updates, resets, news, hidden_news, previous

    for run in runs(team, timetable, arrivals, crew_size, slices, directions, steps, batch):
        first, stop = run.crew.share(hidden, panel_columns())
        own_weights = packed + run.direction * backward_size(hidden) + first * depth
        weights = PackedMatrix(own_weights, ceil_div(stop - first, target().lanes), depth)
        for row in loop(0, run.rows):
            for at in vectors(first, stop):
                last = run.states_in(grad_final, hidden).row(row)[at] if grad_final else zeros(1)
                carries.row(row)[at.whole] = last

        for index in loop(0, steps):
            step = run.step(steps - 1 - index)
            delta = Matrix(deltas, delta_stride).corner(run.direction * tokens + step.token)
            if grad_y:
                dy = run.rows_of(grad_y + run.direction * hidden, step, time_stride, row_stride)
            for row in loop(0, step.rows):
                token = ((step.token + row) * directions + run.direction) * hidden
                for at in vectors(first, stop):
                    z, r, n, cn, h = ((gate + token)[at] for gate in gates)
                    carry = carries.row(row)[at.whole]
                    d = carry + dy.row(row)[at] if grad_y else carry
                    carries.row(row)[at.whole] = d * z
                    d_blend = d * (1.0 - z)
                    dn = d_blend * fma(-n, n, 1.0)
                    dr, dz = dn * r * cn * (1.0 - r), d_blend * (h - n) * z
                    for block, value in enumerate((dn * r, dr, dz, dn)):
                        (delta.row(row) + block * hidden)[at] = value
            run.barrier.wait()
            with when(index < steps - (0 if grad_initial else 1)):
                own = carries.corner(0, first)
                weights.multiply(delta, own, own, step.rows, index)

        if grad_initial:
            for row in loop(0, run.rows):
                for at in vectors(first, stop):
                    run.states_in(grad_initial, hidden).row(row)[at] = carries.row(row)[at.whole]


@kernel
def bias_kernel(
    team: Team, sums: Pointer, grad_input: Pointer | None, grad_hidden: Pointer | None, hidden: Int
) -> None:
    """Deals the column sums of the deltas, (4H,), out to the biases' gradients, (3H,)."""
    for grad, blocks in (grad_input, (1, 2, 3)), (grad_hidden, (1, 2, 0)):
        if grad:
            for at in vectors(0, hidden):
                for gate, block in enumerate(blocks):
                    (grad + gate * hidden)[at] = (sums + block * hidden)[at]
