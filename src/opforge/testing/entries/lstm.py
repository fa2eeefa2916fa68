"""The LSTMs. Cases that would only vary the time loop are the GRU's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops.rnn import _rnn
from ...spec.recurrent import LSTM
from .. import oracle
from ..trials import Trial
from .recurrent import compare_stack, running_rows
from .table import entry


# A panel ends in a different gate for each of three counts of vectors, on 4, 8 and 16 lanes.
@entry(
    (4, 5, 10, 22, 2, "bias both first"),
    (4, 5, 7, 41, 1, "bias both packed"),
    *((3, 4, 3, hidden, 1, "bias") for hidden in (3, 16, 49)),
    (1, 2, 21, 37, 1, "bias"),  # weights as they lie
    (7, 2, 30, 290, 1, "bias"),  # threads share the hidden units
    (4, 0, 3, 5, 1, "bias"),
    triton=None,
)
def lstm(trial: Trial, *case: Any) -> None:
    """Tests what `aten::lstm` runs under `accelerate()` and on the npu."""
    compare_stack(trial, LSTM, partial(_rnn.run, LSTM), *case)


@entry(
    (5, 4, 11, 19, None, False),
    (5, 4, 11, 19, (2, 5, 0, 4), True),
    (3, 2, 4, 9, None, True),
    (3, 3, 4, 9, (1, 0, 2), False),
    (3, 2, 4, 5, (0, 0), False),
    (4, 0, 3, 5, None, False),
    triton=None,
)
def npu_lstm(trial: Trial, *case: Any) -> None:
    steps, batch, inputs, hidden, lengths, backwards = case
    weight = trial.tensor(inputs + hidden, 4 * hidden, scale=(inputs + hidden) ** -0.5)
    x = trial.tensor(steps, batch, inputs)
    bias = trial.tensor(4 * hidden)
    seq_mask = torch.tensor(lengths or [], dtype=torch.int32, device=trial.device)
    flags = True, 1, 0.0, False, False, False, lengths is not None, backwards

    def run(x: Tensor, weight: Tensor, bias: Tensor, *states: Tensor) -> Any:
        return ops.npu_lstm(x, weight, bias, seq_mask, *states, *flags)

    def formula(x: Tensor, weight: Tensor, bias: Tensor, h: Tensor, c: Tensor) -> Any:
        params = weight[:inputs].T, weight[inputs:].T, bias
        running = running_rows(steps, batch, lengths, trial.device)
        return oracle.rnn_steps("lstm", x, [h, c[0]], params, running, backwards)

    h, c = trial.tensor(batch, hidden), trial.tensor(1, batch, hidden)
    trial.both_ways(run, formula, x, weight, bias, h, c, differentiable=3)
