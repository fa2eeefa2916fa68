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

A float32 place holds two int16 terms, which lie a vector apart in the depth.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from operator import add
from typing import Any, NamedTuple

from ....jit import (
    FLOAT32,
    INT32,
    INT64,
    Count,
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
from ..tuning import PANEL_VECTORS, padded, panel_columns
from .matrices import Matrix, Panels
from .sources import strip_stride
from .tiles import Region, multiply

# (46000 + the length of the rounding errors)^2 < 2^31, for a depth of up to 100,000.
_LENGTH, _LARGEST = 46000.0, 32767.0
# Between these, a sum of squares has neither overflowed nor lost terms that count.
_LEAST_SQUARE, _MOST_SQUARE = 2.0**-100, 2.0**100
# A row of the right block that has all its length in a few columns would leave too few bits for the
# others. It shows by a share of the columns' bits that is this far below the mean.
_LEAST_SHARE = 1 / 8
_GOLDEN = 0x61C88647  # 2^32 over the square of the golden ratio
_FEW_STEPS = 4.0


def places(depth: Count) -> Count:
    """How many hold this many terms, with zeros up to whole vectors."""
    return ceil_div(depth, 2 * target().lanes) * target().lanes


def _is_unfit(square: Value, peak: Value) -> Value:
    """From a sum of squares, and the largest magnitude. True for NaN and infinity too."""
    return ~(((square >= _LEAST_SQUARE) & (square <= _MOST_SQUARE)) | (square + peak == 0.0))


def _scale(square: Value, peak: Value) -> Value:
    return maximum(sqrt(square) * (1 / _LENGTH), peak * (1 / _LARGEST))


def _inverse(x: Value) -> Value:
    return where(x > 0.0, 1.0 / x, 0.0)


def _paired(low: Value, high: Value) -> Value:
    return (nearest(low) & 0xFFFF | nearest(high) << 16).view(FLOAT32)


class _Dither:
    """Noise that makes rounding unbiased, for the terms that are within a few steps of zero.

    A softmax's gradient has thousands of tiny positive terms that cancel one large one. Rounding to
    nearest would drop them all. The noise is a fixed sequence that covers (-1/2, 1/2) evenly.
    """

    def __init__(self) -> None:
        lanes = constant(range(target().lanes), INT32)
        self._phases, self._step = Variable(lanes * _GOLDEN), constant(lanes.lanes, INT32) * _GOLDEN

    def __call__(self, x: Value) -> Value:
        self._phases += self._step
        noisy = fma(self._phases.to(FLOAT32), 2.0**-32, x)
        return where(magnitude(x) < _FEW_STEPS, noisy, x)


class _Extent:
    """The sum of squares and the largest magnitude of some vectors, in chains that overlap."""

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


def _temper(
    lengths: Pointer, inverses: Pointer, sample: Matrix, rows: Value, depth: Value, used: Value
) -> None:
    """Shortens the lengths of large terms, and inverts them all. `used` of them are not zero."""
    total = Variable(zeros(target().lanes))
    for at in vectors(0, depth):
        size = Variable(zeros(at.lanes))
        for row in loop(0, rows):
            size += magnitude(sample.row(row)[at])
        inverses[at.whole] = weight = size * lengths[at.whole]
        total += weight
    mean = fold(total) / used
    is_telling = (mean >= _LEAST_SQUARE) & (mean <= _MOST_SQUARE)
    for at in vectors(0, depth):
        excess = where(is_telling, inverses[at.whole] / mean, 0.0)
        lengths[at.whole] = length = lengths[at.whole] / sqrt(1.0 + excess)
        inverses[at.whole] = _inverse(length)


@routine
def _quantise_right(
    block: Pointer,
    sample: Pointer,
    words: Pointer,
    lengths: Pointer,
    scales: Pointer,
    spare: Pointer,
    depth: Int,
    vector_count: Int,
    sample_rows: Int,
    sample_stride: Int,
    panel_stride: Int,
) -> Value:
    """`block` and `words` are in panels. Returns whether the block is fit for int16."""
    lanes, panel, stop = target().lanes, panel_columns(), 2 * places(depth)
    inverses, factors = spare, spare + stop  # of the rows' lengths, and of the columns' scales
    unfit = Variable(zeros(lanes))

    def each_vector() -> Iterator[tuple[int, Value, Span, Span]]:
        """Yields its place in its panel, the panel, and its span there and among all columns."""
        for index in loop(0, ceil_div(vector_count, PANEL_VECTORS)):
            for slot in range(PANEL_VECTORS):
                with when(index * PANEL_VECTORS + slot < vector_count):
                    yield (
                        slot,
                        index,
                        Span(slot * lanes, lanes),
                        Span(index * panel + slot * lanes, lanes),
                    )

    def row(index: Value, k: Value) -> Pointer:
        return block + index * panel_stride + k * panel

    for k in loop(0, depth):
        chains = [Variable(zeros(lanes)) for _ in range(PANEL_VECTORS)]
        for slot, index, at, _ in each_vector():
            x = row(index, k)[at]
            chains[slot].set(fma(x, x, chains[slot]))
        lengths[k] = square = fold(combine_all(chains))
        with when(square == 0.0):  # which tiny values give too
            for _, index, at, _ in each_vector():
                unfit += magnitude(row(index, k)[at])
    for k in loop(depth, stop):
        lengths[k] = zeros(1)
    used_rows = Variable(zeros(lanes))
    for k in loop(0, stop, lanes):
        square = lengths[at := Span(k, lanes)]
        unfit += _is_unfit(square, square).to(FLOAT32)
        lengths[at], inverses[at] = sqrt(square), zeros(lanes)
        used_rows += (square > 0.0).to(FLOAT32)
    used = fold(used_rows)
    _temper(lengths, inverses, Matrix(sample, sample_stride), sample_rows, depth, used)
    for index in loop(0, ceil_div(vector_count, PANEL_VECTORS)):
        columns = _Extent(PANEL_VECTORS)  # the last panel may end in vectors that are ignored
        for k in loop(0, depth):
            for slot in range(PANEL_VECTORS):
                columns.add(row(index, k)[Span(slot * lanes, lanes)] * inverses[k], slot)
        for slot, (squares, peaks) in enumerate(columns.chains):
            with when(index * PANEL_VECTORS + slot < vector_count):
                unfit += _is_unfit(squares, peaks).to(FLOAT32)
                scales[at := Span(index * panel + slot * lanes, lanes)] = _scale(squares, peaks)
                factors[at] = _inverse(scales[at])

    typical = _LENGTH / sqrt(maximum(used, 1.0))  # the size of a term, if a column's are all alike
    least, total = Variable(math.inf), Variable(0.0)
    for place in loop(0, places(depth)):
        terms = [place + place // lanes * lanes + half * lanes for half in (0, 1)]
        # A term past the end is the last one times zero.
        sources, weights = [minimum(k, depth - 1) for k in terms], [inverses[k] for k in terms]
        shares = [Variable(zeros(lanes)) for _ in terms]
        for _, index, at, column in each_vector():
            halves = [
                row(index, k)[at] * it * factors[column]
                for k, it in zip(sources, weights, strict=True)
            ]
            (words + (index * places(depth) + place) * panel)[at] = _paired(*halves)
            for share, half in zip(shares, halves, strict=True):
                share += minimum(magnitude(half), typical)
        for summed, weight in zip(map(fold, shares), weights, strict=True):
            least.set(where(weight > 0.0, minimum(least, summed), least))
            total += summed
    return ((fold(unfit) == 0.0) & ~(least * used < total * _LEAST_SHARE)).to(INT64)


@routine
def _quantise_left(
    strip: Pointer,
    words: Pointer,
    lengths: Pointer,
    scales: Pointer,
    rows: Int,
    depth: Int,
    strip_stride: Int,
    words_stride: Int,
) -> Value:
    """Returns whether the strip is fit for int16."""
    lanes, unfit = target().lanes, Variable(0)
    for row in loop(0, rows):
        extent, x = _Extent(2), strip + row * strip_stride
        for at in vectors(0, depth, unroll=2):
            extent.add(x[at] * lengths[at.whole], at.slot)
        square, peak = extent.total()
        unfit += _is_unfit(square, peak).to(INT64)
        scales[row] = _scale(square, peak)
    whole, dither = depth - depth % (2 * lanes), _Dither()
    for row in loop(0, rows):
        x, out, factor = (
            strip + row * strip_stride,
            words + row * words_stride,
            _inverse(scales[row]),
        )

        def term(at: Span) -> Value:
            return dither(x[at] * lengths[at.whole] * factor)

        for k in loop(0, whole, 2 * lanes):
            out[Span(k // 2, lanes)] = _paired(term(Span(k, lanes)), term(Span(k + lanes, lanes)))
        with when(whole < depth):
            halves = [Variable(zeros(lanes)) for _ in range(2)]
            for at in vectors(whole, depth):
                value, is_low = term(at), whole == at.offset
                halves[0].set(where(is_low, value, halves[0]))
                halves[1].set(where(is_low, 0.0, value))
            out[Span(whole // 2, lanes)] = _paired(*halves)
    return (unfit == 0).to(INT64)


class Quantised(NamedTuple):
    """One thread's buffers: a block of the right operand, and a strip of the left."""

    right: Pointer
    left: Matrix
    lengths: Pointer
    column_scales: Pointer
    row_scales: Pointer
    spare: Pointer

    @staticmethod
    def sizes(rows: Any, depth: Count, columns: Count) -> list[Any]:
        """Those of the buffers, in floats, for a strip and a block of at most these extents."""
        terms = padded(2 * places(depth))
        stride = strip_stride(places(depth))
        return [
            places(depth) * columns,
            rows * stride,
            terms,
            columns,
            padded(rows),
            terms + columns,
        ]

    @staticmethod
    def at(start: Pointer, rows: Any, depth: Value, columns: Value) -> tuple["Quantised", Pointer]:
        """Also returns where they end."""
        right, left, *others, end = accumulate(
            Quantised.sizes(rows, depth, columns), add, initial=start
        )
        return Quantised(right, Matrix(left, strip_stride(places(depth))), *others), end

    def take_right(
        self, block: Panels, sample: Matrix, sample_rows: Value, depth: Value, vector_count: Value
    ) -> Value:
        """`block` is packed. False if it has to be multiplied as it is."""
        buffers = self.right, self.lengths, self.column_scales, self.spare
        sizes = depth, vector_count, sample_rows, sample.row_stride, block.panel_stride
        return _quantise_right(block.start, sample.start, *buffers, *sizes) != 0

    def take_left(self, strip: Matrix, rows: Value, depth: Value, is_fit: Value) -> Value:
        """For the block that was taken last, if it `is_fit`. False unless both are."""
        buffers, strides = (
            (self.left.start, self.lengths, self.row_scales),
            (strip.row_stride, self.left.row_stride),
        )
        return is_fit & (
            _quantise_left(strip.start, *buffers, where(is_fit, rows, 0), depth, *strides) != 0
        )

    def from_column(self, column: Value, depth: Value) -> "Quantised":
        """With the block's columns from this one on, which begins a panel."""
        right = self.right + column * places(depth)
        return self._replace(right=right, column_scales=self.column_scales + column)

    def multiply(
        self, addend: Matrix, product: Matrix, sizes: tuple[Value, Value, Value], upcoming: Region
    ) -> None:
        """As `tiles.multiply`, for the two that were taken."""
        rows, vector_count, depth = sizes
        right = Panels(self.right, panel_columns(), places(depth) * panel_columns())
        scales = self.row_scales, self.column_scales
        multiply(
            self.left,
            right,
            addend,
            product,
            (rows, vector_count, places(depth)),
            upcoming,
            scales=scales,
        )
