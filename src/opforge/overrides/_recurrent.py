"""Recurrent layers and cells."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .. import internals, routing
from ..ops import _autocast, _gru, _replay
from ._records import COMPOSITE, Override


def _recurrent(run: Callable[..., Any], *tensors: Tensor) -> Any:
    """`tensors` are the input, the state and the parameters."""
    if internals.is_observed():
        return "a transform, a tracer or a dispatch mode is active"
    if reason := routing.leave_to_torch(*tensors):
        return reason
    cast = _autocast.recurrent(tensors)
    return routing.AUTOCAST if cast is None else run(*cast)


def _gru_padded(x: Tensor, hx: Tensor, params: Sequence[Tensor], *flags: Any) -> Any:
    return _replay.attempt(flags, (x, hx, *params)) or _recurrent(
        lambda x, hx, *params: _gru.run_layers(x, None, hx, params, flags), x, hx, *params
    )


def _gru_packed(x: Tensor, sizes: Tensor, hx: Tensor, params: Sequence[Tensor], *flags: Any) -> Any:
    return _recurrent(
        lambda x, hx, *params: _gru.run_layers(x, sizes, hx, params, flags), x, hx, *params
    )


def _gru_cell(*tensors: Any) -> Any:
    """The dispatcher leaves out absent biases at the end of the arguments."""
    if len(tensors) == 5 or (len(tensors) == 6 and tensors[4] is None):
        return "only one bias is given"
    if (result := _replay.attempt(None, tensors)) is not None:
        return result
    return _recurrent(lambda *cast: _gru.run_cell(cast), *tensors)


RECURRENT = [
    Override("gru.input", _gru_padded, keys=COMPOSITE),
    Override("gru.data", _gru_packed, keys=COMPOSITE),
    Override("gru_cell", _gru_cell, keys=COMPOSITE),
]
