"""PyTorch's own calls, as `accelerate()` routes them. In float64 each is its own oracle.

An entry's first case is small, and its last is large enough for the `operators` to be ours.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.recurrent import GRU, LSTM, Cell
from ..trials import ContractEntry, Trial
from .recurrent import layer_params
from .table import Shape


def _plain(function: Callable[..., Any], trial: Trial, *shapes: Shape) -> None:
    inputs = [trial.tensor(*shape) for shape in shapes]
    trial.both_ways(function, function, *inputs)
    trial.inference(function, function, *inputs)


def _recurrent(cell: Cell, trial: Trial, *leading: int) -> None:
    """Tests a layer for (T, B), or a cell for (B,).

    It runs twice on the same parameters, since repeated calls are known by their identity.
    """
    is_layer = len(leading) == 2
    count = len(cell.states)

    def function(x: Tensor, *others: Tensor) -> Any:
        hx = others[:count] if count > 1 else others[0]
        params = others[count:]
        if is_layer:
            return getattr(torch, cell.name)(x, hx, params, True, 1, 0.0, True, False, False)
        return getattr(torch, f"{cell.name}_cell")(x, hx, *params)

    states = [trial.tensor(*[1] * is_layer, leading[-1], 150) for _ in cell.states]
    params = layer_params(trial, cell, 140, 150, trial.dtype)
    inputs = [tensor.requires_grad_() for tensor in (trial.tensor(*leading, 140), *states, *params)]
    for _ in range(2):
        trial.both_ways(function, function, *inputs)
        trial.inference(function, function, *inputs)
        for tensor in inputs:
            tensor.data.neg_()


def _cross_entropy(x: Tensor) -> Tensor:
    return F.cross_entropy(x, torch.arange(len(x)) * 7 % x.shape[1], reduction="none")


def _embedding(table: Tensor) -> Tensor:
    return F.embedding(torch.arange(300).view(3, 100) ** 2 % len(table), table, padding_idx=4)


def _entry(
    function: Callable[..., Any], operators: str, *cases: tuple[Shape, ...]
) -> ContractEntry:
    return ContractEntry(partial(_plain, function), cases, None, operators.split())


_ROWS = ((3, 50),), ((320, 501),)
_LAYERS, _CELLS = ((1, 1), (5, 9)), ((1,), (200,))

STOCK_ENTRIES = {
    "linear": _entry(
        F.linear, "addmm mm", ((3, 5), (7, 5), (7,)), ((330, 330), (350, 330), (350,))
    ),
    "bmm": _entry(torch.bmm, "bmm", ((2, 3, 5), (2, 5, 7)), ((3, 230, 240), (3, 240, 250))),
    "softmax": _entry(lambda x: x.softmax(-1), "_softmax", *_ROWS),
    "log_softmax": _entry(
        lambda x: x.log_softmax(-1), "_log_softmax _log_softmax_backward_data", *_ROWS
    ),
    "gelu": _entry(F.gelu, "gelu gelu_backward", *_ROWS),
    "silu": _entry(F.silu, "silu silu_backward", *_ROWS),
    "tanh": _entry(torch.tanh, "tanh", *_ROWS),
    "layer_norm": _entry(
        lambda x, *affine: F.layer_norm(x, x.shape[1:], *affine),
        "native_layer_norm native_layer_norm_backward",
        ((3, 50), (50,), (50,)),
        ((530, 501), (501,), (501,)),
    ),
    "rms_norm": _entry(
        lambda x, weight: F.rms_norm(x, x.shape[1:], weight, 1e-3),
        "npu_rms_norm",
        ((3, 50), (50,)),
        ((70, 501), (501,)),
    ),
    "cross_entropy": _entry(_cross_entropy, "npu_cross_entropy_loss", ((3, 50),), ((270, 2001),)),
    "convolution": _entry(
        partial(F.conv2d, padding=1),
        "convolution convolution_backward",
        ((1, 1, 4, 4), (2, 1, 3, 3), (2,)),
        ((2, 48, 30, 30), (50, 48, 3, 3), (50,)),
    ),
    "embedding": _entry(_embedding, "embedding_dense_backward", ((9, 5),), ((9000, 501),)),
    "scaled_dot_product_attention": _entry(
        partial(F.scaled_dot_product_attention, is_causal=True),
        "scaled_dot_product_attention scaled_dot_product_attention_backward",
        ((1, 2, 3, 8),) * 3,
        ((2, 4, 300, 32),) * 3,
    ),
    **{
        cell.name + suffix: ContractEntry(partial(_recurrent, cell), cases, None, [cell.name])
        for cell in (GRU, LSTM)
        for suffix, cases in (("", _LAYERS), ("_cell", _CELLS))
    },
}
