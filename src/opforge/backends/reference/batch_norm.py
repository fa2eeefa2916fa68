"""Batch norm of (images, channels, ...)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .precision import converted, widened

__all__ = ["batch_norm_affine", "batch_norm_backward", "batch_norm_forward"]


def batch_norm_affine(
    mean: Tensor,
    variance: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """Returns (2, channels): the scale and shift that normalise x + bias with known statistics."""
    scale = (widened(variance) + eps).rsqrt() * (1 if gain is None else gain)
    offset = (0 if bias is None else bias) - widened(mean)
    return torch.stack((scale, offset * scale + (0 if shift is None else shift)))


def _by_channel(x: Tensor) -> Tensor:
    """Returns a row for each pixel, with a column for each channel."""
    return widened(x).movedim(1, -1).reshape(-1, x.shape[1])


def _like(x: Tensor, rows: Tensor) -> Tensor:
    """Undoes `_by_channel`, giving the rows the shape, dtype and strides of x."""
    return converted(rows.view(x.movedim(1, -1).shape).movedim(-1, 1), x.dtype, x.stride())


def batch_norm_forward(
    x: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    running: Sequence[Any],
    momentum: float | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises x, which is contiguous or channels-last. The other tensors are contiguous.

    With a `momentum`, it uses the batch's own statistics, moves the `running` mean and variance
    towards them, and also returns the mean and the inverse deviation. Without, those are empty.
    """
    rows = _by_channel(x)
    mean, variance = running
    if momentum is not None:
        variance, mean = torch.var_mean(rows, 0, correction=0)
        for old, new in zip(running, (mean, variance * len(rows) / (len(rows) - 1)), strict=True):
            if old is not None:
                old.lerp_(new.to(old.dtype), momentum)
    scale, offset = batch_norm_affine(torch.zeros_like(mean), variance, gain, shift, None, eps)
    saved = (mean, (variance + eps).rsqrt()) if momentum is not None else rows.new_empty(2, 0)
    return _like(x, (rows - mean) * scale + offset), saved[0].clone(), saved[1].clone()


def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    gain: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of x, the gain and the shift, where the statistics were the batch's."""
    rows = _by_channel(grad)
    normal = (_by_channel(x) - mean) * inverse_deviation
    centred = rows - rows.mean(0) - normal * (rows * normal).mean(0)
    grad_x = _like(x, centred * inverse_deviation * (1 if gain is None else gain))
    grads = grad_x, (rows * normal).sum(0), rows.sum(0)
    return tuple(result if needed else None for result, needed in zip(grads, needs, strict=True))
