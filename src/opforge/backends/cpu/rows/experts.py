"""The moves of tokens to their experts, and back. `opforge.spec.experts` has the arguments.

The sorted rows are visited in no order that the CPU could foresee, so each is fetched ahead.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import (
    CACHE_LINE,
    INT8,
    INT32,
    INT64,
    Address,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    constant,
    finish_streaming,
    fma,
    fold,
    in_any_order,
    kernel,
    loop,
    minimum,
    streamed_vectors,
    target,
    when,
    where,
    zeros,
)
from ....runtime.recording import Reinterpreted, empty
from ....spec.experts import MOST_EXPERTS
from ..copies import contiguous, contiguous_or_none, zeroed
from ..tuning import ELEMENT_WORK, LEAST_STREAMED_BYTES, threads_for

__all__ = ["combine_rows", "is_one_to_one", "sorted_places", "spread_rows"]

_JOINED = 4  # vectors that share the cost of finding a row


class _Routing(NamedTuple):
    """Which sorted row each copy of each token has, and the sizes of the tensors on both sides."""

    places: Address  # (tokens, copies)
    weights: Address  # (tokens, copies), or None
    tokens: Int
    copies: Int
    row_count: Int
    width: Int  # of a token and of a row

    @staticmethod
    def of(places: Tensor, weights: Tensor | None, row_count: int, width: int) -> "_Routing":
        tokens, copies = places.shape
        weights = contiguous_or_none(weights)
        return _Routing(contiguous(places), weights, tokens, copies, row_count, width)


def _prefetch(row: Pointer, at: Span) -> None:
    for line in range(0, at.lanes, CACHE_LINE // row.dtype.itemsize):
        (row + at.offset + line).prefetch()


def _weight(weights: Pointer, at: Value) -> Value:
    """Loads a weight, with no low bits in a NaN, as `in_any_order` needs."""
    weight = weights[at]
    return weight if weights.dtype is torch.bfloat16 else where(weight != weight, math.nan, weight)


@kernel
def _one_to_one_kernel(
    team: Team, places: Pointer, marks: Pointer, verdict: Pointer, copies: Int, count: Int
) -> None:
    """Finds whether each of `count` rows has just one copy.

    `marks` has a zero byte for each row, and one more for the copies that are dropped.
    """
    kept, distinct = Variable(0), Variable(0)
    for copy in loop(0, copies):
        place = minimum(places[copy].to(INT64), count)
        kept += ((place < count) | (places[copy] < 0)).to(INT64)
        distinct += ((place < count) & (marks[place] == 0)).to(INT64)
        marks[place] = constant(1, INT8)
    verdict[0] = (kept == count) & (distinct == count)


@kernel
def _sort_kernel(team: Team, keys: Pointer, starts: Pointer, places: Pointer, count: Int) -> None:
    """Gives each key its place by a stable counting sort. `starts` must be all zeros."""

    def key(at: Value) -> Value:
        return keys[at].to(INT64) % MOST_EXPERTS

    for at in loop(0, count):
        starts[key(at)] += 1
    total = Variable(constant(0, INT32))
    for expert in loop(0, MOST_EXPERTS):
        size = starts[expert]
        starts[expert] = total.get()
        total += size
    for at in loop(0, count):
        expert = key(at)
        places[at] = place = starts[expert]
        starts[expert] = place + 1


@kernel
def _combine_kernel(team: Team, rows: Pointer, routing: _Routing, out: Pointer) -> None:
    """Adds up each token's weighted rows. They are read side by side, so sums stay in registers."""
    places, weights, tokens, copies, count, width = routing
    streams = tokens * width * out.dtype.itemsize >= LEAST_STREAMED_BYTES
    for token in loop(*team.share(tokens)):
        first = token * copies
        following = minimum(token + 1, tokens - 1) * copies
        for at, result in streamed_vectors(out + token * width, width, streams, joined=_JOINED):
            total = Variable(zeros(at.lanes))
            for copy in loop(0, copies):
                _prefetch(rows + places[following + copy].to(INT64) * width, at)
                place = places[first + copy].to(INT64)
                with when(place < count):
                    row = in_any_order(rows + place * width)[0][at]
                    total.set(
                        fma(row, _weight(weights, first + copy), total) if weights else total + row
                    )
            in_any_order(result)[0][at] = total.get()
    finish_streaming()


@kernel
def _spread_kernel(
    team: Team,
    source: Pointer,
    routing: _Routing,
    rows: Pointer | None,
    out: Pointer,
    dots: Pointer | None,
) -> None:
    """Copies each token, times its weights, to its rows of `out`. Without weights, it copies bytes.

    Given `rows`, `dots` receives each token's dot products with its rows there.
    """
    places, weights, tokens, copies, count, width = routing
    start, stop = team.share(tokens)
    joined = _JOINED if weights else CACHE_LINE // target().lanes
    streams = count * width * out.dtype.itemsize >= LEAST_STREAMED_BYTES
    for copy in loop(start * copies, stop * copies):
        token = source + copy // copies * width
        place = places[copy].to(INT64)
        following = places[minimum(copy + 1, tokens * copies - 1)].to(INT64) * width
        with when(width * out.dtype.itemsize % CACHE_LINE != 0):  # so rows share their end lines
            for end in 0, width - 1:
                (out + following + end).prefetch()
        total = Variable(zeros(target().lanes))
        with when(place < count):
            weight = _weight(weights, copy) if weights else None
            for at, result in streamed_vectors(out + place * width, width, streams, joined=joined):
                x, y, row = in_any_order(token, result, (rows or source) + place * width)
                y[at] = x[at] if weight is None else x[at] * weight
                _prefetch(token + width, at)
                if not result.is_streamed:
                    _prefetch((out + following).unless(streams, token), at)
                if rows:
                    _prefetch(rows + following, at)
                    total += fold(x[at] * row[at], lanes=total.lanes)
        if dots:
            dots[copy] = fold(total)
    finish_streaming()


def is_one_to_one(places: Tensor, count: int) -> Tensor:
    marks = zeroed((count + 1,), torch.uint8)
    verdict = empty((), torch.bool)
    _one_to_one_kernel(1, contiguous(places), marks, verdict, places.numel(), count)
    return verdict


def sorted_places(keys: Tensor) -> Tensor:
    """Sorts keys that are at least 0 and less than `MOST_EXPERTS`."""
    places = empty(keys.shape, torch.int32)
    _sort_kernel(1, contiguous(keys), zeroed((MOST_EXPERTS,), torch.int32), places, len(keys))
    return places


def _threads(places: Tensor, width: int) -> int:
    return max(min(threads_for(places.numel() * width * ELEMENT_WORK // 4), len(places)), 1)


def combine_rows(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    count, width = rows.shape
    out = empty((len(places), width), rows.dtype)
    routing = _Routing.of(places, weights, count, width)
    _combine_kernel(_threads(places, width), contiguous(rows), routing, out)
    return out


def spread_rows(
    tokens: Tensor,
    places: Tensor,
    count: int,
    weights: Tensor | None = None,
    rows: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    width = tokens.shape[1]
    out = empty((count, width), tokens.dtype)
    threads = _threads(places, width)
    source = contiguous(tokens)
    if weights is None:
        routing = _Routing.of(places, None, count, width * tokens.itemsize)
        source_bytes, out_bytes = (
            Reinterpreted(source, torch.uint8),
            Reinterpreted(out, torch.uint8),
        )
        _spread_kernel(threads, source_bytes, routing, None, out_bytes, None)
        return out, None
    dots = None if rows is None else empty(places.shape, weights.dtype)
    routing = _Routing.of(places, weights, count, width)
    _spread_kernel(threads, source, routing, contiguous_or_none(rows), out, dots)
    return out, dots
