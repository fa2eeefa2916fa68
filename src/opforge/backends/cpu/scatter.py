"""Writes the indexed part of a tensor in place, and keeps what was there."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...jit import (
    Address,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    either,
    kernel,
    loop,
    vectors,
    when,
    where,
)
from ...jit.foreign import word
from ...runtime.recording import Reinterpreted, empty, table
from .axes import merged_axes

__all__ = ["exchange"]

# The columns of the kernel's table. Each index tensor's stride follows.
_SIZE, _TARGET_STRIDE, _VALUES_STRIDE, _FIRST_INDEX_STRIDE = range(4)


def _indexed_offset(picks: Sequence[Value], bounds: Pointer, failed: Pointer, wraps: bool) -> Value:
    """Returns the bytes by which the indices move. One that is out of range counts as 0."""
    offset = word(0)
    for number, pick in enumerate(picks):
        size = bounds[2 * number]
        index = where(pick < 0, pick + size, pick) if wraps else pick
        is_wrong = (index < 0) | (index >= size)
        with when(is_wrong):
            failed[0] = word(1)
        offset = offset + where(is_wrong, 0, index) * bounds[2 * number + 1]
    return offset


@kernel
def _exchange_kernel(
    team: Team,
    axes: Pointer,
    bounds: Pointer,
    failed: Pointer,
    target: Pointer,
    values: Pointer,
    old: Pointer,
    indices: Sequence[Address],
    rank: Int,
    rows: Int,
    *,
    itemsize: int,
    wraps: bool,
) -> None:
    """Saves and checks every element in a first pass, and writes them all in a second.

    `axes` has a line for each axis of the part, innermost first, and `bounds` has the size and the
    stride of each axis that an index picks along. The tensors are bytes, so any dtype is exact.
    """
    columns = _FIRST_INDEX_STRIDE + len(indices)
    width = axes[_SIZE]
    target_step, values_step, *index_steps = (axes[column] for column in range(1, columns))
    is_run = (target_step == itemsize) & (values_step == itemsize)
    for step in index_steps:
        is_run = is_run & (step == 0)

    def move(row: Value, starts: Sequence[Variable], column: Value, at: Span, saves: bool) -> None:
        target_start, values_start, *index_starts = starts
        places = zip(indices, index_starts, index_steps, strict=True)
        picks = [index[start + column * step] for index, start, step in places]
        offset = _indexed_offset(picks, bounds, failed, wraps)
        element = target + target_start + column * target_step + offset
        if saves:
            (old + (row * width + column) * itemsize)[at] = element[at]
        else:
            element[at] = (values + values_start + column * values_step)[at]

    for saves in True, False:
        for row in loop(0, where(failed[0] == 0, rows, 0)):
            rest = Variable(row)
            starts = [Variable(0) for _ in range(1, columns)]
            for line in loop(columns, rank * columns, columns):
                for column, start in enumerate(starts, 1):
                    start.set(start + rest % axes[line + _SIZE] * axes[line + column])
                rest.set(rest // axes[line + _SIZE])
            for is_whole_row in either(is_run):
                if is_whole_row:
                    for at in vectors(0, width * itemsize, joined=4):
                        move(row, starts, word(0), at, saves)
                else:
                    for element in loop(0, width):
                        move(row, starts, element, Span(0, itemsize), saves)


def exchange(
    target: Tensor, indices: Sequence[Tensor | None], values: Tensor, wraps: bool, failed: Tensor
) -> Tensor:
    """Does `target[indices] = values`, and returns what `target[indices]` was before.

    The indices are int64, and a negative one counts from the end if it `wraps`. If one is out of
    range, this sets the int64 `failed`, which must be 0 before, and writes nothing. One thread does
    it all, so the last of equal indices wins. No tensor is empty, or overlaps the target.
    """
    picked_axes = [axis for axis, index in enumerate(indices) if index is not None]
    picks = torch.broadcast_tensors(*[index for index in indices if index is not None])
    other_axes = [axis for axis in range(target.dim()) if axis not in picked_axes]
    # As in NumPy, the indices' axes replace the picked ones if those are adjacent, or come first.
    are_adjacent = picked_axes[-1] - picked_axes[0] < len(picked_axes)
    first = picked_axes[0] if are_adjacent else 0

    def spliced(others: Sequence[int], own: Sequence[int]) -> list[int]:
        return [*others[:first], *own, *others[first:]]

    itemsize = target.itemsize
    shape = spliced([target.size(axis) for axis in other_axes], picks[0].shape)
    strides = [
        spliced([target.stride(axis) * itemsize for axis in other_axes], [0] * picks[0].dim()),
        [stride * itemsize for stride in values.expand(shape).stride()],
        *(spliced([0] * len(other_axes), pick.stride()) for pick in picks),
    ]
    axes = merged_axes(shape, strides, 1)[::-1]
    bounds = [(target.size(axis), target.stride(axis) * itemsize) for axis in picked_axes]
    old = empty(shape, target.dtype)
    _exchange_kernel(
        1,
        table([number for axis in axes for number in (axis.size, *axis.strides)]),
        table([number for pair in bounds for number in pair]),
        failed,
        *(Reinterpreted(tensor, torch.uint8) for tensor in (target, values, old)),
        tuple(picks),
        len(axes),
        math.prod(axis.size for axis in axes[1:]),
        itemsize=itemsize,
        wraps=wraps,
    )
    return old
