"""What the entries of GRUs and LSTMs are made from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...spec.recurrent import Cell
from .. import oracle
from ..trials import Trial
from .table import Shape


def layer_params(
    trial: Trial, cell: Cell, inputs: int, hidden: int, bias_dtype: torch.dtype | None
) -> list[Tensor]:
    rows = cell.gates * hidden
    matrices = [trial.tensor(rows, size, scale=max(size, 1) ** -0.5) for size in (inputs, hidden)]
    return matrices + [trial.tensor(rows, dtype=bias_dtype) for _ in range(2) if bias_dtype]


def running_rows(steps: int, batch: int, lengths: Shape | None, device: str) -> Tensor:
    ends = torch.tensor([steps] * batch if lengths is None else lengths, device=device)
    return (torch.arange(steps, device=device)[:, None] < ends)[..., None]


def compare_stack(trial: Trial, cell: Cell, layers_of: Callable[..., Any], *case: Any) -> None:
    """Compares a stack of recurrent layers with the oracle, in training and in inference.

    `layers_of` takes the batch sizes, (input, states, parameters), and aten's flags. A case is (T,
    B, I, H, layers, some of the words "bias", "both", "first" and "packed").
    """
    steps, batch, inputs, hidden, layers, words = case
    both, first, biased, is_packed = (word in words for word in ("both", "first", "bias", "packed"))
    directions = 2 if both else 1
    count = len(cell.states)
    params = [
        param
        for size in [inputs] * directions + [directions * hidden] * directions * (layers - 1)
        for param in layer_params(trial, cell, size, hidden, trial.dtype if biased else None)
    ]
    states = [trial.tensor(layers * directions, batch, hidden) for _ in cell.states]
    lengths = tuple(steps - row * steps // batch for row in range(batch)) if is_packed else None
    running = running_rows(steps, batch, lengths, trial.device)
    flags = biased, layers, 0.0, True, both
    tokens = running[..., 0]

    def run(*tensors: Tensor) -> Any:
        if lengths:
            return layers_of(tokens.sum(1).cpu(), tensors, flags)
        return layers_of(None, tensors, (*flags, first))

    def formula(x: Tensor, *others: Tensor) -> Any:
        if lengths:
            x = x.new_zeros(steps, batch, inputs).index_put((tokens,), x)
        x = x.transpose(0, 1) if first else x
        y, *finals = oracle.rnn(cell.name, x, others[:count], others[count:], layers, running)
        return y[tokens] if lengths else y.transpose(0, 1) if first else y, *finals

    leading = (sum(lengths),) if lengths else (batch, steps) if first else (steps, batch)
    tensors = trial.tensor(*leading, inputs), *states, *params
    trial.both_ways(run, formula, *tensors, differentiable=1 + count)
    trial.inference(run, formula, *tensors)
