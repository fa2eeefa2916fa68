"""The few functions of torch and of the system that machine code calls."""

import ctypes
import sys
from functools import cache
from typing import NamedTuple

import torch

from .targets import Target

# From torch's stable C interface. It runs on torch's own pool, whichever runtime provides that; a
# pool of our own would fight its spinning workers.
PARALLEL_FOR = "torch_parallel_for"


class Waits(NamedTuple):
    """How a thread that waits gives up its core."""

    yields: str  # the name of a system function, as is the next
    sleeps: str
    duration: int  # the argument of `sleeps`


_POSIX = Waits("sched_yield", "usleep", 50)
# A timed sleep on Windows may last 16 ms. Sleep(0) gives way to threads queued on other cores too.
_WINDOWS = Waits("SwitchToThread", "Sleep", 0)

# LLVM calls this on Windows in any function whose stack frame is larger than a page.
_STACK_PROBE = "__chkstk"


def waits(target: Target) -> Waits:
    return _WINDOWS if target.is_windows else _POSIX


def names(target: Target) -> list[str]:
    """Returns all that this target's code may call besides routines. Nothing else will link."""
    return [PARALLEL_FOR, *waits(target)[:2], *([_STACK_PROBE] if target.is_windows else [])]


def _library(name: str) -> ctypes.CDLL:
    """Returns the library that has this function. Each is loaded already."""
    if sys.platform == "win32":
        return ctypes.CDLL({PARALLEL_FOR: "torch_cpu", _STACK_PROBE: "ntdll"}.get(name, "kernel32"))
    return ctypes.CDLL(torch._C.__file__ if name == PARALLEL_FOR else None)


@cache
def addresses(target: Target) -> dict[str, int]:
    return {
        name: ctypes.cast(_library(name)[name], ctypes.c_void_p).value or 0
        for name in names(target)
    }
