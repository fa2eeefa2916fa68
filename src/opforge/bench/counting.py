"""Counts the instructions of each part of each launch, as planned for a machine of many cores."""

import ctypes
import heapq
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple
from unittest import mock

import torch

from .. import jit
from ..jit import counters
from ..runtime import threads as pool
from ..runtime.plans import SKIP_UNLESS, Code, Launch, Plan, Split

_KERNEL = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 4)


class CountedLaunch(NamedTuple):
    launch: Launch
    instructions: list[int]  # of each part

    @property
    def busiest(self) -> int:
        """The instructions of the thread that finishes last, if each claims when it is free."""
        threads = max(self.launch.threads, 1)
        count = 1 if self.launch.split.in_order else threads
        bounds = [len(self.instructions) * queue // count for queue in range(count + 1)]
        queues = [deque(self.instructions[start:stop]) for start, stop in pairwise(bounds)]
        ends = [(0, thread) for thread in range(threads)]
        for _ in self.instructions:
            end, thread = ends[0]
            in_turn = (queues[(thread + step) % count] for step in range(count))
            heapq.heapreplace(ends, (end + next(filter(None, in_turn)).popleft(), thread))
        return max(ends)[0]


log: list[CountedLaunch] = []


class _SerialExecutable(jit.Executable):
    """Runs each launch as the tasks of one thread, and adds their counts to the `log`."""

    def __init__(self, plan: Plan) -> None:
        self._callbacks: list[Any] = []
        super().__init__(plan._replace(launches=tuple(map(self._counted, plan.launches))))
        self.teams = plan.teams  # so that a program plans as it would have

    def _counted(self, launch: Launch) -> Launch:
        if launch.code is SKIP_UNLESS:
            return launch
        kernel = _KERNEL(launch.code.address)

        def run_part(block: int, thread: int, index: int, size: int) -> None:
            if not index:
                log.append(CountedLaunch(launch, []))
            counters.executed.value = 0
            kernel(block, thread, index, size)
            log[-1].instructions.append(counters.executed.value)

        self._callbacks.append(callback := _KERNEL(run_part))
        code = Code(launch.code.name, ctypes.cast(callback, ctypes.c_void_p).value or 0)
        return launch._replace(
            code=code, split=Split(1, max(launch.threads, launch.split.tasks, 1))
        )


@contextmanager
def counting(threads: int) -> Iterator[None]:
    """Plans as on a machine with so many cores, and fills the `log` with the launches that run.

    No kernel may have a barrier, at which its first part would wait for ever.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    log.clear()
    try:
        with (
            mock.patch.object(pool, "usable_cores", lambda: threads),
            mock.patch.object(jit, "Executable", _SerialExecutable),
            jit.use_target(replace(jit.target(), is_counted=True)),
        ):
            yield
    finally:
        torch.set_num_threads(before)
