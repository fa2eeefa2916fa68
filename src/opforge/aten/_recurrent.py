"""Recurrent layers and cells. A call's `tensors` are its input, its states and its parameters.

On a CPU, stock's layers and ours both call `torch.dropout` between them, so no choice that is made
here changes a mask.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import replay as _replay
from ..dispatch import routing
from ..ops import _autocast, _rnn
from ..spec.recurrent import GRU, LSTM, Cell
from ._journal import is_observed
from ._records import COMPOSITE, CPU_COMPOSITE, Override

# oneDNN costs more to start than we do, but PyTorch's own steps cost less. Our call takes about as
# long as ten of them, or with its backward pass 150 us longer than one (Zen 3).
_FEWEST_PACKED_STEPS = 10
_LEAST_PACKED_WORK, _LEAST_CELL_WORK = 1 << 23, 1 << 25  # multiply-adds


def _obstacle(cell: Cell, tensors: Sequence[Tensor]) -> str | None:
    if is_observed():
        return "a transform, a tracer or a dispatch mode is active"
    return routing.leave_to_torch(*tensors, cpu_only=cell.cpu_only)


def _loses_to_torch(cell: Cell, sizes: Tensor | None, tensors: Sequence[Tensor]) -> str | None:
    """Why PyTorch is the faster on this machine, if it is. The arguments are still unchecked."""
    x, hx, matrices = tensors[0], tensors[1], tensors[1 + len(cell.states) :][:2]
    if not (x.is_cpu and routing.is_automatic()):
        return None
    rows = hx.shape[-2:-1].numel() if sizes is None else x.shape[:1].numel() // (sizes.numel() or 1)
    weights = sum(each.numel() for each in matrices)
    return routing.cpu().recurrence_loses_to_torch(cell, x.dtype, rows, weights, False)


def _layers(cell: Cell, sizes: Tensor | None, tensors: Sequence[Tensor], flags: Any) -> Any:
    if (cast := _autocast.recurrent(tensors)) is None:
        return routing.AUTOCAST
    return _loses_to_torch(cell, sizes, cast) or routing.without_recovery(
        _rnn.run_layers, cell, sizes, cast, flags
    )


def _step(cell: Cell, tensors: Sequence[Tensor]) -> Any:
    if (cast := _autocast.recurrent(tensors)) is None:
        return routing.AUTOCAST
    return _loses_to_torch(cell, None, cast) or routing.without_recovery(_rnn.run_cell, cell, cast)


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


def _left_to_onednn() -> str | None:
    """Stock gives it rows of one length, packed or not, and autocast has a rule for it."""
    return routing.AUTOCAST if torch.is_autocast_enabled("cpu") else None


def _step_work(x: Tensor, w_ih: Tensor, w_hh: Tensor) -> int:
    """Stock takes as long to pass over the weights as to use them for 16 rows."""
    return (x.shape[:-1].numel() + 16) * (w_ih.numel() + w_hh.numel())


def _is_small_cell(x: Tensor, _: Any, w_ih: Tensor, w_hh: Tensor, *__: Any) -> bool:
    is_training = type(x) in routing.PLAIN_TYPES and torch.is_grad_enabled()
    return is_training and _step_work(x, w_ih, w_hh) < _LEAST_CELL_WORK


def _is_small_packed(x: Tensor, sizes: Tensor, params: Sequence[Tensor]) -> bool:
    is_inference = type(x) in routing.PLAIN_TYPES and not torch.is_grad_enabled()
    is_short = is_inference and sizes.numel() < _FEWEST_PACKED_STEPS and len(params) > 1
    return is_short and _step_work(x, *params[:2]) < _LEAST_PACKED_WORK


def _lstm_padded(x: Tensor, hx: Sequence[Tensor], params: Sequence[Tensor], *flags: Any) -> Any:
    if len(hx) != 2:
        return routing.UNUSUAL
    tensors = x, *hx, *params
    return (
        _replay.attempt(LSTM, flags, tensors)
        or _lstm_obstacle(tensors)
        or _left_to_onednn()
        or _layers(LSTM, None, tensors, flags)
    )


def _lstm_packed(
    x: Tensor, sizes: Tensor, hx: Sequence[Tensor], params: Sequence[Tensor], *flags: Any
) -> Any:
    if len(hx) != 2:
        return routing.UNUSUAL
    if _is_small_packed(x, sizes, params) and not routing.is_forced():
        return routing.TOO_SMALL
    tensors = x, *hx, *params
    return (
        _lstm_obstacle(tensors)
        or (sizes.unique().numel() == 1 and _left_to_onednn())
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


def _drops_on_gpu(x: Tensor, *others: Any) -> bool:
    """There stock's masks are cuDNN's. The flags follow the last list, which has the parameters."""
    if not x.is_cuda:
        return False
    last_list = max(place for place, each in enumerate(others) if isinstance(each, list))
    return _rnn.Options(*others[last_list + 1 :]).drops


RECURRENT = [
    Override("gru.input", _gru_padded, keys=COMPOSITE, draws=_drops_on_gpu),
    Override("gru.data", _gru_packed, keys=COMPOSITE, draws=_drops_on_gpu),
    Override("gru_cell", _gru_cell, keys=COMPOSITE),
    Override("lstm.input", _lstm_padded, keys=CPU_COMPOSITE),
    Override("lstm.data", _lstm_packed, keys=CPU_COMPOSITE),
    Override("lstm_cell", _lstm_cell, _is_small_cell, CPU_COMPOSITE),
]
