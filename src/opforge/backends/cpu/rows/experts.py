"""Moves tokens to their experts, and back. `opforge.spec.experts` defines the arguments.

The sorted rows are visited in no order that the CPU could foresee, so each is fetched ahead.
"""

from typing import Any

import torch
from torch import Tensor

from ....jit import (
    CACHE_LINE,
    INT32,
    INT64,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    concatenate,
    constant,
    fma,
    fold,
    kernel,
    loop,
    minimum,
    target,
    vectors,
    when,
    zeros,
)
from ....runtime.recording import View, empty
from ....spec.experts import MOST_EXPERTS
from ..copies import all_contiguous, contiguous, zeroed
from ..tuning import ELEMENT_WORK, threads_for

__all__ = ["combine_rows", "sorted_places", "spread_rows"]

_JOINED = 4  # vectors that share the cost of finding a row


def _fetch(row: Pointer, at: Span, *, write: bool = False) -> None:
    for line in range(0, at.lanes, CACHE_LINE // row.dtype.itemsize):
        (row + at.offset + line).prefetch(write=write)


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
    for token in loop(*team.share(tokens)):
        first, following = token * copies, minimum(token + 1, tokens - 1) * copies
        for at in vectors(0, width, joined=_JOINED):
            total = Variable(zeros(at.lanes))
            for copy in loop(0, copies):
                _fetch(rows + places[following + copy].to(INT64) * width, at)
                place = places[first + copy].to(INT64)
                with when(place < count):
                    row = (rows + place * width)[at]
                    total.set(fma(row, weights[first + copy], total) if weights else total + row)
            (out + token * width)[at] = total.get()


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
    joined = _JOINED // 2 if weights else _JOINED * 2
    for copy in loop(start * copies, stop * copies):
        token, place = source + copy // copies * width, places[copy].to(INT64)
        following = places[minimum(copy + 1, tokens * copies - 1)].to(INT64) * width
        total = Variable(zeros(joined * target().lanes))
        with when(place < count):
            weight = weights[copy] if weights else None
            for at in vectors(0, width, joined=joined):
                _fetch(out + following, at, write=True)
                value = token[at]
                (out + place * width)[at] = value if weight is None else value * weight
                if rows:
                    _fetch(rows + following, at)
                    terms = value * (rows + place * width)[at]
                    total += concatenate(
                        [terms, *[zeros(at.lanes)] * (total.lanes // at.lanes - 1)]
                    )
        if dots:
            dots[copy] = fold(total)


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
