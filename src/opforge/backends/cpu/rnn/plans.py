"""The launches of a recurrent layer, forward and backward, planned for given shapes and dtypes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from ....jit import ceil_div
from ....spec.recurrent import Cell, Weights
from ..gemm.plans import Sizes, plan_matmul
from ..plans import Plan, remembered
from ..rows.sums import plan_sums
from ..tuning import L2_BYTES, LINE_FLOATS, padded, panel_columns
from .backward import bias_kernel, rnn_backward_kernel
from .cells import ARITHMETIC
from .forward import States, rnn_forward_kernel
from .recurrence import Product, Schedule, Steps
from .weights import (
    ForwardLayout,
    WeightTypes,
    backward_size,
    in_pairs,
    plan_backward_packing,
    plan_forward_packing,
)

# Inputs are projected for several steps at once, so that the product runs at full speed, with a
# fixed amount of scratch however long the sequence. Weights from beyond L2 need more rows.
_CHUNK_ROWS, _CHUNK_ROWS_OF_LARGE_LAYERS = 64, 256
# With fewer tokens than this, packing the weights costs more than it saves.
_TOKENS_WORTH_PACKING = 12

_FLOAT = torch.float32
_STATE_SLOTS, _SAVED_SLOTS = 2, 6  # among the kernels' arguments

Dtypes = Sequence[torch.dtype | None]


class LayerTypes(NamedTuple):
    """All that a plan needs to know of a `Layer`."""

    cell: Cell
    steps: Steps
    inputs: int
    hidden: int
    weights: tuple[WeightTypes, ...]  # of each direction
    x_dtype: torch.dtype
    x_strides: tuple[int, int]  # between steps and between rows
    state_dtypes: Dtypes

    @property
    def delta_columns(self) -> int:
        return (ARITHMETIC[self.cell].lead + self.cell.gates) * self.hidden

    @property
    def delta_stride(self) -> int:
        """Rows a multiple of 1 KB apart would compete for a few sets of the L1 cache."""
        return self.delta_columns + (LINE_FLOATS if self.delta_columns % 256 == 0 else 0)


def _in_slots(dtypes: Dtypes, slots: int) -> Dtypes:
    return *dtypes, *[None] * (slots - len(dtypes))


def _plan_forward(
    layer: LayerTypes, dtype: torch.dtype, save: bool, as_they_lie: bool, pairs: bool
) -> Plan:
    cell, steps, inputs, hidden, weights, *_ = layer
    directions, layout = len(weights), ForwardLayout.of(cell, inputs, hidden, pairs)
    schedule = Schedule(steps, directions, Product(cell.gates, inputs, hidden, layout.granule))
    chunk_rows = _CHUNK_ROWS if 4 * layout.size < L2_BYTES else _CHUNK_ROWS_OF_LARGE_LAYERS
    chunk_steps = min(steps.count, ceil_div(chunk_rows, schedule.slice_rows))
    per_row = (
        States.copies(cell) * padded(hidden)
        + chunk_steps * (padded(inputs) + layout.columns)
        + layout.columns
    )
    stride = padded(schedule.slice_rows * per_row)
    loop = schedule.prepare(
        rnn_forward_kernel,
        (
            *(_FLOAT, dtype, *_in_slots([dtype] * len(cell.states), _STATE_SLOTS)),
            *(layer.x_dtype, *_in_slots(layer.state_dtypes, _STATE_SLOTS)),
            *weights[0].dtypes,
            *_in_slots([_FLOAT for _ in cell.saved if save], _SAVED_SLOTS),
            _FLOAT,
        ),
        (inputs, hidden, *layer.x_strides, chunk_steps, stride, as_they_lie),
        cell=cell,
        pairs=pairs,
    )
    floats = loop.scratch_floats + schedule.threads * stride
    packers = [
        plan_forward_packing(own, layout, direction, pairs) for direction, own in enumerate(weights)
    ]
    packers, packed_floats = ([], 0) if as_they_lie else (packers, padded(directions * layout.size))
    count = sum(each is not None for each in weights[0].dtypes)
    ahead = 2 + 2 * len(cell.states)  # tensors before the weights

    def run(scratch: int, *tensors: int) -> None:
        for direction, pack in enumerate(packers):
            pack(*tensors[ahead + direction * count : ahead + (direction + 1) * count], scratch)
        if directions > 1:  # the kernel has room for one direction's weights, and ignores them
            tensors = tensors[:ahead] + tensors[ahead + count :]
        loop.run(scratch + 4 * packed_floats, *tensors, scratch)

    return Plan(packed_floats + floats, run)


@remembered
def plan_forward(layer: LayerTypes, dtype: torch.dtype, save: bool) -> Plan:
    """Runs on (y, final states, x, states, weights, values to save)."""
    _, steps, inputs, hidden, weights, *_ = layer
    pairs = in_pairs(weights, inputs, hidden) and layer.state_dtypes[0] is dtype is torch.bfloat16
    may_lie = len(weights) == 1 and weights[0].are_contiguous(inputs, hidden)
    as_they_lie = may_lie and steps.tokens < _TOKENS_WORTH_PACKING
    plan = partial(_plan_forward, layer, dtype, save)
    if may_lie and pairs:
        # Only here does size pick between two kernels. A later size must not wait for the other.
        plan(not as_they_lie, pairs=as_they_lie)
    return plan(as_they_lie, pairs=pairs and not as_they_lie)


@remembered
def plan_deltas(
    layer: LayerTypes, grad_y_strides: Sequence[int], initials: Dtypes, grads: Dtypes, saved: Dtypes
) -> Plan:
    """Runs on each direction's hidden weights, the deltas, and the tensors with these dtypes.

    `initials` are the initial states' gradients, and `grads` those of the output, the final states
    and the memories. Any of these may be absent.
    """
    cell, steps, _, hidden, weights, *_ = layer
    schedule = Schedule(steps, len(weights), Product(cell.gates, 0, hidden, panel_columns()))
    dtypes = (
        *(_FLOAT, _FLOAT, _FLOAT, *_in_slots(initials, _STATE_SLOTS)),
        *(*_in_slots(grads[:-1], 1 + _STATE_SLOTS), grads[-1], *_in_slots(saved, _SAVED_SLOTS)),
    )
    scalars = hidden, *grad_y_strides, steps.tokens, layer.delta_stride
    loop = schedule.prepare(rnn_backward_kernel, dtypes, scalars, cell=cell)
    packers = [
        plan_backward_packing(cell, own, hidden, direction) for direction, own in enumerate(weights)
    ]
    if steps.count == 1 and initials[0] is None:  # nothing is carried back
        packers = []
    packed_floats = padded(len(weights) * backward_size(cell, hidden))

    def run(scratch: int, *tensors: int) -> None:
        for pack, matrix in zip(packers, tensors, strict=False):
            pack(matrix, scratch)
        loop.run(scratch + 4 * packed_floats, scratch, *tensors[len(weights) :])

    carries = schedule.threads * len(cell.states) * schedule.slice_rows * padded(hidden)
    return Plan(packed_floats + loop.scratch_floats + carries, run)


@remembered
def plan_weight_grads(
    layer: LayerTypes, direction: int, grads: Dtypes, x_stride: int, previous_dtype: torch.dtype
) -> Plan:
    """Runs on (deltas, x as rows, the previous states, and those of `grads` that are present)."""
    tokens, inputs, hidden = layer.steps.tokens, layer.inputs, layer.hidden
    stride, states = layer.delta_stride, len(layer.weights) * hidden
    gates, lead = layer.cell.gates, ARITHMETIC[layer.cell].lead
    dtypes = _in_slots(grads, len(Weights._fields))

    def product(
        out: torch.dtype, right: torch.dtype, blocks: int, columns: int, right_stride: int
    ) -> Plan:
        """Some adjacent blocks of the deltas, transposed, times a matrix of tokens."""
        sizes = Sizes(1, blocks * hidden, columns, tokens)
        return plan_matmul((_FLOAT, right, None, out), sizes, (0, 1, stride), (0, right_stride, 1))

    by_input = (
        product(dtypes[0], layer.x_dtype, gates, inputs, x_stride) if dtypes[0] and inputs else None
    )
    by_state = [
        product(dtypes[1], previous_dtype, blocks, hidden, states)
        for blocks in (gates - lead, lead)
        if dtypes[1] and blocks
    ]
    sums = (
        plan_sums(_FLOAT, _FLOAT, tokens, layer.delta_columns, stride) if any(dtypes[2:]) else None
    )
    deal = sums and bias_kernel.prepare(1, _FLOAT, *dtypes[2:], hidden, cell=layer.cell)
    floats = max((plan.scratch_floats for plan in (by_input, *by_state, sums) if plan), default=0)

    def run(scratch: int, deltas: int, x: int, previous: int, *results: int) -> None:
        deltas, outs = deltas + 4 * direction * tokens * stride, list(results)
        of_input = deltas + 4 * lead * hidden
        previous += direction * hidden * previous_dtype.itemsize
        if dtypes[0]:
            out = outs.pop(0)
            if by_input:
                by_input.run(scratch, of_input, x, out)
        if dtypes[1]:
            out = outs.pop(0)
            by_state[0].run(scratch, of_input, previous, out)
            if lead:
                out += (gates - lead) * hidden * hidden * dtypes[1].itemsize
                by_state[1].run(scratch, deltas, previous, out)
        if sums and deal:
            sums.run(scratch, deltas, scratch + 4 * floats)
            deal(scratch + 4 * floats, *outs)

    return Plan(floats + layer.delta_columns, run)


@remembered
def plan_input_grad(layer: LayerTypes) -> Plan:
    """Runs on (deltas, each direction's input weights, grad_x)."""
    tokens, inputs, hidden = layer.steps.tokens, layer.inputs, layer.hidden
    stride, size, is_alone = layer.delta_stride, tokens * inputs, len(layer.weights) == 1
    lead = ARITHMETIC[layer.cell].lead * hidden
    products = [
        plan_matmul(
            (_FLOAT, own.dtypes[0], None, layer.x_dtype if is_alone else _FLOAT),
            Sizes(1, tokens, inputs, layer.cell.gates * hidden),
            (0, stride, 1),
            (0, *own.input_strides),
        )
        for own in layer.weights
    ]
    if is_alone:
        (product,) = products
        return product._replace(
            run=lambda scratch, deltas, *others: product.run(scratch, deltas + 4 * lead, *others)
        )

    # The directions' shares are added in float32, so that the sum is rounded once.
    add = plan_sums(_FLOAT, layer.x_dtype, 2, size, size)
    floats = max(plan.scratch_floats for plan in (*products, add))

    def run(scratch: int, deltas: int, *others: int) -> None:
        for direction, product in enumerate(products):
            own = deltas + 4 * (direction * tokens * stride + lead)
            product.run(scratch, own, others[direction], scratch + 4 * (floats + direction * size))
        add.run(scratch, scratch + 4 * floats, others[-1])

    return Plan(floats + 2 * size, run)
