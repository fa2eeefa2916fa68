"""The GRU's two time loops. `recurrence` says how programs share them.

Both take the steps from `first_step` up to `last_step`, and leave their state where they found it,
so that the next launch can go on. With resident weights a step is shorter than a trip to memory,
and its inputs are fetched during the step before. That is done by hand, in a loop of one stage:
Triton's pipeliner would also move the loads from the board above the barrier.
"""

import triton
import triton.language as tl

from .language import Block, Blocks, Int, Pointer, Pointers, load, loop, sigmoid, store, tanh
from .recurrence import (
    SIZES,
    Share,
    for_direction,
    products,
    publish,
    share_of,
    tokens_at,
    weights_at,
)


@triton.jit
def _thirds(pointers: Block, mask: Block, PLAN: tl.constexpr) -> Blocks:
    """Loads the reset, update and new parts of rows of 3H."""
    return [load(pointers + gate * PLAN.hidden, mask) for gate in (0, 1, 2)]


@triton.jit
def _projected_at(
    step: Int, projected: Pointer, starts: Pointer, steps: Int, share: Share, PLAN: tl.constexpr
) -> Blocks:
    tokens, running = tokens_at(step, starts, steps, share, PLAN)
    return _thirds(projected + tokens * (3 * PLAN.hidden) + share.units, running, PLAN)


@triton.jit(do_not_specialize=SIZES)
def gru_forward_kernel(
    projected: Pointer,
    input_biases: Pointers,
    hidden_biases: Pointers,
    y: Pointer,
    gates: Pointers,
    states: Pointer,
    matrices: Pointers,
    board: Pointer,
    starts: Pointer,
    steps: Int,
    batch: Int,
    runtime_pitch: Int,
    PLAN: tl.constexpr,
    arrivals: Pointer,
    first_step: Int,
    last_step: Int,
) -> None:
    """Runs the forward steps, h = n + z (h - n).

    The gates are r = sigmoid(ar + cr), z = sigmoid(az + cz) and n = tanh(an + r cn), where a comes
    from the input and c from the state.

    `projected` is (tokens, directions, 3H), without its bias. `y` and the five `gates` are
    (tokens, directions, H), and `states` is (directions, B, H). Biases and gates may be None.
    """
    share = share_of(tl.program_id(0), batch, runtime_pitch, PLAN)
    resident = weights_at(0, matrices, share, PLAN) if PLAN.is_resident else None
    if input_biases is not None:
        exist = share.units < PLAN.hidden
        bar, baz, ban = _thirds(for_direction(input_biases, share) + share.units, exist, PLAN)
        bcr, bcz, bcn = _thirds(for_direction(hidden_biases, share) + share.units, exist, PLAN)
    h = load(states + share.states, share.exists)
    ahead = _projected_at(first_step, projected, starts, steps, share, PLAN)

    for step in loop(first_step, last_step, 1, num_stages=1):
        ar, az, an = (
            ahead
            if PLAN.is_resident
            else _projected_at(step, projected, starts, steps, share, PLAN)
        )
        ahead = _projected_at(step + 1, projected, starts, steps, share, PLAN)
        tokens, running = tokens_at(step, starts, steps, share, PLAN)
        cr, cz, cn = products((h,), step, resident, matrices, board, arrivals, share, PLAN)
        if input_biases is not None:
            ar = ar + (bar + bcr)
            az = az + (baz + bcz)
            an = an + ban
            cn = cn + bcn
        r, z = sigmoid(ar + cr), sigmoid(az + cz)
        n = tanh(an + r * cn)
        previous = h
        h = tl.where(running, n + z * (h - n), h)
        # The team is waiting for this, and a release would wait for any store before it.
        publish((h,), step + 1, board, arrivals, share, PLAN)

        at = tokens * PLAN.hidden + share.units
        store(y + at, h, running)
        if gates is not None:
            saved = z, r, n, cn, previous
            for gate in tl.static_range(len(saved)):
                store(gates[gate] + at, saved[gate], running)
    store(states + share.states, h, share.exists)


@triton.jit
def _saved_at(
    step: Int, saved: Pointers, starts: Pointer, steps: Int, share: Share, PLAN: tl.constexpr
) -> Blocks:
    tokens, running = tokens_at(steps - 1 - step, starts, steps, share, PLAN)
    return [load(tensor + tokens * PLAN.hidden + share.units, running) for tensor in saved]


@triton.jit(do_not_specialize=SIZES)
def gru_backward_kernel(
    saved: Pointers,
    grad_projected: Pointer,
    grad_hidden_new: Pointer,
    carries: Pointer,
    matrices: Pointers,
    board: Pointer,
    starts: Pointer,
    steps: Int,
    batch: Int,
    runtime_pitch: Int,
    PLAN: tl.constexpr,
    arrivals: Pointer,
    first_step: Int,
    last_step: Int,
) -> None:
    """Undoes the steps from the last, carrying d z + (dr, dz, dn r) @ hidden weights to the next.

    `saved` has the five gates and, if there is one, the output's gradient: (tokens, directions, H)
    each. `grad_projected`, (tokens, directions, 3H), receives (dr, dz, dn), and `grad_hidden_new`
    dn r. A step begins with the product that the one before left, so the gradient of the initial
    state is in `carries`, (directions, B, H), after one step more than the sequence has.
    """
    share = share_of(tl.program_id(0), batch, runtime_pitch, PLAN)
    resident = weights_at(0, matrices, share, PLAN) if PLAN.is_resident else None
    carry = load(carries + share.states, share.exists)
    zeros = tl.full(carry.shape, 0, tl.float32)
    deltas = zeros, zeros, zeros
    ahead = _saved_at(first_step, saved, starts, steps, share, PLAN)

    for step in loop(first_step, last_step, 1, num_stages=1):
        found = ahead if PLAN.is_resident else _saved_at(step, saved, starts, steps, share, PLAN)
        z, r, n, cn, h = found[:5]
        dy = found[5] if len(saved) == 6 else zeros
        ahead = _saved_at(step + 1, saved, starts, steps, share, PLAN)
        tokens, running = tokens_at(steps - 1 - step, starts, steps, share, PLAN)
        carry += products(deltas, step, resident, matrices, board, arrivals, share, PLAN)[0]
        d = tl.where(running, carry + dy, 0)
        dn = d * (1 - z) * (1 - n * n)
        dz = d * (h - n) * z * (1 - z)
        dr = dn * cn * r * (1 - r)
        carry = tl.where(running, d * z, carry)
        deltas = dr, dz, dn * r
        publish(deltas, step + 1, board, arrivals, share, PLAN)

        thirds = grad_projected + tokens * (3 * PLAN.hidden) + share.units
        store(thirds, dr, running)
        store(thirds + PLAN.hidden, dz, running)
        store(thirds + 2 * PLAN.hidden, dn, running)
        store(grad_hidden_new + tokens * PLAN.hidden + share.units, deltas[2], running)
    store(carries + share.states, carry, share.exists)
