"""Draws a token from each row of scores, with no sort. `opforge.spec.sampling` defines the draw.

One pass finds the maxima of small groups of scores. They give a bound below which no token can
survive the filters, and the *candidates* that reach it are copied together. Top-k and top-p are
then *cuts* among the candidates, which bisection finds.

Scores are compared as *keys*, which are int32 in the same order. A token's *weight* is
exp(score - peak), which is its probability times the row's total.
"""

import math
from collections.abc import Iterator
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....jit import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    Float,
    Int,
    Operand,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    constant,
    exp_nonpositive,
    fold,
    kernel,
    log,
    loop,
    magnitude,
    maximum,
    minimum,
    repeat_while,
    routine,
    shuffle,
    target,
    vectors,
    when,
    where,
    zeros,
)
from ....jit.foreign import word
from ....jit.values import call
from ....runtime.recording import empty
from ....spec.sampling import INVALID, TIED, UNSURE, Filters
from ..arena import Arena, ThreadScratch
from ..copies import with_adjacent_columns
from ..tuning import ELEMENT_WORK, threads_for

__all__ = ["draw_tokens"]

_BLOCK_VECTORS = 16  # each lane of a block is one group
_CHUNK_VECTORS = 4  # lists of keys are padded to a multiple of this, so their loops have no tails
_INFINITE_KEY = 0x7F800000
_LOWEST_KEY = -_INFINITE_KEY  # of a finite score
_ABSENT_KEY = _LOWEST_KEY - 1  # of -inf, and of padding
_MARGIN = 0.01  # lowers a bound on log(weight) by far more than any rounding error
_ROUNDING = 2e-6  # the relative error of float32 probabilities, whoever computes them
_MOST_DOUBT = 1e-3  # of the weight at top-p's cut, so that a flat row is seldom unsure


class _Settings(NamedTuple):
    """The filters, in the form that the kernel uses."""

    temperature: Float
    top_k: Int  # 0 if it drops nothing
    tail: Float  # 1 - top_p
    least_kept: Int
    min_p: Float
    tail_bound: Float  # all tokens below this log(probability) together have less than `tail`
    min_p_bound: Float  # on log(weight)

    @staticmethod
    def of(filters: Filters, vocabulary: int) -> "_Settings":
        def bound(fraction: float) -> float:
            return math.log(fraction) - _MARGIN if fraction else -math.inf

        tail = 1 - filters.top_p
        return _Settings(
            filters.temperature,
            filters.top_k if filters.top_k < vocabulary else 0,
            tail,
            min(filters.least_kept, vocabulary),
            filters.min_p,
            bound(tail / vocabulary),
            bound(filters.min_p),
        )


def _chunk() -> int:
    return _CHUNK_VECTORS * target().lanes


def _spans(count: Value, size: int) -> Iterator[Span]:
    for offset in loop(0, count, size):
        yield Span(offset, size)


def _flipped(bits: Value) -> Value:
    """Reverses the order of the negative numbers. That turns a float into a key, and back."""
    return where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _key(score: Value) -> Value:
    return _flipped((score + 0.0).view(INT32))  # the sum makes -0 equal to 0


def _score(key: Value) -> Value:
    return _flipped(key).view(FLOAT32)


def _floor_within(number: Value, limit: Value) -> Value:
    """Rounds a float64 down to an int32 in [-1, limit]. NaN gives the limit."""
    most = limit.to(FLOAT32).to(FLOAT64)
    return (maximum(minimum(most, number), -1.0) + 1.0).to(INT32) - 1


def _pad(keys: Pointer, count: Value) -> Value:
    """Fills a list of keys up to whole chunks, and returns its new length."""
    keys[Span(count, _chunk())] = constant(_ABSENT_KEY, INT32)
    return ceil_div(count, _chunk()) * _chunk()


@routine
def _bisect(
    keys: Pointer, weights: Pointer | None, count: Int, budget: Float, lowest: Int, highest: Int
) -> Value:
    """Returns the highest cut in a range such that the keys below it weigh at most `budget`.

    If there is none, it returns the lowest. Without weights, each key weighs 1.
    """
    low = Variable(lowest.to(INT32))
    high = Variable(highest.to(INT32))
    for _ in repeat_while(low, high):
        middle = low + ((high - low + 1) >> 1)
        sums = Variable(zeros(_chunk()))
        for at in _spans(count, _chunk()):
            sums.set(where(keys[at] < middle, sums + (weights[at] if weights else 1.0), sums))
        fits = fold(sums) <= budget
        low.set(where(fits, middle, low))
        high.set(where(fits, high, middle - 1))
    return word(low)


def _kth_highest(keys: Pointer, count: Value, k: Value, lowest: Operand, peak: Value) -> Value:
    """Returns the kth highest of some padded keys, or `lowest` if that is higher."""
    start = where(k == 1, peak, lowest)
    return _bisect(keys, None, count, (count - k).to(FLOAT32), word(start), word(peak)).to(INT32)


def _append(lists: list[tuple[Pointer, Value]], is_wanted: Value, count: Variable) -> None:
    """Appends the wanted lanes of int32 vectors to lists. It may write a vector past their end."""
    lanes = is_wanted.lanes
    if lanes == 16 and target().has("avx512f"):
        # Zen 4 microcodes the form that compresses straight into memory.
        for items, vector in lists:
            operands = vector.ir, zeros(lanes, INT32).ir, is_wanted.ir
            packed = call("llvm.x86.avx512.mask.compress.v16i32", vector.ir.type, *operands)
            items[Span(count.get(), lanes)] = Value(packed)
        count += word(Value(call("llvm.ctpop.i16", INT16, is_wanted.view(INT16, 1).ir)))
        return
    steps = is_wanted.to(INT32)
    with when(fold(steps, or_) != 0):
        for lane in range(lanes):
            for items, vector in lists:
                items[count] = shuffle([vector], [lane])
            count += word(shuffle([steps], [lane]))


def _lay_out(arena: Arena, vocabulary: Any) -> list[Any]:
    """Returns room for the groups' maxima, and for the candidates' keys, tokens and weights."""
    groups = ceil_div(vocabulary, _BLOCK_VECTORS) + target().lanes
    return [arena.take(size + _chunk()) for size in (groups, *[vocabulary] * 3)]


class _Row:
    """Emits the steps of one row's draw. Its methods are in the order of their use."""

    def __init__(
        self, scores: Pointer, vocabulary: Value, settings: _Settings, scratch: Pointer
    ) -> None:
        self._scores = scores
        self._vocabulary = vocabulary
        self._settings = settings
        *lists, self._weights = _lay_out(Arena(scratch), vocabulary)
        self._maxima, self._keys, self._tokens = (items.view(torch.int32) for items in lists)
        self._lanes = target().lanes
        self._block = _BLOCK_VECTORS * self._lanes
        self._peak = Variable(constant(_ABSENT_KEY, INT32))
        self._bound = Variable(constant(_LOWEST_KEY, INT32))  # no survivor has a lower key
        self._count = Variable(0)  # of the candidates
        self._is_unsure = Variable(constant(0, BOOL))

    def _tempered(self, at: Span) -> Value:
        return at.fill(self._scores[at] / self._settings.temperature, -math.inf)

    def _maxima_of_block(self, first: Value) -> Span:
        return Span(first // _BLOCK_VECTORS, self._lanes)

    def _sum(self) -> Variable:
        return Variable(zeros(self._lanes, FLOAT64))

    def find_maxima(self) -> Value:
        """Finds the groups' highest keys and the row's, and returns whether the row is valid."""
        peaks = Variable(self._peak.broadcast(self._lanes))
        for first, length in blocks(0, self._vocabulary, self._block):
            highest = Variable(zeros(self._lanes) - math.inf)
            for at in vectors(first, first + length, unroll=4):
                score = at.fill(self._scores[at], -math.inf)
                highest.set(maximum(highest, where(score < math.inf, score, math.inf)))  # NaN too
            keys = _key(highest / self._settings.temperature)
            self._maxima[self._maxima_of_block(first)] = keys
            peaks.set(maximum(peaks, keys))
        self._peak.set(fold(peaks, maximum))
        return (self._peak > _ABSENT_KEY) & (self._peak < _INFINITE_KEY)

    def weigh_all(self) -> Value:
        """Returns the weight of all tokens if top-p applies to them all, and otherwise 0."""
        sums = self._sum()
        peak = _score(self._peak)
        with when((self._settings.top_k == 0) & (self._settings.tail > 0.0)):
            for at in vectors(0, self._vocabulary):
                sums += exp_nonpositive(self._tempered(at) - peak).to(FLOAT64)
        return fold(sums)

    def find_bound(self, total: Value) -> None:
        """Sets the bound. The kth highest score is at least the kth highest of the maxima."""
        settings = self._settings
        groups = _pad(self._maxima, ceil_div(self._vocabulary, self._block) * self._lanes)
        k = where(settings.top_k > 0, settings.top_k, settings.least_kept)
        by_rank = _kth_highest(self._maxima, groups, k, _LOWEST_KEY, self._peak)
        peak = _score(self._peak)
        by_top_p = _key(peak + (log(maximum(total.to(FLOAT32), 1.0)) + settings.tail_bound))
        by_min_p = _key(peak + settings.min_p_bound)
        without_top_k = maximum(minimum(by_top_p, by_rank), by_min_p)
        self._bound.set(maximum(where(settings.top_k > 0, by_rank, without_top_k), _LOWEST_KEY))

    def gather_candidates(self) -> None:
        """Lists the keys and tokens that reach the bound, and then raises it to top-k's cut."""
        for first, length in blocks(0, self._vocabulary, self._block):
            with when(fold(self._maxima[self._maxima_of_block(first)], maximum) >= self._bound):
                for at in vectors(first, first + length):
                    keys = _key(self._tempered(at))
                    tokens = constant(range(at.lanes), INT32) + word(at.offset).to(INT32)
                    lists = [(self._keys, keys), (self._tokens, tokens)]
                    _append(lists, keys >= self._bound, self._count)
        self._count.set(_pad(self._keys, self._count.get()))
        with when(self._settings.top_k > 0):
            self._bound.set(self._kth_candidate(self._settings.top_k))

    def _kth_candidate(self, k: Value) -> Value:
        return _kth_highest(self._keys, self._count, k, self._bound, self._peak)

    def weigh_candidates(self) -> Value:
        """Stores the candidates' weights, which are 0 below the bound, and returns their sum."""
        sums = self._sum()
        peak = _score(self._peak)
        min_p = self._settings.min_p
        gaps = Variable(zeros(self._lanes) + 1.0)  # between a weight and min-p
        for at in _spans(self._count, self._lanes):
            keys = self._keys[at]
            weights = where(keys >= self._bound, exp_nonpositive(_score(keys) - peak), 0.0)
            self._weights[at] = weights
            sums += weights.to(FLOAT64)
            gaps.set(minimum(gaps, where(keys < self._peak, magnitude(weights - min_p), 1.0)))
        self._is_unsure.set(fold(gaps, minimum) < min_p * _ROUNDING)
        return fold(sums)

    def cut_tail(self, total: Value, listed: Value) -> tuple[Value, Value, Value]:
        """Returns top-p's lowest key, how many tokens have that key, and how many of them stay.

        `listed` is the candidates' weight. Any other weight in `total` is dropped first.
        """
        settings = self._settings
        cut = Variable(self._bound)
        tied = Variable(constant(0, INT32))
        kept = Variable(constant(0, INT32))
        with when(settings.tail > 0.0):
            total = maximum(total, listed)
            budget = settings.tail.to(FLOAT64) * total - (total - listed)
            keys = word(self._bound), word(self._kth_candidate(settings.least_kept))
            found = _bisect(self._keys, self._weights, self._count, budget.to(FLOAT32), *keys)
            cut.set(found.to(INT32))

            below = self._sum()
            equal = Variable(zeros(self._lanes, INT32))
            above = Variable(zeros(self._lanes, INT32))
            for at in _spans(self._count, self._lanes):
                below += where(self._keys[at] < cut, self._weights[at], 0.0).to(FLOAT64)
                equal += (self._keys[at] == cut).to(INT32)
                above += (self._keys[at] > cut).to(INT32)
            tied.set(fold(equal))
            weight = self._weight(cut).to(FLOAT64)
            affordable = (budget - fold(below)) / weight  # in tokens at the cut
            doubt = minimum(settings.tail.to(FLOAT64) * total * _ROUNDING / weight, _MOST_DOUBT)
            needed = settings.least_kept.to(INT32) - fold(above)
            usual, fewest, most = (
                maximum(tied - _floor_within(count, tied), needed)
                for count in (affordable, affordable + doubt, affordable - doubt)
            )
            kept.set(minimum(usual, tied))
            self._is_unsure.set(self._is_unsure | (fewest != most))
        return cut.get(), tied.get(), kept.get()

    def _weight(self, key: Value) -> Value:
        return exp_nonpositive(_score(key) - _score(self._peak))

    def _weights_within(self, at: Span, lowest: Value, highest: Value) -> Value:
        """Loads the weights of the candidates that pass min-p and have keys in a range, or 0."""
        keys = self._keys[at]
        weights = self._weights[at]
        counts = (keys >= lowest) & (keys <= highest) & (weights >= self._settings.min_p)
        return where(counts, weights, 0.0).to(FLOAT64)

    def draw(self, uniform: Value, cut: Value, tied: Value, kept: Value) -> Value:
        """Returns the token in whose weight the uniform number falls."""
        is_split = (kept < tied) & (self._weight(cut) >= self._settings.min_p)
        lowest = where(is_split, cut + 1, cut)
        sums = self._sum()
        for at in _spans(self._count, self._lanes):
            sums += self._weights_within(at, lowest, self._peak)
        untied = fold(sums)
        ties = where(is_split, kept.to(FLOAT32), 0.0).to(FLOAT64) * self._weight(cut).to(FLOAT64)
        point = uniform * (untied + ties)

        is_tied = (point >= untied) & (ties > 0.0)
        keys = where(is_tied, cut, lowest), where(is_tied, cut, self._peak)
        token = word(self._tokens[self._locate(where(is_tied, point - untied, point), *keys)])
        return where(self._is_unsure, UNSURE, where(is_tied, TIED - token, token))

    def _locate(self, point: Value, lowest: Value, highest: Value) -> Value:
        """Returns the last candidate in a range of keys whose weight begins at or before a point.

        It finds the chunk and then the candidate. Rounding can never make it pick a weight of 0.
        """
        place = Variable(0)
        begins = Variable(constant(0.0, FLOAT64))
        for extent, size in (self._count, _chunk()), (_chunk(), 1):
            passed = Variable(begins)
            for offset in loop(place.get(), place + extent, size):
                weight = fold(self._weights_within(Span(offset, size), lowest, highest))
                is_reached = (weight > 0.0) & (passed <= point)
                place.set(where(is_reached, offset, place))
                begins.set(where(is_reached, passed, begins))
                passed += weight
        return place.get()


@kernel
def _draw_kernel(
    team: Team,
    scores: Pointer,
    uniforms: Pointer,
    tokens: Pointer,
    scratch: ThreadScratch,
    rows: Int,
    stride: Int,
    vocabulary: Int,
    settings: _Settings,
) -> None:
    for index in loop(*team.share(rows)):
        row = _Row(scores + index * stride, vocabulary, settings, scratch.of_thread(team.thread))
        tokens[index] = constant(INVALID, INT64)
        with when(row.find_maxima()):
            total = row.weigh_all()
            row.find_bound(total)
            row.gather_candidates()
            listed = row.weigh_candidates()
            tokens[index] = row.draw(uniforms[index], *row.cut_tail(total, listed))


def draw_tokens(scores: Tensor, uniforms: Tensor, filters: Filters) -> Tensor:
    rows, vocabulary = scores.shape
    scores = with_adjacent_columns(scores)
    tokens = empty((rows,), torch.int64)
    threads = min(threads_for(scores.numel() * ELEMENT_WORK // 4), max(rows, 1))
    arena = Arena()
    _lay_out(arena, vocabulary)
    _draw_kernel(
        threads,
        scores,
        uniforms,
        tokens,
        ThreadScratch.allocate(threads, arena.size),
        rows,
        scores.stride(0),
        vocabulary,
        _Settings.of(filters, vocabulary),
    )
    return tokens
