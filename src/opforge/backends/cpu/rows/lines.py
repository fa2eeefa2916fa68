"""Walks over an (outer, width, inner) tensor for kernels that reduce along its middle axis.

A kernel writes its formula once, for a `Line`, and the walk traces it for each kind of line:

- a `Row` (inner = 1), whose reductions are scalars;
- a `Bundle` of short rows, which pay for their loops together and hide each other's latencies;
- a `Strip` of adjacent columns (inner > 1), one in each lane.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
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
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    concatenate,
    constant,
    either,
    fold,
    fold_each,
    loop,
    maximum,
    split,
    target,
    vectors,
    where,
)
from ....spec.extents import Extents
from ..tuning import ELEMENT_WORK, STEP_VECTORS, WIDEST_BUNDLED, threads_for
from .steps import Step, Track

_PANEL = 256  # columns that are prefetched together, in runs long enough to suit memory
_WIDEST_UNSPLIT = 64  # a bundle cannot be split, which longer rows gain more from (Zen 3)

# Sums are taken in blocks of this many steps, so that rounding errors grow with the number of
# blocks and not with the width.
_SUM_BLOCK = 256


def _step_size() -> int:
    return STEP_VECTORS * target().lanes


def _splits(dtype: torch.dtype) -> bool:
    """AVX2 widens and narrows bfloat16 in order by shuffles, a third of a norm's time."""
    return dtype is torch.bfloat16 and target().name == "avx2"


def line_threads(extents: Extents) -> int:
    outer, width, inner = extents
    return min(
        outer * ceil_div(inner, _step_size()), threads_for(outer * width * inner * ELEMENT_WORK)
    )


@dataclass(frozen=True, eq=False)
class Line(ABC):
    """Iterating gives its steps."""

    outers: Sequence[Value]  # the outer index of each of its rows
    width: Value

    TOTALS = FLOAT32  # the type that the sums of blocks are added in

    def start(self, row: int) -> Value:
        """The index in the tensor that this row's spans count from."""
        return self.outers[row] * self.width

    def of(self, tensor: Pointer) -> Track:
        return Track([tensor + self.start(row) for row in range(len(self.outers))])

    def __iter__(self) -> Iterator[Step]:
        return self._steps(0, self.width)

    def max(self, term: Callable[[Step], Value]) -> Value:
        """The largest term, leaving NaN out."""
        peaks = self._accumulators(-math.inf)
        for at in self:
            value = at.fill(term(at), -math.inf)
            peaks[value.lanes].set(maximum(peaks[value.lanes], value))
        return self._reduce(_merged(peaks, maximum), maximum)

    def sums(
        self, count: int, terms: Callable[[Step], Sequence[Value]], length: Value | None = None
    ) -> list[Value]:
        """Takes `count` sums in one pass, over the first `length` positions or else all."""
        nothing = constant([-0.0] * self._step_lanes()[0], self.TOTALS)
        totals = [Variable(nothing) for _ in range(count)]
        for first, size in self._blocks(self.width if length is None else length):
            partials = [self._accumulators(0.0) for _ in totals]
            for at in self._steps(first, first + size):
                for partial, term in zip(partials, terms(at), strict=True):
                    partial[term.lanes] += at.fill(term, 0.0)
            for total, partial in zip(totals, partials, strict=True):
                total += _merged(partial, add).to(self.TOTALS)
        return [self._reduce(total.to(FLOAT32), add) for total in totals]

    def sum(self, term: Callable[[Step], Value], length: Value | None = None) -> Value:
        return self.sums(1, lambda at: [term(at)], length)[0]

    def prefetch(self, at: Step, *tracks: Track | None, half: int | None = None) -> None:
        """Fetches a later line meanwhile. With a `half` each, two passes keep memory busy."""
        if at.parts[0][1].count is None:
            elements = at.lanes if half is None else at.lanes // 2
            for track in filter(None, tracks):
                first = track.rows[0] + self._upcoming(at, half)
                for skip in range(0, elements, CACHE_LINE // first.dtype.itemsize):
                    (first + skip).prefetch(level=2)

    def _upcoming(self, at: Step, half: int | None) -> Value:
        """Rows are adjacent, so the next line can be asked for in order."""
        done = at.position if half is None else (half * self.width + at.position) >> 1
        return (self.width + done) * len(self.outers)

    def _accumulators(self, initial: float) -> dict[int, Variable]:
        return {
            lanes: Variable(constant([initial] * lanes, FLOAT32)) for lanes in self._step_lanes()
        }

    @abstractmethod
    def _steps(self, first: Operand, stop: Value) -> Iterator[Step]: ...

    @abstractmethod
    def _step_lanes(self) -> Sequence[int]:
        """The sizes that steps come in, smallest first."""

    @abstractmethod
    def _blocks(self, length: Value) -> Iterator[tuple[Operand, Value]]:
        """The ranges that are summed apart, as (first, size)."""

    @abstractmethod
    def _reduce(self, accumulated: Value, combine: Combine) -> Value:
        """Finishes a reduction, in a form that broadcasts against every step."""


def _merged(accumulators: dict[int, Variable], combine: Combine) -> Value:
    narrow, *wide = (each.get() for each in accumulators.values())
    return combine(narrow, fold(wide[0], combine, narrow.lanes)) if wide else narrow


@dataclass(frozen=True, eq=False)
class Row(Line):
    splits: bool = False  # whether its longest steps are split

    def shared(self, vector: Pointer) -> Track:
        """For a (width,) tensor that every row reads."""
        return Track([vector] * len(self.outers))

    def read(self, statistics: Pointer) -> Value:
        """This line's part of an (outer,) tensor, in the form of a reduction."""
        return self.gather([statistics[outer] for outer in self.outers])

    def write(self, statistics: Pointer, reduction: Value) -> None:
        for outer, own in zip(self.outers, self.scatter(reduction), strict=True):
            statistics[outer] = own

    def gather(self, scalars: Sequence[Value]) -> Value:
        """Puts a scalar for each row in the form of a reduction."""
        return scalars[0]

    def scatter(self, reduction: Value) -> list[Value]:
        """Undoes `gather`."""
        return [split(own, own.lanes)[0] for own in split(reduction, len(self.outers))]

    def _steps(self, first: Operand, stop: Value) -> Iterator[Step]:
        lanes, height = target().lanes, len(self.outers)
        for span in vectors(first, stop, joined=STEP_VECTORS // height):
            if self.splits and span.lanes > lanes:
                yield Step([(0, span)], span.offset, is_split=True)
                continue
            offsets = [span.offset + skip for skip in range(0, span.lanes, lanes)]
            spans = [replace(span, offset=offset, lanes=lanes) for offset in offsets]
            yield Step([(row, each) for row in range(height) for each in spans], span.offset)

    def _step_lanes(self) -> Sequence[int]:
        return target().lanes, _step_size()

    def _blocks(self, length: Value) -> Iterator[tuple[Operand, Value]]:
        return blocks(0, length, _SUM_BLOCK * self._step_lanes()[-1])

    def _reduce(self, accumulated: Value, combine: Combine) -> Value:
        return fold(accumulated, combine)


class Bundle(Row):
    """A step has one vector of each row, and a reduction fills that row's lanes."""

    def gather(self, scalars: Sequence[Value]) -> Value:
        return concatenate([scalar.broadcast(target().lanes) for scalar in scalars])

    def _step_lanes(self) -> Sequence[int]:
        return [len(self.outers) * target().lanes]

    def _blocks(self, length: Value) -> Iterator[tuple[Operand, Value]]:
        yield 0, length

    def _reduce(self, accumulated: Value, combine: Combine) -> Value:
        return fold_each(accumulated, len(self.outers), combine)


@dataclass(frozen=True, eq=False)
class Strip(Line):
    inner: Value
    column: Value
    count: Value | None  # its columns, if it is cut short

    TOTALS = FLOAT64  # one lane takes the whole sum, so it has many more blocks than a row's

    def start(self, row: int) -> Value:
        return super().start(row) * self.inner + self.column

    def _steps(self, first: Operand, stop: Value) -> Iterator[Step]:
        for position in loop(first, stop):
            yield Step([(0, Span(position * self.inner, _step_size(), self.count))], position)

    def _step_lanes(self) -> Sequence[int]:
        return [_step_size()]

    def _blocks(self, length: Value) -> Iterator[tuple[Operand, Value]]:
        return blocks(0, length, _SUM_BLOCK // 2)

    def _reduce(self, accumulated: Value, combine: Combine) -> Value:
        return accumulated

    def _upcoming(self, at: Step, half: int | None) -> Value:
        """The steps of one panel ask for the next, which is in the next slab at this one's end."""
        own, slab = self.column - self.column % _PANEL, self.width * self.inner
        following = where(own + _PANEL < self.inner, own + _PANEL, slab) - self.column
        done = (self.column - own) * self.width + at.position * at.lanes
        offset = where(self.inner < _PANEL, done, done // _PANEL * self.inner + done % _PANEL)
        return following + offset + (half or 0) * at.lanes // 2


def rows(
    first: Value, stop: Value, width: Value, dtype: torch.dtype = torch.float32
) -> Iterator[Row]:
    """`dtype` is that of most of the tensors. It changes the speed, and the order of sums."""
    widest = _WIDEST_UNSPLIT if _splits(dtype) else WIDEST_BUNDLED
    bundled = where(width <= widest, stop - (stop - first) % STEP_VECTORS, first)
    for row in loop(first, bundled, STEP_VECTORS):
        yield Bundle([row + below for below in range(STEP_VECTORS)], width)
    for row in loop(bundled, stop):
        yield Row([row], width, _splits(dtype))


def lines(
    team: Team,
    outer: Value,
    width: Value,
    inner: Value,
    strips: bool,
    dtype: torch.dtype = torch.float32,
) -> Iterator[Line]:
    """This thread's lines. `strips` must say whether inner > 1."""
    if not strips:
        yield from rows(*team.share(outer), width, dtype)
        return
    columns = _step_size()
    per_slab = ceil_div(inner, columns)
    for strip in loop(*team.share(outer * per_slab)):
        slab, column = strip // per_slab, strip % per_slab * columns
        for whole in either(inner - column >= columns):
            yield Strip([slab], width, inner, column, None if whole else inner % columns)
