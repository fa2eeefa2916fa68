"""Recurrent layers and cells. A call's `tensors` are its input, its states and its parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import internals, routing
from ..ops import _autocast, _replay, _rnn
from ..recurrent import GRU, LSTM, Cell
from ._records import COMPOSITE, Override

_CPU_COMPOSITE = tuple(key for key in COMPOSITE if not key.endswith("CUDA"))


def _obstacle(cell: Cell, tensors: Sequence[Tensor]) -> str | None:
    if internals.is_observed():
        return "a transform, a tracer or a dispatch mode is active"
    return routing.leave_to_torch(*tensors, cpu_only=cell.cpu_only)


def _layers(cell: Cell, sizes: Tensor | None, tensors: Sequence[Tensor], flags: Any) -> Any:
    cast = _autocast.recurrent(tensors)
    return routing.AUTOCAST if cast is None else _rnn.run_layers(cell, sizes, cast, flags)


def _step(cell: Cell, tensors: Sequence[Tensor]) -> Any:
    cast = _autocast.recurrent(tensors)
    return routing.AUTOCAST if cast is None else _rnn.run_cell(cell, cast)


def _lone_bias(params: Sequence[Tensor | None]) -> str | None:
    """The dispatcher leaves out absent biases at the end of the arguments."""
    is_lone = len(params) == 3 or (len(params) == 4 and params[2] is None)
    return "only one bias is given" if is_lone else None


def _gru_padded(x: Tensor, hx: Tensor, params: Sequence[Tensor], *flags: Any) -> Any:
    tensors = x, hx, *params
    return (
        _replay.attempt(GRU, flags, tensors)
        or _obstacle(GRU, tensors)
        or _layers(GRU, None, tensors, flags)
    )


def _gru_packed(x: Tensor, sizes: Tensor, hx: Tensor, params: Sequence[Tensor], *flags: Any) -> Any:
    tensors = x, hx, *params
    return _obstacle(GRU, tensors) or _layers(GRU, sizes, tensors, flags)


def _gru_cell(*tensors: Any) -> Any:
    if reason := _lone_bias(tensors[2:]):
        return reason
    if (result := _replay.attempt(GRU, None, tensors)) is not None:
        return result
    return _obstacle(GRU, tensors) or _step(GRU, tensors)


def _lstm_obstacle(tensors: Sequence[Tensor]) -> str | None:
    if reason := _obstacle(LSTM, tensors):
        return reason
    h, c = tensors[1:3]
    if h.shape[-1:] != c.shape[-1:]:
        return "projections have no kernel"
    return None if h.dtype is c.dtype else "the dtypes differ"


def _left_to_onednn(tensors: Sequence[Tensor]) -> str | None:
    """Stock gives it rows of one length, packed or not, in the dtypes that it has on this CPU."""
    if torch.is_autocast_enabled("cpu"):
        return routing.AUTOCAST
    # Our backward pass never takes terms in pairs, and so is like a product of odd depth.
    depth = 1 if internals.needs_grad(*tensors) else 0
    return routing.NATIVE if routing.prefers_torch(tensors[0], depth) else None


def _lstm_padded(x: Tensor, hx: Sequence[Tensor], params: Sequence[Tensor], *flags: Any) -> Any:
    if len(hx) != 2:
        return routing.UNUSUAL
    tensors = x, *hx, *params
    return (
        _replay.attempt(LSTM, flags, tensors)
        or _lstm_obstacle(tensors)
        or _left_to_onednn(tensors)
        or _layers(LSTM, None, tensors, flags)
    )


def _lstm_packed(
    x: Tensor, sizes: Tensor, hx: Sequence[Tensor], params: Sequence[Tensor], *flags: Any
) -> Any:
    if len(hx) != 2:
        return routing.UNUSUAL
    tensors = x, *hx, *params
    return (
        _lstm_obstacle(tensors)
        or (sizes.unique().numel() == 1 and _left_to_onednn(tensors))
        or _layers(LSTM, sizes, tensors, flags)
    )


def _lstm_cell(x: Tensor, hx: Sequence[Tensor], *params: Tensor) -> Any:
    if len(hx) != 2:
        return routing.UNUSUAL
    tensors = x, *hx, *params
    return (
        _lone_bias(params)
        or _replay.attempt(LSTM, None, tensors)
        or _lstm_obstacle(tensors)
        or _step(LSTM, tensors)
    )


RECURRENT = [
    Override("gru.input", _gru_padded, keys=COMPOSITE),
    Override("gru.data", _gru_packed, keys=COMPOSITE),
    Override("gru_cell", _gru_cell, keys=COMPOSITE),
    Override("lstm.input", _lstm_padded, keys=_CPU_COMPOSITE),
    Override("lstm.data", _lstm_packed, keys=_CPU_COMPOSITE),
    Override("lstm_cell", _lstm_cell, keys=_CPU_COMPOSITE),
]
