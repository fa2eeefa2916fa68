"""Copies and fills, which bring tensors into the layouts that the other kernels read."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ...jit import (
    INT8,
    Int,
    Pointer,
    Team,
    Variable,
    ceil_div,
    concatenate,
    either,
    kernel,
    loop,
    minimum,
    target,
    vectors,
)
from ...runtime.recording import View, empty, table
from .axes import merged_axes
from .tuning import ELEMENT_WORK, threads_for

__all__ = ["converted", "zeros_like"]

# A task's rows use up each line of a transposed source while it is in L1, even in 16 bits.
_ROWS, _COLUMNS = 32, 2048


@kernel
def _copy_kernel(
    team: Team,
    axes: Pointer,
    source: Pointer,
    out: Pointer,
    outer_axes: Int,
    slabs: Int,
    rows: Int,
    columns: Int,
    row_stride: Int,
    column_stride: Int,
    out_row_stride: Int,
) -> None:
    """Copies `slabs` matrices. The columns of `out` are adjacent.

    `axes` has the size and both strides of each axis that counts the slabs, innermost first.
    """
    lanes, across, down = target().lanes, ceil_div(columns, _COLUMNS), ceil_div(rows, _ROWS)
    for task in loop(*team.share(slabs * down * across)):
        top, first = task // across % down * _ROWS, task % across * _COLUMNS
        bottom, stop = minimum(top + _ROWS, rows), minimum(first + _COLUMNS, columns)
        slab, read, written = Variable(task // (down * across)), Variable(0), Variable(0)
        for axis in loop(0, 3 * outer_axes, 3):
            read += slab % axes[axis] * axes[axis + 1]
            written += slab % axes[axis] * axes[axis + 2]
            slab.set(slab // axes[axis])
        x, y = source + read, out + written
        for is_gathered in either(column_stride > 1):
            if is_gathered:
                for at in vectors(first, stop):
                    # Past the last column the loads repeat it.
                    places = [minimum(stop - 1, at.offset + lane) for lane in range(lanes)]
                    for row in loop(top, bottom):
                        values = [x[row * row_stride + place * column_stride] for place in places]
                        (y + row * out_row_stride)[at] = concatenate(values)
                continue
            for is_repeated in either(column_stride == 0):
                for row in loop(top, bottom):
                    for at in vectors(first, stop):
                        value = (x + row * row_stride)[0 if is_repeated else at]
                        (y + row * out_row_stride)[at] = value


@kernel
def _fill_kernel(team: Team, out: Pointer, size: Int, byte: Int) -> None:
    for at in vectors(*team.share(size, 128), joined=4):
        out[at] = byte.to(INT8)


def copy_into(out: Tensor, source: Tensor) -> Tensor:
    """`out` has no gaps, and `source` broadcasts to it."""
    if not out.numel():
        return out
    layout = out.shape, source.expand(out.shape).stride(), out.stride()
    order = sorted(range(out.dim()), key=out.stride, reverse=True)
    shape, *strides = ([each[axis] for axis in order] for each in layout)
    *outer, columns = merged_axes(shape, strides, 2)
    is_transposed = columns.strides[0] > 1
    rows = min(outer, key=lambda axis: axis.strides[0] or math.inf) if is_transposed else outer[-1]
    outer.remove(rows)
    _copy_kernel(
        threads_for(out.numel() * ELEMENT_WORK // 4),
        table([number for axis in reversed(outer) for number in (axis.size, *axis.strides)]),
        *(source, out, len(outer), math.prod(axis.size for axis in outer)),
        *(rows.size, columns.size, rows.strides[0], columns.strides[0], rows.strides[1]),
    )
    return out


def converted(x: Tensor, dtype: torch.dtype, strides: Sequence[int] = ()) -> Tensor:
    return copy_into(empty(x.shape, dtype, strides), x)


def fill(out: Tensor, byte: int = 0) -> Tensor:
    """Sets every byte of a tensor that has no gaps."""
    _fill_kernel(threads_for(out.nbytes * 2), View(out, torch.uint8), out.nbytes, byte)
    return out


def zeroed(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return fill(empty(shape, dtype))


def zeros_like(x: Tensor) -> Tensor:
    return zeroed(x.shape, x.dtype)


def contiguous(x: Tensor) -> Tensor:
    """Copied only if need be."""
    if x.is_floating_point():  # a view is often contiguous at size 1 alone, and no size may compile
        _copy_kernel.build(torch.int64, x.dtype, x.dtype)
    return x if x.is_contiguous() else converted(x, x.dtype)


def all_contiguous(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    return [None if each is None else contiguous(each) for each in tensors]


def with_adjacent_columns(x: Tensor, width: int | None = None) -> Tensor:
    """Copied only if need be. With a `width`, its last axis is broadcast to that."""
    if width is not None and x.shape[-1:] != (width,):
        x = x.expand(*x.shape[:-1], width)
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else contiguous(x)


def as_rows(x: Tensor) -> Tensor:
    """With one axis for all but the last: a view if those are evenly spaced, and else a copy."""
    if x.dim() == 2:
        return x
    *others, rows = merged_axes(x.shape[:-1], [x.stride()[:-1]], 1)
    if others or not x.numel():
        return contiguous(x).view(x.shape[:-1].numel(), x.shape[-1])
    return x.as_strided((rows.size, x.shape[-1]), (rows.strides[0], x.stride(-1)))
