"""Cross-entropy."""

import torch
from torch import Tensor

from ... import ops
from .. import oracle
from ..trials import Large, Trial
from .table import entry

_IGNORED = -100

# (rows, classes, reduction, label smoothing; with any, the classes have weights too)
_LOSSES = (
    Large((300, 77, "mean", 0.0)),
    (7, 19, "none", 0.2),
    (0, 5, "sum", 0.0),
    (5, 531, "mean", 0.2),
    Large((3, 8300, "sum", 0.0)),
    (4, 1, "none", 0.0),
)


@entry(*_LOSSES)
def npu_cross_entropy_loss(
    trial: Trial, rows: int, classes: int, reduction: str, smoothing: float
) -> None:
    x = trial.tensor(rows, classes, scale=2)
    weight = trial.layout(trial.tensor(classes).abs() + 0.5) if smoothing else None
    target = (torch.arange(rows, device=trial.device) * 7 - 1) % classes
    target[1::3] = _IGNORED

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        return ops.npu_cross_entropy_loss(x, target, weight, reduction, _IGNORED, smoothing)[:2]

    def formula(x: Tensor) -> tuple[Tensor, Tensor]:
        log_prob = oracle.log_softmax(x, 1)
        w = 1 if weight is None else weight.double()
        one_hot = (torch.arange(classes, device=trial.device) == target[:, None]).double()
        labels = (1 - smoothing) * one_hot + smoothing / classes * one_hot.sum(1, keepdim=True)
        loss = -(w * labels * log_prob).sum(1)
        if reduction != "none":
            loss = loss.sum(0, keepdim=True) / ((w * one_hot).sum() if reduction == "mean" else 1)
        return loss, log_prob

    trial.both_ways(run, formula, x)
