"""How a launch gets its threads: from torch's pool, or from a parallel region that is open already.

Each entry into the pool wakes all its threads and waits for them, however few were asked for. So a
list of launches enters once. The first thread *leads* the region: it runs the list, and posts each
parallel launch to the others. It waits only for those that take part.

A *job* is one launch in progress: the kernel's address, its block of arguments, and the number of
tasks that have been claimed. A block begins with the two fields of a `Split`.
"""

from collections.abc import Callable

import torch

from . import runtime
from .control import either, loop, repeat_while, when
from .foreign import at_address, atomic, call_address, load_published, on_stack, word
from .functions import routine
from .maths import minimum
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
)

MOST_REGION_THREADS = 512

# Words that different threads write lie this far apart, since CPUs fetch cache lines in pairs.
_APART = 16

# These are offsets in words. A region begins with its current job, and ends with a seat for each
# thread. A seat has the last ticket that a thread has taken for it, and the last that is done.
_CODE, _BLOCK, _TICKET, _REGION_SIZE = range(4)
_CLAIMED = _APART
_JOB_WORDS = 2 * _APART
_TAKEN, _DONE = range(2)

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


def _begin(job: Pointer, code: Value, block: Pointer) -> None:
    job[_CODE] = code
    job[_BLOCK] = word(block)
    with when(block[1] != 0):
        job[_CLAIMED] = word(0)


def _work(team: Team, job: Pointer) -> None:
    """Does one thread's part of a job: its even share, or else tasks until none is left."""
    code = job[_CODE]
    block = at_address(job[_BLOCK])
    tasks = block[1]
    for is_even in either(tasks == 0):
        if is_even:
            call_address(code, block, team.index, team.index, team.size)
            continue
        for task in repeat_while(claimed := Variable(atomic("add", job + _CLAIMED, 1)), tasks):
            call_address(code, block, team.index, task, tasks)
            claimed.set(atomic("add", job + _CLAIMED, 1))


def _seat(region: Pointer, thread: Value) -> Pointer:
    return region + _JOB_WORDS + thread * _APART


def _threads_of(ticket: Value) -> Value:
    return ticket & (1 << _THREAD_BITS) - 1


def _work_unless_taken(region: Pointer, thread: Value, ticket: Value) -> None:
    """Does a thread's part of the ticket's launch, unless another has begun on it."""
    seat = _seat(region, thread)
    with when(load_published(seat + _TAKEN) < ticket), when(atomic("max", seat, ticket) < ticket):
        _work(Team(thread, _threads_of(ticket)), region)
        publish(seat + _DONE, ticket)


def _post(region: Pointer, code: Value, block: Pointer) -> None:
    """Runs a launch in an open region.

    The leader also does the part of any thread that has not begun by the time that its own is done.
    So a thread that is still waking, or that has lost its core, delays nobody.
    """
    threads = minimum(block[0], region[_REGION_SIZE])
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
def run_launch(block: Pointer, region: Pointer, code: Int) -> Value:
    """Runs a kernel, in the `region` if that exists. Returns torch's error code."""
    error = Variable(0)
    job = on_stack(_JOB_WORDS)
    is_parallel = block[0] > 1
    with when(is_parallel & region.exists):
        _post(region, code, block)
    with when(is_parallel & ~region.exists):
        _begin(job, code, block)
        error.set(_on_pool(block[0], job, _work))
    with when(~is_parallel):
        _begin(job, code, block)
        _work(Team(word(0), word(1)), job)
    return error.get()


def in_region(threads: Value, shared: Pointer, lead: Callable[[Pointer, Pointer], None]) -> Value:
    """Runs `lead(region, shared)` in a region of so many threads. Returns torch's error code."""
    room = on_stack(_APART + _JOB_WORDS + MOST_REGION_THREADS * _APART, 8 * _APART)
    room[0] = word(shared)
    (room + _APART)[_TICKET] = word(0)
    for thread in loop(0, threads):
        seat = _seat(room + _APART, thread)
        seat[_TAKEN] = seat[_DONE] = word(0)

    def lead_or_follow(team: Team, own_room: Pointer) -> None:
        region = own_room + _APART
        for is_leader in either(team.index == 0):
            if is_leader:
                region[_REGION_SIZE] = team.size
                lead(region, at_address(own_room[0]))
                publish(region + _TICKET, word(_CLOSED))
            else:
                _follow(region, team.index)

    return _on_pool(threads, room, lead_or_follow)
