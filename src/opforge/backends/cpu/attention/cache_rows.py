"""Appends to a key-value cache, and copies it for attention that is not ours."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import (
    INT32,
    INT64,
    Address,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    ceil_div,
    constant,
    either,
    fold,
    kernel,
    loop,
    magnitude,
    maximum,
    minimum,
    routine,
    vectors,
    when,
    zeros,
)
from ....jit.formats import narrow, widen
from ....runtime.recording import empty
from ..tuning import ELEMENT_WORK, split_for
from .tasks import HeadTensor

__all__ = ["cache_rows"]

_TASK_ROWS = 64


class NewRows(NamedTuple):
    """One row for each head of each batch, with any strides."""

    start: Address = None
    batch_stride: Int = 0
    head_stride: Int = 0
    column_stride: Int = 0

    @staticmethod
    def of(new: Tensor | None) -> "NewRows":
        if new is None:
            return NewRows()
        return NewRows(new, new.stride(0), new.stride(1), new.stride(3))

    def append(self, batch: Value, head: Value, row: Pointer, width: Int, failed: Pointer) -> None:
        """Writes one head's row, and sets `failed` if a finite value becomes infinite."""
        source = self.start + batch * self.batch_stride + head * self.head_stride
        _write_row(source, self.column_stride, row, width, failed)


def strided_elements(start: Pointer, stride: Value, count: Value) -> Iterator[tuple[Span, Value]]:
    """Yields elements with their places among `count`: as vectors if adjacent, or else singly."""
    for are_adjacent in either(stride == 1):
        if are_adjacent:
            for at in vectors(0, count):
                yield at, start[at]
        else:
            for index in loop(0, count):
                yield Span(index, 1), start[index * stride]


def fail_if(condition: Value, failed: Pointer) -> None:
    with when(condition):
        failed[0] = constant(1, INT64)


@routine
def _write_row(source: Pointer, stride: Int, row: Pointer, width: Int, failed: Pointer) -> None:
    for at, value in strided_elements(source, stride, width):
        row[at] = value
        if row.dtype is not source.dtype:
            stored = widen(narrow(value, row.dtype), row.dtype)
            overflows = (magnitude(stored) == math.inf) & (magnitude(value) < math.inf)
            fail_if(fold(overflows.to(INT32), maximum) != 0, failed)


class _Copy(NamedTuple):
    batches: Int
    heads: Int
    capacity: Int
    repeats: Int
    window: Int


@kernel
def _cache_rows_kernel(
    team: Team,
    rows: HeadTensor,
    new: NewRows,
    length: Pointer | None,
    out: Pointer,
    failed: Pointer,
    copy: _Copy,
) -> None:
    last = length[0] if length else copy.capacity - 1
    is_valid = (last >= 0) & (last < copy.capacity)
    fail_if(~is_valid, failed)
    tasks_per_head = ceil_div(copy.capacity, _TASK_ROWS)
    with when(is_valid):
        for task in loop(*team.share(copy.batches * copy.heads * tasks_per_head)):
            batch = task // tasks_per_head // copy.heads
            head = task // tasks_per_head % copy.heads
            top = task % tasks_per_head * _TASK_ROWS
            bottom = minimum(top + _TASK_ROWS, copy.capacity)
            source = rows.start + batch * rows.batch_stride + head * rows.head_stride
            if length:
                with when((top <= last) & (last < bottom)):
                    new.append(batch, head, source + last * rows.row_stride, rows.width, failed)
            start, stop = (
                minimum(maximum(end, top), bottom) for end in (last + 1 - copy.window, last + 1)
            )
            for sequence in loop(batch * copy.repeats, (batch + 1) * copy.repeats):
                own = out + (sequence * copy.heads + head) * copy.capacity * rows.width
                for row in loop(start, stop):
                    for at in vectors(0, rows.width):
                        (own + row * rows.width)[at] = (source + row * rows.row_stride)[at]
                for low, high in (top, start), (stop, bottom):
                    for at in vectors(low * rows.width, high * rows.width):
                        own[at] = zeros(at.lanes)


def cache_rows(
    rows: Tensor,
    new: Tensor | None,
    length: Tensor | None,
    repeats: int,
    dtype: torch.dtype,
    window: int,
    failed: Tensor,
) -> Tensor:
    batches, heads, capacity, width = rows.shape
    out = empty((batches * repeats, heads, capacity, width), dtype)
    split = split_for(out.numel() * ELEMENT_WORK // 4)
    copy = _Copy(batches, heads, capacity, repeats, min(window or capacity, capacity))
    _cache_rows_kernel(split, HeadTensor.of(rows), NewRows.of(new), length, out, failed, copy)
    return out
