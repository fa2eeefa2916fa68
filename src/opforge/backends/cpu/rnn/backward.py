"""The backward kernels of a recurrent layer. The large products that follow are ordinary GEMMs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ....jit import Address, Int, Pointer, Team, kernel, loop, vectors, when, zeros
from ....spec.recurrent import Cell
from ..arena import Arena, ThreadScratch
from ..gemm.matrices import Matrix, MatrixBatch, panel_columns
from ..gemm.microkernels.table import select
from ..gemm.packed_weights import PackedMatrices, PackedWeights
from ..tuning import padded
from .cells import ARITHMETIC
from .schedule import Schedule, SequenceRows


class IncomingGrads(NamedTuple):
    """The gradients of a layer's results. Any of their tensors may be None."""

    y: SequenceRows
    final_states: Sequence[Address]
    memories: Address  # of an LSTM's second state after each step, as (tokens, directions, H)


class Carries:
    """One thread's scratch: for each state, its gradient from the later steps."""

    def __init__(self, cell: Cell, rows: Int, hidden: Int, start: Any = 0) -> None:
        arena = Arena(start)
        stride = padded(hidden)
        self.matrices = [Matrix(arena.take(rows * stride), stride) for _ in cell.states]
        self.size = arena.size


@kernel
def rnn_backward_kernel(
    team: Team,
    scratch: ThreadScratch,
    schedule: Schedule,
    packed: PackedMatrices,
    incoming: IncomingGrads,
    saved: Sequence[Address],
    deltas: MatrixBatch,
    initial_grads: Sequence[Address],
    *,
    cell: Cell,
) -> None:
    """Takes every step of `cell` back, and fills a matrix of `deltas` for each direction.

    The first state's carry gains dc W_hidden at every step. The saved values are (tokens,
    directions, H).
    """
    hidden = packed.columns
    steps = schedule.steps
    carries = Carries(cell, schedule.slice_rows, hidden, scratch.of_thread(team.thread)).matrices

    for run in schedule.own_runs(team):
        first, stop = units = run.subteam.share(hidden, panel_columns())
        weights = PackedWeights(select(torch.float32), packed, run.direction, units)
        for carry, grad in zip(carries, incoming.final_states, strict=True):
            for row in loop(0, run.rows):
                for at in vectors(first, stop):
                    last = run.states_in(grad, hidden).row(row)[at] if grad else zeros(1)
                    carry.row(row)[at.whole] = last

        for index in loop(0, steps):
            step = run.step(steps - 1 - index)
            delta = deltas.matrix(run.direction).row_major().corner(step.token)
            if incoming.y.start:
                dy = run.rows_of(incoming.y, step).corner(0, run.direction * hidden)
            for row in loop(0, step.rows):
                token = ((step.token + row) * schedule.directions + run.direction) * hidden
                for at in vectors(first, stop):
                    grads = [carry.row(row)[at.whole] for carry in carries]
                    if incoming.y.start:
                        grads[0] += dy.row(row)[at]
                    if incoming.memories:
                        grads[1] += (incoming.memories + token)[at]
                    values = [(tensor + token)[at] for tensor in saved]
                    blocks, earlier = ARITHMETIC[cell].step_back(grads, values)
                    for carry, value in zip(carries, earlier, strict=True):
                        carry.row(row)[at.whole] = value
                    for block, value in enumerate(blocks):
                        (delta.row(row) + block * hidden)[at] = value
            run.barrier.wait()
            with when(index < steps - (0 if initial_grads[0] else 1)):
                weights.multiply(delta, carries[0], carries[0], step.rows, index)

        for carry, grad in zip(carries, initial_grads, strict=True):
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
    """Copies the column sums of the deltas to the biases' gradients, which are (gates * H,)."""
    input_blocks = [gate + ARITHMETIC[cell].extra_blocks for gate in range(cell.gates)]
    hidden_blocks = [block % cell.gates for block in input_blocks]
    for grad, blocks in (grad_input, input_blocks), (grad_hidden, hidden_blocks):
        if grad:
            for at in vectors(0, hidden):
                for gate, block in enumerate(blocks):
                    (grad + gate * hidden)[at] = (sums + block * hidden)[at]
