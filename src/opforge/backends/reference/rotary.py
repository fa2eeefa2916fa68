"""Rotary embeddings. The last axis holds pairs (a, b): in its two halves, or side by side."""

import torch
from torch import Tensor

from .precision import rounded, widened


def _turned(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair becomes (-b, a)."""
    half = x.shape[-1] // 2
    pairs, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    a, b = x.reshape(*x.shape[:-1], *pairs).unbind(axis)
    return torch.stack([-b, a], axis).reshape(x.shape)


def rotary_product(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool
) -> Tensor:
    """x cos + turned(x) sin, or the transpose of that map, which takes gradients back."""
    wide = widened(x)
    crossed = -_turned(wide * sin, interleaved) if transposed else _turned(wide, interleaved) * sin
    return rounded(wide * cos + crossed, x.dtype)


def rotary_table_backward(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `cos` and `sin`, of which only the shapes and dtypes count."""
    grad, x = widened(grad), widened(x)
    return (
        rounded((grad * x).sum_to_size(cos.shape), cos.dtype),
        rounded((grad * _turned(x, interleaved)).sum_to_size(sin.shape), sin.dtype),
    )
