"""Rotary embeddings."""

import torch
from torch import Tensor

from ... import ops
from ..trials import Trial
from .table import Shape, entry


def _rotated(x: Tensor, mode: str) -> Tensor:
    if mode == "half":
        first, second = x.tensor_split(2, -1)
        return torch.cat([-second, first], -1)
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


# (self, r1, r2, mode)
@entry(
    ((2, 3, 150, 86), (150, 86), (1, 1, 150, 86), "half"),  # threads, and several tiles
    ((2, 5, 3, 46), (2, 5, 1, 46), (5, 1, 46), "interleave"),
    ((3, 100, 4), (4,), (), "half"),  # several blocks of sums
    ((2, 2, 3, 2, 2, 2), (2, 1, 3, 1, 2, 2), (2, 1, 1, 1, 2, 1), "interleave"),  # too many axes
    ((6,), (6,), (6,), "half"),
    ((0, 3, 4), (3, 4), (4,), "half"),
    ((2, 3, 5), (3, 5), (5,), "matrix"),
    triton=None,
)
def npu_rotary_mul(trial: Trial, shape: Shape, r1: Shape, r2: Shape, mode: str) -> None:
    rotate = trial.tensor(shape[-1], shape[-1]) if mode == "matrix" else None
    options = {"rotary_mode": mode} if rotate is None else {"rotate": rotate}

    def formula(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return x * cos + (_rotated(x, mode) if rotate is None else x @ rotate.double()) * sin

    inputs = (trial.tensor(*sizes) for sizes in (shape, r1, r2))
    trial.both_ways(lambda *tensors: ops.npu_rotary_mul(*tensors, **options), formula, *inputs)
