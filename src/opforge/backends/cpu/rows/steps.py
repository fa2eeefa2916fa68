"""Several vectors, from one row or from a few, that a row kernel treats as a single value.

LLVM splits such a value again, which leaves independent chains of arithmetic side by side. Traced
one after the other, they would fill the CPU's scheduler with instructions that wait.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ....jit import Operand, Pointer, Span, Value, concatenate, fma, shuffle, split
from ....jit.elementwise import load_deinterleaved, store_deinterleaved


@dataclass(frozen=True, eq=False)
class LineStep:
    """The elements that one round of a loop along a line works on."""

    parts: Sequence[tuple[int, Span]]  # each vector's row, counted from 0, and its span there
    position: Operand  # along the axis that is walked
    # A deinterleaved step is one whole span of two vectors, with the even elements in the first and
    # the odd in the second. Bfloat16 then moves without shuffles, and other dtypes with some more.
    is_deinterleaved: bool = False
    is_streamed: bool = False  # whether its stores bypass the caches

    @property
    def lanes(self) -> int:
        return sum(span.lanes for _, span in self.parts)

    def join(self, part: Callable[[int, Span], Value]) -> Value:
        """Returns the step's value, given a function from a row and a span to their vector."""
        joined = concatenate([part(row, span) for row, span in self.parts])
        return shuffle([joined], self._evens_then_odds()) if self.is_deinterleaved else joined

    def split(self, value: Value) -> Iterator[tuple[int, Span, Value]]:
        """Undoes `join`, and yields each row and span with their vector."""
        pieces = split(self._in_order(value), len(self.parts))
        return ((*part, piece) for part, piece in zip(self.parts, pieces, strict=True))

    def fill(self, value: Value, neutral: float) -> Value:
        """Replaces the lanes that do not exist, so that they drop out of a reduction."""
        if self.is_deinterleaved:
            return value
        return concatenate([span.fill(piece, neutral) for _, span, piece in self.split(value)])

    def add_to_columns(self, sums: Pointer, value: Value, factor: Value | None = None) -> None:
        """Adds value * factor, for every row, to one row that is padded to whole vectors."""
        if self.is_deinterleaved:
            value = self._in_order(value if factor is None else value * factor)
            factor = None
        height = self.parts[-1][0] + 1
        at = Span(self.position, self.lanes // height)
        total = sums[at]
        for row, term in enumerate(split(value, height)):
            total = total + term if factor is None else fma(term, split(factor, height)[row], total)
        sums[at] = total

    def _evens_then_odds(self) -> list[int]:
        return [*range(0, self.lanes, 2), *range(1, self.lanes, 2)]

    def _in_order(self, value: Value) -> Value:
        if not self.is_deinterleaved:
            return value
        return shuffle([value], [self._evens_then_odds().index(lane) for lane in range(self.lanes)])


@dataclass(frozen=True, eq=False)
class Track:
    """A tensor's part of a line, to be indexed with the line's steps."""

    rows: Sequence[Pointer]

    def __getitem__(self, at: LineStep) -> Value:
        if self._moves_without_shuffles(at):
            return load_deinterleaved(self.rows[0], at.parts[0][1])
        return at.join(lambda row, span: self.rows[row][span])

    def __setitem__(self, at: LineStep, value: Value) -> None:
        if self._moves_without_shuffles(at):  # a NaN may come from a float32 operand
            store_deinterleaved(self.rows[0], at.parts[0][1], value, any_nan=True)
        else:
            for row, span, piece in at.split(value):
                (self.rows[row].streamed if at.is_streamed else self.rows[row])[span] = piece

    def _moves_without_shuffles(self, at: LineStep) -> bool:
        return at.is_deinterleaved and self.rows[0].dtype is torch.bfloat16


class ScratchTrack(Track):
    """A track that is read only by steps like those that wrote it, so it needs no lane order."""

    def __getitem__(self, at: LineStep) -> Value:
        return super().__getitem__(replace(at, is_deinterleaved=False))

    def __setitem__(self, at: LineStep, value: Value) -> None:
        super().__setitem__(replace(at, is_deinterleaved=False), value)
