"""The launches of a recurrent layer, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....jit import ceil_div, target
from ....runtime.recording import empty, record, scratch
from ....spec.quantised import Format
from ....spec.recurrent import Layer, Weights
from ..copies import all_contiguous, as_rows, contiguous, fill, with_adjacent_columns
from ..gemm.packed import round_packed
from ..gemm.plans import multiply_into
from ..quantised.linear import Buffers
from ..rows.sums import sum_rows_into
from ..tuning import L2_BYTES, LINE_FLOATS, may_round, padded, panel_columns
from .backward import bias_kernel, rnn_backward_kernel
from .cells import ARITHMETIC
from .forward import States, rnn_forward_kernel
from .recurrence import Product, Schedule, Steps
from .weights import ForwardLayout, backward_size, in_pairs, pack_backward, pack_forward

__all__ = ["rnn_backward", "rnn_forward", "rnn_inference"]

# Inputs are projected for several steps at once, so that the product runs at full speed, with a
# fixed amount of scratch however long the sequence. Weights from beyond L2 need more rows.
_CHUNK_ROWS, _CHUNK_ROWS_OF_LARGE_LAYERS = 64, 256

_STATE_SLOTS, _SAVED_SLOTS = 2, 6  # among the kernels' arguments


def _in_slots(tensors: Sequence[Tensor | None], slots: int) -> list[Tensor | None]:
    return all_contiguous(tensors) + [None] * (slots - len(tensors))


def _time_and_row(sequence: Tensor | None) -> tuple[int, int]:
    """The strides of a sequence, padded or packed."""
    return (0, 0) if sequence is None else (sequence.stride(0), sequence.stride(-2))


def _time_loop(
    layer: Layer, results: Sequence[Tensor], saved: Sequence[Tensor], as_they_lie: bool, pairs: bool
) -> tuple[()]:
    cell, steps, weights = layer.cell, Steps.of(layer), layer.weights
    x, inputs, hidden = with_adjacent_columns(layer.x), layer.x.shape[-1], layer.states[0].shape[2]
    layout = ForwardLayout.of(cell, inputs, hidden, pairs)
    schedule = Schedule(steps, len(weights), Product(cell.gates, inputs, hidden, layout.granule))
    chunk_rows = _CHUNK_ROWS if 4 * layout.size < L2_BYTES else _CHUNK_ROWS_OF_LARGE_LAYERS
    chunk_steps = min(steps.count, ceil_div(chunk_rows, schedule.slice_rows))
    per_row = States.copies(cell) * padded(hidden) + layout.columns
    per_row += chunk_steps * (padded(inputs) + layout.columns)
    stride = padded(schedule.slice_rows * per_row)
    reverse: Sequence[Tensor | None] = [None] * len(Weights._fields)
    if layer.bits:
        form = Format(0, max(inputs, hidden), layer.bits)
        stride += Buffers(form, chunk_steps * schedule.slice_rows).size
        weights = [Weights._make(all_contiguous(each)) for each in weights]
        reverse = weights[-1]
    packed = scratch(0) if as_they_lie else pack_forward(weights, layout, pairs)
    tensors = (
        *(scratch(schedule.threads * stride), results[0], *_in_slots(results[1:], _STATE_SLOTS)),
        *(
            x,
            *_in_slots(layer.states, _STATE_SLOTS),
            *weights[0],
            *reverse,
            *_in_slots(saved, _SAVED_SLOTS),
        ),
        packed,
    )
    scalars = inputs, hidden, *_time_and_row(x), chunk_steps, stride, as_they_lie
    matrices = (layout.input_weights, inputs), (layout.hidden_weights, hidden)
    is_allowed, repays = (
        may_round() and not (pairs or layer.bits),
        not as_they_lie and schedule.repays_rounding(),
    )
    rounded = [
        round_packed(packed[start:], len(weights), layout.size, layout.vectors, depth, repays)
        if is_allowed
        else None
        for start, depth in matrices
    ]
    constants = {"cell": cell, "pairs": pairs, "bits": layer.bits}
    schedule.launch(rnn_forward_kernel, (*tensors, *rounded), scalars, **constants)
    return ()


def _tokens_worth_packing(hidden: int) -> int:
    """With fewer, packing the weights costs more than it saves (Zen 3 and Zen 4).

    Unpacked, each dot product ends in a sum across lanes, which counts less the longer it is.
    """
    return max(12, min(hidden // 4, 3 * target().lanes))


def _forward_into(results: Sequence[Tensor], layer: Layer, saved: Sequence[Tensor] = ()) -> None:
    """`results` are the output and the final states, all contiguous."""
    if layer.bits:
        _time_loop(layer, results, saved, as_they_lie=True, pairs=False)
        return
    pairs = in_pairs(layer.weights) and layer.states[0].dtype is results[0].dtype is torch.bfloat16
    may_lie = len(layer.weights) == 1 and all(each.is_contiguous() for each in layer.params)
    is_brief = Steps.of(layer).tokens < _tokens_worth_packing(layer.states[0].shape[2])
    as_they_lie = may_lie and is_brief
    # Size picks the route. A later size must not wait for the other's kernels, so plan that too.
    if may_lie and (as_they_lie or pairs):
        record(_time_loop, layer, results, saved, not as_they_lie, pairs and as_they_lie)
    _time_loop(layer, results, saved, as_they_lie, pairs and not as_they_lie)


def rnn_forward(layer: Layer, dtype: torch.dtype, save: bool) -> tuple[list[Tensor], list[Tensor]]:
    shape = layer.output_shape
    results = [empty(shape, dtype), *(empty(state.shape, dtype) for state in layer.states)]
    saved = [empty(shape, torch.float32) for _ in layer.cell.saved if save]
    if 0 not in shape:
        _forward_into(results, layer, saved)
    return results, saved


def rnn_inference(
    stack: Layer, params: Sequence[Sequence[Tensor]], keeps_output: bool
) -> tuple[Tensor, ...]:
    """Runs a layer for each of `params`, where `stack` has the states of all. Nothing is empty.

    Returns the last output and the final states. Only a single step can do without the output.
    """
    x, finals = stack.x, [empty(state.shape, state.dtype) for state in stack.states]
    directions = len(finals[0]) // len(params)
    for place, own in enumerate(params):
        rows = slice(place * directions, (place + 1) * directions)
        layer = stack._replace(x=x, states=[each[rows] for each in stack.states], params=own)
        x = empty(layer.output_shape, x.dtype) if keeps_output else finals[0]
        _forward_into([x, *(each[rows] for each in finals)], layer)
    return x, *finals


def _deltas(
    layer: Layer,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    grad_memories: Tensor | None,
    grad_initials: Sequence[Tensor | None],
) -> Tensor:
    """Takes every step back. Returns the gates' gradients, (directions, tokens, columns)."""
    cell, steps, (directions, _, hidden) = layer.cell, Steps.of(layer), layer.states[0].shape
    columns = (ARITHMETIC[cell].lead + cell.gates) * hidden
    # Rows a multiple of 1 KB apart would compete for a few sets of the L1 cache.
    stride = columns + (LINE_FLOATS if columns % 256 == 0 else 0)
    deltas = empty((directions, steps.tokens, stride), torch.float32)
    grad_y = None if grads[0] is None else with_adjacent_columns(grads[0])
    schedule = Schedule(steps, directions, Product(cell.gates, 0, hidden, panel_columns()))
    carries = scratch(schedule.threads * len(cell.states) * schedule.slice_rows * padded(hidden))
    is_carried = steps.count > 1 or grad_initials[0] is not None
    packed, rounded = pack_backward(cell, layer.weights, is_carried), None
    if may_round():
        repays = is_carried and schedule.repays_rounding()
        sizes = ceil_div(hidden, target().lanes), cell.gates * hidden
        rounded = round_packed(packed, directions, backward_size(cell, hidden), *sizes, repays)
    tensors = (
        *(carries, packed, rounded, deltas),
        *(*_in_slots(grad_initials, _STATE_SLOTS), grad_y, *_in_slots(grads[1:], _STATE_SLOTS)),
        *(*_in_slots([grad_memories], 1), *_in_slots(saved, _SAVED_SLOTS)),
    )
    scalars = hidden, *_time_and_row(grad_y), steps.tokens, stride
    schedule.launch(rnn_backward_kernel, tensors, scalars, cell=cell)
    return deltas[..., :columns]


def _weight_grads(layer: Layer, deltas: Tensor, previous: Tensor, grads: Sequence[Any]) -> None:
    """For one direction, whose `deltas` and `previous` states have a row for each token."""
    cell, hidden, (of_input, of_hidden, *biases) = layer.cell, previous.shape[1], Weights(*grads)
    lead = ARITHMETIC[cell].lead * hidden
    if of_input is not None:
        multiply_into(of_input, deltas[:, lead:].t(), as_rows(layer.x))
    if of_hidden is not None:
        shared = cell.gates * hidden - lead  # rows whose gradient is that of the input's gates
        multiply_into(of_hidden[:shared], deltas[:, lead : lead + shared].t(), previous)
        multiply_into(of_hidden[shared:], deltas[:, :lead].t(), previous)
    if any(each is not None for each in biases):
        bias_kernel(1, sum_rows_into(scratch(deltas.shape[1]), deltas), *biases, hidden, cell=cell)


def _input_grad(layer: Layer, deltas: Tensor, grad_x: Tensor) -> None:
    deltas = deltas[..., ARITHMETIC[layer.cell].lead * layer.states[0].shape[2] :]
    if len(layer.weights) == 1:
        multiply_into(grad_x, deltas[0], layer.weights[0].input)
        return
    shares = empty((2, grad_x.numel()), torch.float32)  # so that their sum is rounded once
    for direction, own in enumerate(layer.weights):
        multiply_into(shares[direction], deltas[direction], own.input)
    sum_rows_into(grad_x, shares)


def rnn_backward(
    layer: Layer,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    needs: Sequence[bool],
    grad_memories: Tensor | None = None,
) -> list[Tensor | None]:
    wanted = zip(layer.tensors, needs, strict=True)
    found = [empty(tensor.shape, tensor.dtype) if needed else None for tensor, needed in wanted]
    if not saved[0].numel():
        return [None if grad is None else fill(grad) for grad in found]
    end, (directions, _, hidden) = 1 + len(layer.states), layer.states[0].shape
    saved, size = [contiguous(each) for each in saved], len(layer.params) // directions
    deltas = _deltas(layer, saved, grads, grad_memories, found[1:end])
    previous = saved[-1].view(-1, directions, hidden)
    for direction in range(directions):
        own = found[end + direction * size :][:size]
        _weight_grads(layer, deltas[direction], previous[:, direction], own)
    if found[0] is not None:
        _input_grad(layer, deltas, found[0])
    return found
