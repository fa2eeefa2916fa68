"""Takes over PyTorch's recurrent layers and cells.

On a CPU, stock's layers and ours both call `torch.dropout` between them, so no choice that is made
here changes a mask.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends import CpuBackend
from ..dispatch import costs, routing
from ..dispatch.declaring import declare
from ..dispatch.planning import Declined, decline_if
from ..ops.rnn import _autocast, _rnn
from ..ops.rnn._arguments import Form, RecurrentCall, aten_name, parse
from ..runtime import internals
from ..spec.recurrent import GRU, LSTM, Cell


def _check_states(call: RecurrentCall) -> None:
    if call.cell is LSTM:
        h, c = call.tensors[1:3]
        if h.shape[-1:] != c.shape[-1:]:
            raise Declined("projections have no kernel")
        if h.dtype is not c.dtype:
            raise Declined("the dtypes differ")


def _stock_uses_onednn(call: RecurrentCall) -> bool:
    """Returns whether the call is of an LSTM whose sequences have one length, packed or not."""
    if call.cell is not LSTM or call.flags is None:
        return False
    return call.batch_sizes is None or call.batch_sizes.unique().numel() == 1


def _loses_to_torch(call: RecurrentCall) -> str | None:
    """Asks the cost model, about tensors that are still unchecked and may have any rank."""
    x, hx = call.tensors[:2]
    if call.batch_sizes is None:
        rows = hx.shape[-2:-1].numel()
    else:
        rows = x.shape[:1].numel() // (call.batch_sizes.numel() or 1)
    weights = sum(matrix.numel() for matrix in call.params[:2])
    is_fused = _stock_uses_onednn(call)
    steps = x.shape[:-1].numel() // (rows or 1)
    trains = internals.needs_grad(*call.tensors)
    return costs.recurrence_loses_to_torch(
        call.cell, x.dtype, rows, weights, is_fused, steps, trains
    )


def _run_unplanned(cell: Cell, form: Form, *args: Any) -> Any:
    """Runs a call that one plan cannot, or returns the reason to leave it to PyTorch."""
    if routing.is_observed():
        return "a transform, a tracer or a dispatch mode is active"
    call = parse(cell, form, *args)
    if reason := routing.leave_to_torch(*call.tensors, cpu_only=cell.cpu_only):
        return reason
    _check_states(call)
    has_own_rule = torch.is_autocast_enabled("cpu") and _stock_uses_onednn(call)
    if has_own_rule or (cast := _autocast.recurrent(call.tensors)) is None:
        return routing.AUTOCAST
    call = call._replace(tensors=cast)
    if cast[0].is_cpu and routing.is_automatic() and (reason := _loses_to_torch(call)):
        return reason
    return _rnn.run(*call)


def _has_plain_sizes(x: Tensor) -> bool:
    """Returns whether the choice may go by the sizes.

    A tracer would record the question, and its check runs again without gradients.
    """
    return type(x) in routing.PLAIN_TYPES and not torch.jit.is_tracing()


def _is_small_cell(x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, *biases: Any) -> bool:
    is_training = internals.needs_grad(x, hx, w_ih, w_hh, *biases)
    return is_training and _has_plain_sizes(x) and costs.is_small_training_step(x, w_ih, w_hh)


def _is_small_packed(x: Tensor, sizes: Tensor, _: Any, params: Sequence[Tensor], *__: Any) -> bool:
    is_inference = not torch.is_grad_enabled() and _has_plain_sizes(x)
    return is_inference and len(params) > 1 and costs.is_small_packed_lstm(x, sizes, *params[:2])


def _drops_on_gpu(form: Form, x: Tensor, *others: Any) -> bool:
    """Returns whether a GRU draws masks that differ from stock's, which on a GPU are cuDNN's."""
    return x.is_cuda and _rnn.StackOptions(*parse(GRU, form, x, *others).flags).drops


def _take_over(cell: Cell, form: Form, **options: Any) -> None:
    def infer(backend: CpuBackend, *args: Any) -> Any:
        call = parse(cell, form, *args)
        _check_states(call)
        decline_if(_loses_to_torch, call)
        return _rnn.infer.body(backend, *call)

    name = aten_name(cell, form)
    unplanned = partial(_run_unplanned, cell, form)
    options |= {"label": cell.name, "is_composite": True, "cpu_only": cell.cpu_only}
    if form == "data":  # its plan depends on the values of `batch_sizes`
        declare(name, reads_values=True, **options)(unplanned)
    else:
        declare(name, unplanned=unplanned, **options)(infer)


_take_over(GRU, "input", draws=partial(_drops_on_gpu, "input"))
_take_over(GRU, "data", draws=partial(_drops_on_gpu, "data"))
_take_over(GRU, "cell", is_small=_is_small_cell)
_take_over(LSTM, "input")
_take_over(LSTM, "data", is_small=_is_small_packed)
_take_over(LSTM, "cell", is_small=_is_small_cell)
