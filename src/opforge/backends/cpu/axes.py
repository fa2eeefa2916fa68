"""The axes of tensors that a kernel walks together, each with strides of its own."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ...jit import Team, Value, ceil_div, loop, maximum, minimum
from ...runtime.recording import table
from .tuning import LINE_FLOATS


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each tensor


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]], count: int) -> list[Axis]:
    """Returns the fewest axes that give the same elements in order.

    `strides` has those of each tensor. Axes of size 1 go in front, until there are `count` axes.
    """
    axes: list[Axis] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        continues = axes and axes[-1].strides == tuple(size * step for step in steps)
        axes.append(Axis(size * (axes.pop().size if continues else 1), tuple(steps)))
    return [Axis(1, (0,) * len(strides))] * (count - len(axes)) + axes


def axis_table(axes: Sequence[Axis]) -> Tensor:
    """Lists each axis's size and strides for a kernel to read, the innermost axis first."""
    return table([number for axis in reversed(axes) for number in (axis.size, *axis.strides)])


def own_runs(
    team: Team, rows: Value, width: Value, granule: int = LINE_FLOATS
) -> Iterator[tuple[Value, Value, Value]]:
    """Yields this thread's even part of a (rows, width) matrix, as (row, start, stop)."""
    start, stop = team.share(rows * width, granule)
    for row in loop(start // width, ceil_div(stop, width)):
        yield row, maximum(start - row * width, 0), minimum(stop - row * width, width)
