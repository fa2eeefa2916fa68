"""Rotary embeddings. The last axis holds pairs (a, b): in its two halves, or side by side."""

import torch
from torch import Tensor

from .precision import rounded, widened

__all__ = ["rotary_product", "rotary_table_terms"]


def _rotated(x: Tensor, interleaved: bool) -> Tensor:
    """Rotates each pair by a quarter turn, to (-b, a)."""
    half = x.shape[-1] // 2
    pairs, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    a, b = x.reshape(*x.shape[:-1], *pairs).unbind(axis)
    return torch.stack([-b, a], axis).reshape(x.shape)


def rotary_product(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool
) -> Tensor:
    """Returns x cos + rotated(x) sin, or the transpose of that map, which takes gradients back."""
    wide = widened(x)
    crossed = (
        -_rotated(wide * sin, interleaved) if transposed else _rotated(wide, interleaved) * sin
    )
    return rounded(wide * cos + crossed, x.dtype)


def rotary_table_terms(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Returns the terms that give the gradients of `cos` and `sin` when summed to their shapes."""
    grad, x = widened(grad), widened(x)
    return grad * x, grad * _rotated(x, interleaved)
