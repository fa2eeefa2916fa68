"""Finds the data on which Winograd's methods would be less accurate than a direct sum.

F(2 x 2) multiplies each pixel of a window by every tap of a filter, and the wrong pairs cancel. So
its error is relative to a window's largest pixels times a filter's largest taps. That is close to
the size of an output's own terms, unless the filter ignores some taps or one value outweighs the
rest of the window. Its halves also cost two bits, which sums of whole numbers may need.

An unsuitable filter raises the flag `failed`, upon which the direct product does the whole layer.
Unsuitable windows are listed, and it does only those again.
"""

from typing import Any

import torch
from torch import Tensor

from ....jit import (
    INT32,
    INT64,
    Int,
    Operand,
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
from ....runtime.recording import empty, only_if
from ..arena import Arena, ThreadScratch
from ..copies import zeroed
from ..tuning import ELEMENT_WORK, STEP_VECTORS, padded, threads_for
from .grids import Geometry, PixelList, is_within
from .methods import TAPS, Vectors
from .problems import Correlation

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
    """Raises the flag if the condition holds in any lane."""
    with when(fold(condition, lambda low, high: low | high)):
        flag[0] = constant(1, INT64)


def flag_unless_finite(failed: Pointer, total: Value) -> None:
    """Leaves NaN and infinity to the direct product, since any method would spread them."""
    _flag_if(failed, total - total != 0.0)


def unless_failed(failed: Pointer, count: Operand) -> Value:
    """Returns a loop's count, or 0 once the whole layer is left to the direct product."""
    return where(failed[0] == 0, count, 0)


class FilterScreen:
    """Looks at a vector of filters, one channel at a time."""

    def __init__(self) -> None:
        lanes = target().lanes
        self._smallest = Variable(zeros(lanes))
        self._largest = Variable(zeros(lanes))
        self._gaps = Variable(zeros(lanes))

    def add(self, taps: Vectors) -> None:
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


class _RecentRows:
    """One thread's scratch: the sum and the peak of each pixel in the last three input rows."""

    def __init__(self, out_width: Any, start: Any = 0) -> None:
        arena = Arena(start)
        self.stride = padded(padded(out_width) + TAPS - 1)
        self.totals = arena.take(TAPS * self.stride)
        self.peaks = arena.take(TAPS * self.stride)
        self.size = arena.size


@kernel
def _windows_kernel(
    team: Team,
    scratch: ThreadScratch,
    marks: Pointer,
    has_marks: Pointer,
    input: Pointer,
    geometry: Geometry,
    images: Int,
    channels: Int,
) -> None:
    """Marks each output pixel in whose window one value outweighs the rest."""
    grid = geometry.grid
    height, width = geometry.out_grid.height, geometry.out_grid.width
    top, left = geometry.corner()
    recent = _RecentRows(width, scratch.of_thread(team.thread))

    def measure_row(image: Value, row: Value) -> None:
        slot = row % TAPS * recent.stride
        totals, peaks = recent.totals + slot, recent.peaks + slot
        for at in vectors(0, recent.stride):
            totals[at.whole] = peaks[at.whole] = zeros(at.lanes)
        stop = where(is_within(top + row, grid.height), grid.width - left, 0)
        for x in loop(maximum(-left, 0), minimum(stop, width + TAPS - 1)):
            pixel = input + grid.offset(image, top + row, left + x)
            totals[x], peaks[x] = _measure_pixel(pixel, channels)

    first, last = team.share(images * height)
    for task in loop(first, last):
        image, y = task // height, task % height
        is_fresh = (task == first) | (y == 0)  # otherwise only the lowest row is new
        for row in loop(where(is_fresh, y, y + TAPS - 1), y + TAPS):
            measure_row(image, row)
        for at in vectors(0, width):
            window = [
                Span(at.offset + i * recent.stride + j, at.lanes)
                for i in range(TAPS)
                for j in range(TAPS)
            ]
            total = combine_all([recent.totals[tap] for tap in window])
            peak = combine_all([recent.peaks[tap] for tap in window], maximum)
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


def screen_windows(work: Correlation, failed: Tensor) -> PixelList:
    """Lists the output pixels whose windows are unsuitable, before anything else sets `failed`."""
    input, _, windows, result = work
    images, height, width, _ = result.out.shape
    marks = empty((images * height * width,), torch.int32)
    listed = zeroed((1,), torch.int64)  # first whether there are any marks, and then how many
    threads = min(threads_for(input.numel() * ELEMENT_WORK // 4), images * height)
    scratch = ThreadScratch.allocate(threads, _RecentRows(width).size)
    geometry = Geometry.of(input, result.out, windows)
    _windows_kernel(threads, scratch, marks, listed, input, geometry, images, input.shape[3])
    with only_if(listed):
        _list_kernel(1, marks, listed, failed, len(marks))
    return PixelList(marks, listed)
