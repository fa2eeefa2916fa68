"""`aten::gru`: stacked layers, both directions, packed sequences, and the single cell."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import routing
from . import _checks as check
from . import _replay
from ._dropout import dropout
from ._gru_layer import check_batch_sizes, check_params, check_sequence, grouped, gru_layer
from ._registry import composite


class Options(NamedTuple):
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool = False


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


def _prepared(
    x: Tensor,
    batch_sizes: Tensor | None,
    hx: Tensor,
    params: Sequence[Tensor],
    options: Options,
    packed: Sequence[Tensor],
    form: str,
) -> Any:
    """The CPU back end's plan for a whole inference, if the call may go straight to it."""
    drops = options.train and options.dropout > 0 and options.num_layers > 1
    if drops or not routing.may_bypass_dispatcher(x, hx, *params) or not (hx.numel() and x.numel()):
        return None
    if batch_sizes is not None:
        check_batch_sizes(batch_sizes, x, hx)
    layers = [grouped(own, options.has_biases) for own in by_layer(params, options.num_layers)]
    return routing.chosen_cpu("gru").GruStack(x, batch_sizes, hx, layers, packed, form)


def _layer_by_layer(
    x: Tensor, batch_sizes: Tensor | None, hx: Tensor, params: Sequence[Tensor], options: Options
) -> tuple[Tensor, Tensor]:
    states = hx.chunk(options.num_layers) if options.num_layers > 1 else [hx]
    finals: list[Tensor] = []
    for initial, own in zip(states, by_layer(params, options.num_layers), strict=True):
        if finals and options.train and options.dropout:
            x = dropout(x, options.dropout)
        x, final = gru_layer(x, batch_sizes, initial, own, options.has_biases, False)
        finals.append(final)
    return x, torch.cat(finals) if len(finals) > 1 else finals[0]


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
    _check(x, batch_sizes is not None, hx, params, options)
    form = "batch first" if options.batch_first else "time first"
    if stack := _prepared(x, batch_sizes, hx, params, options, packed, form):
        if batch_sizes is None:
            _replay.remember("gru", flags, (input, hx, *params), packed, stack)
        return stack.run_once()
    y, final = _layer_by_layer(x, batch_sizes, hx, params, options)
    return y.transpose(0, 1) if options.batch_first else y, final


def run_cell(tensors: Sequence[Any], packed: Sequence[Tensor] = ()) -> Tensor:
    """`tensors` are the input, hx, the two matrices and both biases or neither."""
    input, hx, *params = tensors
    check.rank(2, input=input, hx=hx)
    x, initial, options = input[None], hx[None], Options(len(params) == 4, 1, 0.0, False, False)
    _check(x, False, initial, params, options)
    if stack := _prepared(x, None, initial, params, options, packed, "cell"):
        _replay.remember("gru", None, tensors, packed, stack)
        return stack.run_once()
    return _layer_by_layer(x, None, initial, params, options)[1].squeeze(0)


_OPTIONS = (
    "Tensor hx, Tensor[] params, bool has_biases, int num_layers, float dropout, bool train,"
    " bool bidirectional"
)


@composite(
    f"gru.input(Tensor input, {_OPTIONS}, bool batch_first) -> (Tensor, Tensor)",
    torch.Tag.nondeterministic_seeded,
)
def gru_padded(input: Tensor, hx: Tensor, params: Any, *flags: Any) -> tuple[Tensor, Tensor]:
    return run_layers(input, None, hx, params, flags)


@composite(
    f"gru.data(Tensor data, Tensor batch_sizes, {_OPTIONS}) -> (Tensor, Tensor)",
    torch.Tag.nondeterministic_seeded,
)
def gru_packed(
    data: Tensor, batch_sizes: Tensor, hx: Tensor, params: Any, *flags: Any
) -> tuple[Tensor, Tensor]:
    check.same_device("batch_sizes", batch_sizes, "itself", batch_sizes)
    return run_layers(data, batch_sizes, hx, params, flags)
