"""Walks over an (outer, width, inner) tensor for kernels that reduce along its middle axis.

A kernel writes its formula once, for a `Line`, and the walk traces it for each kind of line:

- a `Row` (inner = 1), whose reductions are scalars;
- a `Bundle` of short rows, which pay for their loops together and hide each other's latencies;
- a `ColumnStrip` of adjacent columns (inner > 1), one in each lane.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import add

import torch

from ....jit import (
    CACHE_LINE,
    FLOAT32,
    FLOAT64,
    Combine,
    Operand,
    Pointer,
    Span,
    Split,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    concatenate,
    constant,
    either,
    finish_streaming,
    fold,
    fold_each,
    loop,
    maximum,
    split,
    streamed_ranges,
    target,
    unify,
    vectors,
    when,
    where,
)
from ....jit.foreign import word
from ....spec.extents import Extents
from ..tuning import ELEMENT_WORK, STEP_VECTORS, WIDEST_BUNDLED, split_for
from .steps import LineStep, Track

_PREFETCH_GROUP = 256  # columns that are prefetched together, in runs long enough to suit memory
# A bundle cannot be deinterleaved, and longer rows gain more from that than from a bundle (Zen 3).
_WIDEST_BUNDLED_BF16 = 64

# Sums are taken in blocks of this many steps, so that rounding errors grow with the number of
# blocks and not with the width.
_SUM_BLOCK = 256


def _step_size() -> int:
    return STEP_VECTORS * target().lanes


def _deinterleaves(dtype: torch.dtype) -> bool:
    """Says whether rows of this dtype are faster with their even and odd elements apart.

    AVX2 needs shuffles to widen and narrow bfloat16 in order, which take a third of a norm's time.
    """
    return dtype is torch.bfloat16 and target().name == "avx2"


def line_split(extents: Extents) -> Split:
    outer, width, inner = extents
    line_count = outer * ceil_div(inner, _step_size())
    return split_for(outer * width * inner * ELEMENT_WORK, line_count)


@dataclass(frozen=True, eq=False)
class Line(ABC):
    """The elements that are reduced together, for one or several results. It iterates by steps."""

    outers: Sequence[Value]  # the outer index of each of its rows
    width: Value
    # Whether its results bypass the caches, or None if they never do.
    streams: Value | None = field(default=None, kw_only=True)

    TOTALS = FLOAT32  # the type that the sums of blocks are added in

    def start(self, row: int) -> Value:
        """Returns the index in the tensor that this row's spans count from."""
        return self.outers[row] * self.width

    def of(self, tensor: Pointer) -> Track:
        """Returns this line's part of a tensor."""
        return Track([tensor + self.start(row) for row in range(len(self.outers))])

    def __iter__(self) -> Iterator[LineStep]:
        return self._steps(0, self.width)

    def writing(self, *results: Track | None) -> Iterator[LineStep]:
        """Yields the steps of a pass that stores these tracks, of which nothing is read again."""
        first, *others = (track.rows[0] for track in results if track)
        if self.streams is None or any(other.dtype is not first.dtype for other in others):
            yield from self
            return
        streams = self.streams
        for other in others:
            streams &= (word(other) - word(first)) % CACHE_LINE == 0
        lanes = target().lanes
        for start, stop, is_streamed in streamed_ranges(first, self.width, streams, _step_size()):
            if not is_streamed:
                yield from self._steps(start, stop)
                continue
            for offset in loop(start, stop, _step_size()):
                spans = [Span(offset + skip, lanes) for skip in range(0, _step_size(), lanes)]
                yield LineStep([(0, span) for span in spans], offset, is_streamed=True)

    def unless_streamed(self, result: Track | None, other: Pointer) -> Track | None:
        """Returns a result's track, or if it bypasses the caches, one that begins at `other`."""
        if result is None or self.streams is None:
            return result
        (row,) = result.rows
        return Track([row.unless(self.streams, other.view(row.dtype))])

    def max(self, term: Callable[[LineStep], Value]) -> Value:
        """Returns the largest term, leaving NaN out."""
        peaks = self._accumulators(-math.inf)
        for at in self:
            value = at.fill(term(at), -math.inf)
            peaks[value.lanes].set(maximum(peaks[value.lanes], value))
        return self._reduce(_merged(peaks, maximum), maximum)

    def sums(
        self, count: int, terms: Callable[[LineStep], Sequence[Value]], length: Value | None = None
    ) -> list[Value]:
        """Takes `count` sums in one pass, over the first `length` positions or else all."""
        zero = constant([-0.0] * self._step_lanes()[0], self.TOTALS)
        totals = [Variable(zero) for _ in range(count)]
        for first, size in self._blocks(self.width if length is None else length):
            partials = [self._accumulators(0.0) for _ in totals]
            for at in self._steps(first, first + size):
                for partial, term in zip(partials, terms(at), strict=True):
                    partial[term.lanes] += at.fill(term, 0.0)
            for total, partial in zip(totals, partials, strict=True):
                total += _merged(partial, add).to(self.TOTALS)
        return [self._reduce(total.to(FLOAT32), add) for total in totals]

    def sum(self, term: Callable[[LineStep], Value], length: Value | None = None) -> Value:
        return self.sums(1, lambda at: [term(at)], length)[0]

    def prefetch(self, at: LineStep, *tracks: Track | None, half: int | None = None) -> None:
        """Prefetches part of a later line. With a `half` each, two passes keep memory busy."""
        if at.parts[0][1].count is None:
            elements = at.lanes if half is None else at.lanes // 2
            for track in filter(None, tracks):
                first = track.rows[0] + self._upcoming(at, half)
                for skip in range(0, elements, CACHE_LINE // first.dtype.itemsize):
                    (first + skip).prefetch(level=2)

    def _upcoming(self, at: LineStep, half: int | None) -> Value:
        """Returns the offset to prefetch, which walks through the adjacent next line in order."""
        done = at.position if half is None else (half * self.width + at.position) >> 1
        return (self.width + done) * len(self.outers)

    def _accumulators(self, initial: float) -> dict[int, Variable]:
        return {
            lanes: Variable(constant([initial] * lanes, FLOAT32)) for lanes in self._step_lanes()
        }

    @abstractmethod
    def _steps(self, first: Operand, stop: Value) -> Iterator[LineStep]: ...

    @abstractmethod
    def _step_lanes(self) -> Sequence[int]:
        """Returns the sizes that steps come in, smallest first."""

    @abstractmethod
    def _blocks(self, length: Value) -> Iterator[tuple[Operand, Value]]:
        """Yields the ranges that are summed apart, as (first, size)."""

    @abstractmethod
    def _reduce(self, accumulated: Value, combine: Combine) -> Value:
        """Finishes a reduction, in a form that broadcasts against every step."""


def _merged(accumulators: dict[int, Variable], combine: Combine) -> Value:
    narrow, *wide = (variable.get() for variable in accumulators.values())
    return combine(narrow, fold(wide[0], combine, narrow.lanes)) if wide else narrow


@dataclass(frozen=True, eq=False)
class Row(Line):
    deinterleaves: bool = False  # whether its longest steps are deinterleaved

    def shared(self, vector: Pointer) -> Track:
        """Returns the track of a (width,) tensor that every row reads."""
        return Track([vector] * len(self.outers))

    def read(self, statistics: Pointer) -> Value:
        """Loads this line's part of an (outer,) tensor, in the form of a reduction."""
        return self.gather([statistics[outer] for outer in self.outers])

    def write(self, statistics: Pointer, reduction: Value) -> None:
        for outer, scalar in zip(self.outers, self.scatter(reduction), strict=True):
            statistics[outer] = scalar

    def gather(self, scalars: Sequence[Value]) -> Value:
        """Puts a scalar for each row in the form of a reduction."""
        return scalars[0]

    def scatter(self, reduction: Value) -> list[Value]:
        """Undoes `gather`."""
        return [split(part, part.lanes)[0] for part in split(reduction, len(self.outers))]

    def _steps(self, first: Operand, stop: Value) -> Iterator[LineStep]:
        lanes = target().lanes
        height = len(self.outers)
        for span in vectors(first, stop, joined=STEP_VECTORS // height):
            if self.deinterleaves and span.lanes > lanes:
                yield LineStep([(0, span)], span.offset, is_deinterleaved=True)
                continue
            offsets = [span.offset + skip for skip in range(0, span.lanes, lanes)]
            spans = [replace(span, offset=offset, lanes=lanes) for offset in offsets]
            yield LineStep([(row, part) for row in range(height) for part in spans], span.offset)

    def _step_lanes(self) -> Sequence[int]:
        return target().lanes, _step_size()

    def _blocks(self, length: Value) -> Iterator[tuple[Operand, Value]]:
        return blocks(0, length, _SUM_BLOCK * self._step_lanes()[-1])

    def _reduce(self, accumulated: Value, combine: Combine) -> Value:
        return fold(accumulated, combine)


class Bundle(Row):
    """Several short rows. A step has a vector of each, and a row's reduction fills its lanes."""

    def gather(self, scalars: Sequence[Value]) -> Value:
        return concatenate([scalar.broadcast(target().lanes) for scalar in scalars])

    def _step_lanes(self) -> Sequence[int]:
        return [len(self.outers) * target().lanes]

    def _blocks(self, length: Value) -> Iterator[tuple[Operand, Value]]:
        yield 0, length

    def _reduce(self, accumulated: Value, combine: Combine) -> Value:
        return fold_each(accumulated, len(self.outers), combine)


@dataclass(frozen=True, eq=False)
class ColumnStrip(Line):
    inner: Value
    column: Value
    count: Value | None  # its columns, if it is cut short

    TOTALS = FLOAT64  # one lane takes the whole sum, so it has many more blocks than a row's

    def start(self, row: int) -> Value:
        return super().start(row) * self.inner + self.column

    def _steps(self, first: Operand, stop: Value) -> Iterator[LineStep]:
        for position in loop(first, stop):
            yield LineStep([(0, Span(position * self.inner, _step_size(), self.count))], position)

    def _step_lanes(self) -> Sequence[int]:
        return [_step_size()]

    def _blocks(self, length: Value) -> Iterator[tuple[Operand, Value]]:
        return blocks(0, length, _SUM_BLOCK // 2)

    def _reduce(self, accumulated: Value, combine: Combine) -> Value:
        return accumulated

    def _upcoming(self, at: LineStep, half: int | None) -> Value:
        """Returns an offset in the next group of columns, or at the end in the next matrix."""
        size = _PREFETCH_GROUP
        group = self.column - self.column % size
        next_matrix = self.width * self.inner
        following = where(group + size < self.inner, group + size, next_matrix) - self.column
        done = (self.column - group) * self.width + at.position * at.lanes
        offset = where(self.inner < size, done, done // size * self.inner + done % size)
        return following + offset + (half or 0) * at.lanes // 2


def rows(
    first: Value,
    stop: Value,
    width: Value,
    dtype: torch.dtype = torch.float32,
    streams: Value | None = None,
) -> Iterator[Row]:
    """Yields the rows from `first` to `stop`, in bundles if they are short.

    `dtype` is that of most of the tensors. It changes the speed, and the order of sums.
    If `streams` is not 0, the results of rows that are not in bundles bypass the caches.
    """
    widest = _WIDEST_BUNDLED_BF16 if _deinterleaves(dtype) else WIDEST_BUNDLED
    bundled = where(width <= widest, stop - (stop - first) % STEP_VECTORS, first)
    for row in loop(first, bundled, STEP_VECTORS):
        yield Bundle([row + below for below in range(STEP_VECTORS)], width)
    is_streamed = None if streams is None or _deinterleaves(dtype) else streams != 0
    for row in loop(bundled, stop):
        yield Row([row], width, _deinterleaves(dtype), streams=is_streamed)
    if is_streamed is not None:
        with when(is_streamed):
            finish_streaming()


def lines(
    team: Team, extents: Extents, strips: bool, dtype: torch.dtype, streams: Value
) -> Iterator[Line]:
    """Yields this thread's lines. `strips` must say whether inner > 1."""
    outer, width, inner = unify(*extents)
    if not strips:
        yield from rows(*team.share(outer), width, dtype, streams)
        return
    columns = _step_size()
    per_matrix = ceil_div(inner, columns)
    for strip in loop(*team.share(outer * per_matrix)):
        matrix = strip // per_matrix
        column = strip % per_matrix * columns
        for whole in either(inner - column >= columns):
            yield ColumnStrip([matrix], width, inner, column, None if whole else inner % columns)
