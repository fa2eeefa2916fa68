"""Operators that are made of others. Those that run no kernel of ours ride with one that does."""

import torch

from ... import ops
from ..trials import Trial
from .table import Shape, entry


def _transpositions(trial: Trial) -> None:
    x = trial.tensor(2, 3, 4)
    first = ops.npu_confusion_transpose(x, [2, 0, 1], [8, 3], True)
    trial.compare("transposed first", first, x.double().permute(2, 0, 1).reshape(8, 3))
    last = ops.npu_confusion_transpose(x, [1, 0], [8, 3], False)
    trial.compare("transposed last", last, x.double().reshape(8, 3).T)


def _adam_step(trial: Trial) -> None:
    """Checks the third step of AdamW, with betas of 0.5 and 0.75."""
    grad = trial.tensor(37)
    state = trial.tensor(37), trial.tensor(37), trial.tensor(37).abs_()
    var, m, v = (tensor.double().clone() for tensor in state)
    m, v = 0.5 * m + 0.5 * grad.double(), 0.75 * v + 0.25 * grad.double() ** 2
    var = var * (1 - 0.5 * 0.25) - 0.5 * m / (1 - 0.5**3) / ((v / (1 - 0.75**3)).sqrt() + 0.1)
    numbers = 0.5**2, 0.75**2, 0.5, 0.25, 0.5, 0.75, 0.1
    ops.npu_apply_adam_w(*numbers, grad, None, False, False, out=state)
    for name, found, expected in zip(("var", "m", "v"), state, (var, m, v), strict=True):
        trial.compare(name, found, expected)


@entry(
    ((2, 1, 9, 11), (3, 11, 26)),
    ((2, 5, 7), (1, 7, 4)),
    ((7,), (2, 7, 3)),
    ((2, 3, 7), (7,)),
    ((0, 3, 4), (0, 4, 5)),
    ((2, 3, 0), (2, 0, 5)),
    covers=["npu_confusion_transpose", "npu_apply_adam_w"],
)
def npu_bmmV2(trial: Trial, left: Shape, right: Shape) -> None:
    operands = trial.tensor(*left), trial.tensor(*right)
    trial.both_ways(lambda *pair: ops.npu_bmmV2(*pair, []), torch.matmul, *operands)
    _transpositions(trial)
    _adam_step(trial)
