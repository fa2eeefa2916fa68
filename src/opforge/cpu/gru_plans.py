"""The launches of a GRU layer, forward and backward, planned for given shapes and dtypes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from ..jit import ceil_div
from ..recurrent import Gates
from .gemm import Sizes, plan_matmul
from .gru_backward import bias_kernel, gru_backward_kernel
from .gru_forward import STATE_COPIES, gru_forward_kernel
from .gru_weights import (
    GATES,
    ForwardLayout,
    WeightTypes,
    backward_size,
    in_pairs,
    plan_backward_packing,
    plan_forward_packing,
)
from .plans import Plan, remembered
from .recurrence import Schedule, Steps
from .sums import plan_sums
from .tuning import L2_BYTES, LINE_FLOATS, padded

# Inputs are projected for several steps at once, so that the product runs at full speed, with a
# fixed amount of scratch however long the sequence. Weights from beyond L2 need more rows.
_CHUNK_ROWS, _CHUNK_ROWS_OF_LARGE_LAYERS = 64, 256
# With fewer tokens than this, packing the weights costs more than it saves.
_TOKENS_WORTH_PACKING = 12

_FLOAT = torch.float32


class Layer(NamedTuple):
    steps: Steps
    inputs: int
    hidden: int
    weights: tuple[WeightTypes, ...]  # of each direction
    x_dtype: torch.dtype
    x_strides: tuple[int, int]  # between steps and between rows
    state_dtype: torch.dtype


def _plan_forward(
    layer: Layer, dtype: torch.dtype, save: bool, is_frozen: bool, as_they_lie: bool, pairs: bool
) -> Plan:
    steps, inputs, hidden, weights, *_ = layer
    directions, layout = len(weights), ForwardLayout.of(inputs, hidden, pairs)
    schedule = Schedule(steps, directions, GATES, inputs, hidden)
    chunk_rows = _CHUNK_ROWS if 4 * layout.size < L2_BYTES else _CHUNK_ROWS_OF_LARGE_LAYERS
    chunk_steps = min(steps.count, ceil_div(chunk_rows, schedule.slice_rows))
    per_row = (
        STATE_COPIES * padded(hidden)
        + chunk_steps * (padded(inputs) + layout.columns)
        + layout.columns
    )
    stride = padded(schedule.slice_rows * per_row)
    loop = schedule.prepare(
        gru_forward_kernel,
        (
            *(_FLOAT, layer.x_dtype, layer.state_dtype, dtype, dtype, _FLOAT),
            *([None] * 4 if is_frozen else weights[0].dtypes),
            *[_FLOAT if save else None] * len(Gates._fields),
        ),
        (inputs, hidden, *layer.x_strides, chunk_steps, stride, as_they_lie),
        pairs=pairs,
    )
    floats = loop.scratch_floats + schedule.threads * stride
    if is_frozen:
        return Plan(floats, loop.run)

    packers = [
        plan_forward_packing(own, layout, direction, pairs) for direction, own in enumerate(weights)
    ]
    packers, packed_floats = ([], 0) if as_they_lie else (packers, padded(directions * layout.size))
    count = sum(each is not None for each in weights[0].dtypes)

    def run(scratch: int, x: int, initial: int, y: int, final: int, *others: int) -> None:
        for direction, pack in enumerate(packers):
            pack(*others[direction * count : (direction + 1) * count], scratch)
        if directions > 1:
            others = others[count:]  # the kernel has room for one direction's, and ignores them
        loop.run(scratch + 4 * packed_floats, x, initial, y, final, scratch, *others)

    return Plan(packed_floats + floats, run)


@remembered
def plan_forward(layer: Layer, dtype: torch.dtype, save: bool, is_frozen: bool) -> Plan:
    """Runs on (x, initial, y, final, weights, gates if saved). Frozen weights are one tensor."""
    steps, inputs, hidden, weights, *_ = layer
    pairs = in_pairs(weights, inputs, hidden) and layer.state_dtype is dtype is torch.bfloat16
    may_lie = not is_frozen and len(weights) == 1 and weights[0].are_contiguous(inputs, hidden)
    as_they_lie = may_lie and steps.tokens < _TOKENS_WORTH_PACKING
    plan = partial(_plan_forward, layer, dtype, save, is_frozen)
    if may_lie and pairs:
        # Only here does size pick between two kernels. A later size must not wait for the other.
        plan(not as_they_lie, pairs=as_they_lie)
    return plan(as_they_lie, pairs=pairs and not as_they_lie)


def delta_stride(hidden: int) -> int:
    """Rows a multiple of 1 KB apart would compete for a few sets of the L1 cache."""
    return 4 * hidden + (LINE_FLOATS if hidden % 64 == 0 else 0)


@remembered
def plan_deltas(
    layer: Layer, dtypes: Sequence[torch.dtype | None], grad_y_strides: Sequence[int]
) -> Plan:
    """Runs on each direction's hidden weights, the deltas, and then the tensors of `dtypes`.

    Those are grad_initial, grad_y and grad_final, of which any may be absent, and the gates.
    """
    steps, _, hidden, weights, *_ = layer
    schedule = Schedule(steps, len(weights), GATES, 0, hidden)
    scalars = hidden, *grad_y_strides, steps.tokens, delta_stride(hidden)
    loop = schedule.prepare(gru_backward_kernel, (_FLOAT, _FLOAT, _FLOAT, *dtypes), scalars)
    packers = [
        plan_backward_packing(own, hidden, direction) for direction, own in enumerate(weights)
    ]
    if steps.count == 1 and dtypes[0] is None:  # nothing is carried back
        packers = []
    packed_floats = padded(len(weights) * backward_size(hidden))

    def run(scratch: int, *tensors: int) -> None:
        for pack, matrix in zip(packers, tensors, strict=False):
            pack(matrix, scratch)
        loop.run(scratch + 4 * packed_floats, scratch, *tensors[len(weights) :])

    carries = schedule.threads * schedule.slice_rows * padded(hidden)
    return Plan(packed_floats + loop.scratch_floats + carries, run)


@remembered
def plan_weight_grads(
    layer: Layer, direction: int, needs: Sequence[bool], x_stride: int, previous_dtype: torch.dtype
) -> Plan:
    """Runs on (deltas, x as rows, the previous states, and the gradients that are needed)."""
    tokens, inputs, hidden = layer.steps.tokens, layer.inputs, layer.hidden
    stride, states = delta_stride(hidden), len(layer.weights) * hidden
    dtypes = [
        dtype if needed else None
        for dtype, needed in zip(layer.weights[direction].dtypes, needs, strict=True)
    ]

    def product(
        out: torch.dtype, right: torch.dtype, blocks: int, columns: int, right_stride: int
    ) -> Plan:
        """Some adjacent blocks of the deltas, transposed, times a matrix of tokens."""
        sizes = Sizes(1, blocks * hidden, columns, tokens)
        return plan_matmul((_FLOAT, right, None, out), sizes, (0, 1, stride), (0, right_stride, 1))

    by_input = (
        product(dtypes[0], layer.x_dtype, 3, inputs, x_stride) if dtypes[0] and inputs else None
    )
    by_state = [
        product(dtypes[1], previous_dtype, blocks, hidden, states) for blocks in (2, 1) if dtypes[1]
    ]
    sums = plan_sums(_FLOAT, _FLOAT, tokens, 4 * hidden, stride) if any(dtypes[2:]) else None
    deal = sums and bias_kernel.prepare(1, _FLOAT, *dtypes[2:], hidden)
    floats = max((plan.scratch_floats for plan in (by_input, *by_state, sums) if plan), default=0)

    def run(scratch: int, deltas: int, x: int, previous: int, *grads: int) -> None:
        deltas, block, outs = deltas + 4 * direction * tokens * stride, 4 * hidden, list(grads)
        previous += direction * hidden * previous_dtype.itemsize
        if dtypes[0]:
            out = outs.pop(0)
            if by_input:
                by_input.run(scratch, deltas + block, x, out)
        if dtypes[1]:
            out = outs.pop(0)
            by_state[0].run(scratch, deltas + block, previous, out)
            by_state[1].run(
                scratch, deltas, previous, out + 2 * hidden * hidden * dtypes[1].itemsize
            )
        if sums and deal:
            sums.run(scratch, deltas, scratch + 4 * floats)
            deal(scratch + 4 * floats, *outs)

    return Plan(floats + 4 * hidden, run)


@remembered
def plan_input_grad(layer: Layer) -> Plan:
    """Runs on (deltas, each direction's input weights, grad_x)."""
    tokens, inputs, hidden = layer.steps.tokens, layer.inputs, layer.hidden
    stride, size, is_alone = delta_stride(hidden), tokens * inputs, len(layer.weights) == 1
    products = [
        plan_matmul(
            (_FLOAT, own.dtypes[0], None, layer.x_dtype if is_alone else _FLOAT),
            Sizes(1, tokens, inputs, GATES * hidden),
            (0, stride, 1),
            (0, *own.input_strides),
        )
        for own in layer.weights
    ]
    if is_alone:
        (product,) = products
        return product._replace(
            run=lambda scratch, deltas, *others: product.run(scratch, deltas + 4 * hidden, *others)
        )

    # The directions' shares are added in float32, so that the sum is rounded once.
    add = plan_sums(_FLOAT, layer.x_dtype, 2, size, size)
    floats = max(plan.scratch_floats for plan in (*products, add))

    def run(scratch: int, deltas: int, *others: int) -> None:
        for direction, product in enumerate(products):
            own = deltas + 4 * (direction * tokens * stride + hidden)
            product.run(scratch, own, others[direction], scratch + 4 * (floats + direction * size))
        add.run(scratch, scratch + 4 * floats, others[-1])

    return Plan(floats + 2 * size, run)
