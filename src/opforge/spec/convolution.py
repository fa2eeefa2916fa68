"""How a window slides over an image. A signal is an image of one row."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class Window(NamedTuple):
    """Along one axis, tap t of output y reads input y * stride + t * dilation - padding.

    What lies outside the input counts as padding, on either side.
    """

    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        """Returns the distance from the first tap to just past the last."""
        return (self.taps - 1) * self.dilation + 1

    def outputs(self, inputs: Any, extra: int = 0) -> Any:
        """Returns the size of the output, given `extra` more padding at the end than the start."""
        return (inputs + 2 * self.padding + extra - self.reach) // self.stride + 1

    def inputs(self, outputs: Any, extra: int = 0) -> Any:
        """Returns the least size of input that gives so many outputs, plus `extra`."""
        return (outputs - 1) * self.stride + self.reach - 2 * self.padding + extra

    def phases(self) -> Iterator["Phase"]:
        """Yields the window's transpose, as a plain window for each position modulo the stride."""
        step = self.stride // math.gcd(self.stride, self.dilation)
        for remainder in range(self.stride):
            reads = [remainder + self.padding - tap * self.dilation for tap in range(self.taps)]
            taps = [tap for tap, read in enumerate(reads) if read % self.stride == 0]
            first = taps[0] if taps else 0
            dilation = -step * self.dilation // self.stride
            window = Window(len(taps), 1, -reads[first] // self.stride, dilation)
            yield Phase(slice(remainder, None, self.stride), slice(first, None, step), window)


class Phase(NamedTuple):
    """The positions of a transposed convolution's result that one subset of the taps reaches."""

    positions: slice
    taps: slice
    window: Window  # which runs backwards, and may have no taps


Windows = tuple[Window, Window]  # down and across


def windows_of(*fields: Sequence[int]) -> Windows:
    """Returns both windows, given the taps, strides, paddings and dilations of one axis or two."""
    down, across = [Window(1, 1, 0, 1), *map(Window._make, zip(*fields, strict=True))][-2:]
    return down, across


class Convolution(NamedTuple):
    """A convolution's geometry. If it `is_transposed`, the windows slide over the result.

    The input then has the size of their outputs.
    """

    windows: Windows
    groups: int = 1
    is_transposed: bool = False

    @property
    def taps(self) -> int:
        return self.windows[0].taps * self.windows[1].taps

    def reversed(self) -> "Convolution":
        """Returns the convolution that gives the gradient of this one's input."""
        return self._replace(is_transposed=not self.is_transposed)

    def is_winograd(self, outputs: int, channels: int) -> bool:
        """Says whether Winograd's method suits it. With few channels, transforms cost too much."""
        kinds = {(window.taps, window.stride, window.dilation) for window in self.windows}
        is_plain = kinds in ({(3, 1, 1)}, {(3, 1, -1)})
        return is_plain and self.groups == 1 and min(outputs, channels) >= 16
