"""The one loop nest that feeds every micro-kernel, for one thread's partition of a product.

    for each NC columns:
        for each MC rows:
            for each KC terms:
                pack a *block* of the right operand
                for each *strip* of rows:
                    pack the strip
                    for each *sweep* of the block's columns:
                        run the register tiles, and hand complete sums to the output

A loop without a size is left out at compile time. An ordinary product has no sweeps: its block
stays in L2 while strips pass through L1. Weights that were packed or quantised earlier need no
buffer, so their block spans all columns. The strip then stays in cache, and the weights stream past
it a sweep at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....jit import BOOL, Int, Value, blocks, constant, maximum, minimum, where
from .matrices import Extent, Matrix, Position, Range
from .microkernels.record import LeftPacker, MicroKernel, RightPacker
from .outputs import Output, Progress
from .partitions import Partition
from .prefetching import Region
from .sources import Source


class Loops(NamedTuple):
    """The size of each loop of the driver, and how it uses the caches.

    Without sweeps, it needs `nc` and `kc`, and fetches the next strip while it multiplies one. With
    so few rows that waiting for the right operand would count for more, `bursts` is not 0, and the
    next block is fetched instead, in that many bursts of cache lines for each pause of a tile.

    If `is_reversed`, the blocks of the depth and the sweeps go backwards, and so begin with the
    weights that an earlier call has left in the cache.
    """

    nc: Int = None
    mc: Int = None
    kc: Int = None
    strip_rows: Int = None
    sweep_columns: Int = None
    bursts: Int = 0
    is_reversed: Value | None = None


class _Piece(NamedTuple):
    """One round of a loop. It is the first or the last in time, whichever way the loop goes."""

    start: Value
    size: Value
    is_first: Value
    is_last: Value


def _pieces(whole: Range, size: Int, is_reversed: Value | None = None) -> Iterator[_Piece]:
    start, stop = whole
    if size is None:
        yield _Piece(start, stop - start, constant(1, BOOL), constant(1, BOOL))
        return
    if is_reversed is not None:
        last_start = start + (stop - start - 1) // size * size
    for first, length in blocks(start, stop, size):
        piece = _Piece(first, length, first == start, first + size >= stop)
        if is_reversed is not None:
            mirrored = where(is_reversed, start + last_start - first, first)
            piece = piece._replace(start=mirrored, size=minimum(stop - mirrored, size))
        yield piece


@dataclass(frozen=True, eq=False)
class Driver:
    """A product of two sources into an output. A source that has no packer is packed already."""

    kernel: MicroKernel
    left: Source
    right: Source
    output: Output
    loops: Loops
    left_packer: LeftPacker | None = None
    right_packer: RightPacker | None = None

    def multiply(self, partition: Partition) -> None:
        loops = self.loops
        for columns in _pieces(partition.columns, loops.nc):
            mc = None if loops.mc is None else self.output.most_rows(columns.size, loops.mc)
            for rows in _pieces(partition.rows, mc):
                for depth in _pieces(partition.depth, loops.kc, loops.is_reversed):
                    self._multiply_block(
                        partition,
                        Position(rows.start, columns.start, depth.start),
                        Extent(rows.size, columns.size, depth.size),
                        Progress(rows.start, depth.is_first, depth.is_last),
                    )

    def _multiply_block(
        self, partition: Partition, corner: Position, whole: Extent, progress: Progress
    ) -> None:
        loops = self.loops
        block = self._packed_block(corner, whole)
        has_sweeps = loops.sweep_columns is not None
        if not has_sweeps:
            next_block = self._next_block(partition, corner, whole, progress.is_last)
        for rows in _pieces((corner.row, corner.row + whole.rows), loops.strip_rows):
            at = corner._replace(row=rows.start)
            extent = whole._replace(rows=rows.size)
            strip = self.left.read(at, extent)
            if self.left_packer:
                strip = self.left_packer.pack(strip, extent, block)
            if has_sweeps:
                self._sweep(strip, block, at, extent, progress)
            else:
                upcoming = self._after_strip(rows, corner, whole, next_block)
                self._run_tiles(strip, block, at, extent, progress, upcoming)

    def _packed_block(self, corner: Position, whole: Extent) -> Any:
        def sample() -> tuple[Matrix, Value]:
            assert self.left_packer
            first = whole._replace(rows=minimum(whole.rows, self.loops.strip_rows))
            return self.left_packer.unrounded(self.left.read(corner, first), first), first.rows

        block = self.right.read(corner, whole)
        return self.right_packer.pack(block, whole, sample) if self.right_packer else block

    def _sweep(
        self, strip: Any, block: Any, corner: Position, whole: Extent, progress: Progress
    ) -> None:
        size = self.loops.sweep_columns
        is_reversed = self.loops.is_reversed
        stride = size if is_reversed is None else where(is_reversed, -size, size)
        for columns in _pieces((corner.column, corner.column + whole.columns), size, is_reversed):
            at = corner._replace(column=columns.start)
            following = self.right.region(
                corner._replace(column=columns.start + stride), whole._replace(columns=size)
            )
            self._run_tiles(
                strip,
                block.from_column(columns.start - corner.column),
                at,
                whole._replace(columns=columns.size),
                progress,
                following.only_if(~columns.is_last),
            )

    def _run_tiles(
        self,
        strip: Any,
        block: Any,
        at: Position,
        extent: Extent,
        progress: Progress,
        upcoming: Region,
    ) -> None:
        addend, sums = self.output.begin(at, extent, progress)
        self.kernel.multiply(strip, block, addend, sums, extent, upcoming)
        self.output.end(sums, at, extent, progress)

    def _next_block(
        self, partition: Partition, corner: Position, whole: Extent, ends_depth: Value
    ) -> Region:
        """Returns the memory of the right operand's next block, which is empty after the last."""
        k = where(ends_depth, partition.depth[0], corner.k + whole.depth)
        column = where(ends_depth, corner.column + whole.columns, corner.column)
        columns = minimum(partition.columns[1] - column, self.loops.nc)
        depth = minimum(partition.depth[1] - k, self.loops.kc)
        region = self.right.region(Position(corner.row, column, k), Extent(0, columns, depth))
        return region.only_if(columns > 0)._replace(bursts=self.loops.bursts)

    def _after_strip(
        self, rows: _Piece, corner: Position, whole: Extent, next_block: Region
    ) -> Region:
        """Returns what to fetch during a strip: the next strip, or its share of the next block."""
        done = rows.start + rows.size - corner.row
        next_rows = minimum(whole.rows - done, rows.size)
        next_strip = self.left.region(
            corner._replace(row=corner.row + done), whole._replace(rows=next_rows)
        )
        # Only full tiles pause to fetch.
        pausing_rows = maximum(whole.rows - whole.rows % self.kernel.row_granule, 1)
        start, stop = (minimum(row, pausing_rows) for row in (done - rows.size, done))
        share = next_block.part(start, stop, pausing_rows)
        return next_strip.unless(self.loops.bursts > 0, share)
