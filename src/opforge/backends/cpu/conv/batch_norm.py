"""Batch norm, whose forward and backward passes are both made of the two in `channels.py`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....jit import (
    FLOAT32,
    FLOAT64,
    Float,
    Int,
    Pointer,
    Team,
    fma,
    kernel,
    maximum,
    sqrt,
    vectors,
    zeros,
)
from ....runtime.recording import empty
from ..copies import all_contiguous, converted
from .channels import ChannelAxes, channel_sums, mapped, totals_over_parts

__all__ = ["batch_norm_affine", "batch_norm_backward", "batch_norm_forward"]


@kernel
def _statistics_kernel(
    team: Team,
    sums: Pointer,
    centres: Pointer,
    running_mean: Pointer | None,
    running_variance: Pointer | None,
    means: Pointer,
    variances: Pointer,
    axes: ChannelAxes,
    parts: Int,
    momentum: Float,
) -> None:
    """Turns the sums into each channel's mean and variance, and updates the running ones."""
    for at in vectors(0, axes.channels):
        totals = totals_over_parts(sums, parts, axes.channels, at)
        offset, mean_square = (total / axes.per_channel for total in totals)
        variance = maximum(mean_square - offset * offset, 0.0)
        means[at] = mean = (centres[at].to(FLOAT64) + offset).to(FLOAT32)
        variances[at] = variance.to(FLOAT32)
        unbiased = (variance * axes.per_channel / (axes.per_channel - 1.0)).to(FLOAT32)
        for running, new in (running_mean, mean), (running_variance, unbiased):
            if running:
                running[at] = fma(new, momentum, running[at] * (1.0 - momentum))


@kernel
def _affine_kernel(
    team: Team,
    mean: Pointer | None,
    variance: Pointer,
    gain: Pointer | None,
    shift: Pointer | None,
    bias: Pointer | None,
    affine: Pointer,
    inverse_deviation: Pointer | None,
    channels: Int,
    eps: Float,
) -> None:
    """Computes `affine` as ([scale, shift], channels). Without a mean, it is for centred values."""
    for at in vectors(0, channels):
        inverse = 1.0 / sqrt(variance[at] + eps)
        if inverse_deviation:
            inverse_deviation[at] = inverse
        affine[at] = scale = inverse * gain[at] if gain else inverse
        offset = shift[at] if shift else zeros(at.lanes)
        if mean:
            offset = fma(bias[at] - mean[at] if bias else -mean[at], scale, offset)
        (affine + channels)[at] = offset


@kernel
def _gradient_factors_kernel(
    team: Team,
    sums: Pointer,
    inverse_deviation: Pointer,
    gain: Pointer | None,
    factors: Pointer,
    grad_gain: Pointer | None,
    grad_shift: Pointer | None,
    axes: ChannelAxes,
    parts: Int,
) -> None:
    """Computes the gradients of the gain and the shift, and the factors for `mapped`.

    The input's gradient is (grad - mean(grad) - d * mean(grad * d) / variance) * scale.
    """
    for at in vectors(0, axes.channels):
        total, product = totals_over_parts(sums, parts, axes.channels, at)
        inverse = inverse_deviation[at].to(FLOAT64)
        scale = inverse * gain[at].to(FLOAT64) if gain else inverse
        slope = -product * inverse * inverse / axes.per_channel
        offset = -total / axes.per_channel
        for index, factor in enumerate((slope * scale, offset * scale, scale)):
            (factors + index * axes.channels)[at] = factor.to(FLOAT32)
        for out, value in (grad_gain, product * inverse), (grad_shift, total):
            if out:
                out[at] = value.to(FLOAT32)


def batch_norm_affine(
    mean: Tensor,
    variance: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """Returns the scale and the shift of each channel that add `bias` and then normalise."""
    channels = len(mean)
    affine = empty((2, channels), torch.float32)
    given = all_contiguous((mean, variance, gain, shift, bias))
    own_mean, own_variance, gain, shift, bias = given
    _affine_kernel(1, own_mean, own_variance, gain, shift, bias, affine, None, channels, eps)
    return affine


def batch_norm_forward(
    x: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    running: Sequence[Any],
    momentum: float | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result, and the batch's mean and inverse deviation.

    Without a momentum it uses the `running` mean and variance, and the last two are empty.
    """
    channels = x.shape[1]
    axes = ChannelAxes.of(x)
    running_mean, running_variance = running
    affine = empty((2, channels), torch.float32)
    saved_shape = (0 if momentum is None else channels,)
    saved_mean = empty(saved_shape, torch.float32)
    saved_inverse = empty(saved_shape, torch.float32)
    if momentum is None:
        mean, variance, inverse = running_mean, running_variance, None
    else:
        # Any value of a channel is close enough to its mean, for sums in float64.
        centres = converted(x.as_strided((channels,), x.stride()[1:2]), torch.float32)
        mean, inverse = saved_mean, saved_inverse
        variance = empty((channels,), torch.float32)
        sums = channel_sums(x, None, centres, axes)
        parts = sums.shape[1]
        _statistics_kernel(
            1, sums, centres, running_mean, running_variance, mean, variance, axes, parts, momentum
        )
    _affine_kernel(1, None, variance, gain, shift, None, affine, inverse, channels, eps)
    return mapped(x, None, mean, affine, axes), saved_mean, saved_inverse


def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    gain: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of x, the gain and the shift, or None for those that are not needed."""
    strides = zip(x.shape, grad.stride(), x.stride(), strict=True)
    if any(size > 1 and grad_stride != x_stride for size, grad_stride, x_stride in strides):
        grad = converted(grad, grad.dtype, x.stride())
    axes = ChannelAxes.of(x)
    sums = channel_sums(x, grad, mean, axes)
    factors = empty((3, len(mean)), torch.float32)
    needs_x, needs_gain, needs_shift = needs
    grad_gain = empty(mean.shape, mean.dtype) if needs_gain else None
    grad_shift = empty(mean.shape, mean.dtype) if needs_shift else None
    _gradient_factors_kernel(
        1, sums, inverse_deviation, gain, factors, grad_gain, grad_shift, axes, sums.shape[1]
    )
    grad_x = mapped(x, grad, mean, factors, axes) if needs_x else None
    return grad_x, grad_gain, grad_shift
