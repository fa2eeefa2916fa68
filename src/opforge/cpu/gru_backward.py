"""One GRU layer, backward: a reverse loop for the state's gradient, then large products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import memory
from ..jit import Int, Pointer, Team, ceil_div, fma, kernel, loop, target, vectors, zeros
from ..recurrent import Gates, Weights
from .gemm import matmul_into
from .gru_weights import GATES, backward_size, pack_for_backward
from .recurrence import runs, schedule, split, with_adjacent_features
from .sums import sum_rows_into
from .tiles import block_vectors, multiply_packed
from .tuning import padded, panel_columns, threads_for


@kernel
def _gru_backward_kernel(
    team: Team,
    grad_y: Pointer | None,
    grad_final: Pointer | None,
    packed: Pointer,
    updates: Pointer,
    resets: Pointer,
    news: Pointer,
    hidden_news: Pointer,
    previous: Pointer,
    deltas: Pointer,
    grad_initial: Pointer,
    scratch: Pointer,
    starts: Pointer | None,
    bounds: Pointer | None,
    arrivals: Pointer | None,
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
    carry_stride, depth = padded(hidden), GATES * hidden
    carries = scratch + team.index * slice_rows * carry_stride
    block = block_vectors(depth)

    for run in runs(team, starts, bounds, arrivals, crew_size, slices, directions, steps, batch):
        first, stop = run.crew.share(hidden, panel_columns())
        weights = packed + run.direction * backward_size(hidden) + first * depth
        first_state = (run.direction * batch + run.first_row) * hidden
        for row in loop(0, run.rows):
            for at in vectors(first, stop):
                last = (grad_final + first_state + row * hidden)[at] if grad_final else zeros(1)
                (carries + row * carry_stride)[at.whole] = last

        for index in loop(0, steps):
            step = run.step(steps - 1 - index)
            step_deltas = deltas + (run.direction * tokens + step.token) * delta_stride
            for row in loop(0, step.rows):
                token = ((step.token + row) * directions + run.direction) * hidden
                carry, delta = carries + row * carry_stride, step_deltas + row * delta_stride
                place = run.offset(step, time_stride, row_stride) + row * row_stride
                for at in vectors(first, stop):
                    saved = updates, resets, news, hidden_news, previous
                    z, r, n, cn, h = ((each + token)[at] for each in saved)
                    d = carry[at.whole]
                    if grad_y:
                        d = d + (grad_y + place + run.direction * hidden)[at]
                    carry[at.whole] = d * z
                    d_blend = d * (1.0 - z)
                    dn = d_blend * fma(-n, n, 1.0)
                    blocks = dn * r, dn * r * cn * (1.0 - r), d_blend * (h - n) * z, dn
                    for position, value in enumerate(blocks):
                        (delta + position * hidden)[at] = value
            run.meet()
            own = carries + first, carry_stride
            count = ceil_div(stop - first, target().lanes)
            multiply_packed(
                (step_deltas, delta_stride),
                weights,
                own,
                own,
                step.rows,
                count,
                depth,
                block,
                index % 2 == 1,
            )

        for row in loop(0, run.rows):
            for at in vectors(first, stop):
                (grad_initial + first_state + row * hidden)[at] = (carries + row * carry_stride)[
                    at.whole
                ]


def _deltas(
    grad_y: Tensor | None,
    grad_final: Tensor | None,
    batch_sizes: Tensor | None,
    initial: Tensor,
    weights: Sequence[Weights],
    gates: Gates,
) -> tuple[Tensor, Tensor]:
    """Runs the reverse loop. Returns the deltas, (directions, tokens, 4H), and grad_initial."""
    directions, batch, hidden = initial.shape
    tokens = gates.update.shape[:-1].numel()
    # Rows a multiple of 1 KB apart would compete for a few sets of the L1 cache.
    stride = 4 * hidden + (16 if hidden % 64 == 0 else 0)
    deltas = memory.empty((directions, tokens, stride), torch.float32)
    grad_initial = memory.empty(initial.shape, initial.dtype)
    if tokens and hidden:
        steps = gates.update.shape[0] if batch_sizes is None else batch_sizes.numel()
        work = directions * (tokens + 4 * steps) * GATES * hidden * (hidden + 32)
        plan = split(threads_for(work), directions, batch, GATES, 0, hidden)
        starts, bounds, slice_rows = schedule(plan, batch, batch_sizes)
        grad_y, *strides = (None, 0, 0) if grad_y is None else with_adjacent_features(grad_y)
        _gru_backward_kernel(
            plan.threads,
            *(grad_y, None if grad_final is None else grad_final.contiguous()),
            *(pack_for_backward(weights), *(each.contiguous() for each in gates)),
            *(deltas, grad_initial, memory.workspace(plan.threads * slice_rows * padded(hidden))),
            *(starts, bounds, plan.new_barriers(), plan.crew_size, plan.slices, slice_rows),
            *(directions, steps, batch, hidden, *strides, tokens, stride),
        )
    return deltas[..., : 4 * hidden], grad_initial


def gru_backward(
    grad_y: Tensor | None,
    grad_final: Tensor | None,
    x: Tensor,
    batch_sizes: Tensor | None,
    initial: Tensor,
    weights: Sequence[Weights],
    gates: Gates,
    needs_x: bool,
    needs_weights: Sequence[Sequence[bool]],
) -> tuple[Tensor | None, Tensor, list[list[Tensor | None]]]:
    directions, _, hidden = initial.shape
    deltas, grad_initial = _deltas(grad_y, grad_final, batch_sizes, initial, weights, gates)
    previous = gates.previous.flatten(0, -2)
    rows = x.flatten(0, -2) if any(needs[0] for needs in needs_weights) else x

    grad_weights = []
    for direction, (delta, own, needs) in enumerate(
        zip(deltas, weights, needs_weights, strict=True)
    ):
        grads = [
            memory.empty(weight.shape, weight.dtype) if needed and weight is not None else None
            for weight, needed in zip(own, needs, strict=True)
        ]
        grad_input, grad_hidden, grad_input_bias, grad_hidden_bias = grads
        if grad_input is not None:
            matmul_into(grad_input, delta[:, hidden:].t(), rows)
        if grad_hidden is not None:
            states = previous[:, direction * hidden : (direction + 1) * hidden]
            matmul_into(grad_hidden[: 2 * hidden], delta[:, hidden : 3 * hidden].t(), states)
            matmul_into(grad_hidden[2 * hidden :], delta[:, :hidden].t(), states)
        if grad_input_bias is not None or grad_hidden_bias is not None:
            sums = sum_rows_into(memory.empty((4 * hidden,), torch.float32), delta)
            if grad_input_bias is not None:
                grad_input_bias.copy_(sums[hidden:])
            if grad_hidden_bias is not None:
                grad_hidden_bias.copy_(sums[: 3 * hidden].roll(-hidden))
        grad_weights.append(grads)

    grad_x = None
    if needs_x:
        # The directions' shares are added in float32, so that the sum is rounded once.
        dtype = x.dtype if directions == 1 else torch.float32
        grad_x, *others = (
            matmul_into(memory.empty(x.shape, dtype), delta[:, hidden:], own.input)
            for delta, own in zip(deltas, weights, strict=True)
        )
        if others:
            grad_x = grad_x.add_(others[0]).to(x.dtype)
    return grad_x, grad_initial, grad_weights
