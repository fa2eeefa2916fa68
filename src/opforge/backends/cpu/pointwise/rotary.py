"""Rotary embeddings. Rows lie along three axes, and each tensor has its own strides for them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import (
    FLOAT32,
    Address,
    Int,
    Pointer,
    Span,
    Split,
    Team,
    Value,
    ceil_div,
    concatenate,
    constant,
    fma,
    in_any_order,
    is_deinterleaved,
    kernel,
    loop,
    minimum,
    shuffle,
    split,
    vectors,
    zeros,
)
from ....runtime.recording import empty, table
from ..axes import merged_axes
from ..copies import contiguous, with_adjacent_columns
from ..tuning import ELEMENT_WORK, STEP_VECTORS, split_for

__all__ = ["rotary_product", "rotary_table_terms"]

_AXES = 3
# Rows in a task. Their part of the tables stays in cache while it serves every batch and head.
_HEIGHT = 64
# Where heads lie between the rows, as in a transposed view, each row of a task is a stream to read.
# With 64 of them, Llama's queries take 1.4 to 1.8 times as long on Zen 3.
_SCATTERED_HEIGHT = 4
_SUM_BLOCK = 256  # rows that are summed apart, which keeps rounding errors small


class _RotaryOperands(NamedTuple):
    """The tensors that a rotation reads. Each has the same shape, and adjacent columns."""

    x: Address
    cos: Address
    sin: Address


class _Pairs(NamedTuple):
    """The elements of a row that hold some whole pairs (a, b): one span, or one in each half."""

    spans: Sequence[Span]

    def load(self, row: Pointer) -> list[Value]:
        values = [row[span] for span in self.spans]
        return split(values[0], 2) if self._is_deinterleaved(row) else values

    def store(self, row: Pointer, values: Sequence[Value]) -> None:
        values = [concatenate(values)] if self._is_deinterleaved(row) else values
        for span, value in zip(self.spans, values, strict=True):
            row[span] = value

    def _is_deinterleaved(self, row: Pointer) -> bool:
        return len(self.spans) == 1 and is_deinterleaved(row, self.spans[0])


def _pairs(width: Value, interleaved: bool) -> Iterator[_Pairs]:
    length = width if interleaved else width >> 1
    for at in vectors(0, length, joined=STEP_VECTORS):
        yield _Pairs([at] if interleaved else [at, Span(length + at.offset, at.lanes, at.count)])


def _swapped(values: Sequence[Value]) -> list[Value]:
    """Turns each pair into (b, a)."""
    if len(values) == 2:
        return [values[1], values[0]]
    return [shuffle(values, [lane ^ 1 for lane in range(values[0].lanes)])]


def _signed(values: Sequence[Value]) -> list[Value]:
    """Turns each pair into (-a, b)."""
    if len(values) == 2:
        return [-values[0], values[1]]
    return [values[0] * constant([-1.0, 1.0] * (values[0].lanes // 2), FLOAT32)]


def _unravel(index: Value, sizes: Sequence[Value]) -> list[Value]:
    """Returns a row-major index's position on each axis. `sizes` leaves out the first axis."""
    if not sizes:
        return [index]
    return [*_unravel(index // sizes[-1], sizes[:-1]), index % sizes[-1]]


def _row(tensor: Pointer, indices: Sequence[Value], strides: Pointer) -> Pointer:
    for axis, index in enumerate(indices):
        tensor += index * strides[axis]
    return tensor


@kernel
def _rotary_kernel(
    team: Team,
    layout: Pointer,
    operands: _RotaryOperands,
    output: Pointer,
    width: Int,
    height: Int,
    *,
    interleaved: bool,
    transposed: bool,
) -> None:
    """Computes y = x cos + rotated(x) sin, or its transpose. A pair (a, b) rotates to (-b, a).

    `layout` is (4, 3): the sizes of the axes, then their strides in the input and in each table.
    A task is `height` rows along the last axis, and the next has the same rows of another head.
    """
    outer, middle, inner = (layout[axis] for axis in range(_AXES))
    tensors = [(tensor, layout + _AXES * at) for at, tensor in enumerate(operands, 1)]
    steps = [strides[_AXES - 1] for _, strides in tensors]
    for task in loop(*team.share(ceil_div(inner, height) * outer * middle)):
        tile, *indices = _unravel(task, [outer, middle])
        first = tile * height
        starts = [_row(tensor, [*indices, first], strides) for tensor, strides in tensors]
        results = output + ((indices[0] * middle + indices[1]) * inner + first) * width
        for row in loop(0, minimum(inner - first, height)):
            rows = [start + row * step for start, step in zip(starts, steps, strict=True)]
            *rows, y = in_any_order(*rows, results + row * width)
            for at in _pairs(width, interleaved):
                x, cos, sin = map(at.load, rows)
                factors = _swapped(_signed(sin)) if transposed else _signed(sin)
                terms = zip(_swapped(x), factors, x, cos, strict=True)
                at.store(y, [fma(a, b, c * d) for a, b, c, d in terms])


@kernel
def _rotary_table_kernel(
    team: Team,
    layout: Pointer,
    grad_output: Pointer,
    input: Pointer,
    grad_cos: Pointer,
    grad_sin: Pointer,
    width: Int,
    *,
    interleaved: bool,
) -> None:
    """Sums dy x and dy rotated(x) over the rows that share a row of the tables, in blocks.

    `layout` is (6, 3): sizes, strides of dy and strides of x, for the tables' own axes and then for
    those that they repeat along. The results are float32 (blocks, rows of a table, width).
    """
    own, repeated = layout, layout + 3 * _AXES
    sizes, repeats = ([axes[axis] for axis in range(_AXES)] for axes in (own, repeated))
    rows, count = (a * b * c for a, b, c in (sizes, repeats))
    tensors = (grad_output, _AXES), (input, 2 * _AXES)
    for task in loop(*team.share(ceil_div(count, _SUM_BLOCK) * rows)):
        block, *indices = _unravel(task, sizes)
        starts = [(_row(tensor, indices, own + skip), repeated + skip) for tensor, skip in tensors]
        sums = grad_cos + task * width, grad_sin + task * width
        for span in vectors(0, width):
            sums[0][span] = sums[1][span] = zeros(span.lanes)
        for repeat in loop(block * _SUM_BLOCK, minimum((block + 1) * _SUM_BLOCK, count)):
            indices = _unravel(repeat, repeats[1:])
            sources = [_row(start, indices, strides) for start, strides in starts]
            for at in _pairs(width, interleaved):
                dy, x = map(at.load, sources)
                for total, factors in zip(sums, (x, _signed(_swapped(x))), strict=True):
                    at.store(total, list(map(fma, dy, factors, at.load(total))))


def _layout(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[int] | None:
    """Lists the sizes of three axes, then each tensor's strides for them.

    It returns None if the tensors need more axes.
    """
    axes = merged_axes(shape, strides, _AXES)
    if len(axes) > _AXES:
        return None
    columns = [(axis.size, *axis.strides) for axis in axes]
    return [number for row in zip(*columns, strict=True) for number in row]


def _split(x: Tensor) -> Split:
    return split_for(x.numel() * ELEMENT_WORK // 4)


def rotary_product(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool
) -> Tensor:
    shape = x.shape
    y = empty(x.shape, x.dtype)
    if not x.numel():
        return y
    operands = _RotaryOperands._make(
        [with_adjacent_columns(tensor, shape[-1]).expand(shape) for tensor in (x, cos, sin)]
    )
    layout = _layout(shape[:-1], [tensor.stride()[:-1] for tensor in operands])
    if layout is None:
        x, cos, sin = map(contiguous, operands)
        return rotary_product(x, cos, sin, interleaved, transposed)
    _, _, rows, _, between_heads, between_rows = layout[: 2 * _AXES]
    tallest = _SCATTERED_HEIGHT if 0 < between_heads < between_rows else _HEIGHT
    height = ceil_div(rows, ceil_div(rows, tallest))  # even, or one thread would get the slivers
    _rotary_kernel(
        _split(x),
        table(layout),
        operands,
        y,
        shape[-1],
        height,
        interleaved=interleaved,
        transposed=transposed,
    )
    return y


def _table_sums(
    grad: Tensor, x: Tensor, sizes: Sequence[int], interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Returns both sums as float32 (blocks, *sizes, width). A size is either that of x or 1."""
    repeats = [size // own for size, own in zip(x.shape[:-1], sizes, strict=True)]
    strides = grad.stride()[:-1], x.stride()[:-1]
    own, repeated = _layout(sizes, strides), _layout(repeats, strides)
    if own is None or repeated is None:  # contiguous rows with a table each have just one axis
        return _table_sums(contiguous(grad), contiguous(x), x.shape[:-1], interleaved)
    shape = ceil_div(math.prod(repeats), _SUM_BLOCK), *sizes, x.shape[-1]
    grad_cos, grad_sin = empty(shape, torch.float32), empty(shape, torch.float32)
    layout = table(own + repeated)
    _rotary_table_kernel(
        _split(x), layout, grad, x, grad_cos, grad_sin, x.shape[-1], interleaved=interleaved
    )
    return grad_cos, grad_sin


def rotary_table_terms(
    grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return empty(x.shape, torch.float32), empty(x.shape, torch.float32)
    grad, x = (with_adjacent_columns(tensor, x.shape[-1]) for tensor in (grad, x))
    shapes = [(*[1] * (x.dim() - tensor.dim()), *tensor.shape)[:-1] for tensor in (cos, sin)]
    return _table_sums(grad, x, list(map(max, *shapes)), interleaved)
