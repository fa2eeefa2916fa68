"""The two passes of a norm over channels: sums for each channel, and a linear map of each element.

The sums are float64, which keeps a variance exact to float32 in a single pass over memory.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import (
    FLOAT32,
    FLOAT64,
    Int,
    Pointer,
    Span,
    Split,
    Team,
    Value,
    Variable,
    blocks,
    either,
    fma,
    fold,
    kernel,
    loop,
    target,
    vectors,
    zeros,
)
from ....runtime.recording import empty
from ....spec.epilogues import Epilogue
from ..axes import own_runs
from ..pointwise.activations import activated
from ..tuning import ELEMENT_WORK, STEP_VECTORS, split_for

# So many pixels are summed in registers. More would be more streams than the CPU prefetches.
_SUMMED_PIXELS = 8


class ChannelAxes(NamedTuple):
    """The sizes of a dense tensor before, along and after its channels, in the order of memory.

    Channels-last makes `inner` 1. There are so many such `images`, each with sums of its own.
    """

    images: Int
    outer: Int
    channels: Int
    inner: Int

    @staticmethod
    def of(x: Tensor) -> "ChannelAxes":
        inner = x.shape[2:].numel() if x.is_contiguous() else 1
        return ChannelAxes(1, x.numel() // (x.shape[1] * inner), x.shape[1], inner)

    @staticmethod
    def of_each_image(x: Tensor) -> "ChannelAxes":
        whole = ChannelAxes.of(x)
        return whole._replace(images=len(x), outer=whole.outer // len(x))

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
    axes: ChannelAxes,
    parts: Int,
) -> None:
    """Sums u and u * d into (images, parts, 2, channels). d is x - centre, and u is grad or d."""
    images, outer, channels, inner = axes

    def add(totals: Sequence[Variable], start: Value, at: Span, centre: Value) -> None:
        d = at.fill((x + start)[at] - centre, 0.0).to(FLOAT64)
        u = (grad + start)[at].to(FLOAT64) if grad else d
        for total, term in zip(totals, (u, u * d), strict=True):
            total += term

    def sum_pixels(own: Pointer, image: Value, share: Team) -> None:
        for first, count in blocks(*share.share(outer), _SUMMED_PIXELS):
            for at in vectors(0, channels):
                totals = _zero_totals(at)
                centre = (centres + image * channels)[at]
                for pixel in loop(first, first + count):
                    add(totals, (image * outer + pixel) * channels, at, centre)
                for index, total in enumerate(totals):
                    (own + index * channels)[at] += total

    def sum_planes(own: Pointer, image: Value, share: Team) -> None:
        for plane, start, stop in own_runs(share, outer * channels, inner):
            totals = _zero_totals(Span(0, target().lanes))
            channel = plane % channels
            centre = centres[image * channels + channel]
            for at in vectors(start, stop):
                add(totals, (image * outer * channels + plane) * inner, at, centre)
            for index, total in enumerate(totals):
                own[index * channels + channel] += fold(total)

    for task in loop(*team.share(images * parts)):
        own = sums + task * 2 * channels
        for at in vectors(0, 2 * channels):
            own[at] = zeros(at.lanes, FLOAT64)
        for is_channels_last in either(inner == 1):
            add_share = sum_pixels if is_channels_last else sum_planes
            add_share(own, task // parts, Team(task % parts, parts))


def totals_over_parts(sums: Pointer, parts: Value, channels: Value, at: Span) -> list[Variable]:
    """Returns both sums of some channels, added up over the parts."""
    totals = _zero_totals(at)
    for part in loop(0, parts):
        for index, total in enumerate(totals):
            total += (sums + (2 * part + index) * channels)[at]
    return totals


@kernel
def _map_kernel(
    team: Team,
    x: Pointer,
    grad: Pointer | None,
    centres: Pointer,
    factors: Pointer,
    out: Pointer,
    axes: ChannelAxes,
    *,
    epilogue: Epilogue,
) -> None:
    """Computes out = (x - centre) * factors[0] + factors[1] + grad * factors[2], by channel."""
    images, outer, channels, inner = axes
    count = 3 if grad else 2

    def coefficients(image: Value, at: Span | Value) -> list[Value]:
        rows = [factors + (image * count + index) * channels for index in range(count)]
        return [row[at] for row in (centres + image * channels, *rows)]

    def write(start: Value, at: Span, own: Sequence[Value]) -> None:
        centre, slope, offset = own[:3]
        value = fma((x + start)[at] - centre, slope, offset)
        for activation in epilogue:
            value = activated(value, activation)
        (out + start)[at] = fma((grad + start)[at], own[3], value) if grad else value

    for is_channels_last in either(inner == 1):
        if is_channels_last:
            for image, first, last in own_runs(team, images, outer, granule=1):
                for pixel in loop(image * outer + first, image * outer + last):
                    for at in vectors(0, channels, joined=STEP_VECTORS):
                        write(pixel * channels, at, coefficients(image, at))
        else:
            for plane, start, stop in own_runs(team, images * outer * channels, inner):
                own = coefficients(plane // (outer * channels), plane % channels)
                for at in vectors(start, stop, joined=STEP_VECTORS):
                    write(plane * inner, at, own)


def _split(x: Tensor) -> Split:
    return split_for(x.numel() * ELEMENT_WORK // 4)


def channel_sums(x: Tensor, grad: Tensor | None, centres: Tensor, axes: ChannelAxes) -> Tensor:
    split = _split(x)
    threads = split.threads
    parts = threads // math.gcd(threads, axes.images) if axes.images < 4 * threads else 1
    sums = empty((axes.images, parts, 2, axes.channels), torch.float64)
    _sums_kernel(split.within(axes.images * parts), x, grad, centres, sums, axes, parts)
    return sums


def mapped(
    x: Tensor,
    grad: Tensor | None,
    centres: Tensor,
    factors: Tensor,
    axes: ChannelAxes,
    epilogue: Epilogue = (),
) -> Tensor:
    out = empty(x.shape, x.dtype, x.stride())
    _map_kernel(_split(x), x, grad, centres, factors, out, axes, epilogue=epilogue)
    return out
