"""The calls that run on a quantised weight's bytes: products, convolutions and lookups."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch.checks import ArgumentError
from ...dispatch.planning import Declined
from ...ops.quantised import _quantised
from ...ops.rnn._arguments import RecurrentCall, layer_form, parse
from ...ops.rnn._rnn_layer import sizes_of
from ...runtime import internals
from ...spec.quantised import PANEL_ROWS
from ...spec.recurrent import GRU, LSTM, Cell
from .. import _transformer
from .tensors import FUNCTIONS, OPERATORS, Quantised, ReadOnly, of_weight, with_values

aten = torch.ops.aten


def _times(weight: Quantised, input: Tensor, bias: Tensor | None) -> Tensor:
    """Returns input @ rows.T + bias, whether or not the weight `is_transposed`."""
    _, depth, bits = weight.form.numbers()
    sizes = weight.stop, depth, bits
    if not (skipped := weight.first % PANEL_ROWS):
        return _quantised.linear(input, weight.packed, bias, *sizes, weight.first)
    bias = None if bias is None else F.pad(bias, (skipped, 0))
    wider = _quantised.linear(input, weight.packed, bias, *sizes, weight.first - skipped)
    return wider[..., skipped:].contiguous()


def _product(input: Tensor, weight: Any, bias: Tensor | None, is_transposed: bool) -> Any:
    if type(weight) is not Quantised or weight.is_transposed != is_transposed or weight.window:
        return NotImplemented
    if weight.stack_size or isinstance(input, ReadOnly):
        return NotImplemented
    if input.is_nested or input.layout != torch.strided:
        return NotImplemented
    if bias is not None and bias.shape != (weight.stop - weight.first,):
        return NotImplemented
    device = input.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and input.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        return _times(weight, input.to(dtype), None if bias is None else bias.to(dtype))
    return _times(weight, input, bias) if input.dtype == weight.dtype else NotImplemented


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return _product(input, weight, bias, False)


def _addmm(input: Tensor | None, mat1: Tensor, mat2: Tensor, **others: Any) -> Any:
    return NotImplemented if others or mat1.dim() != 2 else _product(mat1, mat2, input, True)


def _attempt_recurrence(call: RecurrentCall) -> Any:
    """Returns the result of a layer or a cell from its weights' bytes, or None if no kernel can."""
    params = call.params
    if not (bits := _common_bits(params, call.tensors[0].dtype)):
        return None
    tensors = *call.tensors[: -len(params)], *(getattr(param, "packed", param) for param in params)
    shapes = [param.shape for param in params]
    return _quantised.recurrence.planned.attempt(
        call.cell, sizes_of(call.batch_sizes), tensors, call.flags, shapes, bits
    )


def _recurrence(cell: Cell, stock: Any, *args: Any, **named: Any) -> Any:
    """Runs `stock`, which is a recurrent layer or cell, on the bytes or else on their values."""
    if not (named or internals.is_more_than_arithmetic(*args)):
        form = "cell" if stock in (torch.gru_cell, torch.lstm_cell) else layer_form(args)
        with suppress(Declined):
            if (result := _attempt_recurrence(parse(cell, form, *args))) is not None:
                return result
    return stock(args[0], *with_values(args[1:]), **with_values(named))


def _common_bits(params: Sequence[Any], dtype: torch.dtype) -> int | None:
    """Returns the format's number for a layer's matrices, if all are quantised alike."""
    kinds = {
        type(param) is Quantised
        and param.is_whole()
        and not param.is_transposed
        and param.dtype == dtype
        and param.form.format.number
        for param in params
        if param.dim() == 2
    }
    return kinds.pop() if len(kinds) == 1 else None


def _attend(*args: Any, **kwargs: Any) -> Any:
    """Runs our formula, as PyTorch's would multiply strided inputs by a batch of the weight."""
    result = _transformer.attempt_functional(_transformer.Substitutes(), *args, **kwargs)
    return result or NotImplemented


@of_weight
def _embedding(weight: Quantised, indices: Tensor, *options: Any) -> Any:
    if weight.is_transposed or weight.first or weight.window:
        return NotImplemented
    _, depth, bits = weight.form.numbers()
    return _quantised.values(weight.packed, indices, weight.stop, depth, bits, weight.dtype)


def _convolution(input: Tensor, weight: Any, bias: Tensor | None, *options: Any) -> Any:
    *steps, transposed, _, groups = options
    is_own = type(weight) is Quantised and weight.window and not transposed and groups == 1
    if not is_own or isinstance(input, ReadOnly) or input.dtype != weight.dtype:
        return NotImplemented
    call: Any = input, weight.packed, bias, weight.shape, *steps
    try:
        _quantised.checked_convolution(*call)
    except ArgumentError:  # PyTorch knows which, and says so
        return NotImplemented
    return _quantised.convolution(*call)


FUNCTIONS.update(
    {
        F.linear: _linear,
        torch.addmm: _addmm,
        F.multi_head_attention_forward: _attend,
        **{stock: partial(_recurrence, GRU, stock) for stock in (torch.gru, torch.gru_cell)},
        **{stock: partial(_recurrence, LSTM, stock) for stock in (torch.lstm, torch.lstm_cell)},
    }
)
OPERATORS.update(
    {
        aten.embedding.default: _embedding,
        aten.convolution.default: _convolution,
        aten.mm.default: partial(_addmm, None),
        aten.addmm.default: _addmm,
    }
)
