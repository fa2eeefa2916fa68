"""Several vectors, from one row or from a few, as a single value.

LLVM splits such a value again, which leaves independent chains of arithmetic side by side. Traced
one after the other, they would fill the CPU's scheduler with instructions that wait.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ..jit import Operand, Pointer, Span, Value, concatenate, fma, split


@dataclass(frozen=True, eq=False)
class Step:
    """Where those vectors are: for each, its row, counted from 0, and its span there."""

    parts: Sequence[tuple[int, Span]]
    position: Operand  # along the axis that is walked

    @property
    def lanes(self) -> int:
        return sum(span.lanes for _, span in self.parts)

    def join(self, part: Callable[[int, Span], Value]) -> Value:
        return concatenate([part(row, span) for row, span in self.parts])

    def split(self, value: Value) -> Iterator[tuple[int, Span, Value]]:
        pieces = split(value, len(self.parts))
        return ((*part, piece) for part, piece in zip(self.parts, pieces, strict=True))

    def fill(self, value: Value, neutral: float) -> Value:
        """Replaces the lanes that do not exist, so that they drop out of a reduction."""
        return concatenate([span.fill(piece, neutral) for _, span, piece in self.split(value)])

    def add_to_columns(self, sums: Pointer, value: Value, factor: Value | None = None) -> None:
        """Adds value * factor, for every row, to one row that is padded to whole vectors."""
        height = self.parts[-1][0] + 1
        at = Span(self.position, self.lanes // height)
        total = sums[at]
        for row, term in enumerate(split(value, height)):
            total = total + term if factor is None else fma(term, split(factor, height)[row], total)
        sums[at] = total


@dataclass(frozen=True, eq=False)
class Track:
    """A tensor to index with steps. It has a pointer for each row."""

    rows: Sequence[Pointer]

    def __getitem__(self, at: Step) -> Value:
        return at.join(lambda row, span: self.rows[row][span])

    def __setitem__(self, at: Step, value: Value) -> None:
        for row, span, piece in at.split(value):
            self.rows[row][span] = piece
