"""Recurrent layers and cells. A call's `tensors` are its input, its states and its parameters.

On a CPU, stock's layers and ours both call `torch.dropout` between them, so no choice that is made
here changes a mask.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import costs, routing
from ..dispatch.planning import Declined, Planned, decline_if
from ..dispatch.takeovers import COMPOSITE, CPU_COMPOSITE, TakeOver
from ..ops.rnn import _autocast, _rnn
from ..runtime import internals
from ..spec.recurrent import GRU, LSTM, Cell


class _Call(NamedTuple):
    cell: Cell
    sizes: Tensor | None
    tensors: Sequence[Tensor]
    flags: Any  # None for a single step


def _parsed(cell: Cell, form: str, x: Tensor, *others: Any) -> _Call:
    """From the arguments of the overload "input" or "data", or of a "cell"."""
    given: tuple[Any, ...] = others if form == "data" else (None, *others)
    sizes, hx, *rest = given
    states = [hx] if cell is GRU else hx
    if len(states) != len(cell.states):
        raise Declined(routing.UNUSUAL)
    if form != "cell":
        return _Call(cell, sizes, (x, *states, *rest[0]), tuple(rest[1:]))
    if (rest[2] is None) != (rest[3] is None):
        raise Declined("only one bias is given")
    return _Call(cell, None, (x, *states, *rest[: 2 if rest[2] is None else 4]), None)


def _check_states(call: _Call) -> None:
    if call.cell is LSTM:
        h, c = call.tensors[1:3]
        if h.shape[-1:] != c.shape[-1:]:
            raise Declined("projections have no kernel")
        if h.dtype is not c.dtype:
            raise Declined("the dtypes differ")


def _is_onednns(call: _Call) -> bool:
    """Stock gives it an LSTM's rows of one length, packed or not."""
    if call.cell is not LSTM or call.flags is None:
        return False
    return call.sizes is None or call.sizes.unique().numel() == 1


def _loses_to_torch(call: _Call) -> str | None:
    """The arguments are still unchecked."""
    cell, sizes, (x, hx, *_), _ = call
    rows = hx.shape[-2:-1].numel() if sizes is None else x.shape[:1].numel() // (sizes.numel() or 1)
    weights = sum(each.numel() for each in call.tensors[1 + len(cell.states) :][:2])
    return costs.recurrence_loses_to_torch(cell, x.dtype, rows, weights, _is_onednns(call))


def _inference(cell: Cell, form: str, backend: Any, *args: Any) -> Any:
    _check_states(call := _parsed(cell, form, *args))
    decline_if(_loses_to_torch, call)
    return _rnn.infer.body(backend, *call)


def _in_python(cell: Cell, form: str, *args: Any) -> Any:
    if routing.is_observed():
        return "a transform, a tracer or a dispatch mode is active"
    call = _parsed(cell, form, *args)
    if reason := routing.leave_to_torch(*call.tensors, cpu_only=cell.cpu_only):
        return reason
    _check_states(call)
    has_own_rule = torch.is_autocast_enabled("cpu") and _is_onednns(call)
    if has_own_rule or (cast := _autocast.recurrent(call.tensors)) is None:
        return routing.AUTOCAST
    call = call._replace(tensors=cast)
    is_weighed = cast[0].is_cpu and routing.is_automatic()
    return (is_weighed and _loses_to_torch(call)) or _rnn.run(*call)


def _may_be_sized(x: Tensor) -> bool:
    """A tracer would record the question, and its check runs again without gradients."""
    return type(x) in routing.PLAIN_TYPES and not torch.jit.is_tracing()


def _is_small_cell(x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, *biases: Any) -> bool:
    is_training = internals.needs_grad(x, hx, w_ih, w_hh, *biases)
    return is_training and _may_be_sized(x) and costs.is_small_training_step(x, w_ih, w_hh)


def _is_small_packed(x: Tensor, sizes: Tensor, _: Any, params: Sequence[Tensor], *__: Any) -> bool:
    is_inference = not torch.is_grad_enabled() and _may_be_sized(x)
    return is_inference and len(params) > 1 and costs.is_small_packed_lstm(x, sizes, *params[:2])


def _drops_on_gpu(x: Tensor, *others: Any) -> bool:
    """There stock's masks are cuDNN's. The flags follow the last list, which has the parameters."""
    if not x.is_cuda:
        return False
    last_list = max(place for place, each in enumerate(others) if isinstance(each, list))
    return _rnn.StackOptions(*others[last_list + 1 :]).drops


def _take_over(cell: Cell, form: str, **options: Any) -> None:
    is_packed = form == "data"  # its plan depends on the values of `batch_sizes`
    TakeOver(
        f"{cell.name}_cell" if form == "cell" else f"{cell.name}.{form}",
        keys=CPU_COMPOSITE if cell.cpu_only else COMPOSITE,
        planned=None if is_packed else Planned(cell.name, partial(_inference, cell, form)),
        run=partial(_in_python, cell, form),
        reads_values=is_packed,
        **options,
    )


_take_over(GRU, "input", draws=_drops_on_gpu)
_take_over(GRU, "data", draws=_drops_on_gpu)
_take_over(GRU, "cell", is_small=_is_small_cell)
_take_over(LSTM, "input")
_take_over(LSTM, "data", is_small=_is_small_packed)
_take_over(LSTM, "cell", is_small=_is_small_cell)
