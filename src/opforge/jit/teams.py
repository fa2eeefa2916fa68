"""The threads of a launch, as a kernel sees them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir

from ..runtime.threads import runs_teams_at_once
from . import runtime
from .control import repeat_while, when
from .foreign import load_published
from .maths import ceil_div, maximum, minimum
from .pointers import Pointer
from .targets import target
from .values import ADDRESS, INT32, INT64, VOID, Value, Variable, builder, call, define, tracing

# A waiting thread first spins for long enough that a running one arrives (some microseconds). After
# that the other is probably waiting for this core. If a few milliseconds of yielding do not bring
# it either, it has been stopped, and sleeping spares the CPU quota. The yielding must outlast a
# sleep by far, or one sleeper's delay would put the others to sleep at the next barrier.
_SPINS = 256
_YIELDS = 8192

# Torch cuts a range evenly among the threads that it grants, and tells each only its own part. With
# this many indices for each thread asked, rounding is so slight that a part shows the team's size.
_INDICES_PER_THREAD = 1 << 32


@dataclass(frozen=True, eq=False)
class Team:
    """The threads that torch granted, which may be fewer than were asked, and this one's index."""

    index: Value
    size: Value

    def share(self, count: Value, granule: int = 1) -> tuple[Value, Value]:
        """Returns this thread's even part of range(count) as (start, stop), in whole granules."""
        granules = ceil_div(count, granule)
        start, stop = (granules * (self.index + end) // self.size * granule for end in (0, 1))
        return minimum(start, count), minimum(stop, count)

    def claim(
        self, count: Value, claimed: Pointer, is_early: Value | None = None
    ) -> Iterator[tuple[Value, Value]]:
        """Takes tasks from range(count) dynamically. `claimed` is an int64 that starts at 0.

        It yields each task with the one that this thread will do next, which may be `count` or
        more. Tasks that wait for earlier ones have to start in order. For them `is_early` is false:
        the next is then claimed only afterwards, and each is yielded with itself.
        """
        task = Variable(self.index)
        is_early = self.size > 0 if is_early is None else is_early

        def take() -> None:
            before = builder().atomic_rmw("add", claimed.ir, INT64(1), "monotonic")
            task.set(Value(before) + self.size)

        for index in repeat_while(task, count):
            with when(is_early):
                take()
            yield index, task.get()
            with when(~is_early):
                take()


def _indices(block: ir.Value) -> Value:
    """Returns the size of the range that torch is asked to cut among the threads."""
    return maximum(Value(builder().load(block, typ=INT64)), 1) * _INDICES_PER_THREAD


def _waits(module: ir.Module) -> bool:
    """Says whether a kernel's threads may wait for each other, in its own code or in a routine."""
    callees = (routine._module(*variant) for routine, *variant in module.callees)
    return runtime.waits(target()).yields in module.globals or any(map(_waits, callees))


@contextmanager
def launched(module: ir.Module, symbol: str) -> Iterator[tuple[Team, ir.Value]]:
    """Defines `symbol`, which runs the body on a team and returns torch's error code.

    Its argument is the address of a block whose first word is the number of threads to ask for.
    Yields the team and that address.
    """
    member = define(module, "member", VOID, [INT64, INT64, ADDRESS])
    member.linkage = "internal"
    with tracing(member):
        start = Value(member.args[0])
        stop = Value(member.args[1])
        block = member.args[2]
        part = stop - start
        index, size = ((bound + part // 2) // part for bound in (start, _indices(block)))
        yield Team(index, size), block

    entry = define(module, symbol, INT32, [ADDRESS])
    with tracing(entry):
        (block,) = entry.args
        indices = _indices(block)
        if runs_teams_at_once() or not _waits(module):
            with when(indices > _INDICES_PER_THREAD):
                extent = INT64(0), indices.ir, INT64(_INDICES_PER_THREAD)
                builder().ret(call(runtime.PARALLEL_FOR, INT32, *extent, member, block))
        builder().call(member, [INT64(0), indices.ir, block])
        builder().ret(INT32(0))


def _pause(rounds: Value) -> None:
    """Spins, yields or sleeps, according to the number of `rounds` that this thread has waited."""
    if target().is_x86:
        call("llvm.x86.sse2.pause", VOID)
    else:  # Arm's own hint, `yield`, takes no time on a core with one thread
        call("llvm.aarch64.isb", VOID, INT32(15))
    waits = runtime.waits(target())
    with when(rounds > _SPINS):
        call(waits.yields, INT32)
    with when(rounds > _SPINS + _YIELDS):
        call(waits.sleeps, VOID, INT32(waits.duration))


def publish(counter: Pointer, value: Value) -> None:
    """Sets an int64 for `wait_until`, after all that this thread has written."""
    builder().atomic_rmw("xchg", counter.ir, value.ir, "release")


def wait_until(counter: Pointer, least: Value) -> None:
    """Waits for another thread to raise an int64 to `least`, and sees what that wrote before."""
    seen = Variable(load_published(counter))
    rounds = Variable(0)
    for _ in repeat_while(seen, least):
        rounds += 1
        _pause(rounds)
        seen.set(load_published(counter))


class Barrier:
    """A point where a team waits for all its threads. `arrivals` is an int64 that starts at 0."""

    def __init__(self, team: Team, arrivals: Pointer) -> None:
        self._size = team.size
        self._arrivals = arrivals
        self._expected = Variable(0)  # the count only grows, so nobody has to reset it

    def wait(self) -> None:
        with when(self._size > 1):
            self._expected += self._size
            before = builder().atomic_rmw("add", self._arrivals.ir, INT64(1), "acq_rel")
            with when(Value(before) + 1 < self._expected):
                wait_until(self._arrivals, self._expected)
