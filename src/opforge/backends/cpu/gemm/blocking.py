"""Plans the threads, partitions and block sizes of a blocked product, whatever its sources are."""

import math
from collections.abc import Callable

import torch

from ....jit import Split, ceil_div
from ..arena import ThreadScratch
from ..tuning import (
    LINE_FLOATS,
    affordable,
    block_floats,
    even_block,
    int16_pays,
    max_int16_kc,
    max_kc,
    split_for,
)
from .blocked import STRIP_ROWS, BlockedLaunch, BlockSizes, Workspace
from .matrices import Extent
from .microkernels.record import MicroKernel
from .microkernels.table import allowed_int16, select
from .outputs import ALL_ROWS
from .partitions import Partitioning, ProductShape, partitioned
from .prefetching import bursts_for
from .sinks import Result

# Up to here, fetching the right operand ahead gains 5 to 15% when it comes from memory (Zen 5).
_MOST_WAITING_ROWS = 256
WIDEST_BLOCK = 1024  # of a shallow product, which would otherwise stage megabytes
_STAGED_ROWS = 8 * STRIP_ROWS  # the right operand is packed anew for this many, at a cost of 3%

# The work of packing a word of the right operand and of fetching one of the left, in multiply-adds.
_COPYING_WORK = 8, 8
_ROUNDING_WORK = 64, 24  # in int16
# That of starting on a row of the result. The CPU's prefetcher runs on into the next thread's part
# of a row, which halves the speed of a shallow product that is cut by columns (Zen 5).
_ROW_WORK = 2048


def product_split(shape: ProductShape) -> Split:
    """Returns how to share a product. Fetching an operand counts as four rows of arithmetic."""
    batches, rows, columns, depth = shape
    return split_for(batches * ((rows + 4) * (columns + 4) - 16) * depth)


def partition_blocked(
    split: Split,
    shape: ProductShape,
    micro_kernel: MicroKernel,
    splits_depth: bool = True,
    column_granule: int = LINE_FLOATS,
) -> Partitioning:
    _, rows, columns, depth = shape
    mr = micro_kernel.row_granule
    widest = block_floats() // max_kc()
    tiles = ceil_div(rows, mr)
    lines = ceil_div(columns, column_granule)
    packing, fetching = _ROUNDING_WORK if micro_kernel.fallback else _COPYING_WORK

    def cost(row_parts: int, column_parts: int, depth_parts: int) -> float:
        m = -(-tiles // row_parts) * mr
        n = -(-lines // column_parts) * column_granule
        k = depth / depth_parts if splits_depth else depth
        return k * (m * n + packing * n + fetching * m * max(n / widest, 1)) + _ROW_WORK * m

    return partitioned(split, shape, cost)


def float_kernels(operation: str) -> list[MicroKernel]:
    """Returns the micro-kernels among which `float_kernel` chooses."""
    int16 = allowed_int16(operation)
    return [select(torch.float32), *([int16] if int16 else [])]


def float_kernel(shape: ProductShape, operation: str, splits_depth: bool = True) -> MicroKernel:
    """Returns the int16 micro-kernel if it is allowed and pays, or else that of float32."""
    if int16 := allowed_int16(operation):
        evenly = Split(product_split(shape).threads)
        partitioning = partition_blocked(evenly, shape, int16, splits_depth)
        if int16_pays(*partitioning.largest):
            return int16
    return select(torch.float32)


def block_sizes(
    micro_kernel: MicroKernel, partition: Extent, threads: int, is_staged: bool, itemsize: int
) -> BlockSizes:
    """Returns the blocks for a partition of this extent. They also serve one with other rows.

    `itemsize` is that of the right operand in memory.
    """
    rows, columns, depth = partition
    mr = micro_kernel.row_granule
    granule = micro_kernel.depth_granule
    steps = depth // granule
    is_int16 = micro_kernel.fallback is not None
    words = affordable(block_floats(), threads) if is_staged else block_floats()
    bursts = 0
    if rows <= _MOST_WAITING_ROWS:
        bursts = bursts_for(rows // mr, itemsize * granule)
        words //= 1 if is_int16 else 4  # which leaves room in L2 for the next block

    if is_int16:
        block_steps = even_block(steps, max_int16_kc(), 2 * LINE_FLOATS)
    else:  # a few columns leave room for a deeper block, and so for fewer passes over the sums
        deepest = min(max(max_kc(), words // columns), WIDEST_BLOCK)
        block_steps = even_block(steps, deepest, 4)

    column_granule = math.lcm(micro_kernel.nr, LINE_FLOATS)
    widest = max(min(words // block_steps, WIDEST_BLOCK) // column_granule, 1) * column_granule
    if columns * block_steps <= words + 4 * columns:
        widest = columns
    nc = even_block(columns, min(widest, WIDEST_BLOCK), column_granule)

    if steps <= block_steps:
        mc, staged_rows = ALL_ROWS, STRIP_ROWS
    else:
        mc = staged_rows = even_block(rows + -rows % mr, _STAGED_ROWS, STRIP_ROWS)
    return BlockSizes(mc, nc, block_steps * granule, staged_rows if is_staged else 0, bursts)


def plan_blocked(
    micro_kernel: MicroKernel,
    shape: ProductShape,
    result: Result,
    launch: Callable[[Split, BlockedLaunch, Result], None],
    *,
    itemsize: int,
    splits_depth: bool = True,
    has_even_rows: bool = True,
    column_granule: int = LINE_FLOATS,
    may_shrink: bool = False,
) -> None:
    """Calls `launch` with the split, the blocking and the result that the kernel should write.

    If the depth is split, that result holds partial sums, which are then added up. `itemsize` is
    that of the right operand. A result whose rows are not evenly spaced is always staged. Threads
    cut the columns at multiples of `column_granule`. A product that `may_shrink` at run time is
    not cut into tasks, which could then be too small to repay their packing.
    """
    granule = micro_kernel.depth_granule
    in_steps = shape._replace(depth=shape.depth // granule)
    split = product_split(in_steps)
    split = Split(split.threads) if may_shrink else split
    partitioning = partition_blocked(split, in_steps, micro_kernel, splits_depth, column_granule)
    split = split.within(partitioning.total)
    threads = split.threads
    parts = partitioning.parts
    own = result if parts.depth == 1 else result.in_parts(parts.depth)
    has_whole_vectors = shape.columns % micro_kernel.column_granule == 0
    is_staged = not (own.out.dtype is torch.float32 and has_whole_vectors and has_even_rows)

    rows, columns, steps = partitioning.largest
    partition = Extent(rows, columns + -columns % column_granule, steps * granule)
    sizes = block_sizes(micro_kernel, partition, threads, is_staged, itemsize)
    scratch = ThreadScratch.allocate(threads, Workspace(micro_kernel, sizes).size)
    launch(split, BlockedLaunch(scratch, Partitioning(shape, parts), sizes), own)
    if own is not result:
        result.add_up(own, shape.columns)
