"""Sixteen-bit values are widened on the way in, and rounded once on the way out."""

import torch
from torch import Tensor

from ...runtime import internals


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor of its own."""
    return tensor.to(dtype).clone(memory_format=torch.contiguous_format)


def product(left: Tensor, right: Tensor) -> Tensor:
    """In float32 or better, whatever autocast would like."""
    with internals.without_autocast():
        return widened(left) @ widened(right)
