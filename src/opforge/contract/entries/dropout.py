"""Dropout."""

import torch
from torch import Tensor

from ...ops import _dropout
from ..trials import Trial
from .table import WIDTHS, entry


@entry((70_001,), (3, 5, 7), *((width,) for width in WIDTHS), (), (0, 4))
def dropout(trial: Trial, *shape: int) -> None:
    kept = torch.empty(shape, device=trial.device)

    def run(x: Tensor) -> Tensor:
        out = _dropout.dropout(x, 0.25)
        kept.copy_(out.detach() != 0)
        return out

    trial.both_ways(run, lambda x: x * kept / 0.75, trial.tensor(*shape))
