"""`aten::gru` and `aten::lstm`: stacked layers, both directions, packed sequences, and one step.

A call's `tensors` are its input, its states and its parameters. Its `flags` are the fields of
`StackOptions`, or None for a single step. A `direct` call is on ordinary CPU tensors that nothing
observes, and skips the dispatcher.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends import CpuBackend
from ...dispatch import checks as check
from ...dispatch import routing
from ...dispatch.declaring import declare
from ...dispatch.planning import Unplanned
from ...runtime import internals
from ...runtime.errors import KernelError
from ...spec.recurrent import GRU, Cell, Layer
from ._gru_transforms import run_transformed
from ._rnn_layer import check_batch_sizes, check_params, check_sequence, run_layer, sizes_of


class StackOptions(NamedTuple):
    """The last arguments of `aten::gru` and `aten::lstm`."""

    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool = False

    @property
    def drops(self) -> bool:
        return self.train and self.dropout > 0 and self.num_layers > 1


def cell_options(params: Sequence[Tensor]) -> StackOptions:
    """Returns the options of a single step, given its two matrices and both biases or neither."""
    return StackOptions(len(params) == 4, 1, 0.0, False, False)


def _check(stack: Layer, options: StackOptions) -> None:
    check_sequence(stack)
    check.probability("dropout", options.dropout)
    hx = stack.states[0]
    layers = options.num_layers
    if layers < 1:
        raise check.ArgumentError(f"num_layers must be positive, but got {layers}")
    check.shape((layers * (1 + options.bidirectional), *hx.shape[1:]), hx=hx)
    check_params(stack.cell, stack.params, stack.has_biases, hx, stack.x.shape[-1], layers)


def by_layer(params: Sequence[Tensor], num_layers: int) -> list[Sequence[Tensor]]:
    size = len(params) // num_layers
    return [params[first : first + size] for first in range(0, len(params), size)]


def _layer(direct: bool, layer: Layer, is_first: bool = True) -> Sequence[Tensor]:
    """Runs one layer, on the reference if its kernel cannot be built."""
    if not direct and layer.cell is GRU and internals.can_run_functions():
        return run_transformed(layer)
    try:
        return run_layer(direct, layer)
    except KernelError as error:
        # After the first layer masks have been drawn and tensors saved, so nobody can start again.
        with routing.recover(error) if is_first else routing.reference_only(routing.give_up(error)):
            return run_layer(False, layer)


def _layer_by_layer(
    direct: bool, cell: Cell, options: StackOptions, batch_sizes: Tensor | None, *tensors: Tensor
) -> tuple[Tensor, ...]:
    stack = Layer.of(cell, options.has_biases, batch_sizes, tensors)
    count = options.num_layers
    x = stack.x.transpose(0, 1) if options.batch_first else stack.x
    initials = [state.chunk(count) if count > 1 else [state] for state in stack.states]
    finals: list[Sequence[Tensor]] = []
    for own, *states in zip(by_layer(stack.params, count), *initials, strict=True):
        if finals and options.drops:
            x = torch.dropout(x, options.dropout, True)  # as stock does, so the masks are the same
        layer = Layer(cell, options.has_biases, batch_sizes, x, states, own)
        x, *last = _layer(direct, layer, is_first=not finals)
        finals.append(last)
    if options.batch_first:
        x.transpose_(0, 1)  # in place, as stock's GRU does, since a view would refuse `detach_`
    return x, *(map(torch.cat, zip(*finals, strict=True)) if count > 1 else finals[0])


def _as_sequence(cell: Cell, tensors: Sequence[Tensor]) -> Layer:
    """Returns a single step as a layer whose sequence has length 1."""
    end = 1 + len(cell.states)
    x, *states = [tensor[None] for tensor in tensors[:end]]
    return Layer(cell, len(tensors) == end + 4, None, x, states, tensors[end:])


def _one_step(direct: bool, cell: Cell, *tensors: Tensor) -> Any:
    _, *finals = _layer(direct, _as_sequence(cell, tensors))
    states = [internals.unshared_view(final, tensors[1].shape) for final in finals]
    return states[0] if len(states) == 1 else tuple(states)


def _as_stack(
    cell: Cell, sizes: Any, tensors: Sequence[Tensor], flags: Any
) -> tuple[Layer, StackOptions]:
    """Checks a call, and returns it as one `Layer` with the states and parameters of all layers."""
    if flags is None:
        named = dict(zip(("input", *cell.states), tensors, strict=False))
        check.floats(**named)
        check.rank(2, **named)
        stack = _as_sequence(cell, tensors)
        options = cell_options(stack.params)
    else:
        options = StackOptions(*flags)
        stack = Layer.of(cell, options.has_biases, sizes, tensors)
        if options.batch_first and isinstance(stack.x, Tensor) and stack.x.dim() == 3:
            stack = stack._replace(x=stack.x.transpose(0, 1))
    _check(stack, options)
    return stack, options


def plannable_stack(*call: Any) -> tuple[Layer, StackOptions]:
    """Returns what `_as_stack` does, or raises `Unplanned` if there is nothing to compute."""
    stack, options = _as_stack(*call)
    check_batch_sizes(stack)
    if not (stack.x.numel() and stack.states[0].numel()):
        raise Unplanned
    return stack, options


@declare("internal::rnn_inference", label=lambda cell, *_: cell.name)
def infer(
    backend: CpuBackend, cell: Cell, sizes: Any, tensors: Sequence[Tensor], flags: Any
) -> Any:
    """Runs all layers as one plan. Only the CPU can, so callers use `planned.attempt`."""
    return infer_stack(backend, *plannable_stack(cell, sizes, tensors, flags), flags)


def infer_stack(backend: CpuBackend, stack: Layer, options: StackOptions, flags: Any) -> Any:
    if options.drops:
        raise Unplanned
    params = by_layer(stack.params, options.num_layers)
    y, *finals = backend.rnn_inference(stack, params, flags is not None)
    if flags is None:
        return finals[0][0] if len(finals) == 1 else [final[0] for final in finals]
    return y.transpose(0, 1) if options.batch_first else y, *finals


@declare("internal::rnn_checks")
def _suits_the_kernels(backend: CpuBackend, *call: Any) -> tuple[()]:
    """Launches nothing, and exists so that the cache spares a repeated call its checks."""
    plannable_stack(*call)
    return ()


def run(cell: Cell, sizes: Tensor | None, tensors: Sequence[Tensor], flags: Any) -> Any:
    """Returns the output and the final states.

    For a single step it returns the new state, or a tuple if there are two.
    """
    direct = False
    if not internals.is_observed():
        call = cell, sizes_of(sizes), tensors, flags
        if (
            not internals.needs_grad(*tensors)
            and (result := infer.planned.attempt(*call)) is not None
        ):
            return result
        direct = _suits_the_kernels.planned.has_plan(*call)
    if not direct:
        _as_stack(cell, sizes, tensors, flags)
    if flags is None:
        return _one_step(direct, cell, *tensors)
    return _layer_by_layer(direct, cell, StackOptions(*flags), sizes, *tensors)
