"""Batch norm. Either pass takes two sums for each channel, and then a linear map of each element.

A tensor is (outer, channels, inner), where channels-last makes `inner` 1. The sums are float64,
which keeps a variance exact to float32 in a single pass over memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....jit import (
    FLOAT32,
    FLOAT64,
    Float,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    blocks,
    either,
    fma,
    fold,
    kernel,
    loop,
    maximum,
    sqrt,
    target,
    vectors,
    zeros,
)
from ....runtime.recording import empty
from ..axes import own_runs
from ..copies import all_contiguous, converted
from ..tuning import ELEMENT_WORK, STEP_VECTORS, threads_for

__all__ = ["batch_norm_affine", "batch_norm_backward", "batch_norm_forward"]

# So many pixels are summed in registers. More would be more streams than the CPU prefetches.
_SUMMED_PIXELS = 8


class _ChannelAxes(NamedTuple):
    """The sizes of a dense tensor before, along and after its channels, in the order of memory."""

    outer: Int
    channels: Int
    inner: Int

    @staticmethod
    def of(x: Tensor) -> "_ChannelAxes":
        inner = x.shape[2:].numel() if x.is_contiguous() else 1
        return _ChannelAxes(x.numel() // (x.shape[1] * inner), x.shape[1], inner)

    @property
    def per_channel(self) -> Value:
        """The number of values in each channel, as a float64."""
        return (self.outer * self.inner).to(FLOAT32).to(FLOAT64)


def _zero_totals(at: Span) -> list[Variable]:
    return [Variable(zeros(at.lanes, FLOAT64)) for _ in range(2)]


@kernel
def _sums_kernel(
    team: Team,
    x: Pointer,
    grad: Pointer | None,
    centres: Pointer,
    sums: Pointer,
    axes: _ChannelAxes,
    parts: Int,
) -> None:
    """Sums u and u * d into (parts, 2, channels), where d = x - centre, and u = grad or else d."""
    outer, channels, inner = axes

    def add(totals: Sequence[Variable], start: Value, at: Span, centre: Value) -> None:
        d = at.fill((x + start)[at] - centre, 0.0).to(FLOAT64)
        u = (grad + start)[at].to(FLOAT64) if grad else d
        for total, term in zip(totals, (u, u * d), strict=True):
            total += term

    def sum_pixels(own: Pointer, share: Team) -> None:
        for first, count in blocks(*share.share(outer), _SUMMED_PIXELS):
            for at in vectors(0, channels):
                totals = _zero_totals(at)
                centre = centres[at]
                for pixel in loop(first, first + count):
                    add(totals, pixel * channels, at, centre)
                for index, total in enumerate(totals):
                    (own + index * channels)[at] += total

    def sum_planes(own: Pointer, share: Team) -> None:
        for plane, start, stop in own_runs(share, outer * channels, inner):
            totals = _zero_totals(Span(0, target().lanes))
            channel = plane % channels
            for at in vectors(start, stop):
                add(totals, plane * inner, at, centres[channel])
            for index, total in enumerate(totals):
                own[index * channels + channel] += fold(total)

    for part in loop(*team.share(parts)):
        own = sums + part * 2 * channels
        for at in vectors(0, 2 * channels):
            own[at] = zeros(at.lanes, FLOAT64)
        for is_channels_last in either(inner == 1):
            add_share = sum_pixels if is_channels_last else sum_planes
            add_share(own, Team(part, parts))


def _totals(sums: Pointer, parts: Value, channels: Value, at: Span) -> list[Variable]:
    """Returns both sums of some channels, added up over the parts."""
    totals = _zero_totals(at)
    for part in loop(0, parts):
        for index, total in enumerate(totals):
            total += (sums + (2 * part + index) * channels)[at]
    return totals


@kernel
def _statistics_kernel(
    team: Team,
    sums: Pointer,
    centres: Pointer,
    running_mean: Pointer | None,
    running_variance: Pointer | None,
    means: Pointer,
    variances: Pointer,
    axes: _ChannelAxes,
    parts: Int,
    momentum: Float,
) -> None:
    """Turns the sums into each channel's mean and variance, and updates the running ones."""
    for at in vectors(0, axes.channels):
        totals = _totals(sums, parts, axes.channels, at)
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
    axes: _ChannelAxes,
    parts: Int,
) -> None:
    """Computes the gradients of the gain and the shift, and the factors for `_map_kernel`.

    The input's gradient is (grad - mean(grad) - d * mean(grad * d) / variance) * scale.
    """
    for at in vectors(0, axes.channels):
        total, product = _totals(sums, parts, axes.channels, at)
        inverse = inverse_deviation[at].to(FLOAT64)
        scale = inverse * gain[at].to(FLOAT64) if gain else inverse
        slope = -product * inverse * inverse / axes.per_channel
        offset = -total / axes.per_channel
        for index, factor in enumerate((slope * scale, offset * scale, scale)):
            (factors + index * axes.channels)[at] = factor.to(FLOAT32)
        for out, value in (grad_gain, product * inverse), (grad_shift, total):
            if out:
                out[at] = value.to(FLOAT32)


@kernel
def _map_kernel(
    team: Team,
    x: Pointer,
    grad: Pointer | None,
    centres: Pointer,
    factors: Pointer,
    out: Pointer,
    axes: _ChannelAxes,
) -> None:
    """Computes out = (x - centre) * factors[0] + factors[1] + grad * factors[2], by channel."""
    outer, channels, inner = axes

    def coefficients(at: Span | Value) -> list[Value]:
        count = 3 if grad else 2
        return [centres[at], *((factors + index * channels)[at] for index in range(count))]

    def write(start: Value, at: Span, own: Sequence[Value]) -> None:
        centre, slope, offset = own[:3]
        value = fma((x + start)[at] - centre, slope, offset)
        (out + start)[at] = fma((grad + start)[at], own[3], value) if grad else value

    for is_channels_last in either(inner == 1):
        if is_channels_last:
            for pixel in loop(*team.share(outer)):
                for at in vectors(0, channels, joined=STEP_VECTORS):
                    write(pixel * channels, at, coefficients(at))
        else:
            for plane, start, stop in own_runs(team, outer * channels, inner):
                own = coefficients(plane % channels)
                for at in vectors(start, stop, joined=STEP_VECTORS):
                    write(plane * inner, at, own)


def _threads(x: Tensor) -> int:
    return threads_for(x.numel() * ELEMENT_WORK // 4)


def _sums(x: Tensor, grad: Tensor | None, centres: Tensor) -> Tensor:
    parts = _threads(x)
    sums = empty((parts, 2, x.shape[1]), torch.float64)
    _sums_kernel(parts, x, grad, centres, sums, _ChannelAxes.of(x), parts)
    return sums


def _mapped(x: Tensor, grad: Tensor | None, centres: Tensor, factors: Tensor) -> Tensor:
    out = empty(x.shape, x.dtype, x.stride())
    _map_kernel(_threads(x), x, grad, centres, factors, out, _ChannelAxes.of(x))
    return out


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
        sums = _sums(x, None, centres)
        axes = _ChannelAxes.of(x)
        parts = len(sums)
        _statistics_kernel(
            1, sums, centres, running_mean, running_variance, mean, variance, axes, parts, momentum
        )
    _affine_kernel(1, None, variance, gain, shift, None, affine, inverse, channels, eps)
    return _mapped(x, None, mean, affine), saved_mean, saved_inverse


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
    sums = _sums(x, grad, mean)
    factors = empty((3, len(mean)), torch.float32)
    needs_x, needs_gain, needs_shift = needs
    grad_gain = empty(mean.shape, mean.dtype) if needs_gain else None
    grad_shift = empty(mean.shape, mean.dtype) if needs_shift else None
    axes = _ChannelAxes.of(x)
    _gradient_factors_kernel(
        1, sums, inverse_deviation, gain, factors, grad_gain, grad_shift, axes, len(sums)
    )
    grad_x = _mapped(x, grad, mean, factors) if needs_x else None
    return grad_x, grad_gain, grad_shift
