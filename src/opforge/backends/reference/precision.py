"""Sixteen-bit values are widened on the way in, and rounded once on the way out."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime import internals

__all__ = ["converted", "zeros_like"]


def zeros_like(x: Tensor) -> Tensor:
    return torch.zeros_like(x)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a contiguous copy in this dtype."""
    return tensor.to(dtype).clone(memory_format=torch.contiguous_format)


def converted(x: Tensor, dtype: torch.dtype, strides: Sequence[int] = ()) -> Tensor:
    """Returns a copy in a layout without gaps, by default contiguous."""
    if not strides:
        return rounded(x, dtype)
    return x.new_empty_strided(x.shape, strides, dtype=dtype).copy_(x)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies two matrices in float32 or better, whatever autocast would like."""
    with internals.without_autocast():
        return widened(left) @ widened(right)
