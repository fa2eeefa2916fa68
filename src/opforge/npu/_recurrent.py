"""Recurrent layers. Off the CPU, PyTorch takes them apart into cells that only CUDA has."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..dispatch.checks import ArgumentError
from ..ops.rnn._rnn import run
from ..runtime.internals import decomposition, is_transformed
from ..spec.recurrent import GRU, LSTM, Cell
from . import _internals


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
    ours, theirs = _biased(from_input, b_ih).chunk(3, 1), _biased(from_hidden, b_hh).chunk(3, 1)
    reset, update = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    new = (ours[2] + reset * theirs[2]).tanh()
    return new + update * (hx - new), hx.new_empty(0)


def _one_step(cell: Cell, *tensors: Tensor | None) -> Any:
    return run(cell, None, [each for each in tensors if each is not None], None)


def _pair(hx: Sequence[Tensor]) -> Sequence[Tensor]:
    if len(hx) != 2:
        raise ArgumentError(f"hx must have two states, but got {len(hx)}")
    return hx


def _lstm_padded(x: Tensor, hx: Sequence[Tensor], params: Sequence[Tensor], *flags: Any) -> Any:
    return run(LSTM, None, (x, *_pair(hx), *params), flags)


def _lstm_packed(
    x: Tensor, sizes: Tensor, hx: Sequence[Tensor], params: Sequence[Tensor], *flags: Any
) -> Any:
    return run(LSTM, sizes, (x, *_pair(hx), *params), flags)


def _ours_or_stock(name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    stock = decomposition(name.removeprefix("aten::"))

    def kernel(*args: Any) -> Any:
        # Below torch.func, ours could not take part in it. For arguments that ours refuse, PyTorch
        # either has its own words, or mixes the dtypes under autocast.
        if not is_transformed():
            with suppress(ArgumentError):
                return ours(*args)
        return stock(*args)

    return kernel


def register(library: torch.library.Library) -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "aten::gru.input": torch.ops.opforge.gru.input,
        "aten::gru.data": torch.ops.opforge.gru.data,
        "aten::gru_cell": partial(_one_step, GRU),
        "aten::lstm.input": _lstm_padded,
        "aten::lstm.data": _lstm_packed,
        "aten::lstm_cell": lambda x, hx, *params: _one_step(LSTM, x, *_pair(hx), *params),
    }
    kernels = {name: _ours_or_stock(name, ours) for name, ours in kernels.items()}
    kernels |= {"aten::_thnn_fused_lstm_cell": _lstm_cell, "aten::_thnn_fused_gru_cell": _gru_cell}
    for name, kernel in kernels.items():
        _internals.implement(library, name, kernel, "AutogradPrivateUse1", "PrivateUse1")
