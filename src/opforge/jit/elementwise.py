"""Savings for loops in which no element depends on another."""

from collections.abc import Callable, Iterator, Sequence

import torch

from .control import Span, loop, vectors, when
from .foreign import word
from .formats import narrow_pairs, widen_pairs
from .lanes import concatenate, split
from .maths import minimum
from .pointers import CACHE_LINE, Pointer
from .targets import target
from .values import VOID, Operand, Value, Variable, call, where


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


def streamed_vectors(
    out: Pointer, stop: Value, streams: Value, *, joined: int
) -> Iterator[tuple[Span, Pointer]]:
    """Like `vectors`, with `out` for each span. If it `streams`, whole lines go past the caches.

    An ordinary store first reads its line from memory, which doubles the traffic of a large result.
    The kernel has to `finish_streaming` before it ends.
    """
    size, line = joined * target().lanes, CACHE_LINE // out.dtype.itemsize
    head = where(streams, minimum((-word(out) % CACHE_LINE) // out.dtype.itemsize, stop), stop)
    tail = stop - (stop - head) % max(size, line)
    for is_last in loop(0, 2):
        for at in vectors(
            where(is_last == 0, 0, tail), where(is_last == 0, head, stop), joined=joined
        ):
            yield at, out
        for offset in loop(where(is_last == 0, head, tail), tail, size):
            yield Span(offset, size), Pointer(out.ir, out.dtype, is_streamed=True)


def finish_streaming() -> None:
    """x86 orders such stores with no others."""
    if target().is_x86:
        call("llvm.x86.sse.sfence", VOID)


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
    return [_Paired(each.ir, each.dtype, each.is_streamed) for each in pointers]
