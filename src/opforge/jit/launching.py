"""How a launch gets its threads: from torch's pool, or from a parallel region that is open already.

Each entry into the pool wakes all its threads and waits for them, however few were asked for. So a
list of launches enters once. The first thread *leads* the region: it runs the list, and posts each
parallel launch to the others. It waits only for those that take part.

A *job* is one launch in progress: the kernel's address, its block of arguments, and a *seat* for
each thread. A block begins with the fields of a `Split`. A region has one job, which it uses again.
"""

from collections.abc import Callable

import torch

from . import runtime
from .control import either, loop, repeat_while, when
from .foreign import at_address, atomic, call_address, leave, load_published, on_stack, word
from .functions import routine
from .maths import maximum, minimum
from .pointers import Pointer
from .teams import Team, publish, wait_until
from .values import (
    ADDRESS,
    INT32,
    INT64,
    VOID,
    Int,
    Value,
    Variable,
    builder,
    call,
    define,
    tracing,
    where,
)

MOST_REGION_THREADS = 512

# Words that different threads write lie this far apart, since CPUs fetch cache lines in pairs.
_APART = 16

# These are offsets in words, within a block, a job and a seat. A seat has the last ticket that any
# thread has taken for it, the last that is done, and the next task in its queue.
_THREADS, _TASKS, _IN_ORDER = range(3)
_CODE, _BLOCK, _TICKET, _REGION_SIZE, _LEADERS_OWN = range(5)
_TAKEN, _DONE, _NEXT_TASK = range(3)

# A ticket is a launch's number in its high bits and its threads in the low ones, so tickets ascend.
_THREAD_BITS = 16
_CLOSED = 1 << 62  # the last ticket, which has no threads

# Torch cuts a range evenly among the threads that it grants, and tells each only its own part. With
# this many indices for each thread asked, rounding is so slight that a part shows the team's size.
_INDICES_PER_THREAD = 1 << 32


def _on_pool(threads: Value, shared: Pointer, body: Callable[[Team, Pointer], object]) -> Value:
    """Runs `body(team, shared)` on torch's pool, and returns torch's error code."""
    member = define(builder().module, "member", VOID, [INT64, INT64, ADDRESS])
    member.linkage = "internal"
    with tracing(member):
        start = Value(member.args[0])
        part = Value(member.args[1]) - start
        given = Pointer(member.args[2], torch.int64)
        index, size = ((bound + part // 2) // part for bound in (start, given[0]))
        body(Team(index, size), at_address(given[1]))

    indices = threads * _INDICES_PER_THREAD
    context = on_stack(2)
    context[0] = indices
    context[1] = word(shared)
    extent = INT64(0), indices.ir, INT64(_INDICES_PER_THREAD)
    return word(Value(call(runtime.PARALLEL_FOR, INT32, *extent, member, context.ir)))


def _new_job() -> Pointer:
    return on_stack((1 + MOST_REGION_THREADS) * _APART, 8 * _APART)


def _seat(job: Pointer, thread: Value) -> Pointer:
    return job + (1 + thread) * _APART


def _count_queues(block: Pointer) -> Value:
    return where(block[_IN_ORDER] != 0, 1, minimum(block[_THREADS], MOST_REGION_THREADS))


def _begin(job: Pointer, code: Value, block: Pointer) -> None:
    job[_CODE] = code
    job[_BLOCK] = word(block)
    queues = _count_queues(block)
    for queue in loop(0, where(block[_TASKS] == 0, 0, queues)):
        _seat(job, queue)[_NEXT_TASK] = Team(queue, queues).share(block[_TASKS])[0]


def _work(team: Team, job: Pointer) -> None:
    """Does one thread's part of a job: its even share, or else tasks until none is left."""
    code = job[_CODE]
    block = at_address(job[_BLOCK])
    tasks = block[_TASKS]
    with when(tasks == 0):
        call_address(code, block, team.index, team.index, team.size)
    queues = _count_queues(block)
    for turn in loop(0, where(tasks == 0, 0, queues)):
        queue = (team.index + turn) % queues
        next_task = _seat(job, queue) + _NEXT_TASK
        _, stop = Team(queue, queues).share(tasks)
        for _ in repeat_while(seen := Variable(load_published(next_task)), stop):
            task = atomic("add", next_task, 1)
            with when(task < stop):
                call_address(code, block, team.index, task, tasks)
            seen.set(task + 1)


def _threads_of(ticket: Value) -> Value:
    return ticket & (1 << _THREAD_BITS) - 1


def _work_unless_taken(region: Pointer, thread: Value, ticket: Value) -> None:
    """Does a thread's part of the ticket's launch, unless another has begun on it."""
    seat = _seat(region, thread)
    with (
        when(load_published(seat + _TAKEN) < ticket),
        when(atomic("max", seat + _TAKEN, ticket) < ticket),
    ):
        _work(Team(thread, _threads_of(ticket)), region)
        publish(seat + _DONE, ticket)


def _post(region: Pointer, code: Value, block: Pointer) -> None:
    """Runs a launch in an open region.

    The leader also does the part of any thread that has not begun by the time that its own is done.
    So a thread that is still waking, or that has lost its core, delays nobody.
    """
    threads = minimum(block[_THREADS], region[_REGION_SIZE])
    ticket = ((region[_TICKET] >> _THREAD_BITS) + 1 << _THREAD_BITS) + threads
    _begin(region, code, block)
    publish(region + _TICKET, ticket)
    for thread in loop(0, threads):
        _work_unless_taken(region, thread, ticket)
    for thread in loop(1, threads):
        wait_until(_seat(region, thread) + _DONE, ticket)


def _follow(region: Pointer, thread: Value) -> None:
    """Takes part in the leader's launches until it closes the region."""
    for last in repeat_while(ticket := Variable(0), _CLOSED):
        wait_until(region + _TICKET, last + 1)
        ticket.set(load_published(region + _TICKET))
        with when(thread < _threads_of(ticket.get())):
            _work_unless_taken(region, thread, ticket.get())


@routine
def _run_on_pool(block: Pointer, code: Int) -> Value:
    _begin(job := _new_job(), code, block)
    return _on_pool(block[_THREADS], job, _work)


@routine
def run_launch(block: Pointer, region: Pointer, code: Int) -> Value:
    """Runs a kernel, in the `region` if that exists. Returns torch's error code."""
    with when(block[_THREADS] == 1):
        parts = maximum(block[_TASKS], 1)
        for part in loop(0, parts):
            call_address(code, block, 0, part, parts)
        leave(0)
    with when(~region.exists):
        leave(_run_on_pool(block, code))
    _post(region, code, block)
    return word(0)


def in_region(threads: Value, own: Pointer, lead: Callable[[Pointer, Pointer], None]) -> Value:
    """Runs `lead(region, own)` in a region of so many threads. Returns torch's error code."""
    job = _new_job()
    job[_TICKET] = word(0)
    job[_LEADERS_OWN] = word(own)
    for thread in loop(0, threads):
        seat = _seat(job, thread)
        seat[_TAKEN] = seat[_DONE] = word(0)

    def lead_or_follow(team: Team, region: Pointer) -> None:
        for is_leader in either(team.index == 0):
            if is_leader:
                region[_REGION_SIZE] = team.size
                lead(region, at_address(region[_LEADERS_OWN]))
                publish(region + _TICKET, word(_CLOSED))
            else:
                _follow(region, team.index)

    return _on_pool(threads, job, lead_or_follow)
