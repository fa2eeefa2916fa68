"""The calls that run on a quantised weight's bytes: products, convolutions and lookups."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch.checks import ArgumentError
from ...ops.quantised import _quantised
from ...ops.rnn._rnn_layer import sizes_of
from ...runtime import internals
from ...spec.quantised import PANEL_ROWS
from ...spec.recurrent import GRU, LSTM, Cell
from .tensors import FUNCTIONS, OPERATORS, Quantised, ReadOnly, of_weight, with_values

aten = torch.ops.aten


def _times(weight: Quantised, input: Tensor, bias: Tensor | None) -> Tensor:
    """Returns input @ rows.T + bias, whether or not the weight `is_turned`."""
    _, depth, bits = weight.form
    sizes = weight.stop, depth, bits
    if not (skipped := weight.first % PANEL_ROWS):
        return _quantised.linear(input, weight.packed, bias, *sizes, weight.first)
    bias = None if bias is None else F.pad(bias, (skipped, 0))
    wider = _quantised.linear(input, weight.packed, bias, *sizes, weight.first - skipped)
    return wider[..., skipped:].contiguous()


def _product(input: Tensor, weight: Any, bias: Tensor | None, is_turned: bool) -> Any:
    if type(weight) is not Quantised or weight.is_turned != is_turned or weight.window:
        return NotImplemented
    if isinstance(input, ReadOnly) or input.is_nested or input.layout != torch.strided:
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


def _recurrence(cell: Cell, stock: Any, x: Tensor, *others: Any, **named: Any) -> Any:
    """Takes the arguments of a layer, padded or packed, or those of a cell."""
    is_step = stock in (torch.gru_cell, torch.lstm_cell)
    if not (named or internals.is_more_than_arithmetic(x, *others)):
        is_ragged = not is_step and isinstance(others[2], list | tuple)
        given: tuple[Any, ...] = others if is_ragged else (None, *others)
        sizes, hx, *rest = given
        params = [each for each in rest if each is not None] if is_step else rest[0]
        if bits := _common_bits(params, x.dtype):
            stored = [getattr(each, "packed", each) for each in params]
            call = sizes_of(sizes), (x, *([hx] if cell is GRU else hx), *stored)
            flags, shapes = None if is_step else tuple(rest[1:]), [each.shape for each in params]
            if (
                result := _quantised.recurrence.planned.attempt(cell, *call, flags, shapes, bits)
            ) is not None:
                return result
    return stock(x, *with_values(others), **with_values(named))


def _common_bits(params: Sequence[Any], dtype: torch.dtype) -> int | None:
    """Those of a layer's matrices, if all are quantised alike."""
    kinds = {
        type(each) is Quantised
        and each.is_whole()
        and not each.is_turned
        and each.dtype == dtype
        and each.form.bits
        for each in params
        if each.dim() == 2
    }
    return kinds.pop() if len(kinds) == 1 else None


def _attend(*args: Any, **kwargs: Any) -> Any:
    """With strided inputs, PyTorch would multiply by a batch of views of the weight."""
    dense = {id(each): each.contiguous() for each in args[:3]}
    with internals.without_subclass_functions():
        return F.multi_head_attention_forward(
            *[dense[id(each)] for each in args[:3]], *args[3:], **kwargs
        )


@of_weight
def _embedding(weight: Quantised, indices: Tensor, *_: Any) -> Any:
    if weight.is_turned or weight.first or weight.window:
        return NotImplemented
    return _quantised.values(weight.packed, indices, weight.stop, *weight.form[1:], weight.dtype)


def _convolution(input: Tensor, weight: Any, bias: Tensor | None, *options: Any) -> Any:
    *steps, is_transposed, _, groups = options
    is_own = type(weight) is Quantised and weight.window and not is_transposed and groups == 1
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
