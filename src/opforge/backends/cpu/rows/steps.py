"""Several vectors, from one row or from a few, as a single value.

LLVM splits such a value again, which leaves independent chains of arithmetic side by side. Traced
one after the other, they would fill the CPU's scheduler with instructions that wait.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ....jit import INT32, Operand, Pointer, Span, Value, concatenate, fma, shuffle, split
from ....jit.formats import narrow, widen_pairs


@dataclass(frozen=True, eq=False)
class Step:
    """Where those vectors are: for each, its row, counted from 0, and its span there."""

    parts: Sequence[tuple[int, Span]]
    position: Operand  # along the axis that is walked
    # Whether it is one whole span of two vectors, with the even elements in the first and the odd
    # in the second. Bfloat16 then moves without shuffles, and everything else with some more.
    is_split: bool = False

    @property
    def lanes(self) -> int:
        return sum(span.lanes for _, span in self.parts)

    def join(self, part: Callable[[int, Span], Value]) -> Value:
        joined = concatenate([part(row, span) for row, span in self.parts])
        return shuffle([joined], self._split_order()) if self.is_split else joined

    def split(self, value: Value) -> Iterator[tuple[int, Span, Value]]:
        pieces = split(self._in_order(value), len(self.parts))
        return ((*part, piece) for part, piece in zip(self.parts, pieces, strict=True))

    def fill(self, value: Value, neutral: float) -> Value:
        """Replaces the lanes that do not exist, so that they drop out of a reduction."""
        if self.is_split:
            return value
        return concatenate([span.fill(piece, neutral) for _, span, piece in self.split(value)])

    def add_to_columns(self, sums: Pointer, value: Value, factor: Value | None = None) -> None:
        """Adds value * factor, for every row, to one row that is padded to whole vectors."""
        if self.is_split:
            value, factor = self._in_order(value if factor is None else value * factor), None
        height = self.parts[-1][0] + 1
        at = Span(self.position, self.lanes // height)
        total = sums[at]
        for row, term in enumerate(split(value, height)):
            total = total + term if factor is None else fma(term, split(factor, height)[row], total)
        sums[at] = total

    def _split_order(self) -> list[int]:
        return [*range(0, self.lanes, 2), *range(1, self.lanes, 2)]

    def _in_order(self, value: Value) -> Value:
        if not self.is_split:
            return value
        return shuffle([value], [self._split_order().index(at) for at in range(self.lanes)])


@dataclass(frozen=True, eq=False)
class Track:
    """A tensor to index with steps. It has a pointer for each row."""

    rows: Sequence[Pointer]

    def __getitem__(self, at: Step) -> Value:
        if words := self._words(at):
            return concatenate(widen_pairs(words[Span(0, at.lanes // 2)]))
        return at.join(lambda row, span: self.rows[row][span])

    def __setitem__(self, at: Step, value: Value) -> None:
        if words := self._words(at):
            even, odd = (narrow(half, torch.bfloat16).to(INT32) for half in split(value, 2))
            words[Span(0, at.lanes // 2)] = even | odd << 16
        else:
            for row, span, piece in at.split(value):
                self.rows[row][span] = piece

    def _words(self, at: Step) -> Pointer | None:
        """Where a split step of bfloat16 lies, as words of an even and an odd element each."""
        if at.is_split and self.rows[0].dtype is torch.bfloat16:
            return (self.rows[0] + at.position).view(torch.int32)
        return None


class Scratch(Track):
    """Is read only by steps like those that wrote it, so its lanes can lie in any order."""

    def __getitem__(self, at: Step) -> Value:
        return super().__getitem__(replace(at, is_split=False))

    def __setitem__(self, at: Step, value: Value) -> None:
        super().__setitem__(replace(at, is_split=False), value)
