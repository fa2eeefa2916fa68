"""The threads of a launch, as a kernel sees them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .control import repeat_while, when
from .maths import ceil_div, minimum
from .openmp import SYMBOLS
from .pointers import Pointer
from .targets import target
from .values import INT32, INT64, VOID, Value, Variable, builder, call

# Long enough for a running thread to arrive (some microseconds). After that it is probably
# waiting for this core.
_SPINS_BEFORE_YIELDING = 256


@dataclass(frozen=True, eq=False)
class Team:
    """This thread's place among those that were granted, which may be fewer than were asked."""

    index: Value
    size: Value

    def share(self, count: Value, granule: int = 1) -> tuple[Value, Value]:
        """This thread's even part of range(count), as (start, stop), cut at whole granules."""
        granules = ceil_div(count, granule)
        start, stop = (granules * (self.index + end) // self.size * granule for end in (0, 1))
        return minimum(start, count), minimum(stop, count)

    def claim(self, count: Value, claimed: Pointer) -> Iterator[tuple[Value, Value]]:
        """Takes tasks of range(count) as they come. `claimed` is an int64 that is 0 at the launch.

        Yields each with the one that this thread will do next, which may be `count` or more.
        """
        task = Variable(self.index)
        for index in repeat_while(task, count):
            before = builder().atomic_rmw("add", claimed.ir, INT64(1), "monotonic")
            task.set(following := Value(before) + self.size)
            yield index, following


@contextmanager
def joined(wanted: Value) -> Iterator[Team]:
    """Runs the body on the first `wanted` threads of the parallel region."""
    index, size = Variable(0), Variable(1)
    if SYMBOLS:
        with when(wanted > 1):
            index.set(Value(call("omp_get_thread_num", INT32)).to(INT64))
            size.set(minimum(Value(call("omp_get_num_threads", INT32)).to(INT64), wanted))
    with when(index < size):
        yield Team(index.get(), size.get())


class Barrier:
    """Makes a team wait for all its threads. `arrivals` is an int64 that is 0 at the launch."""

    def __init__(self, team: Team, arrivals: Pointer) -> None:
        self._size, self._arrivals = team.size, arrivals
        self._expected = Variable(0)  # the count only grows, so nobody has to reset it

    def wait(self) -> None:
        if not SYMBOLS:
            return
        with when(self._size > 1):
            self._expected += self._size
            before = builder().atomic_rmw("add", self._arrivals.ir, INT64(1), "acq_rel")
            arrived, spins = Variable(Value(before) + 1), Variable(0)
            for _ in repeat_while(arrived, self._expected):
                spins += 1
                if target().is_x86:
                    call("llvm.x86.sse2.pause", VOID)
                with when(spins > _SPINS_BEFORE_YIELDING):
                    call("sched_yield", INT32)
                seen = builder().load_atomic(self._arrivals.ir, "acquire", 8, typ=INT64)
                arrived.set(Value(seen))
