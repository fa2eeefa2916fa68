"""What the pool of outputs gains in time, and what a step costs in memory."""

import ctypes
import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ... import memory
from .races import Contender, Race

UNPOOLED = "unpooled"


def unpooled(race: Race) -> list[Contender]:
    """Our contender on PyTorch's own allocator, unless the race does not ask for that."""

    @contextmanager
    def context() -> Iterator[None]:
        limit, memory.pool.limit = memory.pool.limit, 0
        try:
            with race.ours.context():
                yield
        finally:
            memory.pool.limit = limit

    return [replace(race.ours, name=UNPOOLED, context=context)] if race.splits_gain else []


def _kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _peak_kilobytes(contender: Contender, growth: bool) -> int:
    """The process's largest resident size over two calls, so that the second meets a full pool."""
    gc.collect()
    memory.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _kilobytes("VmRSS") if growth else 0
    with contender.context():
        contender.run()
        contender.run()
    return max(_kilobytes("VmHWM") - before, 1)


def peak_ratio(race: Race) -> float | None:
    """None where it cannot be measured: that takes Linux and glibc."""
    if race.weighs_memory:
        with suppress(OSError, AttributeError):
            ours, stock = (
                _peak_kilobytes(each, race.weighs_growth) for each in (race.ours, race.peers[0])
            )
            return ours / stock
    return None
