"""The launches of a recurrent layer, forward and backward."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....jit import ceil_div, target
from ....runtime.recording import empty, record, scratch
from ....spec.recurrent import Cell, Layer, Weights
from ..arena import ThreadScratch
from ..copies import all_contiguous, as_rows, contiguous, fill, with_adjacent_columns
from ..gemm.matrices import MatrixBatch, panel_columns
from ..gemm.microkernels.record import MicroKernel
from ..gemm.microkernels.table import for_operands, for_weights, select
from ..gemm.packed_weights import with_int16
from ..gemm.plans import multiply_into
from ..rows.sums import sum_rows_into
from ..tuning import LINE_FLOATS
from .backward import Carries, IncomingGrads, bias_kernel, rnn_backward_kernel
from .cells import ARITHMETIC
from .forward import ForwardResults, ForwardSizes, LayerWeights, StepBuffers, rnn_forward_kernel
from .schedule import SequenceRows, StepProduct, count_tokens, int16_pays_in_steps, plan_schedule
from .weights import DirectionWeights, PackedLayer, pack_backward, pack_forward, unit_granule

__all__ = ["packed_rnn_size", "packed_rnn_weights", "rnn_backward", "rnn_forward", "rnn_inference"]

# Inputs are projected for several steps at once, so that the product runs at full speed, with a
# fixed amount of scratch however long the sequence. Weights from beyond L2 need more rows.
_CHUNK_ROWS, _CHUNK_ROWS_OF_LARGE_LAYERS = 64, 256


def _layer_weights(
    layer: Layer, micro_kernel: MicroKernel, is_unpacked: bool, in_int16: bool
) -> LayerWeights:
    """Plans the packing and the rounding of the weights, as far as the kernel will read those."""
    directions = layer.weights
    gates = layer.cell.gates
    kr = micro_kernel.depth_granule
    sizes = gates, layer.x.shape[-1], layer.states[0].shape[2], kr
    copies = 0 if is_unpacked else len(layer.states[0])
    words = scratch(copies * PackedLayer.count_words(*sizes)) if directions else layer.packed
    assert words is not None
    packed = PackedLayer.within(words, *sizes)
    if micro_kernel.weights:
        first, last = (DirectionWeights(*all_contiguous(directions[end])) for end in (0, -1))
        return LayerWeights(first, last, packed, is_unpacked)
    if directions and not is_unpacked:
        pack_forward(packed, directions, gates, kr)
    if micro_kernel.kind == "f32":
        packed = packed._replace(
            input=with_int16(packed.input, copies, in_int16),
            hidden=with_int16(packed.hidden, copies, in_int16),
        )
    # Beside weights that were packed earlier, the kernel does not read the stored ones.
    stored = DirectionWeights(*directions[0]) if directions else DirectionWeights(*[words] * 4)
    return LayerWeights(stored, DirectionWeights(), packed, is_unpacked)


def _time_loop(
    layer: Layer,
    results: Sequence[Tensor],
    saved: Sequence[Tensor],
    micro_kernel: MicroKernel,
    is_unpacked: bool,
) -> None:
    cell = layer.cell
    inputs, hidden = layer.x.shape[-1], layer.states[0].shape[2]
    product = StepProduct(cell.gates, inputs, hidden, unit_granule(cell.gates))
    threads, schedule = plan_schedule(layer, product)
    in_int16 = not is_unpacked and int16_pays_in_steps(layer, threads, schedule)
    weights = _layer_weights(layer, micro_kernel, is_unpacked, in_int16)
    is_cached = 4 * weights.packed.input.stride < target().l2_bytes
    chunk_rows = _CHUNK_ROWS if is_cached else _CHUNK_ROWS_OF_LARGE_LAYERS
    chunk_steps = min(schedule.steps, ceil_div(chunk_rows, schedule.slice_rows))
    sizes = ForwardSizes(inputs, hidden, max(inputs, hidden), chunk_steps)
    buffers = StepBuffers(cell, micro_kernel, sizes, schedule.slice_rows)
    rnn_forward_kernel(
        threads,
        ThreadScratch.allocate(threads, buffers.size),
        schedule,
        SequenceRows.of(with_adjacent_columns(layer.x)),
        all_contiguous(layer.states),
        weights,
        ForwardResults(results[0], results[1:], saved),
        sizes,
        cell=cell,
        micro_kernel=micro_kernel,
    )


def _packed_kernel(layer: Layer, dtype: torch.dtype) -> MicroKernel:
    """Returns the micro-kernel for packed weights. That of bfloat16 needs all tensors in it."""
    matrices = [matrix for own in layer.weights for matrix in own[:2]]
    is_alike = all(matrix.dtype is dtype and matrix.is_contiguous() for matrix in matrices)
    depths = math.gcd(*(matrix.shape[1] for matrix in matrices))
    return for_operands(layer.states[0].dtype, dtype, depths) if is_alike else select(torch.float32)


def _tokens_worth_packing(hidden: int) -> int:
    """Returns the tokens from which packing saves more than it costs (Zen 3 and Zen 4).

    Unpacked, each dot product ends in a sum across lanes, which counts less the longer it is.
    """
    return max(12, min(hidden // 4, 3 * target().lanes))


def _forward_into(results: Sequence[Tensor], layer: Layer, saved: Sequence[Tensor] = ()) -> None:
    """Plans a layer into `results`, which are the output and the final states, all contiguous."""
    if layer.weight_format:
        return _time_loop(layer, results, saved, for_weights(layer.weight_format), is_unpacked=True)
    if layer.packed is not None:
        return _time_loop(layer, results, saved, select(torch.float32), is_unpacked=False)
    packed_route = _packed_kernel(layer, results[0].dtype), False
    unpacked_route = select(torch.float32), True
    may_skip_packing = len(layer.weights) == 1 and all(map(Tensor.is_contiguous, layer.params))
    is_brief = count_tokens(layer) < _tokens_worth_packing(layer.states[0].shape[2])
    route, other = packed_route, unpacked_route
    if may_skip_packing and is_brief:
        route, other = other, route
    # Size picks the route. A later size must not wait for the other's kernels, so plan that too.
    if may_skip_packing and (is_brief or packed_route[0] != unpacked_route[0]):
        record(
            partial(_time_loop, micro_kernel=other[0], is_unpacked=other[1]), layer, results, saved
        )
    _time_loop(layer, results, saved, *route)


def packed_rnn_size(cell: Cell, inputs: int, hidden: int) -> int:
    """Returns the words that one direction of a layer has, once it is packed."""
    return PackedLayer.count_words(cell.gates, inputs, hidden)


def packed_rnn_weights(cell: Cell, directions: Sequence[Weights]) -> Tensor:
    sizes = cell.gates, directions[0].input.shape[1], directions[0].hidden.shape[1]
    words = empty((len(directions) * PackedLayer.count_words(*sizes),), torch.float32)
    pack_forward(PackedLayer.within(words, *sizes), directions, cell.gates, 1)
    return words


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
    x = stack.x
    finals = [empty(state.shape, state.dtype) for state in stack.states]
    directions = len(finals[0]) // len(params)
    for index, own in enumerate(params):
        rows = slice(index * directions, (index + 1) * directions)
        layer = stack._replace(x=x, states=[state[rows] for state in stack.states], params=own)
        x = empty(layer.output_shape, x.dtype) if keeps_output else finals[0]
        _forward_into([x, *(final[rows] for final in finals)], layer)
    return x, *finals


def _deltas(
    layer: Layer,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    grad_memories: Tensor | None,
    grad_initials: Sequence[Tensor | None],
) -> Tensor:
    """Takes every step back, and returns the gates' gradients as (directions, tokens, columns)."""
    cell = layer.cell
    directions, _, hidden = layer.states[0].shape
    columns = (ARITHMETIC[cell].extra_blocks + cell.gates) * hidden
    # Rows a multiple of 1 KB apart would compete for a few sets of the L1 cache.
    stride = columns + (LINE_FLOATS if columns % 256 == 0 else 0)
    deltas = empty((directions, count_tokens(layer), stride), torch.float32)
    threads, schedule = plan_schedule(layer, StepProduct(cell.gates, 0, hidden, panel_columns()))
    is_carried = schedule.steps > 1 or grad_initials[0] is not None
    packed = pack_backward(cell, layer.weights, is_carried)
    in_int16 = is_carried and int16_pays_in_steps(layer, threads, schedule)
    grad_y = None if grads[0] is None else with_adjacent_columns(grads[0])
    *grad_finals, grad_memories = all_contiguous((*grads[1:], grad_memories))
    rnn_backward_kernel(
        threads,
        ThreadScratch.allocate(threads, Carries(cell, schedule.slice_rows, hidden).size),
        schedule,
        with_int16(packed, directions, in_int16),
        IncomingGrads(SequenceRows.of(grad_y), grad_finals, grad_memories),
        saved,
        MatrixBatch(deltas, *deltas.stride()),
        grad_initials,
        cell=cell,
    )
    return deltas[..., :columns]


def _weight_grads(layer: Layer, deltas: Tensor, previous: Tensor, grads: Sequence[Any]) -> None:
    """Plans one direction's gradients. `deltas` and the `previous` states have a row a token."""
    cell = layer.cell
    hidden = previous.shape[1]
    of_input, of_hidden, *biases = Weights(*grads)
    extra = ARITHMETIC[cell].extra_blocks * hidden
    if of_input is not None:
        multiply_into(of_input, deltas[:, extra:].t(), as_rows(layer.x))
    if of_hidden is not None:
        shared = cell.gates * hidden - extra  # rows whose gradient is that of the input's gates
        multiply_into(of_hidden[:shared], deltas[:, extra : extra + shared].t(), previous)
        multiply_into(of_hidden[shared:], deltas[:, :extra].t(), previous)
    if any(bias is not None for bias in biases):
        sums = sum_rows_into(scratch(deltas.shape[1]), deltas)
        bias_kernel(1, sums, *biases, hidden, cell=cell)


def _input_grad(layer: Layer, deltas: Tensor, grad_x: Tensor) -> None:
    deltas = deltas[..., ARITHMETIC[layer.cell].extra_blocks * layer.states[0].shape[2] :]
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
    directions, _, hidden = layer.states[0].shape
    end = 1 + len(layer.states)  # of the states' gradients, where those of the weights begin
    size = len(layer.params) // directions
    saved = [*map(contiguous, saved)]
    deltas = _deltas(layer, saved, grads, grad_memories, found[1:end])
    previous = saved[-1].view(-1, directions, hidden)
    for direction in range(directions):
        own = found[end + direction * size :][:size]
        _weight_grads(layer, deltas[direction], previous[:, direction], own)
    if found[0] is not None:
        _input_grad(layer, deltas, found[0])
    return found
