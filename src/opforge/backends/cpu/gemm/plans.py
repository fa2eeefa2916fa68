"""Matrix products of any shape and layout: which kernel, which blocks, and which threads."""

import math

import torch
from torch import Tensor

from ....jit import ceil_div, target
from ..plans import Plan, remembered
from ..rows.sums import plan_sums
from ..tuning import (
    BLOCK_DEPTH,
    BLOCK_FLOATS,
    LINE_FLOATS,
    in_pairs,
    padded,
    panel_columns,
    threads_for,
    tile_rows,
)
from .splits import Sizes, split
from .thin import outer_kernel, thin_kernel
from .tiled import STRIP_ROWS, gemm_kernel, strip_stride

# Packing an operand costs as much as using it for about eight rows, so fewer read it as it lies.
# More do if little of it is live at once: with a modest depth, or with rows of a few lines.
_MOST_THIN_ROWS = 8
_MOST_DOT_ROWS, _MODEST_DEPTH = 16, 2048
_MOST_NARROW_ROWS, _NARROW_COLUMNS = 32, 128
_LEAST_THIN_DEPTH = 32  # that outweighs summing across lanes, or storing elements one by one

# A thin product's blocks are long in the adjacent axis, which is what the CPU's prefetcher follows.
_LONGEST_RUN = 4096
_STREAMS = 8  # rows of the right operand that tiles read at once: one set of L1 holds as many
_L1_FLOATS = 8192

_WIDEST_BLOCK = 1024  # of a shallow product, which would otherwise stage megabytes
_STAGED_ROWS = 8 * STRIP_ROWS  # the right operand is packed anew for this many, at a cost of 3%
_MOST_THREADS_IN_FULL_BLOCKS = 16  # staging triples the scratch, which more threads cannot afford

Strides = tuple[int, ...]  # (batch, row, column), with one of the last two 1
# Those of (left, right, bias, out).
Dtypes = tuple[torch.dtype | None, torch.dtype | None, torch.dtype | None, torch.dtype]


def even_block(total: int, limit: int, granule: int) -> int:
    """The block size, at most about `limit`, that leaves no sliver at the end of `total`."""
    return ceil_div(ceil_div(total, ceil_div(total, limit)), granule) * granule


def _split_tiled(threads: int, sizes: Sizes) -> tuple[int, int, int]:
    _, rows, columns, depth = sizes
    height, widest = tile_rows(), BLOCK_FLOATS // BLOCK_DEPTH
    tiles, lines = ceil_div(rows, height), ceil_div(columns, LINE_FLOATS)

    def cost(row_parts: int, column_parts: int, depth_parts: int) -> float:
        """Fetching or packing an element takes as long as about eight multiply-adds."""
        m, n = -(-tiles // row_parts) * height, -(-lines // column_parts) * LINE_FLOATS
        return depth / depth_parts * (m * n + 8 * (n + m * max(n / widest, 1)))

    return split(threads, sizes, cost)


def _split_thin(threads: int, sizes: Sizes, by_dots: bool) -> tuple[int, int, int]:
    _, rows, columns, depth = sizes
    lines = ceil_div(columns, LINE_FLOATS)

    def cost(row_parts: int, column_parts: int, depth_parts: int) -> float:
        """Starting on a run of adjacent elements takes as long as fetching four lines of it."""
        n, k = -(-lines // column_parts) * LINE_FLOATS, depth / depth_parts
        return row_parts * ((rows + 4) * n * k + 8 * rows * k + 256 * (n if by_dots else k))

    return split(threads, sizes, cost)


def _summed(multiply: Plan, parts: int, size: int, dtype: torch.dtype) -> Plan:
    """Adds up the results of `size` elements that `multiply` leaves for parts of the depth."""
    if parts == 1:
        return multiply
    add = plan_sums(torch.float32, dtype, parts, size, size)
    working = max(multiply.scratch_floats, add.scratch_floats)

    def run(scratch: int, *tensors: int) -> None:
        partials = scratch + 4 * working
        multiply.run(scratch, *tensors[:-1], partials)
        add.run(scratch, partials, tensors[-1])

    return Plan(working + parts * size, run)


def _plan_tiled(threads: int, dtypes: Dtypes, sizes: Sizes, left: Strides, right: Strides) -> Plan:
    batches, rows, columns, depth = sizes
    pairs = in_pairs(dtypes[0], depth) and dtypes[1] is dtypes[0]
    sizes = sizes._replace(depth=(depth := depth // (1 + pairs)))
    row_parts, column_parts, depth_parts = parts = _split_tiled(threads, sizes)
    out = dtypes[3] if depth_parts == 1 else torch.float32
    own_depth = ceil_div(depth, depth_parts)
    block_depth = even_block(own_depth, BLOCK_DEPTH, 4)
    granule = math.lcm(panel_columns(), LINE_FLOATS)
    is_staged = out is not torch.float32 or columns % target().lanes != 0
    floats = BLOCK_FLOATS // (2 if is_staged and threads > _MOST_THREADS_IN_FULL_BLOCKS else 1)
    widest = max(min(floats // block_depth, _WIDEST_BLOCK) // granule, 1) * granule
    block_columns = even_block(padded(ceil_div(columns, column_parts)), widest, granule)
    if own_depth <= block_depth:
        block_rows, staged_rows = rows, STRIP_ROWS
    else:
        own_rows = ceil_div(rows, row_parts * tile_rows()) * tile_rows()
        block_rows = staged_rows = even_block(own_rows, _STAGED_ROWS, STRIP_ROWS)
    if not is_staged:
        staged_rows = 0
    stride = (1 + block_depth + staged_rows) * block_columns + STRIP_ROWS * strip_stride(
        block_depth
    )
    multiply = gemm_kernel.prepare(
        threads,
        *(torch.float32, *dtypes[:3], out),
        *(*sizes, *parts, *left, *right, block_rows, block_columns, block_depth, stride),
        pairs=pairs,
    )
    return _summed(
        Plan(threads * stride, multiply), depth_parts, batches * rows * columns, dtypes[3]
    )


def _takes_dots(sizes: Sizes, right: Strides) -> bool:
    return right[1] == 1 and (right[2] != 1 or sizes.columns == 1)


def _is_thin(sizes: Sizes, right: Strides) -> bool:
    _, rows, _, depth = sizes
    if _takes_dots(sizes, right):
        most_rows = _MOST_DOT_ROWS if depth <= _MODEST_DEPTH else _MOST_THIN_ROWS
        return rows <= most_rows and depth >= max(16 * (rows - 1), _LEAST_THIN_DEPTH)
    return rows <= (_MOST_NARROW_ROWS if right[1] <= _NARROW_COLUMNS else _MOST_THIN_ROWS)


def _plan_thin(
    threads: int, dtypes: Dtypes, sizes: Sizes, left: Strides, right: Strides, is_transposed: bool
) -> Plan:
    batches, rows, columns, depth = sizes
    by_dots = _takes_dots(sizes, right)
    _, column_parts, depth_parts = parts = _split_thin(threads, sizes, by_dots)
    own_columns, own_depth = padded(ceil_div(columns, column_parts)), ceil_div(depth, depth_parts)
    granule = math.lcm(panel_columns(), LINE_FLOATS)
    block_columns = even_block(own_columns, _WIDEST_BLOCK if by_dots else _LONGEST_RUN, granule)
    if by_dots:
        block_depth = even_block(own_depth, min(_L1_FLOATS // rows, _LONGEST_RUN), LINE_FLOATS)
    else:  # short rows that follow one another are a single stream
        deepest = max(_STREAMS, _L1_FLOATS // 2 // max(own_columns, right[1]))
        block_depth = even_block(own_depth, deepest, _STREAMS)
    stride = block_columns + rows * (strip_stride(block_columns) + strip_stride(block_depth))
    stride += 0 if by_dots else block_depth * block_columns
    multiply = thin_kernel.prepare(
        threads,
        *(torch.float32, *dtypes[:3], dtypes[3] if depth_parts == 1 else torch.float32),
        *(*sizes, *parts, *left, *right, block_columns, block_depth),
        *(by_dots, is_transposed, stride),
    )
    return _summed(
        Plan(threads * stride, multiply), depth_parts, batches * rows * columns, dtypes[3]
    )


@remembered
def _compile_every_route(dtypes: Dtypes) -> None:
    """Sizes pick among these, and a new size must never have to wait for the compiler."""
    left, right, bias, result = dtypes
    for out in result, torch.float32:
        for pairs in {False, in_pairs(left, 2) and right is left}:
            gemm_kernel.prepare(1, torch.float32, left, right, bias, out, pairs=pairs)
        for operands in (left, right), (right, left):
            thin_kernel.prepare(1, torch.float32, *operands, bias, out)
    outer_kernel.prepare(1, torch.float32, left, right, result)
    plan_sums(torch.float32, result, 1, 1, 1)


def _transposed(strides: Strides) -> Strides:
    return strides[0], strides[2], strides[1]


@remembered
def plan_matmul(dtypes: Dtypes, sizes: Sizes, left: Strides, right: Strides) -> Plan:
    """Runs on (left, right, bias if any, out). No size is 0."""
    batches, rows, columns, depth = sizes
    # Fetching an operand takes as long as several rows of arithmetic on it.
    threads = threads_for(batches * ((rows + 4) * (columns + 4) - 16) * depth)
    _compile_every_route(dtypes)
    if batches == depth == 1 and right[2] == 1 and dtypes[2] is None and columns > 1:
        tensors = torch.float32, *dtypes[:2], dtypes[3]
        return Plan(0, outer_kernel.prepare(threads, *tensors, rows, columns, left[1]))

    # A few columns are a few rows of the transpose.
    other = Sizes(batches, columns, rows, depth), _transposed(right), _transposed(left)
    is_thin = _is_thin(sizes, right)
    may_turn = _is_thin(other[0], other[2]) and (columns == 1 or depth >= _LEAST_THIN_DEPTH)
    if may_turn and (columns < rows or not is_thin):
        plan = _plan_thin(threads, (dtypes[1], dtypes[0], *dtypes[2:]), *other, True)
        return plan._replace(run=lambda scratch, a, b, *others: plan.run(scratch, b, a, *others))
    if is_thin:
        return _plan_thin(threads, dtypes, sizes, left, right, False)
    return _plan_tiled(threads, dtypes, sizes, left, right)


def with_unit_stride(matrix: Tensor) -> tuple[Tensor, Strides]:
    """A matrix or a batch of them, copied only if neither its rows nor its columns are adjacent."""
    strides = (0, *matrix.stride())[-3:]
    if strides[2] != 1 and strides[1] != 1:
        if matrix.shape[-1] != 1:
            matrix = matrix.contiguous()
        strides = (0, *matrix.stride()[:-1], 1)[-3:]
    return matrix, strides
