"""`aten::gru` and `aten::lstm`: stacked layers, both directions, packed sequences, and one step.

A call's `tensors` are its input, its states and its parameters.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import checks as check
from ..dispatch import replay as _replay
from ..dispatch import routing
from ..runtime import internals
from ..runtime.errors import KernelError
from ..spec.recurrent import GRU, Cell, Layer
from ._gru_transforms import run_transformed
from ._rnn_layer import check_batch_sizes, check_params, check_sequence, run_layer


class Options(NamedTuple):
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool = False

    @property
    def drops(self) -> bool:
        return self.train and self.dropout > 0 and self.num_layers > 1


def cell_options(params: Sequence[Tensor]) -> Options:
    """Those of a single step, given its two matrices and both biases or neither."""
    return Options(len(params) == 4, 1, 0.0, False, False)


def _check(stack: Layer, options: Options) -> None:
    check_sequence(stack)
    check.probability("dropout", options.dropout)
    hx, layers = stack.states[0], options.num_layers
    if layers < 1:
        raise check.ArgumentError(f"num_layers must be positive, but got {layers}")
    check.shape((layers * (1 + options.bidirectional), *hx.shape[1:]), hx=hx)
    check_params(stack.cell, stack.params, stack.has_biases, hx, stack.x.shape[-1], layers)


def by_layer(params: Sequence[Tensor], num_layers: int) -> list[Sequence[Tensor]]:
    size = len(params) // num_layers
    return [params[first : first + size] for first in range(0, len(params), size)]


def _layer(direct: bool, layer: Layer, is_first: bool = True) -> Sequence[Tensor]:
    if not direct and layer.cell is GRU and internals.can_run_functions():
        return run_transformed(layer)
    try:
        return run_layer(direct, layer)
    except KernelError as error:
        # After the first layer masks have been drawn and tensors saved, so nobody can start again.
        with routing.recover(error) if is_first else routing.reference_only(routing.give_up(error)):
            return run_layer(False, layer)


def _layer_by_layer(
    direct: bool, cell: Cell, options: Options, batch_sizes: Tensor | None, *tensors: Tensor
) -> tuple[Tensor, ...]:
    stack, count = Layer.of(cell, options.has_biases, batch_sizes, tensors), options.num_layers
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
    """A single step as a layer."""
    end = 1 + len(cell.states)
    x, *states = [each[None] for each in tensors[:end]]
    return Layer(cell, len(tensors) == end + 4, None, x, states, tensors[end:])


def _one_step(direct: bool, cell: Cell, *tensors: Tensor) -> Any:
    _, *finals = _layer(direct, _as_sequence(cell, tensors))
    states = [internals.unshared_view(final, tensors[1].shape) for final in finals]
    return states[0] if len(states) == 1 else tuple(states)


def _run(key: Any, tensors: Sequence[Tensor], stack: Layer, options: Options) -> Any:
    """`stack` has the caller's `tensors` as a layer takes them, but those of all the layers."""
    cell, batch_sizes, is_cell = stack.cell, stack.batch_sizes, key is None
    _check(stack, options)
    is_empty = stack.x.numel() == 0 or stack.states[0].numel() == 0
    direct = routing.may_bypass_dispatcher(*tensors) and not is_empty
    if direct:
        check_batch_sizes(stack)
    is_repeatable = direct and batch_sizes is None
    if direct and not options.drops and not internals.needs_grad(*tensors):
        layers = [stack._replace(params=own) for own in by_layer(stack.params, options.num_layers)]
        form = "cell" if is_cell else "batch first" if options.batch_first else "time first"
        try:
            result, launch = routing.chosen(cell.name).rnn_inference(layers, form)
        except KernelError as error:
            with routing.recover(error):
                return _run(key, tensors, stack, options)
        if is_repeatable and launch:
            _replay.remember(cell, key, tensors, launch, is_bare=True)
        return result
    run = (
        partial(_one_step, direct, cell)
        if is_cell
        else partial(_layer_by_layer, direct, cell, options, batch_sizes)
    )
    if is_repeatable:
        _replay.remember(cell, key, tensors, run)
    return run(*tensors)


def run_layers(
    cell: Cell, batch_sizes: Tensor | None, tensors: Sequence[Tensor], flags: tuple[Any, ...]
) -> Any:
    """Returns the output and the final states. `flags` are the `Options`."""
    options = Options(*flags)
    stack = Layer.of(cell, options.has_biases, batch_sizes, tensors)
    if options.batch_first and isinstance(stack.x, Tensor) and stack.x.dim() == 3:
        stack = stack._replace(x=stack.x.transpose(0, 1))
    return _run(flags, tensors, stack, options)


def run_cell(cell: Cell, tensors: Sequence[Tensor]) -> Any:
    """Returns the new state, or a tuple if there are two."""
    check.rank(2, input=tensors[0], **dict(zip(cell.states, tensors[1:], strict=False)))
    stack = _as_sequence(cell, tensors)
    return _run(None, tensors, stack, cell_options(stack.params))
