"""Finds the data on which Winograd's methods would be less accurate than a direct sum.

F(2 x 2) multiplies each pixel of a window by every tap of a filter, and the wrong pairs cancel. So
its error is relative to a window's largest pixels times a filter's largest taps. That is close to
the size of an output's own terms, unless the filter ignores some taps or one value outweighs the
rest of the window. Its halves also cost two bits, which sums of whole numbers may need.

An unsuitable filter raises the flag `failed`, upon which the direct product does the whole layer.
Unsuitable windows are listed, and it does only those again.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....jit import (
    INT32,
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
from ....runtime.recording import empty, only_if, scratch
from ..copies import zeroed
from ..tuning import ELEMENT_WORK, STEP_VECTORS, padded, threads_for
from .grids import Grid, PixelList, grid_of, is_within
from .methods import TAPS, Line

# Summed over 16 channels, the largest taps of a filter are 14 times its smallest if they are
# random, and up to 63 times in pretrained ResNets. A mask, a shift or pruning makes that infinite.
_MOST_TAP_RATIO = 256.0
# A mask may also cover only a few channels. By chance, one channel in 100,000 has such a gap.
_GAP_RATIO = 2.0**-20
_MOST_GAPS = 2.0
_ROUND_STEP = 2.0**-8  # filters in multiples of this are taken to count, and not to be trained
# Under this share, a window has at least three values that count, and it is very unlikely that all
# of them meet a tiny tap. The activations and gradients of ResNets reach 0.17.
_MOST_WINDOW_SHARE = 0.49


def _flag_if(flag: Pointer, condition: Value) -> None:
    with when(fold(condition, lambda low, high: low | high)):
        flag[0] = constant(1, INT64)


def flag_unless_finite(failed: Pointer, total: Value) -> None:
    """Any method would spread NaN and infinity beyond the outputs that they belong to."""
    _flag_if(failed, total - total != 0.0)


class FilterScreen:
    """Looks at a vector of filters, one channel at a time."""

    def __init__(self) -> None:
        self._smallest, self._largest, self._gaps = (
            Variable(zeros(target().lanes)) for _ in range(3)
        )

    def add(self, taps: Line) -> None:
        sizes = [magnitude(tap) for tap in taps]
        smallest, largest = combine_all(sizes, minimum), combine_all(sizes, maximum)
        self._smallest += smallest
        self._largest += largest
        self._gaps += where(smallest < largest * _GAP_RATIO, 1.0, 0.0)

    def flag_if_unsuitable(self, failed: Pointer) -> None:
        _flag_if(failed, self._largest > self._smallest * _MOST_TAP_RATIO)
        _flag_if(failed, fold(self._gaps) > _MOST_GAPS)
        fractions = _fraction(self._smallest) + _fraction(self._largest)
        _flag_if(failed, (fold(fractions) == 0.0) & (fold(self._largest) > 0.0))


def _fraction(x: Value) -> Value:
    """Returns how far a positive x is from a multiple of `_ROUND_STEP`."""
    rounder = _ROUND_STEP * 2.0**23
    return magnitude(x - (x + rounder - rounder))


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
    marks: Pointer,
    has_marks: Pointer,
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
    """Marks each of an image's `height` x `width` windows in which one value outweighs the rest.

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
            is_marked = at.fill(peak, 0.0) > total * _MOST_WINDOW_SHARE
            (marks + task * width)[at] = is_marked.to(INT32)
            _flag_if(has_marks, is_marked)


@kernel
def _list_kernel(team: Team, marks: Pointer, listed: Pointer, failed: Pointer, total: Int) -> None:
    """Replaces the marks by the indices of those that are set, and gives `listed` their number.

    With more than half of them set, it is quicker to leave the whole layer to the direct product.
    """
    count = Variable(0)
    for pixel in loop(0, total):
        with when(marks[pixel] != 0):
            marks[count.get()] = pixel.to(INT32)
            count += 1
    failed[0] = (2 * count > total).to(INT64)
    listed[0] = where(2 * count > total, 0, count)


def build_windows_screen(dtype: torch.dtype) -> None:
    _windows_kernel.build(torch.float32, torch.int32, torch.int64, dtype)
    _list_kernel.build(torch.int32, torch.int64, torch.int64)


def screen_windows(failed: Tensor, images: Tensor, out: Tensor, corner: Sequence[int]) -> PixelList:
    """Lists the pixels of `out` whose windows are unsuitable. The first begins at `corner`."""
    count, height, width, _ = out.shape
    marks, listed = empty((count * height * width,), torch.int32), zeroed((1,), torch.int64)
    threads = min(threads_for(images.numel() * ELEMENT_WORK // 4), count * height)
    stride = padded(padded(width) + TAPS - 1)
    tensors = scratch(threads * 2 * TAPS * stride), marks, listed, images
    sizes = *grid_of(images), count, height, width
    _windows_kernel(threads, *tensors, *sizes, *corner, images.shape[3], stride)
    with only_if(listed):
        _list_kernel(1, marks, listed, failed, len(marks))
    return PixelList(marks, listed)
