"""Run-time control flow. Python's own `for` and `if` unroll and specialise at compile time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from .targets import target
from .values import INT32, Operand, Value, Variable, builder, constant, where


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Runs the block only if `condition` holds at run time."""
    with builder().if_then(condition.ir):
        yield


def either(condition: Value) -> Iterator[bool]:
    """Traces the caller's body twice, with True and with False; `condition` picks one to run."""
    with builder().if_else(condition.ir) as branches:
        for outcome, branch in zip((True, False), branches, strict=True):
            with branch:
                yield outcome


def largest_fit(limit: Value, sizes: Sequence[int]) -> Iterator[int]:
    """Traces the body for each of the descending `sizes`; the first within `limit` runs."""
    if len(sizes) == 1:
        yield sizes[0]
        return
    for fits in either(limit >= sizes[0]):
        yield from sizes[:1] if fits else largest_fit(limit, sizes[1:])


def repeat_while(state: Variable, below: Operand) -> Iterator[Value]:
    """Runs the body while `state` is less than `below`, and yields the state at each entry."""
    test, body, done = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch((state < below).ir, body, done)
    builder().position_at_end(body)
    yield state.get()
    builder().branch(test)
    builder().position_at_end(done)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """Loops at run time as `range` does. The step must be positive."""
    counter = Variable(start)
    for index in repeat_while(counter, stop):
        yield index
        counter.set(index + step)


def blocks(start: Operand, stop: Value, size: Operand) -> Iterator[tuple[Value, Value]]:
    """Cuts a range into blocks of `size`, the last one short. Yields (first, length)."""
    for first in loop(start, stop, size):
        yield first, where(stop - first < size, stop - first, size)


@dataclass(frozen=True, eq=False)
class Span:
    """The adjacent elements that one value holds. Indexing a pointer with it moves them."""

    offset: Operand
    lanes: int
    count: Value | None = None  # in a tail, the lanes that exist; the rest are never touched
    slot: int = 0  # which copy of an unrolled body this is, so each can have an accumulator

    @property
    def whole(self) -> "Span":
        """Returns this span with every lane, for buffers that are padded to whole vectors."""
        return Span(self.offset, self.lanes)

    def mask(self) -> Value:
        """Returns a vector that is true in the lanes of a tail that exist."""
        assert self.count is not None
        return constant(range(self.lanes), INT32) < self.count.to(INT32)

    def fill(self, value: Value, neutral: float) -> Value:
        """Replaces the lanes that do not exist, so that they drop out of a reduction."""
        return value if self.count is None else where(self.mask(), value, neutral)


def vectors(start: Operand, stop: Value, *, unroll: int = 1, joined: int = 1) -> Iterator[Span]:
    """Covers a range with spans, tracing the body for the main loop, single vectors and the tail.

    The main loop has `unroll` spans in a row, each `joined` vectors wide.
    """
    lanes = target().lanes
    position = Variable(start)
    for copies, size in sorted({(unroll, joined * lanes), (1, lanes)}, reverse=True):
        for offset in repeat_while(position, stop - (copies * size - 1)):
            for slot in range(copies):
                yield Span(offset + slot * size, size, slot=slot)
            position.set(offset + copies * size)
    with when(position < stop):
        yield Span(position.get(), lanes, count=(stop - position) % lanes)
