"""The one tolerance policy."""

import math

import torch
from torch import Tensor

LIMITS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}

# This limits the error of one element of a product, over the sum of its terms' magnitudes. The sums
# are float32 in every dtype, so it is the same for all, beyond rounding the result once.
ELEMENT_LIMIT = LIMITS[torch.float32]

# These apply at "high" precision. The first is the error of TF32 operands on ordinary values.
TF32_ERROR = 2.9e-4
ROUNDED_ROW_LIMIT = 4 * TF32_ERROR

# What rounding its input to 8 bits may add to a quantised layer's error. It is usually 0.7%.
INT8_INPUT_ERROR = 2e-2
# What quantising may change in a matrix of normal values. It is usually 0.65% and 7.6%.
WEIGHT_ERROR = {"int8": 0.0085, "int4": 0.09}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the RMS error over the RMS of `expected`.

    That is infinite if shapes, NaNs or infinities disagree.
    """
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    finite = expected.isfinite()
    if not torch.allclose(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    error, size = (float(values[finite].norm()) for values in (actual - expected, expected))
    if error == 0:
        return 0.0
    return error / size if size and math.isfinite(error) else math.inf


def worst_element_error(actual: Tensor, expected: Tensor, terms: Tensor) -> float:
    """Returns the largest error over `terms`, beyond that of rounding to the dtype of `actual`.

    `terms` has the sum of the magnitudes of each element's terms. Where it is 0, so must the
    element be.
    """
    limits = torch.finfo(actual.dtype)
    rounding = expected.abs().clamp(min=limits.smallest_normal) * limits.eps / 2
    errors = (actual.double() - expected).abs() - rounding
    errors = errors.where(actual != expected.to(actual.dtype), 0).nan_to_num(math.inf, math.inf)
    return float(torch.where(errors <= 0, 0, errors / terms).max())


def worst_row_error(product: Tensor, left: Tensor, right: Tensor) -> float:
    """Returns the largest error of a row over the size of its terms, with which rounding scales."""
    left, right = left.double(), right.double()
    errors = (product - left @ right).norm(dim=1).nan_to_num(math.inf)
    sizes = (left.square() @ right.square().sum(1)).sqrt()
    return float(torch.where(errors == 0, 0, errors / sizes).max())
