"""`aten::gru`: stacked layers, both directions, packed sequences, and the single cell."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import internals, routing
from . import _checks as check
from . import _replay
from ._dropout import dropout
from ._gru_layer import check_batch_sizes, check_params, check_sequence, grouped, run_layer
from ._gru_transforms import run_transformed
from ._registry import composite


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


def _check(
    input: Tensor, is_packed: bool, hx: Tensor, params: Sequence[Tensor], options: Options
) -> None:
    check_sequence(input, is_packed, hx)
    check.probability("dropout", options.dropout)
    if options.num_layers < 1:
        raise check.ArgumentError(f"num_layers must be positive, but got {options.num_layers}")
    check.shape((options.num_layers * (1 + options.bidirectional), *hx.shape[1:]), hx=hx)
    check_params(params, options.has_biases, hx, input.shape[-1], options.num_layers)


def by_layer(params: Sequence[Tensor], num_layers: int) -> list[Sequence[Tensor]]:
    size = len(params) // num_layers
    return [params[first : first + size] for first in range(0, len(params), size)]


def _layer(direct: bool, *layer: Any) -> Sequence[Tensor]:
    if not direct and internals.can_run_functions():
        return run_transformed(*layer)
    return run_layer(direct, *layer)


def _layer_by_layer(
    direct: bool,
    options: Options,
    batch_sizes: Tensor | None,
    x: Tensor,
    hx: Tensor,
    *params: Tensor,
) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if options.batch_first else x
    states = hx.chunk(options.num_layers) if options.num_layers > 1 else [hx]
    finals: list[Tensor] = []
    for initial, own in zip(states, by_layer(params, options.num_layers), strict=True):
        if finals and options.drops:
            x = dropout(x, options.dropout)
        x, final = _layer(direct, x, batch_sizes, initial, own, options.has_biases)
        finals.append(final)
    if options.batch_first:
        x.transpose_(0, 1)  # in place, as stock does, since a view would refuse `detach_`
    return x, torch.cat(finals) if len(finals) > 1 else finals[0]


def _one_step(direct: bool, options: Options, input: Tensor, hx: Tensor, *params: Tensor) -> Tensor:
    _, final = _layer(direct, input[None], None, hx[None], params, options.has_biases)
    return internals.unshared_view(final, hx.shape)


def _run(
    key: Any,
    tensors: Sequence[Tensor],
    layers: tuple[Tensor, Tensor | None, Tensor],
    options: Options,
    packed: Sequence[Tensor],
) -> Any:
    """`tensors` are the caller's, and `layers` has (x, batch_sizes, hx) as a layer takes them."""
    (x, batch_sizes, hx), params, is_cell = layers, tensors[2:], key is None
    _check(x, batch_sizes is not None, hx, params, options)
    direct = routing.may_bypass_dispatcher(*tensors) and x.numel() > 0 and hx.numel() > 0
    if direct and batch_sizes is not None:
        check_batch_sizes(batch_sizes, x, hx)
    is_repeatable = direct and batch_sizes is None
    if direct and not options.drops and not internals.needs_grad(*tensors):
        weights = [grouped(own, options.has_biases) for own in by_layer(params, options.num_layers)]
        form = "cell" if is_cell else "batch first" if options.batch_first else "time first"
        routing.chosen("gru")
        stack = routing.cpu().GruStack(x, batch_sizes, hx, weights, packed, form)
        if is_repeatable and stack.is_repeatable:
            _replay.remember(key, tensors, packed, stack.run, op="gru")
        return routing.profiled("gru", stack.run_once)()
    run = (
        partial(_one_step, direct, options)
        if is_cell
        else partial(_layer_by_layer, direct, options, batch_sizes)
    )
    if is_repeatable:
        _replay.remember(key, tensors, packed, run)
    return run(*tensors)


def as_one_node(
    input: Tensor, batch_sizes: Tensor | None, hx: Tensor, params: Any, flags: Any
) -> Any:
    """`run_layers` for a graph, where sizes may be symbolic and tensors have no addresses."""
    if batch_sizes is None:
        return gru_padded(input, hx, params, *flags)
    return gru_packed(input, batch_sizes, hx, params, *flags[:-1])


def run_layers(
    input: Tensor,
    batch_sizes: Tensor | None,
    hx: Tensor,
    params: Sequence[Tensor],
    flags: tuple[Any, ...],
    packed: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """`flags` are the `Options`. `packed` has each layer's frozen weights, if there are any."""
    options = Options(*flags)
    is_transposable = isinstance(input, Tensor) and input.dim() == 3
    x = input.transpose(0, 1) if options.batch_first and is_transposable else input
    return _run(flags, (input, hx, *params), (x, batch_sizes, hx), options, packed)


def run_cell(tensors: Sequence[Tensor], packed: Sequence[Tensor] = ()) -> Tensor:
    """`tensors` are the input, hx, the two matrices and both biases or neither."""
    input, hx, *params = tensors
    check.rank(2, input=input, hx=hx)
    options = Options(len(params) == 4, 1, 0.0, False, False)
    if torch.compiler.is_compiling():
        return gru_padded(input[None], hx[None], params, *options)[1][0]
    return _run(None, tensors, (input[None], None, hx[None]), options, packed)


_OPTIONS = (
    "Tensor hx, Tensor[] params, bool has_biases, int num_layers, float dropout, bool train,"
    " bool bidirectional"
)


@composite(
    f"gru.input(Tensor input, {_OPTIONS}, bool batch_first) -> (Tensor, Tensor)",
    torch.Tag.nondeterministic_seeded,
)
def gru_padded(input: Tensor, hx: Tensor, params: Any, *flags: Any) -> tuple[Tensor, Tensor]:
    if internals.is_exporting_onnx():  # which has a node for stock's, of any length
        return torch.gru(input, hx, params, *flags)
    return run_layers(input, None, hx, params, flags)


@composite(
    f"gru.data(Tensor data, Tensor batch_sizes, {_OPTIONS}) -> (Tensor, Tensor)",
    torch.Tag.nondeterministic_seeded,
)
def gru_packed(
    data: Tensor, batch_sizes: Tensor, hx: Tensor, params: Any, *flags: Any
) -> tuple[Tensor, Tensor]:
    check.dense("batch_sizes", batch_sizes)
    return run_layers(data, batch_sizes, hx, params, flags)
