"""Recurrent layers. Off the CPU, PyTorch takes them apart into cells that only CUDA has."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...dispatch.checks import ArgumentError
from ...dispatch.planning import Declined
from ...ops.rnn._arguments import FORMS, Form, aten_name, parse
from ...ops.rnn._rnn import run
from ...runtime.internals import decomposition, is_transformed
from ...spec.recurrent import GRU, LSTM, Cell
from ..bindings import _internals


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


# The cells sit above autograd, so they need neither a backward nor a workspace for one.


def _lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cx: Tensor, b_ih: Any = None, b_hh: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, b_ih) + _biased(from_hidden, b_hh)
    input_gate, forget, new, output_gate = gates.chunk(4, 1)
    cy = forget.sigmoid() * cx + input_gate.sigmoid() * new.tanh()
    return output_gate.sigmoid() * cy.tanh(), cy, cx.new_empty(0)


def _gru_cell(
    from_input: Tensor, from_hidden: Tensor, hx: Tensor, b_ih: Any = None, b_hh: Any = None
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(from_input, b_ih).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(from_hidden, b_hh).chunk(3, 1)
    reset = (input_reset + hidden_reset).sigmoid()
    update = (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + update * (hx - new), hx.new_empty(0)


def _kernel_for(cell: Cell, form: Form) -> Callable[..., Any]:
    stock = decomposition(aten_name(cell, form).removeprefix("aten::"))

    def kernel(*args: Any) -> Any:
        # Below torch.func, ours could not take part in it. For arguments that ours refuse, PyTorch
        # either has its own words, or mixes the dtypes under autocast.
        if not is_transformed():
            with suppress(ArgumentError, Declined):
                return run(*parse(cell, form, *args))
        return stock(*args)

    return kernel


def register(library: torch.library.Library) -> None:
    kernels = {
        aten_name(cell, form): _kernel_for(cell, form) for cell in (GRU, LSTM) for form in FORMS
    }
    kernels |= {"aten::_thnn_fused_lstm_cell": _lstm_cell, "aten::_thnn_fused_gru_cell": _gru_cell}
    for name, kernel in kernels.items():
        _internals.implement(library, name, kernel, "AutogradPrivateUse1", "PrivateUse1")
