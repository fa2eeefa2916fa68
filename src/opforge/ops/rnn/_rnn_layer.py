"""One recurrent layer in one or both directions: the primitive under every GRU and LSTM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...dispatch.derivatives import grads_via_reference
from ...dispatch.operators import Function, Operator
from ...runtime import internals
from ...spec.recurrent import CELLS, LSTM, Cell, Layer

PARAMETER_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def check_sequence(layer: Layer) -> None:
    """Checks the input against the states, which may be those of a whole stack."""
    input = layer.x
    names = layer.cell.states
    is_packed = layer.batch_sizes is not None
    if len(layer.states) != len(names):
        raise check.ArgumentError(f"states must be {names}, but got {len(layer.states)} tensors")
    hx = layer.states[0]
    states = dict(zip(names, layer.states, strict=True))
    check.alike(input=input, **states)
    check.rank(2 if is_packed else 3, input=input)
    check.rank(3, hx=hx)
    if input.shape[0] == 0:
        raise check.ArgumentError(
            "Expected sequence length to be larger than 0 in RNN, but input is empty"
        )
    check.shape((hx.shape[0], (hx if is_packed else input).shape[1], hx.shape[2]), **states)


def check_params(
    cell: Cell, params: Sequence[Tensor], has_biases: bool, hx: Tensor, inputs: int, layers: int
) -> None:
    """Checks the parameters against `hx`, which is (layers * directions, B, H)."""
    states, _, hidden = hx.shape
    size = 4 if has_biases else 2
    directions = states // layers
    if len(params) != states * size:
        raise check.ArgumentError(
            f"params must have {states * size} tensors, but got {len(params)}"
        )
    dtype, device = hx.dtype, hx.device
    gates = cell.gates * hidden
    shapes = [(gates, inputs), (gates, hidden), (gates,), (gates,)]
    for index, param in enumerate(params):
        if index == directions * size:
            shapes[0] = gates, directions * hidden
        shape = shapes[index % size]
        if param is None or param.shape != shape or param.dtype != dtype or param.device != device:
            named = {f"params[{index}] ({PARAMETER_NAMES[index % size]})": param}
            check.alike(hx=hx, **named)
            check.shape(shape, **named)


def sizes_of(batch_sizes: Tensor | None) -> torch.Size | None:
    """Returns the values of `batch_sizes`, which a fake kernel cannot read."""
    if batch_sizes is None:
        return None
    if batch_sizes.dtype is not torch.int64 or batch_sizes.dim() != 1 or not batch_sizes.is_cpu:
        raise check.ArgumentError("batch_sizes must be a one-dimensional int64 tensor on the CPU")
    return torch.Size(batch_sizes.tolist())


def check_batch_sizes(layer: Layer) -> None:
    if layer.batch_sizes is None:
        return
    sizes = list(layer.batch_sizes)
    input = layer.x
    hx = layer.states[0]
    if sum(sizes) != input.shape[0] or sizes != sorted(sizes, reverse=True) or sizes[-1] < 0:
        raise check.ArgumentError(
            f"batch_sizes must never grow, and must sum to the {input.shape[0]} rows of input"
        )
    check.shape((hx.shape[0], sizes[0], hx.shape[2]), hx=hx)


# A `Layer` as the first arguments of an operator.
_LAYER = (
    "str cell, bool has_biases, Tensor? batch_sizes, Tensor input, Tensor[] states, Tensor[] params"
)


def as_arguments(layer: Layer) -> tuple[Any, ...]:
    return layer.cell.name, layer.has_biases, layer.batch_sizes, layer.x, layer.states, layer.params


def _of_arguments(name: str, *fields: Any) -> Layer:
    if name not in CELLS:
        raise check.ArgumentError(f"cell must be one of {', '.join(CELLS)}, but got {name!r}")
    return Layer(CELLS[name], *fields)


def with_values(layer: Layer) -> Layer:
    """Returns the layer as the back ends take it, with the values of its `batch_sizes`."""
    sizes = layer.batch_sizes
    return layer if sizes is None else layer._replace(batch_sizes=sizes_of(sizes))


def _checked(layer: Layer) -> Layer:
    check_sequence(layer)
    if (hx := layer.states[0]).shape[0] not in (1, 2):
        raise check.ArgumentError(f"hx must have 1 or 2 directions, but got {hx.shape[0]}")
    check_params(layer.cell, layer.params, layer.has_biases, hx, layer.x.shape[-1], layers=1)
    return layer


def _forward(backend: Backend, layer: Layer, save: bool) -> Sequence[Tensor]:
    check_batch_sizes(_checked(layer))
    results, saved = backend.rnn_forward(layer, layer.x.dtype, save)
    return *results, *saved


def _backward(backend: Backend, layer: Layer, saved: Any, grads: Any, needs: Any) -> Sequence[Any]:
    check_batch_sizes(_checked(layer))
    cell = layer.cell
    tensors = layer.tensors
    if [*map(len, (saved, grads, needs))] != [len(cell.saved), 1 + len(cell.states), len(tensors)]:
        raise check.ArgumentError("saved, grads or needs has the wrong length")
    per_step = check.present(grad_y=grads[0]) | dict(zip(cell.saved, saved, strict=True))
    finals = check.present(
        **{f"grad_{name}": grad for name, grad in zip(cell.states, grads[1:], strict=True)}
    )
    check.floats(input=layer.x, **per_step, **finals)
    check.dtype_of("input", layer.x, or_float32=True, **per_step, **finals)
    check.shape(layer.output_shape, **per_step)
    check.shape(layer.states[0].shape, **finals)
    return backend.rnn_backward(layer, saved, grads, needs)


def _for_each_cell(suffix: str, body: Function) -> dict[Cell, Operator]:
    return {
        cell: declare(f"internal::{cell.name}{suffix}", cpu_only=cell.cpu_only)(body)
        for cell in CELLS.values()
    }


_FORWARD = _for_each_cell("", _forward)
_BACKWARD = _for_each_cell("_backward", _backward)


@declare(f"opforge::_rnn_layer({_LAYER}, bool save) -> Tensor[]")
def rnn_layer(*arguments: Any) -> list[Tensor]:
    """Returns the output, the final states and, with `save`, the saved values."""
    *fields, save = arguments
    layer = with_values(_of_arguments(*fields))
    return list(_FORWARD[layer.cell](layer, save))


@rnn_layer.register_fake
def _fake_layer(*arguments: Any) -> list[Tensor]:
    *fields, save = arguments
    layer = _checked(_of_arguments(*fields))
    x = layer.x
    shape = layer.output_shape
    wide = torch.promote_types(x.dtype, torch.float32)
    saved = [x.new_empty(shape, dtype=wide) for _ in layer.cell.saved if save]
    return [x.new_empty(shape), *(x.new_empty(state.shape) for state in layer.states), *saved]


@declare(
    f"opforge::_rnn_layer_backward({_LAYER}, Tensor[] saved, Tensor?[] grads, bool[] needs)"
    " -> Tensor[]"
)
def rnn_layer_backward(*arguments: Any) -> list[Tensor]:
    """Returns only the needed gradients, given `grads` of the output and the final states."""
    *fields, saved, grads, needs = arguments
    layer = with_values(_of_arguments(*fields))
    return [grad for grad in _BACKWARD[layer.cell](layer, saved, grads, needs) if grad is not None]


@rnn_layer_backward.register_fake
def _fake_backward(*arguments: Any) -> list[Tensor]:
    *fields, _, _, needs = arguments
    wanted = zip(_checked(_of_arguments(*fields)).tensors, needs, strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, needed in wanted if needed]


class _Differentiable(torch.autograd.Function):
    """Differentiates a layer on the kernels. A `direct` call skips the dispatcher.

    The layer's tensors come a second time, since autograd does not look inside a record.
    """

    @staticmethod
    def forward(ctx: Any, direct: bool, layer: Layer, *tensors: Tensor) -> Any:
        cell = layer.cell
        end = 1 + len(layer.states)
        if direct:
            outputs = _FORWARD[cell](with_values(layer), True)
        else:
            outputs = rnn_layer(*as_arguments(layer), True)
        ctx.save_for_backward(layer.batch_sizes, *tensors, *outputs[end:])
        ctx.set_materialize_grads(False)
        ctx.kind = cell, layer.has_biases, direct
        return tuple(outputs[:end])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        needs = ctx.needs_input_grad[2:]
        cell, has_biases, direct = ctx.kind
        batch_sizes, *kept = ctx.saved_tensors
        tensors, saved = kept[: len(needs)], kept[len(needs) :]
        if torch.is_grad_enabled():  # a second derivative, which saved values cannot carry

            def again(*tensors: Tensor) -> list[Tensor]:
                layer = Layer.of(cell, has_biases, batch_sizes, tensors)
                return rnn_layer.run(*as_arguments(layer), False)

            return None, None, *grads_via_reference(again, tensors, needs, grads)
        layer = Layer.of(cell, has_biases, batch_sizes, tensors)
        if direct and not internals.is_observed():
            planned = _BACKWARD[cell].planned.attempt(with_values(layer), saved, grads, needs)
            if planned is not None:
                return None, None, *planned
        found = iter(rnn_layer_backward(*as_arguments(layer), saved, grads, needs))
        return None, None, *[next(found) if needed else None for needed in needs]


def with_own_input(layer: Layer) -> Layer:
    """Copies an input that stock would not keep, and that its owner may change before backward."""
    return layer._replace(x=layer.x.clone(memory_format=torch.contiguous_format))


def run_layer(direct: bool, layer: Layer) -> Sequence[Tensor]:
    """Returns the output and the final states."""
    if internals.needs_grad(*layer.tensors):
        if not (layer.x.is_contiguous() and layer.params[0].requires_grad):
            layer = with_own_input(layer)
        if layer.cell is LSTM and not layer.params[1].requires_grad:  # stock then keeps no state
            layer = layer._replace(states=[state.clone() for state in layer.states])
        if direct:
            return _Differentiable.apply(True, layer, *layer.tensors)
    return rnn_layer(*as_arguments(layer), False)


@rnn_layer.register_autograd
def _with_grad(*arguments: Any) -> list[Tensor]:
    *fields, save = arguments
    layer = _checked(_of_arguments(*fields))
    results = _Differentiable.apply(False, layer, *layer.tensors)
    with torch.no_grad():  # only a graph that was traced through torch.func wants both
        saved = rnn_layer(*arguments)[len(results) :] if save else []
    return [*results, *saved]
