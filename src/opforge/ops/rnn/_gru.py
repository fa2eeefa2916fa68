"""`gru`, with `aten::gru`'s two schemas, and the forms of it that a graph holds as one node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from ... import native
from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import routing
from ...dispatch.declaring import declare
from ...dispatch.planning import Declined
from ...runtime import internals, recording
from ...spec.recurrent import GRU
from ._rnn import StackOptions, cell_options, infer, run


def as_one_node(
    input: Tensor, batch_sizes: Tensor | None, hx: Tensor, params: Any, flags: Any
) -> Any:
    """Does what `run` does as one node of a graph, whose tensors have no addresses."""
    if batch_sizes is None:
        return gru_padded(input, hx, params, *flags)
    return gru_packed(input, batch_sizes, hx, params, *tuple(flags)[:-1])


def gru_cell(tensors: Sequence[Tensor]) -> Tensor:
    """Takes a single step, eagerly or in a graph."""
    if not torch.compiler.is_compiling():
        return run(GRU, None, tensors, None)
    input, hx, *params = tensors
    check.rank(2, input=input, hx=hx)
    return gru_padded(input[None], hx[None], params, *cell_options(params))[1][0]


@declare(
    "opforge::_gru_inference(Tensor[] tensors, int[] flags) -> (Tensor, Tensor)",
    label="gru",
    otherwise=lambda *_: (None, None),
)
def _inference(backend: Backend, tensors: Sequence[Tensor], flags: Sequence[int]) -> Any:
    """Runs `infer` through the dispatcher, whose native code can serve a repeated call.

    No graph holds this operator. `flags` are empty for a single step.
    """
    if not recording.is_recording():
        raise Declined
    if not flags:
        return infer.body(backend, GRU, None, tensors, None), None
    has_biases, layers, bidirectional, batch_first = flags
    options = bool(has_biases), layers, 0.0, False, bool(bidirectional), bool(batch_first)
    return infer.body(backend, GRU, None, tensors, options)


def attempt_inference(tensors: Sequence[Tensor], options: StackOptions | None) -> Any:
    """Returns what `run` would, if the call can have a plan, and otherwise None."""
    if internals.is_more_than_arithmetic(*tensors) or has_torch_function(tensors):
        return None
    if not native.IS_SUPPORTED or routing.forcing:
        return infer.planned.attempt(GRU, None, tensors, options)
    if options and options.drops:
        return None
    try:
        y, final = _inference.overload(tensors, (*options[:2], *options[4:]) if options else ())
    except RuntimeError:  # `run` has a better message for a mistake
        return None
    return y if final is None else (y, final)


_OPTIONS = (
    "Tensor hx, Tensor[] params, bool has_biases, int num_layers, float dropout, bool train,"
    " bool bidirectional"
)


@declare(
    f"opforge::gru.input(Tensor input, {_OPTIONS}, bool batch_first) -> (Tensor, Tensor)",
    is_composite=True,
    tags=[torch.Tag.nondeterministic_seeded],
)
def gru_padded(input: Tensor, hx: Tensor, params: Any, *flags: Any) -> tuple[Tensor, Tensor]:
    if internals.is_exporting_onnx():  # which has a node for stock's, of any length
        return torch.gru(input, hx, params, *flags)
    return run(GRU, None, (input, hx, *params), flags)


@declare(
    f"opforge::gru.data(Tensor data, Tensor batch_sizes, {_OPTIONS}) -> (Tensor, Tensor)",
    is_composite=True,
    tags=[torch.Tag.nondeterministic_seeded],
)
def gru_packed(
    data: Tensor, batch_sizes: Tensor, hx: Tensor, params: Any, *flags: Any
) -> tuple[Tensor, Tensor]:
    check.dense("batch_sizes", batch_sizes)
    return run(GRU, batch_sizes, (data, hx, *params), flags)
