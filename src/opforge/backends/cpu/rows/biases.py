"""A bias that broadcasts to an (outer, width, inner) tensor, read where it lies."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import INT64, Address, Int, Pointer, Span, Team, Value, Variable, kernel, loop, zeros
from ....runtime.memory import dense_strides
from ....runtime.recording import empty
from ..axes import axis_table, merged_axes
from ..copies import contiguous
from .lines import ColumnStrip, Line
from .steps import LineStep, Track


class Bias(NamedTuple):
    """A bias without its repeats, as some contiguous (width, inner) matrices."""

    values: Address = None
    matrix_indices: Address = None  # (outer,): the matrix that each outer index reads


class BiasAxes(NamedTuple):
    """The axes along which the matrices have values of their own, and not a size of 1."""

    width: bool = True
    inner: bool = True


@kernel
def _offsets_kernel(team: Team, axes: Pointer, offsets: Pointer, axis_count: Int) -> None:
    """Lists the offset of every element of the axes in an `axis_table`, in row-major order."""
    offsets[0] = zeros(1, INT64)
    known = Variable(1)
    for axis in loop(0, 2 * axis_count, 2):
        for index in loop(1, axes[axis]):
            for earlier in loop(0, known):
                offsets[index * known + earlier] = offsets[earlier] + index * axes[axis + 1]
        known.set(known * axes[axis])


def _matrix_indices(bias: Sequence[int], full: Sequence[int]) -> Tensor:
    """Maps each index of the `full` outer sizes to one of the bias's, which broadcast to them."""
    strides = [step * (size > 1) for size, step in zip(bias, dense_strides(bias), strict=True)]
    axes = merged_axes(full, [strides], 0) if math.prod(full) else []
    indices = empty((max(math.prod(full), 1),), torch.int64)
    _offsets_kernel(1, axis_table(axes), indices, len(axes))
    return indices


def compact_bias(bias: Tensor | None, shape: torch.Size, dim: int) -> tuple[Bias, BiasAxes]:
    """Prepares a bias that broadcasts to `shape`, for a kernel that reduces along `dim`."""
    if bias is None:
        return Bias(), BiasAxes()
    sizes = (*[1] * len(shape), *bias.shape)[bias.dim() :]
    if sizes[dim:] == shape[dim:] and bias.is_contiguous():
        return Bias(bias, _matrix_indices(sizes[:dim], shape[:dim])), BiasAxes()
    bias = bias.expand(shape)
    # The inner axes count as one, so a bias that varies along some is copied along the others.
    varies = any(shape[axis] > 1 and bias.stride(axis) for axis in range(dim + 1, len(shape)))
    for axis in range(dim + 1 if varies else len(shape)):
        if bias.stride(axis) == 0 and shape[axis] > 1:
            bias = bias.narrow(axis, 0, 1)
    axes = BiasAxes(bias.shape[dim] == shape[dim], bias.shape[dim + 1 :] == shape[dim + 1 :])
    return Bias(contiguous(bias), _matrix_indices(bias.shape[:dim], shape[:dim])), axes


def bias_along(line: Line, bias: Bias, axes: BiasAxes) -> Callable[[LineStep], Value] | None:
    """Returns a function that loads the bias for a step of this line, if there is a bias."""
    if bias.values is None:
        return None
    width = line.width if axes.width else 1
    if not isinstance(line, ColumnStrip):
        rows = [bias.values + bias.matrix_indices[outer] * width for outer in line.outers]
        if axes.width:
            return Track(rows).__getitem__
        return lambda at: at.join(lambda row, span: rows[row][0].broadcast(span.lanes))
    inner, column = (line.inner, line.column) if axes.inner else (1, 0)
    start = bias.values + bias.matrix_indices[line.outers[0]] * width * inner + column

    def read(at: LineStep) -> Value:
        first = start + (at.position * inner if axes.width else 0)
        return first[Span(0, at.lanes, line.count) if axes.inner else 0]

    return read
