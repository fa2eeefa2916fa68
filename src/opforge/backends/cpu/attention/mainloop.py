"""The loops that both passes of attention share, and the arguments that both take.

    for each task: a chunk of queries, widened once
        for each block of keys, packed once for the chunk
            for each strip of the chunk's rows, whose scores stay in the cache

No strip computes the keys before or after all that its rows can see.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ....jit import (
    Address,
    Float,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    blocks,
    loop,
    maximum,
    minimum,
    repeat_while,
    vectors,
    when,
    where,
    zeros,
)
from ..arena import ThreadScratch
from ..gemm.matrices import Extent, Matrix, Panels, Range, panel_columns
from ..gemm.microkernels.table import select
from ..gemm.prefetching import Region, RegionQueue
from ..tuning import LINE_FLOATS
from .masks import (
    KeptBits,
    MaskRows,
    StripScores,
    add_bias,
    draw_rows,
    hide,
    hide_outside_band,
    visible_width,
)
from .tasks import HeadTensor, SequenceTables, Task, TaskGrid
from .workspace import AttentionWorkspace, QueryStrip, RowTable


class AttentionLaunch(NamedTuple):
    scratch: ThreadScratch
    grid: TaskGrid


class KeyBand(NamedTuple):
    before: Int
    after: Int
    from_end: Int


class ScoreDropout(NamedTuple):
    seed: Address
    bits: Address  # the whole mask, if the caller drew it
    threshold: Int
    boost: Float


class AttentionInputs(NamedTuple):
    """The operands and options of `spec.attention`. A tensor that is absent has the address 0."""

    query: HeadTensor
    key: HeadTensor
    value: HeadTensor
    bias: HeadTensor
    hidden: HeadTensor
    scale: Float
    bias_scale: Float
    band: KeyBand
    dropout: ScoreDropout
    sequences: SequenceTables


class Prefetched(NamedTuple):
    """The tensors of a pass, whose rows are too short and far apart for the CPU to prefetch."""

    read_per_query: Sequence[HeadTensor]
    read_per_key: Sequence[HeadTensor]
    written_per_query: Sequence[HeadTensor]
    written_per_key: Sequence[HeadTensor] = ()


class Mainloop:
    """One thread's loops. `tasks`, `key_blocks` and `strips` nest in that order.

    The other methods refer to the task and the block that were yielded last.
    """

    def __init__(
        self,
        launch: AttentionLaunch,
        inputs: AttentionInputs,
        workspace: AttentionWorkspace,
        prefetched: Prefetched,
    ) -> None:
        self._grid = grid = launch.grid
        self._inputs = inputs
        self._workspace = workspace
        self._prefetched = prefetched
        table = workspace.row_table.view(torch.int64)
        fields = range(len(RowTable._fields))
        self._table = RowTable._make(table + field * grid.chunk_rows for field in fields)
        clear_lines(workspace.zeros.start, grid.block_keys)

    def tasks(self, team: Team) -> Iterator[Task]:
        """Yields this part's tasks, each with its queries loaded into the workspace."""
        grid = self._grid
        sequences = self._inputs.sequences
        spare = self._workspace.zeros.start
        first, stop = team.share(grid.tasks)
        for index in loop(first, stop):
            self._task = task = Task(index, grid, sequences, spare)
            self._next_task = Task(minimum(index + 1, stop - 1), grid, sequences, spare)
            self._shift = where(self._inputs.band.from_end != 0, task.keys - task.queries, 0)
            self._load_chunk()
            yield task

    def _diagonal(self, row: Value) -> Value:
        return self._task.position(row) + self._shift

    def _load_chunk(self) -> None:
        task = self._task
        inputs = self._inputs
        for row in loop(0, task.height):
            self._table.diagonals[row] = self._diagonal(task.top + row)
            self._table.bias_offsets[row] = task.mask_offset(inputs.bias, task.top + row)
            self._table.hidden_offsets[row] = task.mask_offset(inputs.hidden, task.top + row)
            self._table.first_scores[row] = task.first_score(task.top + row)
            query = task.row(inputs.query, task.top + row)
            scaled = self._workspace.queries.row(row)
            for at in vectors(0, inputs.query.width):
                scaled[at.whole] = at.fill(query[at] * inputs.scale, 0.0)

    def _band(self, first: Value, last: Value) -> Range:
        """Returns the keys that rows on these diagonals would see, were there no ends."""
        return first - self._inputs.band.before, last + self._inputs.band.after + 1

    def visible_keys(self, chunk: Value) -> Range:
        """Returns the keys that a chunk of this batch-head may see: none past the last row."""
        task = self._task
        top = chunk * self._grid.chunk_rows
        bottom = minimum(top + self._grid.chunk_rows, task.rows) - 1
        band = self._band(self._diagonal(top), self._diagonal(bottom))
        start, stop = (minimum(maximum(end, 0), task.keys) for end in band)
        return where(top < task.rows, start, task.keys), stop

    def key_blocks(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Yields each block's first key and number of keys. No block crosses the end of a page."""
        pages = self._inputs.sequences.pages
        next_key = Variable(start)
        for first in repeat_while(next_key, stop):
            count = minimum(stop - first, self._grid.block_keys)
            if pages.start:
                count = minimum(count, pages.page_size - first % pages.page_size)
            next_key.set(first + count)
            self._block = first, count
            self._lookahead = RegionQueue(self._needed_next(stop))
            yield first, count

    def _needed_next(self, stop: Value) -> list[Region]:
        """Returns the next block of keys before `stop`, and the place of this block's results.

        After the last block come this chunk's results, and the beginning of the next task.
        """
        task, next_task = self._task, self._next_task
        first, count = self._block
        tensors = self._prefetched
        next_key = first + count
        is_last = next_key >= stop
        next_count = minimum(where(is_last, next_task.keys, stop - next_key), self._grid.block_keys)
        regions = []

        def add(tensor: HeadTensor, start: Pointer, rows: Value) -> None:
            regions.append(Region.of(Matrix(start, tensor.row_stride), rows, tensor.width))

        for tensor in tensors.read_per_key:
            start = task.key_rows(tensor, next_key).start
            add(tensor, start.unless(is_last, next_task.key_rows(tensor).start), next_count)
        for tensor in tensors.written_per_key:
            add(tensor, task.key_rows(tensor, first).start, count)
        for owner, owned in (task, tensors.written_per_query), (next_task, tensors.read_per_query):
            rows = where(is_last, owner.position(owner.height), 0)
            for tensor in owned:
                add(tensor, owner.row(tensor, owner.top), rows)
        return regions

    def upcoming(self, strip: QueryStrip) -> Region:
        """Returns what one product should prefetch. A pass has about two tensors for each."""
        return self._lookahead.take(2 * strip.height)

    def _masks(self, row: Value, key: Value) -> tuple[MaskRows, MaskRows]:
        """Returns the bias and the boolean mask from this row of the chunk and this key on."""
        bias = MaskRows(self._inputs.bias.start + key, self._table.bias_offsets + row)
        hidden = MaskRows(self._inputs.hidden.start + key, self._table.hidden_offsets + row)
        return bias, hidden

    def strips(self) -> Iterator[QueryStrip]:
        """Yields the strips that see any key of the block."""
        first, count = self._block
        diagonals = self._table.diagonals
        for row, height in blocks(0, self._task.height, self._grid.strip_rows):
            start, stop = self._band(diagonals[row], diagonals[row + height - 1])
            column = maximum(start - first, 0) // panel_columns() * panel_columns()
            key = first + column
            width = Variable(minimum(stop, first + count) - key)
            bias, hidden = self._masks(row, key)
            for tensor, rows in (self._inputs.hidden, hidden), (self._inputs.bias, bias):
                with when(tensor.start.exists):
                    width.set(visible_width(rows, height, width.get()))
            with when(width > 0):
                yield QueryStrip(row, height, key, column, width.get())

    def mask(self, strip: QueryStrip) -> StripScores:
        """Applies the bias, the mask and the band to the strip's scores, and returns them."""
        inputs = self._inputs
        buffer = self._workspace.scores
        scores = StripScores(buffer.start, buffer.row_stride, strip.height, strip.width)
        bias, hidden = self._masks(strip.row, strip.key)
        with when(inputs.bias.start.exists):
            add_bias(scores, bias, inputs.bias_scale)
        with when(inputs.hidden.start.exists):
            hide(scores, hidden)
        low, high = self._band(-strip.key, -strip.key)
        hide_outside_band(scores, self._table.diagonals + strip.row, low, high)
        return scores

    def kept(self, strip: QueryStrip) -> KeptBits:
        """Returns the strip's part of the dropout mask, which it draws unless the caller has."""
        dropout = self._inputs.dropout
        bits = dropout.bits.unless(dropout.seed.exists, self._workspace.bits.view(torch.uint8))
        kept = KeptBits(bits, self._workspace.bit_starts.view(torch.int64))
        with when(bits.exists):
            first_scores = self._table.first_scores + strip.row
            for row in loop(0, strip.height):
                kept.starts[row] = first_scores[row] + strip.key
        with when(dropout.seed.exists):
            draw_rows(kept, dropout.seed, dropout.threshold, strip.height, strip.width)
        return kept

    def accumulate(
        self, strip: QueryStrip, scores: Matrix, block: Panels, sums: Matrix, width: Value
    ) -> None:
        """Adds scores @ block to the strip's rows of the chunk's `sums`: P V, or dS K."""
        own = sums.corner(strip.row)
        extent = Extent(strip.height, width, strip.width)
        right = block.from_step(strip.column)
        select(torch.float32).multiply(scores, right, own, own, extent, self.upcoming(strip))


def clear_lines(start: Pointer, floats: Value) -> None:
    """Writes zeros, and goes on to the end of the last cache line."""
    for first in loop(0, floats, LINE_FLOATS):
        start[Span(first, LINE_FLOATS)] = zeros(LINE_FLOATS)
