"""Dropout."""

import torch
from torch import Tensor

from ... import ops
from ...ops.pointwise import _dropout
from ...spec import philox
from ..trials import Trial
from .table import WIDTHS, Shape, entry


@entry((70_001,), (3, 5, 7), *((width,) for width in WIDTHS), (), (0, 4))
def dropout(trial: Trial, *shape: int) -> None:
    kept = torch.empty(shape, device=trial.device)

    def run(x: Tensor) -> Tensor:
        out = _dropout.seeded_dropout(x, philox.new_seed(x.device), 0.25)[0]
        kept.copy_(out.detach() != 0)
        return out

    trial.both_ways(run, lambda x: x * kept / 0.75, trial.tensor(*shape))


# (shape, whether the mask is made beforehand)
@entry(
    *(((70_001,), False), ((3, 5, 7), True), ((128,), True), ((157,), False)),
    *(((), True), ((0, 4), False)),
    covers=["npu_dropout_do_mask", "_npu_dropout_gen_mask"],
)
def _npu_dropout(trial: Trial, shape: Shape, is_given: bool) -> None:
    x = trial.tensor(*shape)
    mask = ops._npu_dropout_gen_mask(x, shape, 0.25, 5, 7)

    def run(x: Tensor) -> Tensor:
        y, used = ops.npu_dropout_do_mask(x, mask, 0.25) if is_given else ops._npu_dropout(x, 0.25)
        if not is_given:
            mask.copy_(used)
        return y

    def formula(x: Tensor) -> Tensor:
        indices = torch.arange(x.numel(), device=x.device).view(shape)
        return x * (mask[indices // 8] >> indices % 8 & 1) / 0.75

    trial.both_ways(run, formula, x)
