"""Flash-Decoding: a few queries for each key head, against keys that stream from memory.

The visible keys of all batch-heads are laid end to end, in *granules* of a few keys, and each
thread takes an equal stretch. So a thread may share its first and its last batch-head with others.
Whichever of those finishes last merges their results, and no thread ever waits.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ....jit import (
    FLOAT32,
    INT32,
    INT64,
    Address,
    Float,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    ceil_div,
    constant,
    exp_nonpositive,
    fma,
    fold,
    kernel,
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
from ....jit.foreign import atomic
from ..arena import Arena, ThreadScratch
from ..tuning import DECODING_AHEAD_ROWS, DECODING_BLOCK_KEYS
from .cache_rows import NewRows, fail_if, strided_elements
from .decoding_tiles import (
    BlockRows,
    DecodingTile,
    attend_to_block,
    prefetch_row,
    row_spans,
)
from .forward import log_sum_exp
from .masks import hide_where
from .tasks import HeadTensor, PageTable

GRANULE_KEYS = 16


class BatchHead(NamedTuple):
    batch: Value
    head: Value


class QueryRows(NamedTuple):
    """A tensor with a row for each query, whose rows are listed by batch-head."""

    start: Address = None
    offsets: Address = None  # an int64 for each row of a batch-head
    batch_stride: Int = 0
    head_stride: Int = 0
    column_stride: Int = 0

    def row(self, place: BatchHead, row: Value) -> Pointer:
        first = place.batch * self.batch_stride + place.head * self.head_stride
        return self.start + first + self.offsets[row]

    def elements(
        self, place: BatchHead, row: Value, first: Any, count: Any
    ) -> Iterator[tuple[Span, Value]]:
        start = self.row(place, row) + first * self.column_stride
        return strided_elements(start, self.column_stride, count)


class DecodingQueries(NamedTuple):
    """All that has a row for each query. The masks, the peaks and the totals are optional.

    Peaks without totals are log-sum-exps.
    """

    query: QueryRows
    bias: QueryRows
    hidden: QueryRows
    output: QueryRows
    peaks: QueryRows
    totals: QueryRows
    rows: Int  # of each batch-head
    scale: Float
    bias_scale: Float


class DecodingCache(NamedTuple):
    """The keys and the values. With new rows, a length is where those go, and so one key less."""

    keys: HeadTensor
    values: HeadTensor
    new_key: NewRows
    new_value: NewRows
    lengths: Address  # or None, if all rows count
    length_stride: Int
    pages: PageTable
    failed: Address
    batches: Int
    heads: Int
    capacity: Int
    window: Int

    def visible_keys(self, batch: Value) -> tuple[Value, Value]:
        stop = self.capacity
        if self.lengths:
            stop = self.lengths[batch * self.length_stride].to(INT64) + int(
                bool(self.new_key.start)
            )
        return maximum(stop - self.window, 0), stop

    def granules(self, batch: Value) -> Value:
        """Returns the granules of each head. Without keys it has one, so that it gets a result."""
        first, stop = self.visible_keys(batch)
        return maximum(ceil_div(stop - first, GRANULE_KEYS), 1)

    def row(self, tensor: HeadTensor, place: BatchHead, key: Value) -> Pointer:
        batch = place.batch
        if self.pages.start:
            batch, key = self.pages.locate(batch, key)
        head = tensor.start + batch * tensor.batch_stride + place.head * tensor.head_stride
        return head + key * tensor.row_stride

    def append(self, place: BatchHead, key: Value) -> None:
        for tensor, new in (self.keys, self.new_key), (self.values, self.new_value):
            new.append(*place, self.row(tensor, place, key), tensor.width, self.failed)


class DecodingLaunch(NamedTuple):
    """A plan first launches one thread, which hands long keys over to a launch of all threads."""

    scratch: ThreadScratch
    threads: Int  # that have scratch
    granules_per_thread: Int  # the fewest that repay another thread
    least_shared_granules: Int  # the fewest in all that repay a second launch
    is_first: Int
    hands_over: Address  # an int64, which the first launch sets


class DecodingWorkspace(Arena):
    """One thread's buffers. A planner asks for the `size` alone."""

    def __init__(self, tile: DecodingTile, rows: Int, start: Any = 0) -> None:
        super().__init__(start)
        self.rows = ceil_div(rows, tile.height) * tile.height
        # This int64 counts the threads that have finished the batch-head which this one began.
        self.arrivals = self.take(2)
        self.begun_states = self.take(self.rows * tile.state_floats)
        self.joined_states = self.take(self.rows * tile.state_floats)  # if another thread began it
        self.buffers = self.take(self.rows * tile.buffer_floats)


def _owner(granule: Value, granules: Value, team: Team) -> Value:
    """Returns the thread to which `Team.share` gives a granule."""
    return ((granule + 1) * team.size - 1) // granules


class _Decoder:
    """One thread's work."""

    def __init__(
        self,
        index: Value,
        scratch: ThreadScratch,
        queries: DecodingQueries,
        cache: DecodingCache,
        tile: DecodingTile,
    ) -> None:
        self._scratch = scratch
        self._queries = queries
        self._cache = cache
        self._tile = tile
        self._own = self.workspace(index)

    def workspace(self, thread: Value) -> DecodingWorkspace:
        return DecodingWorkspace(self._tile, self._queries.rows, self._scratch.of_thread(thread))

    def run(self, team: Team, granules: Value) -> None:
        """Attends to this thread's share of all `granules`. Each thread must have at least one."""
        cache = self._cache
        low, high = team.share(granules)
        passed = Variable(0)  # the granules of earlier batches
        for batch in loop(0, cache.batches):
            first_key, stop_key = cache.visible_keys(batch)
            size = cache.granules(batch)
            first_head = maximum(low - passed, 0) // size
            stop_head = minimum(ceil_div(maximum(high - passed, 0), size), cache.heads)
            for head in loop(first_head, stop_head):
                place = BatchHead(batch, head)
                begin = passed + head * size
                end = begin + size
                start = first_key + maximum(low - begin, 0) * GRANULE_KEYS
                stop = minimum(first_key + (high - begin) * GRANULE_KEYS, stop_key)
                with when(begin <= low):
                    self._prefetch(place, start, stop)
                if cache.new_key.start:
                    with when(end <= high):
                        cache.append(place, stop_key - 1)
                states = self._own.begun_states.unless(begin < low, self._own.joined_states)
                self._begin(place, states)
                self._attend(place, start, stop, states, end < high)
                is_complete = Variable((begin >= low) & (end <= high))
                first_thread = Variable(team.index)
                with when(~is_complete):
                    first, last = (_owner(own, granules, team) for own in (begin, end - 1))
                    first_thread.set(first)
                    arrivals = self.workspace(first).arrivals.view(torch.int64)
                    is_complete.set(atomic("add", arrivals, 1) == last - first)
                    with when(is_complete):
                        self._merge(first, last)
                with when(is_complete):
                    self._store(place, self.workspace(first_thread).begun_states)
            passed += cache.heads * size

    def _prefetch(self, place: BatchHead, start: Value, stop: Value) -> None:
        """Asks for this thread's first rows, which no earlier block has prefetched."""
        cache = self._cache
        tile = self._tile
        for tensor, width in (cache.keys, tile.head_dim), (cache.values, tile.value_dim):
            first = cache.row(tensor, place, start)
            for row in loop(0, minimum(stop - start, DECODING_AHEAD_ROWS)):
                prefetch_row(first + row * tensor.row_stride, width)

    def _begin(self, place: BatchHead, states: Pointer) -> None:
        """Loads the queries and clears their states. The last tile is filled with repeats."""
        tile = self._tile
        queries = self._queries
        lanes = target().lanes
        for row in loop(0, self._own.rows):
            scaled = tile.buffers(self._own.buffers, row).query
            scaled[row_spans(tile.head_dim)[-1].whole] = zeros(lanes)
            width = constant(tile.head_dim, INT64)
            for at, value in queries.query.elements(place, self._source(row), 0, width):
                scaled[at.whole] = at.fill(value * queries.scale, 0.0)
            state = tile.state(states, row)
            state.peak[Span(0, lanes)] = constant(torch.finfo(torch.float32).min, FLOAT32)
            state.total[Span(0, lanes)] = zeros(lanes)
            for at in row_spans(tile.value_dim):
                state.sums[at.whole] = zeros(lanes)

    def _source(self, row: Value) -> Value:
        return minimum(row, self._queries.rows - 1)

    def _attend(
        self, place: BatchHead, start: Value, stop: Value, states: Pointer, has_next: Value
    ) -> None:
        """Takes some keys into the states. With `has_next`, the next batch-head follows."""
        cache = self._cache
        tile = self._tile
        own = self._own
        wraps = place.head + 1 == cache.heads
        next_batch = place.batch + (wraps & has_next).to(INT64)
        next_head = where(has_next, where(wraps, 0, place.head + 1), place.head)
        next_start = where(has_next, cache.visible_keys(next_batch)[0], start)
        position = Variable(start)
        for first in repeat_while(position, stop):
            count = minimum(stop - first, DECODING_BLOCK_KEYS)
            if cache.pages.start:
                count = minimum(count, cache.pages.page_size - first % cache.pages.page_size)
            position.set(first + count)
            is_last = position >= stop
            next_place = BatchHead(
                where(is_last, next_batch, place.batch), where(is_last, next_head, place.head)
            )
            next_key = where(is_last, next_start, position)
            keys, values = (
                BlockRows(
                    start=cache.row(tensor, place, first),
                    upcoming=cache.row(tensor, next_place, next_key),
                    row_stride=tensor.row_stride,
                )
                for tensor in (cache.keys, cache.values)
            )
            self._load_masks(place, first, count)
            attend_to_block(own.buffers, states, own.rows, keys, values, count, tile=tile)

    def _load_masks(self, place: BatchHead, first: Value, count: Value) -> None:
        """Sets each query's `terms` for a block."""
        queries = self._queries
        for row in loop(0, self._own.rows):
            terms = self._tile.buffers(self._own.buffers, row).terms
            source = self._source(row)
            for at in vectors(0, count):
                terms[at.whole] = at.fill(zeros(at.lanes), -math.inf)
            if queries.bias.start:
                for at, bias in queries.bias.elements(place, source, first, count):
                    terms[at.whole] = at.fill(bias * queries.bias_scale, -math.inf)
            if queries.hidden.start:
                for at, flags in queries.hidden.elements(place, source, first, count):
                    hide_where(flags.to(INT32) != 0, terms, at.whole)

    def _merge(self, first: Value, last: Value) -> None:
        """Adds to the states that the `first` thread began those of the others, up to `last`."""
        tile = self._tile
        whole = Span(0, target().lanes)
        for thread in loop(first + 1, last + 1):
            for row in loop(0, self._queries.rows):
                merged = tile.state(self.workspace(first).begun_states, row)
                added = tile.state(self.workspace(thread).joined_states, row)
                # The sum keeps LLVM from a masked store, as in `hide_where`.
                peak = maximum(merged.peak[whole] + 0.0, added.peak[whole])
                own, other = (exp_nonpositive(it.peak[whole] - peak) for it in (merged, added))
                merged.peak[whole] = peak
                merged.total[whole] = fma(added.total[whole], other, merged.total[whole] * own)
                for span in row_spans(tile.value_dim):
                    at = span.whole
                    merged.sums[at] = fma(added.sums[at], other, merged.sums[at] * own)

    def _store(self, place: BatchHead, states: Pointer) -> None:
        queries = self._queries
        for row in loop(0, queries.rows):
            state = self._tile.state(states, row)
            total = fold(state.total[Span(0, target().lanes)])
            factor = where(total == 0.0, 0.0, 1.0 / total)
            output = queries.output.row(place, row)
            for at in row_spans(self._tile.value_dim):
                output[at] = state.sums[at.whole] * factor
            if queries.totals.start:
                queries.peaks.row(place, row)[0] = where(total == 0.0, -math.inf, state.peak[0])
                queries.totals.row(place, row)[0] = total
            elif queries.peaks.start:
                queries.peaks.row(place, row)[0] = log_sum_exp(state.peak[0], total)


@kernel
def decoding_kernel(
    team: Team,
    launch: DecodingLaunch,
    queries: DecodingQueries,
    cache: DecodingCache,
    *,
    tile: DecodingTile,
) -> None:
    granules = Variable(0)
    for batch in loop(0, cache.batches):
        granules += cache.heads * cache.granules(batch)
    if cache.new_key.start:
        is_invalid = (cache.lengths[0] < 0) | (cache.lengths[0] >= cache.capacity)
        fail_if(is_invalid, cache.failed)
        granules.set(where(is_invalid, 0, granules))
    wanted = minimum(maximum(granules // launch.granules_per_thread, 1), launch.threads)
    wanted = where(granules < launch.least_shared_granules, 1, wanted)
    hands_over = (launch.is_first != 0) & (wanted > 1)
    decoder = _Decoder(team.index, launch.scratch, queries, cache, tile)
    with when(launch.is_first != 0):
        launch.hands_over[0] = hands_over.to(INT64)
    with when(hands_over):
        for thread in loop(0, wanted):
            decoder.workspace(thread).arrivals.view(torch.int64)[0] = constant(0, INT64)
    working = Team(team.index, minimum(wanted, team.size))
    with when(~hands_over & (granules > 0) & (working.index < working.size)):
        decoder.run(working, granules.get())
