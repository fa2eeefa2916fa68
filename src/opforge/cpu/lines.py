"""Walks over an (outer, width, inner) tensor for kernels that reduce along its middle axis.

A kernel writes its formula once, for a `Line`. Along the last axis (inner = 1) a line is a row,
and its reductions are scalars. Otherwise it is a strip of adjacent columns, one in each lane,
and its reductions are vectors.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

import torch

from ..jit import (
    CACHE_LINE,
    FLOAT32,
    Operand,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    combine_all,
    constant,
    either,
    fold,
    loop,
    maximum,
    target,
    vectors,
    zeros,
)
from .tuning import ELEMENT_WORK, threads_for

_UNROLL = 4  # independent accumulators, to cover the latency of an addition
_STRIP = 32  # columns: whole cache lines in every dtype

# Sums are taken in blocks of this many terms an accumulator, so that rounding errors grow with
# the number of blocks and not with the width.
_SUM_BLOCK = 128


class Extents(NamedTuple):
    outer: int
    width: int
    inner: int

    @staticmethod
    def around(tensor: torch.Tensor, dim: int) -> "Extents":
        shape = tensor.shape or (1,)
        return Extents(math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))

    def threads(self) -> int:
        lines = self.outer * ceil_div(self.inner, _STRIP)
        return min(lines, threads_for(math.prod(self) * ELEMENT_WORK))


@dataclass(frozen=True, eq=False)
class Line:
    """Iterating gives spans whose offsets count from `start`."""

    outer: Value
    start: Value  # the index of its first element in the tensor
    width: Value
    inner: Value | None = None  # None for a row
    column: Operand = 0
    count: Value | None = None  # the columns of a strip that is cut short

    def __iter__(self) -> Iterator[Span]:
        return self._spans(0, self.width, unroll=2)

    def _spans(self, first: Operand, stop: Value, unroll: int) -> Iterator[Span]:
        if self.inner is None:
            yield from vectors(first, stop, unroll=unroll)
        else:
            for position in loop(first, stop):
                yield Span(position * self.inner, _STRIP, self.count)

    def _accumulators(self, initial: float) -> list[Variable]:
        copies, lanes = (_UNROLL, target().lanes) if self.inner is None else (1, _STRIP)
        return [Variable(constant([initial] * lanes, FLOAT32)) for _ in range(copies)]

    def max(self, term: Callable[[Span], Value]) -> Value:
        """The largest term, leaving NaN out."""
        peaks = self._accumulators(-math.inf)
        for at in self._spans(0, self.width, _UNROLL):
            peaks[at.slot].set(maximum(peaks[at.slot], at.fill(term(at), -math.inf)))
        peak = combine_all([each.get() for each in peaks], maximum)
        return fold(peak, maximum) if self.inner is None else peak

    def sums(self, count: int, terms: Callable[[Span], Sequence[Value]]) -> list[Value]:
        """Takes `count` sums in one pass."""
        lanes = target().lanes if self.inner is None else _STRIP
        block = _SUM_BLOCK * (_UNROLL * lanes if self.inner is None else 1)
        totals = [Variable(zeros(lanes)) for _ in range(count)]
        for first, length in blocks(0, self.width, block):
            partials = [self._accumulators(0.0) for _ in totals]
            for at in self._spans(first, first + length, _UNROLL):
                for partial, term in zip(partials, terms(at), strict=True):
                    partial[at.slot] += at.fill(term, 0.0)
            for total, partial in zip(totals, partials, strict=True):
                total += combine_all(partial)
        return [fold(total.get(), add) if self.inner is None else total.get() for total in totals]

    def sum(self, term: Callable[[Span], Value]) -> Value:
        return self.sums(1, lambda at: [term(at)])[0]

    def prefetch_next(self, at: Span, *pointers: Pointer | None) -> None:
        """Fetches the next line's counterpart of `at`, so that memory works during arithmetic."""
        if at.count is not None:
            return
        ahead = self.width if self.inner is None else _STRIP
        for pointer in filter(None, pointers):
            size = pointer.dtype.itemsize
            if at.slot * at.lanes * size % CACHE_LINE == 0:
                for skip in range(0, at.lanes, CACHE_LINE // size):
                    (pointer + ahead + at.offset + skip).prefetch(level=2)


def rows(first: Value, stop: Value, width: Value) -> Iterator[Line]:
    for row in loop(first, stop):
        yield Line(row, row * width, width)


def lines(team: Team, outer: Value, width: Value, inner: Value, strips: bool) -> Iterator[Line]:
    """This thread's lines. `strips` must say whether inner > 1."""
    if not strips:
        yield from rows(*team.share(outer), width)
        return
    per_slab = ceil_div(inner, _STRIP)
    for strip in loop(*team.share(outer * per_slab)):
        slab, column = strip // per_slab, strip % per_slab * _STRIP
        for whole in either(inner - column >= _STRIP):
            count = None if whole else inner % _STRIP
            yield Line(slab, slab * width * inner + column, width, inner, column, count)
