"""The threads, boxes and blocks of a tiled product, whatever its sources are."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ....jit import ceil_div, target
from ....runtime.recording import scratch
from ..tuning import (
    BLOCK_FLOATS,
    LINE_FLOATS,
    MOST_THREADS_IN_FULL_BLOCKS,
    deepest_block,
    deepest_rounded_block,
    even_block,
    padded,
    panel_columns,
    repays_rounding,
    threads_for,
    tile_rows,
)
from .quantising import Quantised
from .sinks import Result
from .sources import strip_stride
from .splits import Sizes, split
from .tiled import STRIP_ROWS
from .tiles import bursts_for

# Up to here, fetching the right operand ahead gains 5 to 15% when it comes from memory (Zen 5).
_MOST_WAITING_ROWS = 256
WIDEST_BLOCK = 1024  # of a shallow product, which would otherwise stage megabytes
_ALL_ROWS = 1 << 60
_STAGED_ROWS = 8 * STRIP_ROWS  # the right operand is packed anew for this many, at a cost of 3%

# Takes the threads, their scratch, the result, and the fields of `Boxes` and of `Blocking`.
Launcher = Callable[[int, Tensor, Result, tuple[int, ...]], None]


def product_threads(sizes: Sizes) -> int:
    """Fetching an operand takes as long as several rows of arithmetic on it."""
    batches, rows, columns, depth = sizes
    return threads_for(batches * ((rows + 4) * (columns + 4) - 16) * depth)


def split_tiled(
    threads: int, sizes: Sizes, integers: bool = False, splits_depth: bool = True
) -> tuple[int, int, int]:
    _, rows, columns, depth = sizes
    height, widest = tile_rows(), BLOCK_FLOATS // deepest_block()
    tiles, lines = ceil_div(rows, height), ceil_div(columns, LINE_FLOATS)
    # Packing an element of the right operand, and fetching one of the left, in multiply-adds.
    packing, fetching = (64, 24) if integers else (8, 8)

    def cost(row_parts: int, column_parts: int, depth_parts: int) -> float:
        m, n = -(-tiles // row_parts) * height, -(-lines // column_parts) * LINE_FLOATS
        k = depth / depth_parts if splits_depth else depth
        return k * (m * n + packing * n + fetching * m * max(n / widest, 1))

    return split(threads, sizes, cost)


def gains_by_rounding(sizes: Sizes, splits_depth: bool = True) -> bool:
    parts = split_tiled(product_threads(sizes), sizes, True, splits_depth)
    return repays_rounding(*map(ceil_div, sizes[1:], parts))


def blocking_for(
    box: Sizes, threads: int, is_staged: bool, integers: bool, place_bytes: int
) -> tuple[int, ...]:
    """The fields of `Blocking`, for boxes of these sizes. It also serves those with other rows."""
    _, own_rows, own_columns, own_depth = box
    floats = BLOCK_FLOATS // (2 if is_staged and threads > MOST_THREADS_IN_FULL_BLOCKS else 1)
    bursts = 0
    if own_rows <= _MOST_WAITING_ROWS:
        bursts = bursts_for(own_rows, place_bytes)
        floats //= 1 if integers else 4  # which leaves room in L2 for the next block
    if integers:
        block_depth = even_block(own_depth, deepest_rounded_block(), 2 * LINE_FLOATS)
    else:  # a few columns leave room for a deeper block, and so for fewer passes over the sums
        deepest = min(max(deepest_block(), floats // own_columns), WIDEST_BLOCK)
        block_depth = even_block(own_depth, deepest, 4)
    granule = math.lcm(panel_columns(), LINE_FLOATS)
    widest = max(min(floats // block_depth, WIDEST_BLOCK) // granule, 1) * granule
    widest = own_columns if own_columns * block_depth <= floats + 4 * own_columns else widest
    block_columns = even_block(own_columns, min(widest, WIDEST_BLOCK), granule)
    if own_depth <= block_depth:
        block_rows, staged_rows = _ALL_ROWS, STRIP_ROWS
    else:
        block_rows = staged_rows = even_block(
            own_rows + -own_rows % tile_rows(), _STAGED_ROWS, STRIP_ROWS
        )
    stride = (1 + block_depth + (staged_rows if is_staged else 0)) * block_columns
    stride += STRIP_ROWS * strip_stride(block_depth)
    stride += sum(Quantised.sizes(STRIP_ROWS, block_depth, block_columns)) if integers else 0
    return block_rows, block_columns, block_depth, bursts, stride


def plan_tiled(
    sizes: Sizes,
    result: Result,
    launch: Launcher,
    *,
    integers: bool,
    place_bytes: int,
    splits_depth: bool = True,
    is_even: bool = True,
) -> None:
    """`place_bytes` are those that one packed place of the right operand comes from.

    A result whose rows are not evenly spaced is always staged.
    """
    (_, rows, columns, depth), threads = sizes, product_threads(sizes)
    row_parts, column_parts, depth_parts = parts = split_tiled(
        threads, sizes, integers, splits_depth
    )
    own = result if depth_parts == 1 else result.in_parts(depth_parts)
    own_rows = ceil_div(rows, row_parts)
    own_columns, own_depth = padded(ceil_div(columns, column_parts)), ceil_div(depth, depth_parts)
    is_staged = own.out.dtype is not torch.float32 or columns % target().lanes != 0 or not is_even
    blocking = blocking_for(
        Sizes(1, own_rows, own_columns, own_depth), threads, is_staged, integers, place_bytes
    )
    launch(threads, scratch(threads * blocking[-1]), own, (*sizes, *parts, *blocking))
    if own is not result:
        result.add_up(own, columns)
