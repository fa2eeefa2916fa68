"""Layers with quantised weights, beside the values that the reference finds in their bytes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.reference.quantised import quantised_rows
from ...nn._quantised import Quantised
from ...spec.quantised import WEIGHT_FORMATS
from ...spec.recurrent import CELLS
from .. import oracle
from ..tolerance import INT8_INPUT_ERROR, WEIGHT_ERROR
from ..trials import Trial
from .recurrent import layer_params, running_rows
from .table import Shape, entry


def exact_values(weight: Tensor) -> Tensor:
    if isinstance(weight, Quantised):
        return quantised_rows(weight.packed, weight.form, None, torch.float64)
    return weight.double()


@entry(
    *(
        (weights, *shape)
        for shape in ((150, 300), (33, 64), (70, 1100))
        for weights in WEIGHT_FORMATS
    ),
    triton=None,
)
def quantising(trial: Trial, weights: str, rows: int, depth: int) -> None:
    trial.allowance = WEIGHT_ERROR[weights]
    values = trial.layout(trial.tensor(rows * depth).reshape(rows, depth))
    weight = Quantised.of(values, WEIGHT_FORMATS[weights], False)
    trial.compare("values", exact_values(weight), values.double(), torch.float64)


# (weights, leading shape, K, N, the first row of the weight that is used)
@entry(
    *((weights, (3, 43), 300, 101, 0) for weights in WEIGHT_FORMATS),
    *(
        (weights, (rows,), 192, 80, 16)
        for weights in WEIGHT_FORMATS
        for rows in (1, 2, 3, 5, 8, 9, 17)
    ),
    *(("int8", (7,), depth, 33, 3) for depth in (5, 63, 64, 65, 128, 129)),
    ("int8", (400,), 70, 520, 0),
    ("int4", (), 2100, 700, 0),
    ("int8", (0,), 40, 20, 0),
    triton=None,
)
def quantised_linear(trial: Trial, weights: str, leading: Shape, *sizes: int) -> None:
    depth, columns, first = sizes
    trial.allowance = INT8_INPUT_ERROR
    # In no layout do its rows repeat, or the error would be that of a single sum.
    values = trial.tensor(columns * depth, scale=depth**-0.5).reshape(columns, depth)
    weight = Quantised.of(values, WEIGHT_FORMATS[weights], False)
    x = trial.tensor(*leading, depth)
    bias = trial.tensor(columns - first)
    part = weight[first:]
    exact = exact_values(weight)[first:]
    trial.both_ways(
        lambda x, b: F.linear(x, part, b), lambda x, b: oracle.linear(x, exact, b), x, bias
    )
    trial.compare("no bias", F.linear(x, part), oracle.linear(x.double(), exact))


@entry(
    *((weights, depth) for weights in WEIGHT_FORMATS for depth in (200, 3, 64, 129)), triton=None
)
def quantised_embedding(trial: Trial, weights: str, depth: int) -> None:
    weight = Quantised.of(trial.tensor(37, depth), WEIGHT_FORMATS[weights], False)
    indices = (torch.arange(150, device=trial.device) * 7 % 37).view(50, 3).T
    trial.compare("lookup", F.embedding(indices, weight), exact_values(weight)[indices])
    trial.compare("values", weight.clone(), exact_values(weight))


# (cell, weights, T, B, I, H, layers, directions)
@entry(
    ("gru", "int8", 5, 3, 40, 70, 2, 2),
    ("lstm", "int4", 4, 11, 130, 64, 1, 1),
    ("gru", "int4", 1, 1, 7, 300, 1, 1),
    ("lstm", "int8", 30, 2, 64, 203, 1, 2),
    triton=None,
)
def quantised_recurrence(trial: Trial, name: str, weights: str, *sizes: int) -> None:
    steps, batch, inputs, hidden, layers, directions = sizes
    cell = CELLS[name]
    params = [
        Quantised.of(param, WEIGHT_FORMATS[weights], False) if param.dim() == 2 else param
        for size in [inputs] * directions + [directions * hidden] * directions * (layers - 1)
        for param in layer_params(trial, cell, size, hidden, trial.dtype)
    ]
    states = [trial.tensor(layers * directions, batch, hidden) for _ in cell.states]
    flags = True, layers, 0.0, False, directions == 2, False
    trial.allowance = INT8_INPUT_ERROR
    running = running_rows(steps, batch, None, trial.device)
    exact = list(map(exact_values, params))
    trial.inference(
        lambda x, *hx: getattr(torch, name)(x, hx if len(hx) > 1 else hx[0], params, *flags),
        lambda x, *hx: oracle.rnn(name, x, hx, exact, layers, running),
        trial.tensor(steps, batch, inputs),
        *states,
    )
