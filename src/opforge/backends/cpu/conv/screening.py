"""Finds the data on which Winograd's methods would be less accurate than a direct sum.

Each check raises a flag, upon which the direct product does the layer's work.

F(2 x 2) multiplies each pixel of a window by every tap of a filter, and the wrong pairs cancel. So
its error is relative to a window's largest pixels times a filter's largest taps. That is close to
the size of an output's own terms, unless the filter ignores some taps or one value outweighs the
rest of the window.
"""

import torch
from torch import Tensor

from ....jit import (
    INT64,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    combine_all,
    constant,
    fold,
    kernel,
    loop,
    magnitude,
    maximum,
    minimum,
    target,
    vectors,
    when,
    where,
    zeros,
)
from ....runtime.recording import scratch
from ..tuning import ELEMENT_WORK, STEP_VECTORS, padded, threads_for
from .grids import Grid, grid_of, is_within
from .methods import TAPS, Line

# Summed over 16 channels, the largest taps of a filter are 14 times its smallest if they are
# random, and up to 63 times in pretrained ResNets. A mask, a shift or pruning makes that infinite.
_MOST_TAP_RATIO = 256.0
# Under this share, a window has at least three values that count, and it is very unlikely that all
# of them meet a tiny tap. The activations and gradients of ResNets reach 0.17.
_MOST_WINDOW_SHARE = 0.49


def _flag_if(failed: Pointer, condition: Value) -> None:
    with when(fold(condition, lambda low, high: low | high)):
        failed[0] = constant(1, INT64)


def flag_unless_finite(failed: Pointer, total: Value) -> None:
    """Any method would spread NaN and infinity beyond the outputs that they belong to."""
    _flag_if(failed, total - total != 0.0)


class TapBalance:
    """Sums the smallest and the largest tap of a vector of filters over their channels."""

    def __init__(self) -> None:
        self._smallest = Variable(zeros(target().lanes))
        self._largest = Variable(zeros(target().lanes))

    def add(self, taps: Line) -> None:
        sizes = [magnitude(tap) for tap in taps]
        self._smallest += combine_all(sizes, minimum)
        self._largest += combine_all(sizes, maximum)

    def flag_if_uneven(self, failed: Pointer) -> None:
        _flag_if(failed, self._largest > self._smallest * _MOST_TAP_RATIO)


def _measure_pixel(pixel: Pointer, channels: Value) -> tuple[Value, Value]:
    """Returns the sum and the largest of the magnitudes of a pixel's channels."""
    totals = [Variable(zeros(target().lanes)) for _ in range(STEP_VECTORS)]
    peaks = [Variable(zeros(target().lanes)) for _ in range(STEP_VECTORS)]
    for at in vectors(0, channels, unroll=STEP_VECTORS):
        size = magnitude(pixel[at])
        totals[at.slot] += size
        peaks[at.slot].set(maximum(size, peaks[at.slot]))
    return fold(combine_all(totals)), fold(combine_all(peaks, maximum), maximum)


@kernel
def _windows_kernel(
    team: Team,
    scratch: Pointer,
    failed: Pointer,
    images: Pointer,
    grid: Grid,
    count: Int,
    height: Int,
    width: Int,
    top: Int,
    left: Int,
    channels: Int,
    stride: Int,
) -> None:
    """Flags any of an image's `height` x `width` windows in which one value outweighs the rest.

    A thread keeps the sums and the peaks of the pixels in its last three rows, `stride` apart.
    """
    totals = scratch + team.index * (2 * TAPS) * stride
    peaks = totals + TAPS * stride
    first, last = team.share(count * height)
    for task in loop(first, last):
        image, y = task // height, task % height
        for row in loop(where((task == first) | (y == 0), y, y + TAPS - 1), y + TAPS):
            place = row % TAPS * stride
            for at in vectors(0, stride):
                (totals + place)[at.whole] = (peaks + place)[at.whole] = zeros(at.lanes)
            stop = where(is_within(top + row, grid.height), grid.width - left, 0)
            for x in loop(maximum(-left, 0), minimum(stop, width + TAPS - 1)):
                pixel = images + grid.offset(image, top + row, left + x)
                totals[place + x], peaks[place + x] = _measure_pixel(pixel, channels)
        for at in vectors(0, width):
            places = [
                Span(at.offset + i * stride + j, at.lanes) for i in range(TAPS) for j in range(TAPS)
            ]
            total = combine_all([totals[place] for place in places])
            peak = combine_all([peaks[place] for place in places], maximum)
            _flag_if(failed, at.fill(peak, 0.0) > total * _MOST_WINDOW_SHARE)


def build_windows_screen(dtype: torch.dtype) -> None:
    _windows_kernel.build(torch.float32, torch.int64, dtype)


def screen_windows(failed: Tensor, images: Tensor, out: Tensor, corner: list[int]) -> None:
    """Checks the window of each pixel of `out`. The first begins at `corner` of the images."""
    count, height, width, _ = out.shape
    threads = min(threads_for(images.numel() * ELEMENT_WORK // 4), count * height)
    stride = padded(padded(width) + TAPS - 1)
    tensors = scratch(threads * 2 * TAPS * stride), failed, images
    sizes = *grid_of(images), count, height, width
    _windows_kernel(threads, *tensors, *sizes, *corner, images.shape[3], stride)
