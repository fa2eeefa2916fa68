"""Decides which products are thin, and plans their partitions and blocks."""

import math

from ....jit import Split, ceil_div, target
from ..arena import ThreadScratch
from ..tuning import LINE_FLOATS, even_block, padded
from .blocking import WIDEST_BLOCK
from .matrices import Extent, MatrixBatch, panel_columns
from .partitions import Partitioning, ProductShape, partitioned
from .sinks import Result
from .thin import ThinBlocks, ThinWorkspace, thin_kernel

# Packing an operand costs as much as using it for about eight rows, so fewer read it in place.
# More do if little of it is live at once: with a modest depth, or with rows of a few lines.
_MOST_THIN_ROWS = 8
_MOST_DOT_ROWS, _MODEST_DEPTH = 16, 2048
# Tiles of eight rows read a row-major operand so seldom that packing pays only later (Zen 5).
_MOST_ROWS_IN_TALL_TILES = 24
_MOST_NARROW_ROWS, _NARROW_COLUMNS = 32, 128
LEAST_THIN_DEPTH = 32  # that outweighs summing across lanes, or storing elements one by one

# A thin product's blocks are long in the adjacent axis, which is what the CPU's prefetcher follows.
_LONGEST_RUN = 4096
_STREAMS = 8  # rows of the right operand that tiles read at once: one set of L1 holds as many
_L1_FLOATS = 8192


def _has_tall_tiles() -> bool:
    return target().name == "avx512"


def _streams(rows: int) -> int:
    """Returns the rows of the right operand to read at once. More save passes over the sums."""
    if rows <= 4 or not _has_tall_tiles():
        return _STREAMS
    return 2 * _STREAMS if rows <= _MOST_THIN_ROWS else 4 * _STREAMS


def takes_dots(shape: ProductShape, right: MatrixBatch) -> bool:
    return right.row_stride == 1 and (right.column_stride != 1 or shape.columns == 1)


def most_thin_rows(shape: ProductShape, right: MatrixBatch) -> int:
    """Returns the most rows for which a product of these columns and this depth skips packing."""
    if not takes_dots(shape, right):
        if right.row_stride <= _NARROW_COLUMNS:
            return _MOST_NARROW_ROWS
        return _MOST_ROWS_IN_TALL_TILES if _has_tall_tiles() else _MOST_THIN_ROWS
    most_rows = _MOST_DOT_ROWS if shape.depth <= _MODEST_DEPTH else _MOST_THIN_ROWS
    return min(most_rows, shape.depth // 16 + 1) if shape.depth >= LEAST_THIN_DEPTH else 0


def partition_thin(split: Split, shape: ProductShape, by_dots: bool) -> Partitioning:
    _, rows, columns, depth = shape
    lines = ceil_div(columns, LINE_FLOATS)

    def cost(row_parts: int, column_parts: int, depth_parts: int) -> float:
        # Starting on a run of adjacent elements takes as long as fetching four lines of it.
        n = -(-lines // column_parts) * LINE_FLOATS
        k = depth / depth_parts
        return row_parts * ((rows + 4) * n * k + 8 * rows * k + 256 * (n if by_dots else k))

    return partitioned(split, shape, cost)


def thin_blocks(partition: Extent, right: MatrixBatch, by_dots: bool, most_rows: int) -> ThinBlocks:
    """Returns the blocks for a partition of this extent, with room for `most_rows`."""
    rows, columns, depth = partition
    granule = math.lcm(panel_columns(), LINE_FLOATS)
    nc = even_block(
        columns, WIDEST_BLOCK if by_dots or rows > _MOST_THIN_ROWS else _LONGEST_RUN, granule
    )
    if by_dots:
        kc = even_block(depth, min(_L1_FLOATS // rows, _LONGEST_RUN), LINE_FLOATS)
    else:  # short rows that follow one another are a single stream
        deepest = max(_streams(rows), _L1_FLOATS // 2 // max(columns, right.row_stride))
        kc = even_block(depth, deepest, _STREAMS)
    return ThinBlocks(most_rows, nc, kc, by_dots)


def plan_thin(
    split: Split,
    shape: ProductShape,
    left: MatrixBatch,
    right: MatrixBatch,
    result: Result,
    is_transposed: bool = False,
) -> None:
    """Plans a product of a few rows. If `is_transposed`, the result is its transpose."""
    by_dots = takes_dots(shape, right)
    partitioning = partition_thin(split, shape, by_dots)
    split = split.within(partitioning.total)
    depth_parts = partitioning.parts.depth
    is_complete = depth_parts == 1 and not (is_transposed and result.epilogue)
    own = result if is_complete else result.in_parts(depth_parts)
    _, columns, depth = partitioning.largest
    sizes = thin_blocks(Extent(shape.rows, padded(columns), depth), right, by_dots, shape.rows)
    thin_kernel(
        split,
        ThreadScratch.allocate(split.threads, ThinWorkspace(sizes).size),
        left,
        right,
        own.tensors,
        partitioning,
        sizes,
        is_transposed,
        epilogue=own.epilogue,
    )
    if not is_complete:
        result.add_up(own, shape.rows if is_transposed else shape.columns)
