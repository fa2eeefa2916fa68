"""The threads of a launch, as a kernel sees them."""

from dataclasses import dataclass
from typing import Any

from . import runtime
from .control import repeat_while, when
from .foreign import load_published
from .maths import ceil_div, minimum
from .pointers import Pointer
from .targets import target
from .values import INT32, INT64, VOID, Value, Variable, builder, call

# A waiting thread first spins for long enough that a running one arrives (some microseconds). After
# that the other is probably waiting for this core. If a few milliseconds of yielding do not bring
# it either, it has been stopped, and sleeping spares the CPU quota. The yielding must outlast a
# sleep by far, or one sleeper's delay would put the others to sleep at the next barrier.
_SPINS = 256
_YIELDS = 8192


@dataclass(frozen=True, eq=False)
class Team:
    """The parts of a launch, and the index of the one that a kernel is to do.

    They are its tasks if it has any, and otherwise the threads that torch granted, which may be
    fewer than were asked. A result may depend on `index` and `size`, but never on `thread`.
    """

    index: Value
    size: Value
    thread: Any = None  # the number of the scratch to use, which no other part uses meanwhile

    def share(self, count: Value, granule: int = 1) -> tuple[Value, Value]:
        """Returns this part's even share of range(count) as (start, stop), in whole granules."""
        granules = ceil_div(count, granule)
        start, stop = (granules * (self.index + end) // self.size * granule for end in (0, 1))
        return minimum(start, count), minimum(stop, count)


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
