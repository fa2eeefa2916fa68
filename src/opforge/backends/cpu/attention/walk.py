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
    FLOAT32,
    Float,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    either,
    loop,
    maximum,
    minimum,
    repeat_while,
    target,
    vectors,
    when,
    where,
    zeros,
)
from ..gemm.matrices import Matrix, Panels
from ..gemm.packing import pack
from ..gemm.quantising import Quantised
from ..gemm.sources import strip_stride
from ..gemm.tiles import Lookahead, Region, multiply
from ..tuning import LINE_FLOATS, padded, panel_columns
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


def _vectors(floats: Value) -> Value:
    return ceil_div(floats, target().lanes)


class Transposed(NamedTuple):
    """A block of keys or values as a right operand, and room for it in int16."""

    floats: Any
    rounded: Any
    is_fit: Any


class Buffers:
    """Cuts a thread's scratch into matrices. Planning runs this too, on numbers, for the size."""

    def __init__(self, sizes: Sizes, integers: bool, start: Any = 0) -> None:
        self._sizes, self._integers, self._start = sizes, integers, start
        self.size: Any = 0
        self.zeros = self.rows(1, sizes.block_keys)._replace(row_stride=0)
        self.table = self.floats(2 * len(RowTable._fields) * sizes.chunk_rows)
        self.bit_starts = self.floats(2 * sizes.strip_rows)
        self.bits = self.floats(sizes.strip_rows * MASK_ROW_BYTES // 4)
        self.peaks = self.floats(sizes.chunk_rows)
        self.queries = self.rows(sizes.chunk_rows, sizes.width)
        self.transposed_keys = self.transposed(sizes.width)
        self.scores = self.rows(sizes.strip_rows, sizes.block_keys)

    def floats(self, count: Any) -> Any:
        start, self.size = self._start + self.size, self.size + padded(count)
        return start

    def rows(self, count: Any, columns: Any) -> Matrix:
        return Matrix(self.floats(count * strip_stride(columns)), strip_stride(columns))

    def transposed(self, width: Any) -> Transposed:
        keys, rows = self._sizes.block_keys, self._sizes.strip_rows
        rounded = sum(Quantised.sizes(rows, width, keys)) if self._integers else 0
        return Transposed(
            self.floats(keys * width),
            self.floats(rounded) if self._integers else None,
            self.floats(1),
        )

    def panels(self, depth: Any, columns: Any) -> Any:
        return self.floats(depth * ceil_div(columns, panel_columns()) * panel_columns())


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
            self._lookahead = Lookahead(self._needed_next(start + size, high, reads, writes))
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

    def _quantised(self, buffer: Transposed, width: Value) -> Quantised:
        return Quantised.at(buffer.rounded, self._sizes.strip_rows, width, self._sizes.block_keys)[
            0
        ]

    def pack_transposed(self, tensor: Heads, buffer: Transposed, left: Matrix) -> None:
        """The block's rows of the tensor, for `multiply_by_keys` with the chunk's `left`."""
        start, size = self._block
        source = self._task.matrix(tensor, start)
        transposed, block = (
            Matrix(source.row(start), 1, source.row_stride),
            packed(buffer.floats, tensor.width),
        )
        pack(transposed, block, tensor.width, size)
        if buffer.rounded:
            sizes = minimum(self._rows, self._sizes.strip_rows), tensor.width, _vectors(size)
            buffer.is_fit[0] = (
                self._quantised(buffer, tensor.width).take_right(block, left, *sizes).to(FLOAT32)
            )

    def multiply_by_keys(
        self, strip: Strip, left: Matrix, buffer: Transposed, width: Value, product: Matrix
    ) -> None:
        """The strip's rows of `left` times its keys' rows of what `buffer` holds."""
        own, sizes = left.corner(strip.row), (strip.height, _vectors(strip.width), width)
        others = self._buffers.zeros, product, sizes, self._upcoming(strip)
        if buffer.rounded:
            quantised = self._quantised(buffer, width).from_column(strip.offset, width)
            is_rounded = quantised.take_left(own, strip.height, width, buffer.is_fit[0] != 0.0)
        for rounds in either(is_rounded) if buffer.rounded else [False]:
            if rounds:
                quantised.multiply(*others)
            else:
                multiply(own, packed(buffer.floats + strip.offset * width, width), *others)

    def accumulate(
        self, strip: Strip, left: Matrix, block: Panels, sums: Matrix, width: Value
    ) -> None:
        """Adds to the strip's rows of `sums` its scores times its keys' rows of `block`."""
        right = block._replace(start=block.start + strip.offset * block.row_stride)
        own, sizes = sums.corner(strip.row), (strip.height, _vectors(width), strip.width)
        multiply(left, right, own, own, sizes, self._upcoming(strip))

    def accumulate_by_keys(
        self, strip: Strip, left: Matrix, rows: Matrix, sums: Matrix, width: Value
    ) -> None:
        """Adds to its keys' rows of the block's `sums` the transposed scores times its `rows`."""
        right = Panels(rows.row(strip.row), rows.row_stride, panel_columns())
        own, sizes = sums.corner(strip.offset), (strip.width, _vectors(width), strip.height)
        multiply(left, right, own, own, sizes, self._upcoming(strip), transposed=True)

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


def packed(buffer: Pointer, depth: Value) -> Panels:
    return Panels(buffer, panel_columns(), depth * panel_columns())


def clear(start: Pointer, floats: Value) -> None:
    """Up to the end of a cache line."""
    for first in loop(0, floats, LINE_FLOATS):
        start[Span(first, LINE_FLOATS)] = zeros(LINE_FLOATS)
