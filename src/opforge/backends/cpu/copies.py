"""Copies and fills, which bring tensors into the layouts that the other kernels read."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ...jit import (
    CACHE_LINE,
    INT8,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    ceil_div,
    concatenate,
    either,
    kernel,
    loop,
    minimum,
    target,
    transpose_groups,
    vectors,
    when,
    where,
)
from ...runtime.recording import View, empty, table
from .axes import merged_axes
from .gemm.matrices import Matrix
from .tuning import ELEMENT_WORK, LINE_FLOATS, even_block, threads_for

__all__ = ["converted", "zeros_like"]

_TASK, _TRANSPOSED_TASK = (32, 2048), (128, 128)  # rows and columns
_SQUARE = 4  # the side of a block that is transposed in registers


def _transpose(source: Matrix, out: Matrix, rows: Value, columns: Value) -> None:
    """The source's rows are adjacent. There are `_SQUARE` of them, and a line of columns, or more.

    Each pass fills one line of every row, and the last pass or block may overlap the one before.
    """
    lanes, size = target().lanes, source.start.dtype.itemsize
    for start in loop(0, columns, LINE_FLOATS):
        first = minimum(start, columns - LINE_FLOATS)
        for top in loop(0, rows, _SQUARE):
            corner = source.corner(row := minimum(top, rows - _SQUARE), first)
            for step in range(_SQUARE):
                ahead = LINE_FLOATS + top // _SQUARE % _SQUARE * _SQUARE + step
                corner.corner(0, ahead).start.prefetch()
                (out.row(row + step) + first + CACHE_LINE // size).prefetch(write=True)
            for column in range(0, LINE_FLOATS, lanes):
                runs = [
                    corner.corner(0, column + it).start[Span(0, _SQUARE)] for it in range(lanes)
                ]
                loaded = [concatenate(runs[lane::_SQUARE]) for lane in range(_SQUARE)]
                for step, value in enumerate(transpose_groups(loaded)):
                    out.row(row + step)[Span(first + column, lanes)] = value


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
    task_rows: Int,
    task_columns: Int,
) -> None:
    """Copies `slabs` matrices. The columns of `out` are adjacent.

    `axes` has the size and both strides of each axis that counts the slabs, innermost first.
    """
    lanes, across, down = target().lanes, ceil_div(columns, task_columns), ceil_div(rows, task_rows)
    for task in loop(*team.share(slabs * down * across)):
        top, first = task // across % down * task_rows, task % across * task_columns
        bottom, stop = minimum(top + task_rows, rows), minimum(first + task_columns, columns)
        slab, read, written = Variable(task // (down * across)), Variable(0), Variable(0)
        for axis in loop(0, 3 * outer_axes, 3):
            read += slab % axes[axis] * axes[axis + 1]
            written += slab % axes[axis] * axes[axis + 2]
            slab.set(slab // axes[axis])
        x, y = source + read, out + written
        for is_gathered in either(column_stride > 1):
            if is_gathered:
                is_turned = (
                    (row_stride == 1) & (bottom - top >= _SQUARE) & (stop - first >= LINE_FLOATS)
                )
                with when(is_turned):
                    matrices = Matrix(x, 1, column_stride), Matrix(y, out_row_stride)
                    turned, plain = (each.corner(top, first) for each in matrices)
                    _transpose(turned, plain, bottom - top, stop - first)
                for at in vectors(where(is_turned, stop, first), stop):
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
    most = _TRANSPOSED_TASK if is_transposed else _TASK
    task = [
        even_block(it.size, limit, LINE_FLOATS)
        for it, limit in zip((rows, columns), most, strict=True)
    ]
    _copy_kernel(
        threads_for(out.numel() * ELEMENT_WORK // 4),
        table([number for axis in reversed(outer) for number in (axis.size, *axis.strides)]),
        *(source, out, len(outer), math.prod(axis.size for axis in outer)),
        *(rows.size, columns.size, rows.strides[0], columns.strides[0], rows.strides[1], *task),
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
