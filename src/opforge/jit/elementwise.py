"""Faster ways to run a loop in which no element depends on another."""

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
    """Yields spans as `vectors` does, each with the results of `early`, which runs a step ahead.

    A long formula is one chain of latencies, and a CPU sees too few steps at once to hide them.
    Cut in two, its halves overlap. `early` may run twice for a span, so it must not store.
    """
    size = joined * target().lanes
    whole = stop - (stop - start) % size
    with when(start < whole):
        ahead = [Variable(value) for value in early(Span(start, size))]
        for offset in loop(start, whole, size):
            ready = [variable.get() for variable in ahead]
            following = minimum(offset + size, whole - size)
            yield Span(offset, size), ready
            for variable, value in zip(ahead, early(Span(following, size)), strict=True):
                variable.set(value)
    for at in vectors(whole, stop):
        yield at, early(at)


def streamed_ranges(
    out: Pointer, stop: Value, streams: Value, step: int
) -> Iterator[tuple[Value, Value, bool]]:
    """Covers range(stop) as (start, stop, is_streamed), tracing the body once for each kind.

    If `streams` is true, the whole cache lines of `out` are a range of whole steps for non-temporal
    stores. An ordinary store first reads its line from memory, which doubles the traffic of a large
    result. The kernel has to call `finish_streaming` before it ends.
    """
    itemsize = out.dtype.itemsize
    streams &= word(out) % itemsize == 0
    head = where(streams, minimum((-word(out) % CACHE_LINE) // itemsize, stop), stop)
    tail = stop - (stop - head) % max(step, CACHE_LINE // itemsize)
    # The head and the tail share their code, as two rounds of a loop. The first round also streams.
    for is_last in loop(0, where(streams, 2, 1)):
        yield where(is_last == 0, 0, tail), where(is_last == 0, head, stop), False
        yield where(is_last == 0, head, tail), tail, True


def streamed_vectors(
    out: Pointer, stop: Value, streams: Value, *, joined: int
) -> Iterator[tuple[Span, Pointer]]:
    """Yields spans as `vectors` does, each with the pointer through which to store it in `out`."""
    size = joined * target().lanes
    for first, end, is_streamed in streamed_ranges(out, stop, streams, size):
        if is_streamed:
            yield from ((Span(offset, size), out.streamed) for offset in loop(first, end, size))
        else:
            yield from ((at, out) for at in vectors(first, end, joined=joined))


def finish_streaming() -> None:
    """Emits the fence without which x86 orders non-temporal stores with no other stores."""
    if target().is_x86:
        call("llvm.x86.sse.sfence", VOID)


def load_deinterleaved(pointer: Pointer, at: Span) -> Value:
    """Loads a whole span of bfloat16 without shuffles: its even elements first, then the odd."""
    words = (pointer + at.offset).view(torch.int32)
    return concatenate(widen_pairs(words[Span(0, at.lanes // 2)]))


def store_deinterleaved(pointer: Pointer, at: Span, value: Value, *, any_nan: bool = False) -> None:
    """Undoes `load_deinterleaved`. `narrow_pairs` explains `any_nan`."""
    words = (pointer + at.offset).view(torch.int32)
    even, odd = split(value, 2)
    words[Span(0, at.lanes // 2)] = narrow_pairs(even, odd, any_nan=any_nan)


class _Deinterleaving(Pointer):
    """A pointer to bfloat16 that deinterleaves every whole span of two vectors or more."""

    def __getitem__(self, at: Span | Operand) -> Value:
        if isinstance(at, Span) and is_deinterleaved(self, at):
            return load_deinterleaved(self, at)
        return super().__getitem__(at)

    def __setitem__(self, at: Span | Operand, value: Value) -> None:
        if isinstance(at, Span) and is_deinterleaved(self, at):
            store_deinterleaved(self, at, value)
        else:
            super().__setitem__(at, value)


def is_deinterleaved(pointer: Pointer, at: Span) -> bool:
    """Says whether this span's value has its even elements first, and then the odd ones."""
    return isinstance(pointer, _Deinterleaving) and at.count is None and at.lanes > target().lanes


def in_any_order(*pointers: Pointer) -> Sequence[Pointer]:
    """Returns pointers that may reorder the lanes of a span, all in the same way.

    Pass every pointer that the loop reads or writes. In bfloat16 the new order halves the
    instructions for converting. Any NaN that is stored must come from arithmetic on what was
    loaded.
    """
    if any(pointer.dtype is not torch.bfloat16 for pointer in pointers):
        return pointers
    return [_Deinterleaving(pointer.ir, pointer.dtype, pointer.is_streamed) for pointer in pointers]
