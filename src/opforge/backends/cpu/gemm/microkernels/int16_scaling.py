"""Rounds blocks of the operands to int16, with an error that is bounded in each row of a result.

A scale that a row or a column shares is blind to small terms beside large ones, which matter if the
other operand is large where they are. So the right block's rows are first brought to one length:

    left @ right = (left * lengths) @ (right / lengths[:, None]),    lengths[k] = |right[k, :]|

A term of the new left operand then counts for a row of the result by its own size alone, whatever
the data, and rounding it costs that row no more than its share.

Real activations have a few huge features, whose sum often cancels later, as in a softmax. So each
length is also divided by sqrt(1 + m[k] / mean(m)), where m[k] is the size of term k in a sample of
the left operand's rows. That moves part of a huge term to the right operand, and leaves more bits
for all others. However wrong the sample is, it costs a row at most a factor of sqrt(2), since no
left term grows and the right block's sum of squares only doubles.

Each row of the left and each column of the right is then scaled to a length of at most `_LENGTH`.
By Cauchy-Schwarz, no int32 sum of their products can overflow.

A packed word holds two int16 terms, which lie a vector apart in the depth.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .....jit import (
    FLOAT32,
    INT32,
    INT64,
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    ceil_div,
    combine_all,
    constant,
    fma,
    fold,
    loop,
    magnitude,
    maximum,
    minimum,
    nearest,
    routine,
    sqrt,
    target,
    vectors,
    when,
    where,
    zeros,
)
from ..matrices import PANEL_VECTORS, Extent, Matrix, Panels, panel_columns

# (46000 + the length of the rounding errors)^2 < 2^31, for a depth of up to 100,000.
_LENGTH = 46000.0
_LARGEST = 32767.0
# Between these, a sum of squares has neither overflowed nor lost terms that count.
_LEAST_SQUARE, _MOST_SQUARE = 2.0**-100, 2.0**100
# A row of the right block that has all its length in a few columns would leave too few bits for the
# others. It shows by a share of the columns' bits that is this far below the mean.
_LEAST_SHARE = 1 / 8
_GOLDEN = 0x61C88647  # 2^32 over the square of the golden ratio
_DITHERED_BELOW = 4.0


class RoundedBlock(NamedTuple):
    words: Panels
    lengths: Pointer  # one for each term
    scales: Pointer  # one for each column


class BlockScratch(NamedTuple):
    inverse_lengths: Pointer
    inverse_scales: Pointer


def count_steps(depth: Any) -> Any:
    """Returns the K steps that hold this many terms, with zeros up to whole vectors."""
    return ceil_div(depth, 2 * target().lanes) * target().lanes


def _is_unfit(square: Value, peak: Value) -> Value:
    """Says whether a sum of squares cannot be trusted, as with NaN, infinity or underflow."""
    return ~(((square >= _LEAST_SQUARE) & (square <= _MOST_SQUARE)) | (square + peak == 0.0))


def _scale(square: Value, peak: Value) -> Value:
    return maximum(sqrt(square) * (1 / _LENGTH), peak * (1 / _LARGEST))


def _inverse(x: Value) -> Value:
    return where(x > 0.0, 1.0 / x, 0.0)


def _words(low: Value, high: Value) -> Value:
    return nearest(low) & 0xFFFF | nearest(high) << 16


class _Dither:
    """Noise that makes rounding unbiased, for the terms that are within a few units of zero.

    A softmax's gradient has thousands of tiny positive terms that cancel one large one. Rounding to
    nearest would drop them all. The noise is a fixed sequence that covers (-1/2, 1/2) evenly.
    """

    def __init__(self) -> None:
        lanes = target().lanes
        self._phases = Variable(constant(range(lanes), INT32) * _GOLDEN)
        self._step = constant(lanes, INT32) * _GOLDEN

    def __call__(self, x: Value) -> Value:
        self._phases += self._step
        noisy = fma(self._phases.to(FLOAT32), 2.0**-32, x)
        return where(magnitude(x) < _DITHERED_BELOW, noisy, x)


class _Norms:
    """The sum of squares and the largest magnitude of some vectors, in independent chains."""

    def __init__(self, chains: int) -> None:
        lanes = target().lanes
        self.chains = [(Variable(zeros(lanes)), Variable(zeros(lanes))) for _ in range(chains)]

    def add(self, x: Value, chain: int) -> None:
        square, peak = self.chains[chain]
        square.set(fma(x, x, square))
        peak.set(maximum(peak, magnitude(x)))

    def total(self) -> tuple[Value, Value]:
        squares, peaks = zip(*self.chains, strict=True)
        return fold(combine_all(squares)), fold(combine_all(peaks, maximum), maximum)


def _damp_outliers(
    lengths: Pointer, inverses: Pointer, sample: Matrix, extent: Extent, nonzero_lengths: Value
) -> None:
    """Shortens the lengths of the terms that are large in the sample, and inverts all lengths."""
    total = Variable(zeros(target().lanes))
    for at in vectors(0, extent.depth):
        size = Variable(zeros(at.lanes))
        for row in loop(0, extent.rows):
            size += magnitude(sample.row(row)[at])
        inverses[at.whole] = weight = size * lengths[at.whole]
        total += weight
    mean = fold(total) / nonzero_lengths
    is_reliable = (mean >= _LEAST_SQUARE) & (mean <= _MOST_SQUARE)
    for at in vectors(0, extent.depth):
        excess = where(is_reliable, inverses[at.whole] / mean, 0.0)
        lengths[at.whole] = length = lengths[at.whole] / sqrt(1.0 + excess)
        inverses[at.whole] = _inverse(length)


@routine
def round_block(
    floats: Panels, sample: Matrix, rounded: RoundedBlock, scratch: BlockScratch, extent: Extent
) -> Value:
    """Rounds a block of the right operand, and returns whether it is fit for int16.

    The panels have adjacent rows. `extent.rows` are those of the left operand's `sample`.
    """
    lanes = target().lanes
    nr = panel_columns()
    depth = extent.depth
    steps = count_steps(depth)
    vector_count = ceil_div(extent.columns, lanes)
    panel_count = ceil_div(vector_count, PANEL_VECTORS)
    words, lengths, scales = rounded
    inverse_lengths, inverse_scales = scratch
    unfit = Variable(zeros(lanes))

    def column_vectors() -> Iterator[tuple[Value, int, Span]]:
        """Yields each vector's panel, its index within the panel, and its span there."""
        for panel in loop(0, panel_count):
            for slot in range(PANEL_VECTORS):
                with when(panel * PANEL_VECTORS + slot < vector_count):
                    yield panel, slot, Span(slot * lanes, lanes)

    def row(panel: Value, k: Value) -> Pointer:
        return floats.start + panel * floats.panel_stride + k * nr

    # The length of each row of the block.
    for k in loop(0, depth):
        chains = [Variable(zeros(lanes)) for _ in range(PANEL_VECTORS)]
        for panel, slot, at in column_vectors():
            x = row(panel, k)[at]
            chains[slot].set(fma(x, x, chains[slot]))
        lengths[k] = square = fold(combine_all(chains))
        with when(square == 0.0):  # which tiny values give too
            for panel, _, at in column_vectors():
                unfit += magnitude(row(panel, k)[at])
    for k in loop(depth, 2 * steps):
        lengths[k] = zeros(1)
    nonzero = Variable(zeros(lanes))
    for k in loop(0, 2 * steps, lanes):
        square = lengths[at := Span(k, lanes)]
        unfit += _is_unfit(square, square).to(FLOAT32)
        lengths[at] = sqrt(square)
        inverse_lengths[at] = zeros(lanes)
        nonzero += (square > 0.0).to(FLOAT32)
    nonzero_rows = fold(nonzero)
    _damp_outliers(lengths, inverse_lengths, sample, extent, nonzero_rows)

    # The scale of each column.
    for panel in loop(0, panel_count):
        norms = _Norms(PANEL_VECTORS)  # the last panel may end in vectors that are ignored
        for k in loop(0, depth):
            for slot in range(PANEL_VECTORS):
                norms.add(row(panel, k)[Span(slot * lanes, lanes)] * inverse_lengths[k], slot)
        for slot, (squares, peaks) in enumerate(norms.chains):
            with when(panel * PANEL_VECTORS + slot < vector_count):
                unfit += _is_unfit(squares, peaks).to(FLOAT32)
                scales[at := Span(panel * nr + slot * lanes, lanes)] = _scale(squares, peaks)
                inverse_scales[at] = _inverse(scales[at])

    # The words, and each row's share of the bits.
    typical = _LENGTH / sqrt(maximum(nonzero_rows, 1.0))  # a term, if a column's are all alike
    least_share = Variable(math.inf)
    all_shares = Variable(0.0)
    for step in loop(0, steps):
        terms = [step + step // lanes * lanes + half * lanes for half in (0, 1)]
        # A term past the end is the last one times zero.
        sources = [(minimum(k, depth - 1), inverse_lengths[k]) for k in terms]
        shares = [Variable(zeros(lanes)) for _ in terms]
        for panel, _, at in column_vectors():
            factors = (inverse_scales + panel * nr)[at]
            halves = [row(panel, k)[at] * inverse * factors for k, inverse in sources]
            (words.start + (panel * steps + step) * nr)[at] = _words(*halves)
            for share, half in zip(shares, halves, strict=True):
                share += minimum(magnitude(half), typical)
        for summed, (_, inverse) in zip(map(fold, shares), sources, strict=True):
            least_share.set(where(inverse > 0.0, minimum(least_share, summed), least_share))
            all_shares += summed
    is_lopsided = least_share * nonzero_rows < all_shares * _LEAST_SHARE
    return ((fold(unfit) == 0.0) & ~is_lopsided).to(INT64)


@routine
def round_strip(
    floats: Matrix, words: Matrix, lengths: Pointer, scales: Pointer, rows: Int, depth: Int
) -> Value:
    """Rounds a row-major strip of the left operand, and returns whether it is fit for int16."""
    lanes = target().lanes
    unfit = Variable(0)
    for row in loop(0, rows):
        norms = _Norms(2)
        x = floats.row(row)
        for at in vectors(0, depth, unroll=2):
            norms.add(x[at] * lengths[at.whole], at.slot)
        square, peak = norms.total()
        unfit += _is_unfit(square, peak).to(INT64)
        scales[row] = _scale(square, peak)

    whole = depth - depth % (2 * lanes)
    dither = _Dither()
    for row in loop(0, rows):
        x = floats.row(row)
        out = words.row(row)
        factor = _inverse(scales[row])

        def term(at: Span) -> Value:
            return dither(x[at] * lengths[at.whole] * factor)

        for k in loop(0, whole, 2 * lanes):
            out[Span(k // 2, lanes)] = _words(term(Span(k, lanes)), term(Span(k + lanes, lanes)))
        with when(whole < depth):
            low, high = (Variable(zeros(lanes)) for _ in range(2))
            for at in vectors(whole, depth):
                value = term(at)
                is_low = whole == at.offset
                low.set(where(is_low, value, low))
                high.set(where(is_low, 0.0, value))
            out[Span(whole // 2, lanes)] = _words(low, high)
    return (unfit == 0).to(INT64)
