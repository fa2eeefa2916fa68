"""The one tolerance policy."""

import math

import torch
from torch import Tensor

LIMITS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """RMS error over the RMS of `expected`. Infinite if shapes, NaNs or infinities disagree."""
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    finite = expected.isfinite()
    if not torch.allclose(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    error, size = (float(each[finite].norm()) for each in (actual - expected, expected))
    if error == 0:
        return 0.0
    return error / size if size and math.isfinite(error) else math.inf
