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

_ROWS = 8  # of pixels, that are summed in registers; more would be more streams than are prefetched


class _Extents(NamedTuple):
    outer: Int
    channels: Int
    inner: Int

    @property
    def values(self) -> Value:
        """In each channel."""
        return (self.outer * self.inner).to(FLOAT32).to(FLOAT64)


def _wide_zeros(at: Span) -> list[Variable]:
    return [Variable(zeros(at.lanes, FLOAT64)) for _ in range(2)]


@kernel
def _sums_kernel(
    team: Team,
    x: Pointer,
    grad: Pointer | None,
    centres: Pointer,
    sums: Pointer,
    sizes: _Extents,
    parts: Int,
) -> None:
    """With d = x - centre, and u = grad or else d, `sums` is (parts, [u, u * d], channels)."""
    outer, channels, inner = sizes

    def add(totals: Sequence[Variable], start: Value, at: Span, centre: Value) -> None:
        d = at.fill((x + start)[at] - centre, 0.0).to(FLOAT64)
        u = (grad + start)[at].to(FLOAT64) if grad else d
        for total, term in zip(totals, (u, u * d), strict=True):
            total += term

    for part in loop(*team.share(parts)):
        own, share = sums + part * 2 * channels, Team(part, parts)
        for at in vectors(0, 2 * channels):
            own[at] = zeros(at.lanes, FLOAT64)
        for is_last in either(inner == 1):
            for first, height in blocks(*share.share(outer), _ROWS) if is_last else ():
                for at in vectors(0, channels):
                    totals, centre = _wide_zeros(at), centres[at]
                    for row in loop(first, first + height):
                        add(totals, row * channels, at, centre)
                    for place, total in enumerate(totals):
                        (own + place * channels)[at] += total
            for row, start, stop in () if is_last else own_runs(share, outer * channels, inner):
                totals, channel = _wide_zeros(Span(0, target().lanes)), row % channels
                for at in vectors(start, stop):
                    add(totals, row * inner, at, centres[channel])
                for place, total in enumerate(totals):
                    own[place * channels + channel] += fold(total)


def _totals(sums: Pointer, parts: Value, channels: Value, at: Span) -> list[Variable]:
    totals = _wide_zeros(at)
    for part in loop(0, parts):
        for place, total in enumerate(totals):
            total += (sums + (2 * part + place) * channels)[at]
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
    sizes: _Extents,
    parts: Int,
    momentum: Float,
) -> None:
    for at in vectors(0, sizes.channels):
        first, second = (each / sizes.values for each in _totals(sums, parts, sizes.channels, at))
        spread = maximum(second - first * first, 0.0)
        means[at] = mean = (centres[at].to(FLOAT64) + first).to(FLOAT32)
        variances[at] = spread.to(FLOAT32)
        unbiased = (spread * sizes.values / (sizes.values - 1.0)).to(FLOAT32)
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
    """`affine` is ([scale, shift], channels). Without a mean, it is for centred values."""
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
    sizes: _Extents,
    parts: Int,
) -> None:
    """The input's gradient is (grad - mean(grad) - d * mean(grad * d) / variance) * scale."""
    for at in vectors(0, sizes.channels):
        total, product = _totals(sums, parts, sizes.channels, at)
        inverse = inverse_deviation[at].to(FLOAT64)
        scale = inverse * gain[at].to(FLOAT64) if gain else inverse
        slope, offset = -product * inverse * inverse / sizes.values, -total / sizes.values
        for place, each in enumerate((slope * scale, offset * scale, scale)):
            (factors + place * sizes.channels)[at] = each.to(FLOAT32)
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
    sizes: _Extents,
) -> None:
    """out = (x - centre) * factors[0] + factors[1] + grad * factors[2], for each channel."""
    outer, channels, inner = sizes

    def of_channel(at: Span | Value) -> list[Value]:
        return [centres[at], *((factors + it * channels)[at] for it in range(2 + bool(grad)))]

    def write(start: Value, at: Span, own: Sequence[Value]) -> None:
        value = fma((x + start)[at] - own[0], own[1], own[2])
        (out + start)[at] = fma((grad + start)[at], own[3], value) if grad else value

    for is_last in either(inner == 1):
        for row in loop(*team.share(outer)) if is_last else ():
            for at in vectors(0, channels, joined=STEP_VECTORS):
                write(row * channels, at, of_channel(at))
        for row, start, stop in () if is_last else own_runs(team, outer * channels, inner):
            own = of_channel(row % channels)
            for at in vectors(start, stop, joined=STEP_VECTORS):
                write(row * inner, at, own)


def _extents(x: Tensor) -> tuple[int, int, int]:
    inner = x.shape[2:].numel() if x.is_contiguous() else 1
    return x.numel() // (x.shape[1] * inner), x.shape[1], inner


def _threads(x: Tensor) -> int:
    return threads_for(x.numel() * ELEMENT_WORK // 4)


def _sums(x: Tensor, grad: Tensor | None, centres: Tensor) -> Tensor:
    sums = empty((parts := _threads(x), 2, x.shape[1]), torch.float64)
    _sums_kernel(parts, x, grad, centres, sums, *_extents(x), parts)
    return sums


def _mapped(x: Tensor, grad: Tensor | None, centres: Tensor, factors: Tensor) -> Tensor:
    out = empty(x.shape, x.dtype, x.stride())
    _map_kernel(_threads(x), x, grad, centres, factors, out, *_extents(x))
    return out


def batch_norm_affine(
    mean: Tensor,
    variance: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    affine, given = empty((2, len(mean)), torch.float32), (mean, variance, gain, shift, bias)
    _affine_kernel(1, *all_contiguous(given), affine, None, len(mean), eps)
    return affine


def batch_norm_forward(
    x: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    running: Sequence[Any],
    momentum: float | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    (channels,), wide = x.shape[1:2], torch.float32
    affine, (mean, variance) = empty((2, channels), wide), running
    saved = [empty((0 if momentum is None else channels,), wide) for _ in range(2)]
    if momentum is not None:
        # Any value of a channel is close enough to its mean, for sums in float64.
        centres = converted(x.as_strided((channels,), x.stride()[1:2]), wide)
        mean, variance, sums = saved[0], empty((channels,), wide), _sums(x, None, centres)
        _statistics_kernel(
            1, sums, centres, *running, mean, variance, *_extents(x), len(sums), momentum
        )
    inverse = None if momentum is None else saved[1]
    _affine_kernel(1, None, variance, gain, shift, None, affine, inverse, channels, eps)
    return _mapped(x, None, mean, affine), saved[0], saved[1]


def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    gain: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    if any(
        size > 1 and own != step
        for size, own, step in zip(x.shape, grad.stride(), x.stride(), strict=True)
    ):
        grad = converted(grad, grad.dtype, x.stride())
    sums, factors = _sums(x, grad, mean), empty((3, len(mean)), torch.float32)
    others = [empty(mean.shape, mean.dtype) if each else None for each in needs[1:]]
    _gradient_factors_kernel(
        1, sums, inverse_deviation, gain, factors, *others, *_extents(x), len(sums)
    )
    return _mapped(x, grad, mean, factors) if needs[0] else None, *others
