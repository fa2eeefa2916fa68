"""Copies and fills, which bring tensors into the layouts that the other kernels read."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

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
from ...runtime.recording import Reinterpreted, empty
from .axes import axis_table, merged_axes
from .gemm.matrices import Matrix
from .tuning import ELEMENT_WORK, LINE_FLOATS, even_block, split_for

__all__ = ["converted", "zeros_like"]

# These are the most rows and columns that one task copies.
_TASK = 32, 2048
_TRANSPOSED_TASK = 128, 128
_SQUARE = 4  # the side of a block that is transposed in registers


class _CopyBatch(NamedTuple):
    """The matrices of a copy, and the size of a task. The output's columns are adjacent."""

    outer_axes: Int  # how many axes count the matrices
    matrices: Int
    rows: Int
    columns: Int
    row_stride: Int
    column_stride: Int
    out_row_stride: Int
    task_rows: Int
    task_columns: Int


def _transpose(source: Matrix, out: Matrix, rows: Value, columns: Value) -> None:
    """Copies a block whose source has adjacent rows, by transposing squares in registers.

    The block has at least `_SQUARE` rows and `LINE_FLOATS` columns. Each pass fills one cache line
    of every row, and the last pass or square may overlap the one before.
    """
    lanes = target().lanes
    size = source.start.dtype.itemsize
    for start in loop(0, columns, LINE_FLOATS):
        first = minimum(start, columns - LINE_FLOATS)
        for top in loop(0, rows, _SQUARE):
            row = minimum(top, rows - _SQUARE)
            corner = source.corner(row, first)
            for step in range(_SQUARE):
                ahead = LINE_FLOATS + top // _SQUARE % _SQUARE * _SQUARE + step
                corner.corner(0, ahead).start.prefetch()
                (out.row(row + step) + first + CACHE_LINE // size).prefetch(write=True)
            for column in range(0, LINE_FLOATS, lanes):
                runs = [
                    corner.corner(0, column + lane).start[Span(0, _SQUARE)] for lane in range(lanes)
                ]
                loaded = [concatenate(runs[lane::_SQUARE]) for lane in range(_SQUARE)]
                for step, value in enumerate(transpose_groups(loaded)):
                    out.row(row + step)[Span(first + column, lanes)] = value


def _gather(x: Matrix, y: Matrix, top: Value, bottom: Value, first: Value, stop: Value) -> None:
    """Copies a block whose source has no adjacent columns: by `_transpose`, or else by elements."""
    rows_adjoin: Any = x.row_stride == 1
    is_transposed = rows_adjoin & (bottom - top >= _SQUARE) & (stop - first >= LINE_FLOATS)
    with when(is_transposed):
        source = x._replace(row_stride=1).corner(top, first)
        _transpose(source, y.corner(top, first), bottom - top, stop - first)
    for at in vectors(where(is_transposed, stop, first), stop):
        # Past the last column the loads repeat it.
        columns = [minimum(stop - 1, at.offset + lane) for lane in range(target().lanes)]
        for row in loop(top, bottom):
            values = [x.start[row * x.row_stride + column * x.column_stride] for column in columns]
            y.row(row)[at] = concatenate(values)


def copy_block(x: Matrix, y: Matrix, top: Value, bottom: Value, first: Value, stop: Value) -> None:
    """Copies a block from a matrix with any strides to one whose columns are adjacent."""
    for is_gathered in either(x.column_stride > 1):
        if is_gathered:
            _gather(x, y, top, bottom, first, stop)
            continue
        for is_repeated in either(x.column_stride == 0):
            for row in loop(top, bottom):
                for at in vectors(first, stop):
                    y.row(row)[at] = x.row(row)[0 if is_repeated else at]


@kernel
def _copy_kernel(
    team: Team, axes: Pointer, source: Pointer, out: Pointer, batch: _CopyBatch
) -> None:
    """Copies a batch of matrices. `axes` is the `axis_table` of the axes that count them."""
    across = ceil_div(batch.columns, batch.task_columns)
    down = ceil_div(batch.rows, batch.task_rows)
    for task in loop(*team.share(batch.matrices * down * across)):
        top = task // across % down * batch.task_rows
        first = task % across * batch.task_columns
        bottom = minimum(top + batch.task_rows, batch.rows)
        stop = minimum(first + batch.task_columns, batch.columns)
        index = Variable(task // (down * across))
        read, written = Variable(0), Variable(0)
        for axis in loop(0, 3 * batch.outer_axes, 3):
            read += index % axes[axis] * axes[axis + 1]
            written += index % axes[axis] * axes[axis + 2]
            index.set(index // axes[axis])
        x = Matrix(source + read, batch.row_stride, batch.column_stride)
        y = Matrix(out + written, batch.out_row_stride)
        copy_block(x, y, top, bottom, first, stop)


@kernel
def _fill_kernel(team: Team, out: Pointer, size: Int, byte: Int) -> None:
    for at in vectors(*team.share(size, 128), joined=4):
        out[at] = byte.to(INT8)


def copy_into(out: Tensor, source: Tensor) -> Tensor:
    """Copies `source`, broadcast and converted, into a tensor that has no gaps."""
    if not out.numel():
        return out
    layout = out.shape, source.expand(out.shape).stride(), out.stride()
    order = sorted(range(out.dim()), key=out.stride, reverse=True)
    shape, *strides = ([numbers[axis] for axis in order] for numbers in layout)
    *outer, columns = merged_axes(shape, strides, 2)
    is_transposed = columns.strides[0] > 1
    rows = min(outer, key=lambda axis: axis.strides[0] or math.inf) if is_transposed else outer[-1]
    outer.remove(rows)
    most_rows, most_columns = _TRANSPOSED_TASK if is_transposed else _TASK
    batch = _CopyBatch(
        outer_axes=len(outer),
        matrices=math.prod(axis.size for axis in outer),
        rows=rows.size,
        columns=columns.size,
        row_stride=rows.strides[0],
        column_stride=columns.strides[0],
        out_row_stride=rows.strides[1],
        task_rows=even_block(rows.size, most_rows, LINE_FLOATS),
        task_columns=even_block(columns.size, most_columns, LINE_FLOATS),
    )
    split = split_for(out.numel() * ELEMENT_WORK // 4)
    _copy_kernel(split, axis_table(outer), source, out, batch)
    return out


def converted(x: Tensor, dtype: torch.dtype, strides: Sequence[int] = ()) -> Tensor:
    return copy_into(empty(x.shape, dtype, strides), x)


def fill(out: Tensor, byte: int = 0) -> Tensor:
    """Sets every byte of a tensor that has no gaps."""
    _fill_kernel(split_for(out.nbytes * 2), Reinterpreted(out, torch.uint8), out.nbytes, byte)
    return out


def zeroed(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return fill(empty(shape, dtype))


def zeros_like(x: Tensor) -> Tensor:
    return zeroed(x.shape, x.dtype)


def contiguous(x: Tensor) -> Tensor:
    """Returns x if it is contiguous, and otherwise a contiguous copy."""
    # A view is often contiguous only at size 1, and a later size must not wait for the compiler.
    if x.is_floating_point():
        _copy_kernel.build(torch.int64, x.dtype, x.dtype)
    return x if x.is_contiguous() else converted(x, x.dtype)


def contiguous_or_none(x: Tensor | None) -> Tensor | None:
    return None if x is None else contiguous(x)


def all_contiguous(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    return list(map(contiguous_or_none, tensors))


def with_adjacent_columns(x: Tensor, width: int | None = None) -> Tensor:
    """Returns x, or a copy if its columns are apart. A `width` first broadcasts its last axis."""
    if width is not None and x.shape[-1:] != (width,):
        x = x.expand(*x.shape[:-1], width)
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else contiguous(x)


def as_rows(x: Tensor) -> Tensor:
    """Merges all axes but the last: in a view if the rows are evenly spaced, or else in a copy."""
    if x.dim() == 2:
        return x
    *others, rows = merged_axes(x.shape[:-1], [x.stride()[:-1]], 1)
    if others or not x.numel():
        return contiguous(x).view(x.shape[:-1].numel(), x.shape[-1])
    return x.as_strided((rows.size, x.shape[-1]), (rows.strides[0], x.stride(-1)))
