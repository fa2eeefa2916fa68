"""Moves tokens to their experts, and back. `opforge.spec.experts` defines the arguments.

The sorted rows are visited in no order that the CPU could foresee, so each is fetched ahead.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ....jit import (
    CACHE_LINE,
    INT8,
    INT32,
    INT64,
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
from ....runtime.recording import View, empty
from ....spec.experts import MOST_EXPERTS
from ..copies import all_contiguous, contiguous, zeroed
from ..tuning import ELEMENT_WORK, threads_for

__all__ = ["combine_rows", "is_one_to_one", "sorted_places", "spread_rows"]

_JOINED = 4  # vectors that share the cost of finding a row
_LEAST_STREAMED_BYTES = 16 << 20  # a smaller result may still be in a cache when it is next read


def _fetch(row: Pointer, at: Span) -> None:
    for line in range(0, at.lanes, CACHE_LINE // row.dtype.itemsize):
        (row + at.offset + line).prefetch()


def _weight(weights: Pointer, at: Value) -> Value:
    """Its NaN has no low bits, as `in_any_order` needs."""
    weight = weights[at]
    return weight if weights.dtype is torch.bfloat16 else where(weight != weight, math.nan, weight)


@kernel
def _one_to_one_kernel(
    team: Team, places: Pointer, marks: Pointer, verdict: Pointer, copies: Int, count: Int
) -> None:
    """`marks` has a zero byte for each row, and one more for the copies that are dropped."""
    kept, distinct = Variable(0), Variable(0)
    for copy in loop(0, copies):
        place = minimum(places[copy].to(INT64), count)
        kept += ((place < count) | (places[copy] < 0)).to(INT64)
        distinct += ((place < count) & (marks[place] == 0)).to(INT64)
        marks[place] = constant(1, INT8)
    verdict[0] = (kept == count) & (distinct == count)


@kernel
def _sort_kernel(team: Team, keys: Pointer, starts: Pointer, places: Pointer, count: Int) -> None:
    """Counts each key into `starts`, which are zero, sums those up, and deals the places out."""

    def key(at: Value) -> Value:
        return keys[at].to(INT64) % MOST_EXPERTS

    for at in loop(0, count):
        starts[key(at)] += 1
    total = Variable(constant(0, INT32))
    for expert in loop(0, MOST_EXPERTS):
        size, starts[expert] = starts[expert], total.get()
        total += size
    for at in loop(0, count):
        places[at] = place = starts[own := key(at)]
        starts[own] = place + 1


@kernel
def _combine_kernel(
    team: Team,
    rows: Pointer,
    places: Pointer,
    weights: Pointer | None,
    out: Pointer,
    tokens: Int,
    copies: Int,
    count: Int,
    width: Int,
) -> None:
    """A token's rows are read side by side, so that its sums stay in registers."""
    streams = tokens * width * out.dtype.itemsize >= _LEAST_STREAMED_BYTES
    for token in loop(*team.share(tokens)):
        first, following = token * copies, minimum(token + 1, tokens - 1) * copies
        for at, result in streamed_vectors(out + token * width, width, streams, joined=_JOINED):
            total = Variable(zeros(at.lanes))
            for copy in loop(0, copies):
                _fetch(rows + places[following + copy].to(INT64) * width, at)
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
    places: Pointer,
    weights: Pointer | None,
    rows: Pointer | None,
    out: Pointer,
    dots: Pointer | None,
    tokens: Int,
    copies: Int,
    count: Int,
    width: Int,
) -> None:
    """Without weights, the rows are bytes."""
    start, stop = team.share(tokens)
    joined = _JOINED if weights else CACHE_LINE // target().lanes
    streams = count * width * out.dtype.itemsize >= _LEAST_STREAMED_BYTES
    for copy in loop(start * copies, stop * copies):
        token, place = source + copy // copies * width, places[copy].to(INT64)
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
                _fetch(token + width, at)
                if not result.is_streamed:
                    _fetch((out + following).unless(streams, token), at)
                if rows:
                    _fetch(rows + following, at)
                    total += fold(x[at] * row[at], lanes=total.lanes)
        if dots:
            dots[copy] = fold(total)
    finish_streaming()


def is_one_to_one(places: Tensor, count: int) -> Tensor:
    marks, verdict = zeroed((count + 1,), torch.uint8), empty((), torch.bool)
    _one_to_one_kernel(1, contiguous(places), marks, verdict, places.numel(), count)
    return verdict


def sorted_places(keys: Tensor) -> Tensor:
    """The keys are from 0 to below `MOST_EXPERTS`."""
    places = empty(keys.shape, torch.int32)
    _sort_kernel(1, contiguous(keys), zeroed((MOST_EXPERTS,), torch.int32), places, len(keys))
    return places


def _threads(places: Tensor, width: int) -> int:
    return max(min(threads_for(places.numel() * width * ELEMENT_WORK // 4), len(places)), 1)


def combine_rows(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    out, threads = empty((len(places), rows.shape[1]), rows.dtype), _threads(places, rows.shape[1])
    _combine_kernel(
        threads, *all_contiguous((rows, places, weights)), out, *places.shape, *rows.shape
    )
    return out


def spread_rows(
    tokens: Tensor,
    places: Tensor,
    count: int,
    weights: Tensor | None = None,
    rows: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    width, dots = tokens.shape[1], None
    out, threads = empty((count, width), tokens.dtype), _threads(places, width)
    source, own, factors, others = all_contiguous((tokens, places, weights, rows))
    tensors: tuple[Any, ...]
    if weights is None:
        tensors = View(source, torch.uint8), own, None, None, View(out, torch.uint8), None
        width *= tokens.itemsize
    else:
        dots = None if rows is None else empty(places.shape, weights.dtype)
        tensors = source, own, factors, others, out, dots
    _spread_kernel(threads, *tensors, *places.shape, count, width)
    return out, dots
