"""A bias that broadcasts to an (outer, width, inner) tensor, read where it lies."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import INT64, Int, Pointer, Span, Team, Value, Variable, kernel, loop, zeros
from ....runtime.memory import dense_strides
from ....runtime.recording import empty, table
from ..axes import merged_axes
from ..copies import (
    contiguous,
)
from .lines import Line, Strip
from .steps import Step, Track


class Spread(NamedTuple):
    """The axes of a slab along which the bias has values of its own."""

    width: bool = True
    inner: bool = True


@kernel
def _slabs_kernel(team: Team, axes: Pointer, slabs: Pointer, count: Int) -> None:
    """Lists the offset at each index. `axes` has each one's size and stride, innermost first."""
    slabs[0], known = zeros(1, INT64), Variable(1)
    for axis in loop(0, 2 * count, 2):
        for index in loop(1, axes[axis]):
            for earlier in loop(0, known):
                slabs[index * known + earlier] = slabs[earlier] + index * axes[axis + 1]
        known.set(known * axes[axis])


def _slab_table(bias: Sequence[int], full: Sequence[int]) -> Tensor:
    strides = [step * (size > 1) for size, step in zip(bias, dense_strides(bias), strict=True)]
    axes = merged_axes(full, [strides], 0) if math.prod(full) else []
    numbers = [number for axis in reversed(axes) for number in (axis.size, *axis.strides)]
    slabs = empty((max(math.prod(full), 1),), torch.int64)
    _slabs_kernel(1, table(numbers), slabs, len(axes))
    return slabs


def distinct_slabs(bias: Tensor, shape: torch.Size, dim: int) -> tuple[Tensor, Tensor, Spread]:
    """The bias's own slabs, the one that each outer index takes, and what a slab spans."""
    sizes = (*[1] * len(shape), *bias.shape)[bias.dim() :]
    if sizes[dim:] == shape[dim:] and bias.is_contiguous():
        return bias, _slab_table(sizes[:dim], shape[:dim]), Spread()
    bias = bias.expand(shape)
    # The inner axes count as one, so a bias that varies along some is copied along the others.
    varies = any(shape[axis] > 1 and bias.stride(axis) for axis in range(dim + 1, len(shape)))
    for axis in range(dim + 1 if varies else len(shape)):
        if bias.stride(axis) == 0 and shape[axis] > 1:
            bias = bias.narrow(axis, 0, 1)
    spread = Spread(bias.shape[dim] == shape[dim], bias.shape[dim + 1 :] == shape[dim + 1 :])
    return contiguous(bias), _slab_table(bias.shape[:dim], shape[:dim]), spread


def bias_along(
    line: Line, bias: Pointer, slabs: Pointer, spread: Spread
) -> Callable[[Step], Value]:
    """Takes what `distinct_slabs` returned."""
    width = line.width if spread.width else 1
    if not isinstance(line, Strip):
        rows = [bias + slabs[outer] * width for outer in line.outers]
        if spread.width:
            return Track(rows).__getitem__
        return lambda at: at.join(lambda row, span: rows[row][0].broadcast(span.lanes))
    inner, column = (line.inner, line.column) if spread.inner else (1, 0)
    slab = bias + slabs[line.outers[0]] * width * inner + column

    def read(at: Step) -> Value:
        first = slab + (at.position * inner if spread.width else 0)
        return first[Span(0, at.lanes, line.count) if spread.inner else 0]

    return read
