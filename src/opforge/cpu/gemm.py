"""Matrix products of any shape and layout: which kernel, which blocks, and which threads."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import memory
from ..jit import ceil_div
from .gemm_kernels import (
    DOT_COLUMNS,
    STAGED_ROWS,
    STRIP_ROWS,
    dots_kernel,
    gemm_kernel,
    outer_kernel,
    pack_kernel,
    strip_stride,
)
from .plans import Plan, remembered
from .sums import plan_sums
from .tuning import (
    BLOCK_DEPTH,
    BLOCK_FLOATS,
    LINE_FLOATS,
    in_pairs,
    padded,
    panel_columns,
    threads_for,
    tile_rows,
)

# Packing a weight costs as much as using it for about eight rows, so few rows read it as it lies.
_MOST_DOT_ROWS = 16  # when its depth axis is the adjacent one
_MOST_IN_PLACE_ROWS = 12  # when its columns are
_IN_PLACE_DEPTH = 16  # each of those rows is a stream for the prefetcher to follow

Strides = tuple[int, ...]  # (batch, row, column), with one of the last two 1
Dtypes = tuple[
    torch.dtype, torch.dtype | None, torch.dtype | None, torch.dtype
]  # left, right, bias, out


class Sizes(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int


def even_block(total: int, limit: int, granule: int) -> int:
    """The block size, at most about `limit`, that leaves no sliver at the end of `total`."""
    return ceil_div(ceil_div(total, ceil_div(total, limit)), granule) * granule


def _in_place_depth(depth: int, row_bytes: int) -> int:
    """Rows a whole number of pages apart share one set of L1, which shows once they miss L3."""
    return _IN_PLACE_DEPTH // (2 if row_bytes % 4096 == 0 and depth * row_bytes > 12 << 20 else 1)


def _split(threads: int, sizes: Sizes) -> tuple[int, int, int]:
    """The parts of (rows, columns, depth) with which the slowest thread finishes first."""
    batches, rows, columns, depth = sizes

    def cost(parts: tuple[int, int, int]) -> float:
        """In multiply-adds. Fetching or packing an element takes as long as about eight."""
        m = ceil_div(rows, parts[0] * tile_rows()) * tile_rows()
        n, k = padded(ceil_div(columns, parts[1])), ceil_div(depth, parts[2])
        box = m * n * k + 8 * (k * n + m * k * ceil_div(n * BLOCK_DEPTH, BLOCK_FLOATS))
        summing = 0 if parts[2] == 1 else 16 * batches * rows * columns * parts[2] + (1 << 17)
        return box * ceil_div(batches * math.prod(parts), threads) + summing

    return min(
        (
            (row_parts, column_parts, depth_parts)
            for row_parts in range(1, threads + 1)
            for column_parts in range(1, threads // row_parts + 1)
            for depth_parts in {1, min(depth, threads // (row_parts * column_parts))}
        ),
        key=cost,
    )


@remembered
def _compile_every_route(dtypes: Dtypes, packed: bool) -> None:
    """Sizes pick among these, and a new size must never have to wait for the compiler."""
    for out in dtypes[3], torch.float32:
        for pairs in {False, in_pairs(dtypes[0], 2)}:
            gemm_kernel.prepare(1, torch.float32, *dtypes[:3], out, packed=packed, pairs=pairs)
    if not packed:
        dots_kernel.prepare(1, torch.float32, *dtypes)
        outer_kernel.prepare(1, torch.float32, *dtypes[:2], dtypes[3])
    plan_sums(torch.float32, dtypes[3], 1, 1, 1)


@remembered
def plan_matmul(dtypes: Dtypes, sizes: Sizes, left: Strides, right: Strides | None) -> Plan:
    """Runs on (left, right, bias if any, out). No size is 0. A packed `right` has no strides."""
    batches, rows, columns, depth = sizes
    # Fetching the right operand takes as long as several rows of arithmetic on it.
    threads = threads_for(batches * (rows + 4) * columns * depth)
    _compile_every_route(dtypes, right is None)
    if batches == depth == 1 and right and right[2] == 1 and dtypes[2] is None:
        tensors = torch.float32, *dtypes[:2], dtypes[3]
        return Plan(0, outer_kernel.prepare(threads, *tensors, rows, columns, left[1]))
    if right and right[1] == 1 and rows <= _MOST_DOT_ROWS and depth >= 16 * (rows - 1):
        stride = rows * (DOT_COLUMNS + padded(depth))
        scalars = *sizes, *left, right[0], right[2], stride
        return Plan(
            threads * stride, dots_kernel.prepare(threads, torch.float32, *dtypes, *scalars)
        )

    in_place = right is not None and right[2] == 1 and rows <= _MOST_IN_PLACE_ROWS
    # A packed operand has the left one's dtype in all but name.
    pairs = in_pairs(dtypes[0], depth) and (not right or dtypes[1] is dtypes[0]) and not in_place
    sizes = sizes._replace(depth=(depth := depth // (1 + pairs)))
    _, column_parts, depth_parts = parts = _split(threads, sizes)
    deepest = BLOCK_DEPTH
    if in_place and right and dtypes[1]:
        deepest = _in_place_depth(depth, right[1] * dtypes[1].itemsize)
    block_depth = even_block(ceil_div(depth, depth_parts), deepest, 4)
    granule = math.lcm(panel_columns(), LINE_FLOATS)
    widest = max(BLOCK_FLOATS // max(block_depth, _IN_PLACE_DEPTH) // granule, 1) * granule
    block_columns = even_block(padded(ceil_div(columns, column_parts)), widest, granule)
    stride = (1 + block_depth + min(rows, STAGED_ROWS)) * block_columns + STRIP_ROWS * strip_stride(
        block_depth
    )
    multiply = gemm_kernel.prepare(
        threads,
        *(torch.float32, *dtypes[:3], dtypes[3] if depth_parts == 1 else torch.float32),
        *(*sizes, *left, *(right or (0, 0, 0))),
        *(*parts, block_columns, block_depth, in_place, stride),
        packed=right is None,
        pairs=pairs,
    )
    if depth_parts == 1:
        return Plan(threads * stride, multiply)

    size = batches * rows * columns
    add = plan_sums(torch.float32, dtypes[3], depth_parts, size, size)
    working = max(threads * stride, add.scratch_floats)

    def run(scratch: int, *tensors: int) -> None:
        partials = scratch + 4 * working
        multiply(scratch, *tensors[:-1], partials)
        add.run(scratch, partials, tensors[-1])

    return Plan(working + depth_parts * size, run)


def with_unit_stride(matrix: Tensor) -> tuple[Tensor, Strides]:
    """A matrix or a batch of them, copied only if neither its rows nor its columns are adjacent."""
    strides = (0, *matrix.stride())[-3:]
    if strides[2] != 1 and strides[1] != 1:
        if matrix.shape[-1] != 1:
            matrix = matrix.contiguous()
        strides = (0, *matrix.stride()[:-1], 1)[-3:]
    return matrix, strides


def _plan_for(
    left: Tensor, right: Tensor, bias: Tensor | None, columns: int, dtype: torch.dtype, packed: bool
) -> tuple[Plan, list[Tensor | None]]:
    """The plan, and the operands in layouts that it can read."""
    batches, rows, depth = (1, *left.shape)[-3:]
    bias = None if bias is None else bias.contiguous()
    left, left_strides = with_unit_stride(left)
    right, right_strides = (right, None) if packed else with_unit_stride(right)
    dtypes = left.dtype, right.dtype, None if bias is None else bias.dtype, dtype
    sizes = Sizes(batches, rows, columns, depth)
    return plan_matmul(dtypes, sizes, left_strides, right_strides), [left, right, bias]


def matmul_into(
    out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None, *, packed: bool = False
) -> Tensor:
    """out = left @ right + bias, for two matrices or two equal batches of them.

    `out` is contiguous, and may split its rows over more axes. Each tensor may have its own dtype.
    A `packed` right operand comes from `pack_right`.
    """
    if not (left.numel() and out.numel()):
        return out.zero_() if bias is None else out.copy_(bias)
    plan, operands = _plan_for(left, right, bias, out.shape[-1], out.dtype, packed)
    plan(*operands, out)
    return out


def prepare_product(
    shape: tuple[int, ...], left: Tensor, right: Tensor, bias: Tensor | None
) -> Callable[..., Tensor] | None:
    """Makes results of this shape from operands that lie like these. None if they need copying."""
    if not (left.numel() and right.numel()):
        return None
    dtype = left.dtype
    plan, operands = _plan_for(left, right, bias, shape[-1], dtype, packed=False)
    if not all(map(operator.is_, operands, (left, right, bias))):
        return None

    def run(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        plan(left, right, bias, out := memory.empty(shape, dtype))
        return out

    return run


def pack_right(right: Tensor) -> Tensor:
    """A matrix as float32 places (panels, depth, `panel_columns()`), to keep and use many times."""
    pairs = in_pairs(right.dtype, len(right))
    depth, columns = len(right) // (1 + pairs), right.shape[1]
    packed = memory.lasting(ceil_div(columns, panel_columns()) * depth * panel_columns())
    right, strides = with_unit_stride(right)
    pack_kernel(
        threads_for(8 * right.numel()), right, packed, depth, columns, *strides[1:], pairs=pairs
    )
    return packed
