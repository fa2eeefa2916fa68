"""Matrix products of any shape and layout: cache blocking, and the split across threads."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .. import memory
from ..jit import (
    Int,
    Pointer,
    Target,
    Team,
    Value,
    blocks,
    ceil_div,
    either,
    kernel,
    loop,
    minimum,
    target,
    vectors,
    when,
    where,
    zeros,
)
from .dots import dots
from .packing import pack_panels, pack_rows
from .sums import sum_rows_into
from .tiles import multiply
from .tuning import BLOCK_DEPTH, BLOCK_FLOATS, padded, panel_columns, threads_for, tile_rows

STRIP_ROWS = 32  # of the left operand, packed at a time: whole cache lines if it is transposed
STAGED_ROWS = 16 * STRIP_ROWS
FEW_ROWS = 8
DOT_ROWS = 24


class _Plan(NamedTuple):
    """Each thread takes a box of rows x columns x depth, so that none waits for another."""

    row_parts: int
    column_parts: int
    depth_parts: int
    block_columns: int
    block_depth: int
    right_in_place: int
    scratch_stride: int


@kernel
def _gemm_kernel(
    team: Team,
    left: Pointer,
    right: Pointer,
    bias: Pointer | None,
    out: Pointer,
    scratch: Pointer,
    batches: Int,
    rows: Int,
    columns: Int,
    depth: Int,
    left_batch_stride: Int,
    left_row_stride: Int,
    left_depth_stride: Int,
    right_batch_stride: Int,
    right_depth_stride: Int,
    right_column_stride: Int,
    row_parts: Int,
    column_parts: Int,
    depth_parts: Int,
    block_columns: Int,
    block_depth: Int,
    right_in_place: Int,
    scratch_stride: Int,
    *,
    packed: bool,
) -> None:
    """out = left @ right + bias, for left (batches, rows, depth), right (batches, depth, columns).

    `out` is (depth_parts, batches, rows, columns), and its first axis is left to be summed. A
    `packed` right operand is in panels already, and its strides are ignored.
    """
    lanes, panel = target().lanes, panel_columns()
    # One more cache line keeps the rows of a strip in different sets of the L1 cache.
    strip_stride = padded(block_depth) + 16
    first_addend = scratch + team.index * scratch_stride
    strip = first_addend + block_columns
    panels = strip + STRIP_ROWS * strip_stride
    staging = panels + block_depth * block_columns

    def right_block(source: Pointer, k: Value, size: Value, column: Value, width: Value):  # type: ignore[no-untyped-def]
        """Yields a block of the right operand as (address, row stride, panel stride)."""
        if packed:
            yield source + column * depth + k * panel, panel, depth * panel
            return
        source = source + k * right_depth_stride + column * right_column_stride
        for in_place in either((right_in_place != 0) & (width % lanes == 0)):
            if in_place:
                yield source, right_depth_stride, panel
            else:
                strides = right_depth_stride, right_column_stride
                pack_panels(source, panels, size, width, strides, size * panel)
                yield panels, panel, size * panel

    def left_strip(source: Pointer, height: Value, size: Value) -> tuple[Pointer, Value]:
        """A strip of the left operand as (address, row stride), packed only if it has to be."""
        strides = left_row_stride, left_depth_stride
        if source.dtype is not torch.float32:
            pack_rows(source, strip, height, size, strides, strip_stride)
            return strip, strip_stride
        transposed = left_depth_stride != 1
        with when(transposed):
            pack_rows(source, strip, height, size, strides, strip_stride)
        return source.unless(transposed, strip), where(transposed, strip_stride, left_row_stride)

    for task in loop(*team.share(depth_parts * batches * column_parts * row_parts)):
        slab, box = task // (column_parts * row_parts), task % (column_parts * row_parts)
        row_range = Team(box % row_parts, row_parts).share(rows, tile_rows())
        column_range = Team(box // row_parts, column_parts).share(columns, panel if packed else 16)
        first_k, last_k = Team(slab // batches, depth_parts).share(depth)
        a = left + slab % batches * left_batch_stride
        b = right + slab % batches * right_batch_stride
        for column, width in blocks(*column_range, block_columns):
            for at in vectors(0, width):
                first_addend[at.whole] = zeros(lanes)
                if bias:
                    with when(first_k == 0):
                        first_addend[at.whole] = (bias + column)[at]
            # Tiles write whole float32 vectors. Any other result waits in `staging` until it is
            # complete, and so is rounded once.
            staged = (width % lanes != 0) | (out.dtype is not torch.float32)
            sum_stride = where(staged, block_columns, columns)
            for top, extent in blocks(*row_range, where(staged, STAGED_ROWS, rows)):
                c = out + (slab * rows + top) * columns + column
                sums = c.view(torch.float32).unless(staged, staging)
                for k, size in blocks(first_k, last_k, block_depth):
                    for block, *block_strides in right_block(b, k, size, column, width):
                        for row, height in blocks(0, extent, STRIP_ROWS):
                            source = a + (top + row) * left_row_stride + k * left_depth_stride
                            factors, factor_stride = left_strip(source, height, size)
                            partial = sums + row * sum_stride
                            multiply(
                                factors,
                                block,
                                partial.unless(k == first_k, first_addend),
                                partial,
                                height,
                                ceil_div(width, lanes),
                                size,
                                factor_stride,
                                *block_strides,
                                where(k == first_k, 0, sum_stride),
                                sum_stride,
                            )
                with when(staged):
                    for row in loop(0, extent):
                        for at in vectors(0, width):
                            (c + row * columns)[at] = (staging + row * block_columns)[at.whole]


_DOT_COLUMNS = 64


@kernel
def _dots_kernel(
    team: Team,
    left: Pointer,
    right: Pointer,
    bias: Pointer | None,
    out: Pointer,
    scratch: Pointer,
    batches: Int,
    rows: Int,
    columns: Int,
    depth: Int,
    left_batch_stride: Int,
    left_row_stride: Int,
    left_depth_stride: Int,
    right_batch_stride: Int,
    right_column_stride: Int,
    scratch_stride: Int,
) -> None:
    """The same product for a few rows, when the right operand's depth axis is the adjacent one."""
    sums = scratch + team.index * scratch_stride
    factors, factor_stride = sums + rows * _DOT_COLUMNS, padded(depth)
    per_batch = ceil_div(columns, _DOT_COLUMNS)
    first, stop = team.share(batches * per_batch)
    for task in loop(first, stop):
        batch, column = task // per_batch, task % per_batch * _DOT_COLUMNS
        with when((task == first) | (column == 0)):
            strides = left_row_stride, left_depth_stride
            pack_rows(
                left + batch * left_batch_stride, factors, rows, depth, strides, factor_stride
            )
        width = minimum(columns - column, _DOT_COLUMNS)
        weights = right + batch * right_batch_stride + column * right_column_stride
        for row in loop(0, rows):
            for at in vectors(0, width):
                (sums + row * _DOT_COLUMNS)[at.whole] = (bias + column)[at] if bias else zeros(1)
        strides = factor_stride, right_column_stride, _DOT_COLUMNS, target().lanes
        dots(factors, weights, sums, rows, width, depth, *strides)
        for row in loop(0, rows):
            result = out + (batch * rows + row) * columns + column
            for at in vectors(0, width):
                result[at] = (sums + row * _DOT_COLUMNS)[at.whole]


def _even_block(total: int, limit: int, granule: int) -> int:
    """The block size, at most about `limit`, that leaves no sliver at the end of `total`."""
    return ceil_div(ceil_div(total, ceil_div(total, limit)), granule) * granule


def _split(threads: int, batches: int, rows: int, columns: int, depth: int) -> tuple[int, int, int]:
    """The parts of (rows, columns, depth) with which the slowest thread finishes first."""

    def cost(parts: tuple[int, int, int]) -> float:
        """In multiply-adds. Fetching or packing an element takes as long as about eight."""
        m = ceil_div(ceil_div(rows, tile_rows()), parts[0]) * tile_rows()
        n, k = ceil_div(ceil_div(columns, 16), parts[1]) * 16, ceil_div(depth, parts[2])
        box = m * n * k + 8 * (k * n + m * k * ceil_div(n * BLOCK_DEPTH, BLOCK_FLOATS))
        summing = 0 if parts[2] == 1 else 16 * batches * rows * columns * parts[2] + (1 << 19)
        return box * ceil_div(batches * parts[0] * parts[1] * parts[2], threads) + summing

    return min(
        (
            (row_parts, column_parts, depth_parts)
            for row_parts in range(1, threads + 1)
            for column_parts in range(1, threads // row_parts + 1)
            for depth_parts in {1, min(depth, threads // (row_parts * column_parts))}
        ),
        key=cost,
    )


@lru_cache(maxsize=4096)
def _plan(
    _: Target, threads: int, batches: int, rows: int, columns: int, depth: int, by_rows: bool
) -> _Plan:
    parts = _split(threads, batches, rows, columns, depth)
    in_place = by_rows and rows <= FEW_ROWS
    block_depth = _even_block(ceil_div(depth, parts[2]), 16 if in_place else BLOCK_DEPTH, 4)
    granule = math.lcm(panel_columns(), 16)
    limit = max(BLOCK_FLOATS // max(block_depth, 64) // granule, 1) * granule
    block_columns = _even_block(ceil_div(ceil_div(columns, 16), parts[1]) * 16, limit, granule)
    floats = (1 + block_depth + min(rows, STAGED_ROWS)) * block_columns
    floats += STRIP_ROWS * (padded(block_depth) + 16)
    return _Plan(*parts, block_columns, block_depth, in_place, floats)


def with_unit_stride(matrix: Tensor) -> tuple[Tensor, int, int, int]:
    """The matrix and its (batch, row, column) strides, copied only if neither of the last is 1."""
    *batch, row_stride, column_stride = matrix.stride()
    if column_stride != 1 and row_stride != 1:
        if matrix.shape[-1] != 1:
            matrix = matrix.contiguous()
        *batch, row_stride, column_stride = *matrix.stride()[:-1], 1
    return matrix, batch[0] if batch else 0, row_stride, column_stride


def matmul_into(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """out = left @ right + bias, for two matrices or two equal batches of them.

    `out` is contiguous, with any shape of the right size. Each tensor may have its own dtype.
    """
    *batch, rows, depth = left.shape
    batches, columns = batch[0] if batch else 1, right.shape[-1]
    if not (batches and rows and columns and depth):
        return out.zero_() if bias is None else out.copy_(bias)
    bias = None if bias is None else bias.contiguous()
    left, *left_strides = with_unit_stride(left)
    right, batch_stride, depth_stride, column_stride = with_unit_stride(right)
    # Fetching the right operand takes as long as several rows of arithmetic on it.
    threads = threads_for(batches * (rows + 4) * columns * depth)
    sizes = batches, rows, columns, depth
    if depth_stride == 1 and rows <= DOT_ROWS and depth >= 4 * rows:
        stride = rows * (_DOT_COLUMNS + padded(depth))
        tensors = left, right, bias, out, memory.workspace(threads * stride)
        _dots_kernel(threads, *tensors, *sizes, *left_strides, batch_stride, column_stride, stride)
        return out
    return _launch(
        out,
        left,
        right,
        bias,
        threads,
        sizes,
        left_strides,
        (batch_stride, depth_stride, column_stride),
    )


def _launch(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    threads: int,
    sizes: tuple[int, int, int, int],
    left_strides: Sequence[int],
    right_strides: Sequence[int] | None,  # None if it is packed
) -> Tensor:
    plan = _plan(target(), threads, *sizes, right_strides is not None and right_strides[2] == 1)
    partials = out
    if plan.depth_parts > 1:
        partials = memory.empty((plan.depth_parts, out.numel()), torch.float32)
    _gemm_kernel(
        threads,
        *(left, right, bias, partials, memory.workspace(threads * plan.scratch_stride)),
        *(*sizes, *left_strides, *(right_strides or (0, 0, 0)), *plan),
        packed=right_strides is None,
    )
    return out if partials is out else sum_rows_into(out, partials)


@kernel
def _pack_kernel(
    team: Team,
    right: Pointer,
    packed: Pointer,
    depth: Int,
    columns: Int,
    depth_stride: Int,
    column_stride: Int,
) -> None:
    first, stop = team.share(columns, panel_columns())
    source, strides = right + first * column_stride, (depth_stride, column_stride)
    pack_panels(
        source, packed + first * depth, depth, stop - first, strides, depth * panel_columns()
    )


def pack_right(right: Tensor) -> Tensor:
    """A matrix as float32 (panels, depth, `panel_columns()`), to be kept and used many times."""
    depth, columns = right.shape
    shape = ceil_div(columns, panel_columns()), depth, panel_columns()
    packed = torch.empty(shape, dtype=torch.float32, device="cpu")
    right, _, *strides = with_unit_stride(right)
    _pack_kernel(threads_for(8 * right.numel()), right, packed, depth, columns, *strides)
    return packed


def packed_matmul_into(out: Tensor, left: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """`matmul_into` for a right operand from `pack_right`. No size may be 0."""
    (rows, depth), columns = left.shape, out.shape[-1]
    left, *strides = with_unit_stride(left)
    bias = None if bias is None else bias.contiguous()
    threads = threads_for((rows + 4) * columns * depth)
    return _launch(out, left, packed, bias, threads, (1, rows, columns, depth), strides, None)
