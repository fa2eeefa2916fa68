"""Two savings for loops in which no element depends on another."""

from collections.abc import Callable, Iterator, Sequence

import torch

from .control import Span, loop, vectors, when
from .formats import narrow_pairs, widen_pairs
from .lanes import concatenate, split
from .maths import minimum
from .pointers import Pointer
from .targets import target
from .values import Operand, Value, Variable


def pipelined(
    start: Value, stop: Value, early: Callable[[Span], Sequence[Value]], *, joined: int
) -> Iterator[tuple[Span, Sequence[Value]]]:
    """Like `vectors`, with the results of `early` for each span, which runs one step ahead.

    A long formula is one chain of latencies, and a CPU sees too few steps at once to hide them.
    Cut in two, its halves overlap. `early` may run twice for a span, so it must not store.
    """
    size = joined * target().lanes
    whole = stop - (stop - start) % size
    with when(start < whole):
        ahead = [Variable(value) for value in early(Span(start, size))]
        for offset in loop(start, whole, size):
            ready, following = [each.get() for each in ahead], minimum(offset + size, whole - size)
            yield Span(offset, size), ready
            for variable, value in zip(ahead, early(Span(following, size)), strict=True):
                variable.set(value)
    for at in vectors(whole, stop):
        yield at, early(at)


class _Paired(Pointer):
    """Moves bfloat16 two to a lane. A joined span has its even elements first, then the odd."""

    def _words(self, at: Span) -> tuple[Pointer, Span]:
        return (self + at.offset).view(torch.int32), Span(0, at.lanes // 2)

    def __getitem__(self, at: Span | Operand) -> Value:
        if not (isinstance(at, Span) and parts_evens_from_odds(self, at)):
            return super().__getitem__(at)
        words, span = self._words(at)
        return concatenate(widen_pairs(words[span]))

    def __setitem__(self, at: Span | Operand, value: Value) -> None:
        if not (isinstance(at, Span) and parts_evens_from_odds(self, at)):
            return super().__setitem__(at, value)
        words, span = self._words(at)
        words[span] = narrow_pairs(*split(value, 2))


def parts_evens_from_odds(pointer: Pointer, at: Span) -> bool:
    return isinstance(pointer, _Paired) and at.count is None and at.lanes > target().lanes


def in_any_order(*pointers: Pointer) -> Sequence[Pointer]:
    """All that a loop reads and writes. They may order a span's lanes anew, but all alike.

    In bfloat16 that halves the instructions for converting. Any NaN that is stored must come of
    arithmetic on what was loaded.
    """
    if any(each.dtype is not torch.bfloat16 for each in pointers):
        return pointers
    return [_Paired(each.ir, each.dtype) for each in pointers]
