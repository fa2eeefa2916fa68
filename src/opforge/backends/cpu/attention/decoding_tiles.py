"""The arithmetic of decoding: a few queries against a block of keys and values, read in place.

It takes about as long as the memory does, so the two have to overlap all the time. The loop takes
small *steps* of one key for each lane, and prefetches a later row for each row that it reads.
"""

import itertools
import math
import operator
from typing import NamedTuple

from ....jit import (
    CACHE_LINE,
    INT64,
    Address,
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    any_lane,
    ceil_div,
    combine_all,
    constant,
    exp_nonpositive,
    fma,
    fold_each,
    loop,
    maximum,
    minimum,
    routine,
    shuffle,
    target,
    transpose_groups,
    when,
    where,
    zeros,
)
from ..tuning import DECODING_AHEAD_ROWS, DECODING_BLOCK_KEYS, LINE_FLOATS, even_block, padded

_DOT_KEYS = 4  # whose dot products are computed together
_MOST_SUMS = 8  # vectors of one row of the output that are summed together

# A peak is raised this far above a score that exceeds it, so that few later scores do.
_HEADROOM = 2.0


class DecodingTile(NamedTuple):
    """The queries that share a pass over a step, and the widths of the rows.

    The kernel is compiled for these sizes, of which a model has only one or two sets.
    """

    height: int
    head_dim: int
    value_dim: int

    @staticmethod
    def of(rows: int, head_dim: int, value_dim: int) -> "DecodingTile":
        # Each row takes a register for its query, and one for its sum with each key.
        most = (target().registers - 1) // (_DOT_KEYS + 1)
        return DecodingTile(even_block(rows, most, 1), head_dim, value_dim)

    @property
    def state_floats(self) -> int:
        return 2 * LINE_FLOATS + padded(self.value_dim)

    @property
    def buffer_floats(self) -> int:
        return (1 + _DOT_KEYS) * LINE_FLOATS + DECODING_BLOCK_KEYS + padded(self.head_dim)

    def state(self, states: Pointer, row: Int) -> "RowState":
        start = states + row * self.state_floats
        return RowState(start, start + LINE_FLOATS, start + 2 * LINE_FLOATS)

    def buffers(self, buffers: Pointer, row: Int) -> "RowBuffers":
        weights = buffers + row * self.buffer_floats
        products = weights + LINE_FLOATS
        terms = products + _DOT_KEYS * LINE_FLOATS
        return RowBuffers(weights, products, terms, terms + DECODING_BLOCK_KEYS)


class RowState(NamedTuple):
    """The online softmax of one query."""

    peak: Pointer  # a vector of one finite number, which no score so far exceeds
    total: Pointer  # spread over the lanes of a vector
    sums: Pointer


class RowBuffers(NamedTuple):
    """One query's part of a thread's scratch."""

    weights: Pointer  # of a step
    products: Pointer  # a step's dot products, while each is still spread over several lanes
    terms: Pointer  # the block's bias, with -inf for hidden keys and to the end of the last step
    query: Pointer  # times the scale, and with zeros to the end of the last vector


class BlockRows(NamedTuple):
    """A block of keys or of values, and the first row of the block that comes next."""

    start: Address
    upcoming: Address
    row_stride: Int

    def row(self, index: Value) -> Pointer:
        return self.start + index * self.row_stride

    def ahead(self, first: Value, count: Value) -> "BlockRows":
        """Returns the rows to prefetch during the step that begins at `first`."""
        row = first + minimum(count, DECODING_AHEAD_ROWS)
        beyond = self.upcoming + maximum(row - count, 0) * self.row_stride
        return self._replace(start=self.row(row).unless(row >= count, beyond))


def row_spans(width: int) -> list[Span]:
    """Covers a row whose width is known at compile time."""
    lanes = target().lanes
    return [
        Span(first, lanes, None if first + lanes <= width else constant(width - first, INT64))
        for first in range(0, width, lanes)
    ]


def prefetch_row(row: Pointer, width: int) -> None:
    for first in range(0, width, CACHE_LINE // row.dtype.itemsize):
        (row + first).prefetch()


def _multiply_keys(
    rows: list[RowBuffers], keys: BlockRows, first: Value, count: Value, width: int
) -> None:
    """Computes the `products` of the step that begins at `first`, if the block has one there."""
    lanes = target().lanes
    ahead = keys.ahead(first, count)
    for key in loop(0, minimum(count - first, lanes), _DOT_KEYS):
        # The prefetches go through the memory in order, and are spread among the loads.
        upcoming = itertools.product(range(_DOT_KEYS), range(0, width, lanes))
        key_rows = [keys.row(minimum(first + key + index, count - 1)) for index in range(_DOT_KEYS)]
        sums = [[zeros(lanes)] * _DOT_KEYS for _ in rows]
        for at in row_spans(width):
            queries = [row.query[at.whole] for row in rows]
            for index, key_row in enumerate(key_rows):
                later_key, column = next(upcoming)
                if column * key_row.dtype.itemsize % CACHE_LINE == 0:
                    (ahead.row(key + later_key) + column).prefetch()
                loaded = key_row[at]
                for query, row_sums in zip(queries, sums, strict=True):
                    row_sums[index] = fma(query, loaded, row_sums[index])
        for row, row_sums in zip(rows, sums, strict=True):
            at = Span(key * (lanes // _DOT_KEYS), lanes)
            row.products[at] = combine_all(transpose_groups(row_sums))


def _scores(row: RowBuffers, first: Value) -> Value:
    """Finishes a step's dot products, and applies the bias and the mask."""
    lanes = target().lanes
    evens = [lane for lane in range(2 * lanes) if lane // _DOT_KEYS % 2 == 0]
    odds = [lane + _DOT_KEYS for lane in evens]
    parts = [row.products[Span(part * lanes, lanes)] for part in range(lanes // _DOT_KEYS)]
    products = combine_all(parts, lambda *pair: shuffle(pair, evens) + shuffle(pair, odds))
    terms = row.terms[Span(first, lanes)]
    return where(terms == -math.inf, -math.inf, products + terms)


def _raise_peak(state: RowState, peak: Value, width: int) -> None:
    """Rescales a state to a peak that is no lower than its own."""
    whole = Span(0, target().lanes)
    rescale = exp_nonpositive(state.peak[whole] - peak)
    state.peak[whole] = peak
    state.total[whole] *= rescale
    for at in row_spans(width):
        state.sums[at.whole] *= rescale


def _weigh(rows: list[RowBuffers], states: list[RowState], first: Value, width: int) -> None:
    """Turns a step's `products` into its `weights`, exp(score - peak)."""
    whole = Span(0, target().lanes)
    scores = [_scores(row, first) for row in rows]
    exceeds = [own > state.peak[whole] for own, state in zip(scores, states, strict=True)]
    with when(any_lane(combine_all(exceeds, operator.or_))):
        for own, state in zip(scores, states, strict=True):
            peak = state.peak[whole]
            highest = fold_each(maximum(peak, own), 1, maximum)
            _raise_peak(state, where(highest > peak, highest + _HEADROOM, peak), width)
    for row, own, state in zip(rows, scores, states, strict=True):
        row.weights[whole] = weights = exp_nonpositive(own - state.peak[whole])
        state.total[whole] += weights


def _add_values(
    rows: list[RowBuffers],
    states: list[RowState],
    values: BlockRows,
    first: Value,
    count: Value,
    width: int,
) -> None:
    """Adds the values of the step that begins at `first`, times their `weights`, to the sums."""
    lanes = target().lanes
    ahead = values.ahead(first, count)
    spans = row_spans(width)
    # The weights take a register for each row, and the values take one. On Arm, LLVM loads several
    # values ahead.
    for_values = 8 if target().name == "neon" else 1
    most = min((target().registers - for_values) // len(rows) - 1, _MOST_SUMS)
    size = even_block(len(spans), most, 1)
    passes = ceil_div(len(spans), size)
    keys = minimum(count - first, lanes)
    for index in range(passes):
        columns = spans[index * size : (index + 1) * size]
        sums = [[Variable(zeros(lanes)) for _ in rows] for _ in columns]
        for key in loop(0, keys):
            # Here too the prefetches are in order, whatever columns the pass reads.
            piece = index * keys + key
            prefetch_row(ahead.row(piece // passes) + piece % passes * (size * lanes), size * lanes)
            weights = [row.weights[key] for row in rows]
            for at, column_sums in zip(columns, sums, strict=True):
                value = values.row(first + key)[at]
                for weight, total in zip(weights, column_sums, strict=True):
                    total.set(fma(weight, value, total))
        for at, column_sums in zip(columns, sums, strict=True):
            for state, total in zip(states, column_sums, strict=True):
                state.sums[at.whole] += total


@routine
def attend_to_block(
    buffers: Pointer,
    states: Pointer,
    rows: Int,
    keys: BlockRows,
    values: BlockRows,
    count: Int,
    *,
    tile: DecodingTile,
) -> None:
    """Takes `count` keys and values into the states of `rows` queries, which are whole tiles."""
    lanes = target().lanes
    # The products run one step ahead, which fills the time that the exponentials take.
    for first in loop(-lanes, count, lanes):
        for top in loop(0, rows, tile.height):
            own = [tile.buffers(buffers, top + row) for row in range(tile.height)]
            own_states = [tile.state(states, top + row) for row in range(tile.height)]
            with when(first >= 0):
                _weigh(own, own_states, first, tile.value_dim)
            _multiply_keys(own, keys, first + lanes, count, tile.head_dim)
            with when(first >= 0):
                _add_values(own, own_states, values, first, count, tile.value_dim)
