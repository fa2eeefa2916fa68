"""The order in which both passes of attention visit the scores, and what they need on the way.

A task takes

    a chunk of rows, widened once,
        against a block of keys, packed once for the chunk,
            a strip of rows at a time, whose scores stay in the cache.

No strip computes the keys before or after all that its rows can see.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ....jit import (
    Float,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    loop,
    maximum,
    minimum,
    repeat_while,
    vectors,
    when,
    where,
    zeros,
)
from ..arena import Arena
from ..gemm.matrices import Extent, Matrix, Panels, panel_columns
from ..gemm.microkernels.record import MicroKernel
from ..gemm.microkernels.table import select
from ..gemm.prefetching import Region, RegionQueue
from ..tuning import LINE_FLOATS
from .masks import MASK_ROW_BYTES, RowTable, add_bias, draw_rows, hide, hide_outside, seen_width
from .tasks import Heads, Pages, Sizes, Task


class Settings(NamedTuple):
    scale: Float
    bias_scale: Float
    boost: Float
    threshold: Int
    before: Int
    after: Int
    from_end: Int


class Traffic(NamedTuple):
    """Tensors that have a row for each query, and those that have one for each key."""

    by_queries: Sequence[Heads]
    by_keys: Sequence[Heads] = ()


class Masks(NamedTuple):
    """Any of their addresses may be 0."""

    bias: Heads
    hidden: Heads
    seed: Pointer
    bits: Pointer


class Strip(NamedTuple):
    row: Value  # in the chunk
    height: Value
    key: Value  # the first, in the sequence
    offset: Value  # of that key in the block: whole panels
    width: Value


class Transposed(NamedTuple):
    """The packers of a product whose right operand is a block of keys or values, transposed."""

    left: Any
    right: Any


class Buffers(Arena):
    """Cuts a thread's scratch into matrices. Planning runs this too, on numbers, for the size."""

    def __init__(self, sizes: Sizes, micro_kernel: MicroKernel, start: Any = 0) -> None:
        super().__init__(start)
        self._sizes = sizes
        self.micro_kernel = micro_kernel
        self.zeros = self.matrix(1, sizes.block_keys)._replace(row_stride=0)
        self.table = self.take(2 * len(RowTable._fields) * sizes.chunk_rows)
        self.bit_starts = self.take(2 * sizes.strip_rows)
        self.bits = self.take(sizes.strip_rows * MASK_ROW_BYTES // 4)
        self.peaks = self.take(sizes.chunk_rows)
        self.queries = self.matrix(sizes.chunk_rows, sizes.width)
        self.transposed_keys = self.transposed(sizes.width)
        self.scores = self.matrix(sizes.strip_rows, sizes.block_keys)

    def transposed(self, width: Any) -> Transposed:
        kernel = self.micro_kernel
        most = Extent(self._sizes.strip_rows, self._sizes.block_keys, width)
        return Transposed(
            kernel.left_packer(kernel, self, most), kernel.right_packer(kernel, self, most)
        )

    def panels(self, depth: Any, columns: Any) -> Any:
        return self.take(depth * ceil_div(columns, panel_columns()) * panel_columns())


class Walk:
    """One thread's way through its tasks. Its generators nest, in the order in which they stand."""

    def __init__(
        self,
        sizes: Sizes,
        settings: Settings,
        masks: Masks,
        buffers: Buffers,
        pages: Pages | None = None,
    ) -> None:
        self._pages = pages
        self._sizes, self._settings, self._masks, self._buffers = sizes, settings, masks, buffers
        self._table = RowTable.at(buffers.table.view(torch.int64), sizes.chunk_rows)
        clear(buffers.zeros.start, sizes.block_keys)

    def tasks(
        self, team: Team, claimed: Pointer, spans: Pointer, is_early: Value | None = None
    ) -> Iterator[Task]:
        sizes = self._sizes
        count, spare = sizes.chunks * sizes.key_parts, self._buffers.zeros.start
        for index, following in team.claim(count, claimed, is_early):
            self._task = task = Task(index, sizes, spans, spare, self._pages)
            self._next_task = Task(minimum(following, count - 1), sizes, spans, spare, self._pages)
            self._shift = where(self._settings.from_end != 0, task.keys - task.queries, 0)
            yield task

    def load_chunk(self, query: Heads) -> Value:
        """Scales the task's queries into their buffer, and returns how many there are."""
        task, sizes, table, masks = self._task, self._sizes, self._table, self._masks
        self._rows = task.height
        for row in loop(0, self._rows):
            table.diagonal[row] = task.position(task.top + row) + self._shift
            table.bias[row] = task.mask_offset(masks.bias.strides, task.top + row)
            table.hidden[row] = task.mask_offset(masks.hidden.strides, task.top + row)
            table.score[row] = task.first_score(task.top + row)
            source, buffer = task.row(query, task.top + row), self._buffers.queries.row(row)
            for at in vectors(0, sizes.width):
                buffer[at.whole] = at.fill(source[at] * self._settings.scale, 0.0)
        return self._rows

    def _band(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The range of keys that rows on these diagonals may see, were there no ends."""
        return first - self._settings.before, last + self._settings.after + 1

    def seen_keys(self, part: Value) -> tuple[Value, Value]:
        """The range that a chunk of this slab may see. Past the last row, it is empty."""
        task, top = self._task, part * self._sizes.chunk_rows
        bottom = minimum(top + self._sizes.chunk_rows, task.rows) - 1
        band = self._band(*(task.position(row) + self._shift for row in (top, bottom)))
        low, high = (minimum(maximum(end, 0), task.keys) for end in band)
        return where(top < task.rows, low, task.keys), high

    def key_blocks(
        self, low: Value, high: Value, reads: Traffic, writes: Traffic
    ) -> Iterator[tuple[Value, Value]]:
        """Yields (first key, keys). No block crosses the end of a page."""
        for start in repeat_while(following := Variable(low), high):
            size = minimum(high - start, self._sizes.block_keys)
            if self._pages:
                size = minimum(size, self._pages.size - start % self._pages.size)
            following.set(start + size)
            self._block = start, size
            self._lookahead = RegionQueue(self._needed_next(start + size, high, reads, writes))
            yield start, size

    def _needed_next(
        self, start: Value, stop: Value, reads: Traffic, writes: Traffic
    ) -> list[Region]:
        """A head's rows are short and far apart, so the CPU does not fetch them by itself.

        That is the next block of keys, from `start`, and the buffer for this block's results. After
        the last, it is the buffer for this chunk's results, and the beginning of the next task.
        """
        task, following, sizes, is_last = self._task, self._next_task, self._sizes, start >= stop
        next_keys, regions = where(is_last, following.keys, stop - start), []

        def fetch(tensor: Heads, first: Pointer, rows: Value) -> None:
            regions.append(Region.of(Matrix(first, tensor.strides.row), rows, tensor.width))

        for each in reads.by_keys:
            first = (
                task.matrix(each, start).row(start).unless(is_last, following.matrix(each).start)
            )
            fetch(each, first, minimum(next_keys, sizes.block_keys))
        for each in writes.by_keys:
            fetch(each, task.matrix(each).row(self._block[0]), self._block[1])
        for owner, tensors in (task, writes.by_queries), (following, reads.by_queries):
            rows = owner.position(owner.height)
            for each in tensors:
                fetch(each, owner.row(each, owner.top), where(is_last, rows, 0))
        return regions

    def strips(self) -> Iterator[Strip]:
        (start, size), (bias, hidden, *_) = self._block, self._masks
        for row, height in blocks(0, self._rows, self._sizes.strip_rows):
            low, high = self._band(*(self._table.diagonal[at] for at in (row, row + height - 1)))
            offset = maximum(low - start, 0) // panel_columns() * panel_columns()
            key, table = start + offset, self._table.from_row(row)
            width = minimum(high, start + size) - key
            for mask, offsets in (hidden, table.hidden), (bias, table.bias):
                width = seen_width(
                    mask.start, offsets, key, height, width, self._buffers.bit_starts
                )
            with when(width > 0):
                yield Strip(row, height, key, offset, width)

    def pack_transposed(self, tensor: Heads, packers: Transposed, left: Matrix) -> None:
        """Packs the block's rows of the tensor, for `multiply_by_keys` with the chunk's `left`."""
        start, size = self._block
        transposed = self._task.matrix(tensor, start).corner(start).transposed()
        sample = left, minimum(self._rows, self._sizes.strip_rows)
        packers.right.pack(transposed, Extent(self._rows, size, tensor.width), lambda: sample)

    def multiply_by_keys(
        self, strip: Strip, left: Matrix, packers: Transposed, width: Value, product: Matrix
    ) -> None:
        """Multiplies the strip's rows of `left` by its keys' rows of the packed block."""
        extent = Extent(strip.height, strip.width, width)
        block = packers.right.block(width).from_column(strip.offset)
        rows = packers.left.pack(left.corner(strip.row), extent, block)
        zeros, upcoming = self._buffers.zeros, self._upcoming(strip)
        self._buffers.micro_kernel.multiply(rows, block, zeros, product, extent, upcoming)

    def accumulate(
        self, strip: Strip, left: Matrix, block: Panels, sums: Matrix, width: Value
    ) -> None:
        """Adds to the strip's rows of `sums` its scores times its keys' rows of `block`."""
        own = sums.corner(strip.row)
        extent = Extent(strip.height, width, strip.width)
        right = block.from_step(strip.offset)
        select(torch.float32).multiply(left, right, own, own, extent, self._upcoming(strip))

    def accumulate_by_keys(
        self, strip: Strip, left: Matrix, rows: Matrix, sums: Matrix, width: Value
    ) -> None:
        """Adds to its keys' rows of the block's `sums` the transposed scores times its `rows`."""
        own = sums.corner(strip.offset)
        select(torch.float32).multiply(
            left.transposed(),
            Panels.in_place(rows.corner(strip.row)),
            own,
            own,
            Extent(strip.width, width, strip.height),
            self._upcoming(strip),
            is_column_major=True,
        )

    def _upcoming(self, strip: Strip) -> Region:
        """A pass has about two tensors for each of its products."""
        return self._lookahead.take(2 * strip.height)

    def mask(self, strip: Strip) -> None:
        """Finishes the strip's scores, and pads their rows with -inf to whole steps."""
        scores, table = self._buffers.scores, self._table.from_row(strip.row)
        (bias, hidden, *_), settings = self._masks, self._settings
        box = scores.row_stride, strip.height, strip.width
        with when(bias.start.exists):
            add_bias(scores.start, bias.start + strip.key, table.bias, *box, settings.bias_scale)
        with when(hidden.start.exists):
            hide(scores.start, hidden.start + strip.key, table.hidden, *box)
        band = -settings.before - strip.key, settings.after + 1 - strip.key
        hide_outside(scores.start, table.diagonal, *box, *band)

    def kept(self, strip: Strip) -> tuple[Pointer, Pointer]:
        """A dropout mask, at address 0 if there is none, and each row's first bit in it."""
        (*_, seed, given), buffers = self._masks, self._buffers
        drawn, starts = buffers.bits.view(torch.uint8), buffers.bit_starts.view(torch.int64)
        firsts = self._table.score + strip.row
        with when(seed.exists):
            box = strip.key, strip.height, strip.width
            draw_rows(seed, firsts, drawn, starts, *box, self._settings.threshold)
        with when(given.exists):
            for row in loop(0, strip.height):
                starts[row] = firsts[row] + strip.key
        return given.unless(seed.exists, drawn), starts


def clear(start: Pointer, floats: Value) -> None:
    """Up to the end of a cache line."""
    for first in loop(0, floats, LINE_FLOATS):
        start[Span(first, LINE_FLOATS)] = zeros(LINE_FLOATS)
