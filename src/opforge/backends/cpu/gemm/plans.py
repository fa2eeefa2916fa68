"""Matrix products of any shape and layout: which kernel, which blocks, and which threads."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import ceil_div
from ....runtime.recording import scratch
from ....spec.epilogues import Epilogue
from ..copies import all_contiguous, contiguous
from ..tuning import LINE_FLOATS, even_block, in_pairs, may_round, padded, panel_columns
from .sinks import Result, parts_kernel
from .sources import strip_stride
from .splits import Sizes, split
from .thin import outer_kernel, thin_kernel
from .tiled import gemm_kernel
from .tiling import WIDEST_BLOCK, gains_by_rounding, plan_tiled, product_threads

__all__ = ["in_integers"]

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

Strides = tuple[int, ...]  # (batch, row, column), with one of the last two 1


class _Operand(NamedTuple):
    tensor: Tensor
    strides: Strides

    def transposed(self) -> "_Operand":
        return _Operand(self.tensor, (self.strides[0], self.strides[2], self.strides[1]))


def _sizes(left: Tensor, right: Tensor) -> Sizes:
    batches, rows, depth = (1, *left.shape)[-3:]
    return Sizes(batches, rows, right.shape[-1], depth)


def in_integers(left: Tensor, right: Tensor, operation: str = "matmul") -> bool:
    """Whether this product is rounded to int16, under the precision that is set for `operation`."""
    sizes = _sizes(left, right)
    if 0 in sizes or _in_pairs(left, right) or not may_round(operation):
        return False
    return gains_by_rounding(sizes)


def _in_pairs(left: Tensor, right: Tensor) -> bool:
    return in_pairs(left.dtype, left.shape[-1]) and right.dtype is left.dtype


def _split_thin(threads: int, sizes: Sizes, by_dots: bool) -> tuple[int, int, int]:
    _, rows, columns, depth = sizes
    lines = ceil_div(columns, LINE_FLOATS)

    def cost(row_parts: int, column_parts: int, depth_parts: int) -> float:
        """Starting on a run of adjacent elements takes as long as fetching four lines of it."""
        n, k = -(-lines // column_parts) * LINE_FLOATS, depth / depth_parts
        return row_parts * ((rows + 4) * n * k + 8 * rows * k + 256 * (n if by_dots else k))

    return split(threads, sizes, cost)


def _tiled(sizes: Sizes, left: _Operand, right: _Operand, result: Result, operation: str) -> None:
    operands = left.tensor, right.tensor
    pairs, integers = _in_pairs(*operands), in_integers(*operands, operation)

    def launch(threads: int, room: Tensor, own: Result, tiling: tuple[int, ...]) -> None:
        arguments = room, *operands, *own[:3], *tiling, *left.strides, *right.strides
        gemm_kernel(threads, *arguments, pairs=pairs, integers=integers, epilogue=own.epilogue)

    places = sizes._replace(depth=sizes.depth // (1 + pairs))
    place_bytes = right.tensor.itemsize * (1 + pairs)
    plan_tiled(places, result, launch, integers=integers, place_bytes=place_bytes)


def takes_dots(sizes: Sizes, right: Strides) -> bool:
    return right[1] == 1 and (right[2] != 1 or sizes.columns == 1)


def most_thin_rows(sizes: Sizes, right: Strides) -> int:
    """That a product of these columns and this depth may have, and still pack nothing."""
    if not takes_dots(sizes, right):
        return _MOST_NARROW_ROWS if right[1] <= _NARROW_COLUMNS else _MOST_THIN_ROWS
    most_rows = _MOST_DOT_ROWS if sizes.depth <= _MODEST_DEPTH else _MOST_THIN_ROWS
    return min(most_rows, sizes.depth // 16 + 1) if sizes.depth >= _LEAST_THIN_DEPTH else 0


def _is_thin(sizes: Sizes, right: Strides) -> bool:
    return sizes.rows <= most_thin_rows(sizes, right)


def thin_blocking(box: Sizes, right: Strides, by_dots: bool, most_rows: int) -> tuple[int, ...]:
    """The fields of `ThinBlocking`, for boxes of these sizes and with room for `most_rows`."""
    _, rows, own_columns, own_depth = box
    granule = math.lcm(panel_columns(), LINE_FLOATS)
    block_columns = even_block(own_columns, WIDEST_BLOCK if by_dots else _LONGEST_RUN, granule)
    if by_dots:
        block_depth = even_block(own_depth, min(_L1_FLOATS // rows, _LONGEST_RUN), LINE_FLOATS)
    else:  # short rows that follow one another are a single stream
        deepest = max(_STREAMS, _L1_FLOATS // 2 // max(own_columns, right[1]))
        block_depth = even_block(own_depth, deepest, _STREAMS)
    stride = block_columns + most_rows * (strip_stride(block_columns) + strip_stride(block_depth))
    stride += 0 if by_dots else block_depth * block_columns
    return block_columns, block_depth, by_dots, stride


def _thin(
    threads: int, sizes: Sizes, left: _Operand, right: _Operand, result: Result, is_turned: bool
) -> None:
    _, rows, columns, depth = sizes
    by_dots = takes_dots(sizes, right.strides)
    _, column_parts, depth_parts = parts = _split_thin(threads, sizes, by_dots)
    is_whole = depth_parts == 1 and not (is_turned and result.epilogue)
    own = result if is_whole else result.in_parts(depth_parts)
    own_columns, own_depth = padded(ceil_div(columns, column_parts)), ceil_div(depth, depth_parts)
    blocking = thin_blocking(Sizes(1, rows, own_columns, own_depth), right.strides, by_dots, rows)
    thin_kernel(
        *(threads, scratch(threads * blocking[-1]), left.tensor, right.tensor, *own[:3]),
        *(*sizes, *parts, *left.strides, *right.strides),
        *(*blocking, is_turned),
        epilogue=own.epilogue,
    )
    if not is_whole:
        result.add_up(own, rows if is_turned else columns)


def _build_every_route(
    left: torch.dtype, right: torch.dtype, result: Result, operation: str
) -> None:
    """Sizes pick among these, and a new size must never have to wait for the compiler."""
    wide, whole = torch.float32, result.dtypes
    for sink, epilogue in (whole, result.epilogue), ((None, None, wide), ()):
        routes = (
            (False, False),
            (in_pairs(left, 2) and right is left, False),
            (False, may_round(operation)),
        )
        for pairs, integers in set(routes):
            gemm_kernel.build(
                wide, left, right, *sink, pairs=pairs, integers=integers, epilogue=epilogue
            )
        for operands in (left, right), (right, left):
            thin_kernel.build(wide, *operands, *sink, epilogue=epilogue)
    outer_kernel.build(left, right, result.out.dtype)
    parts_kernel.build(wide, wide, *whole, epilogue=result.epilogue)


def multiply_into(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
    operation: str = "matmul",
) -> Tensor:
    """out = epilogue(left @ right + bias), for two matrices or two equal batches of them.

    `out` is contiguous, and may split its rows over more axes. Each tensor may have its own dtype.
    """
    batches, rows, columns, depth = sizes = _sizes(left, right)
    if not out.numel():
        return out
    bias, residual = all_contiguous((bias, residual))
    result = Result(bias, residual, out, epilogue)
    _build_every_route(left.dtype, right.dtype, result, operation)
    if not depth:
        result.add_up(result.in_parts(0), columns)
        return out

    a, b = _Operand(*with_unit_stride(left)), _Operand(*with_unit_stride(right))
    threads = product_threads(sizes)
    # A few columns are a few rows of the transpose.
    turned, has_few_rows = Sizes(batches, columns, rows, depth), _is_thin(sizes, b.strides)
    may_turn = _is_thin(turned, a.transposed().strides)
    may_turn &= columns == 1 or depth >= _LEAST_THIN_DEPTH
    if batches == depth == 1 < columns and b.strides[2] == 1 and bias is None and not epilogue:
        outer_kernel(threads, a.tensor, b.tensor, out, rows, columns, a.strides[1])
    elif may_turn and (columns < rows or not has_few_rows):
        _thin(threads, turned, b.transposed(), a.transposed(), result, True)
    elif has_few_rows:
        _thin(threads, sizes, a, b, result, False)
    else:
        _tiled(sizes, a, b, result, operation)
    return out


def with_unit_stride(matrix: Tensor) -> tuple[Tensor, Strides]:
    """A matrix or a batch of them, copied only if neither its rows nor its columns are adjacent."""
    strides = (0, *matrix.stride())[-3:]
    if strides[2] != 1 and strides[1] != 1:
        if matrix.shape[-1] != 1:
            matrix = contiguous(matrix)
        strides = (0, *matrix.stride()[:-1], 1)[-3:]
    return matrix, strides
