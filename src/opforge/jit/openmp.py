"""The OpenMP runtime that torch has loaded. A pool of our own would fight its spinning workers."""

import ctypes
import os

import torch

# GNU's names. LLVM's and Intel's runtimes export them too.
_NAMES = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "sched_yield")


def _bind() -> dict[str, int]:
    """Looks the names up among torch's own dependencies, so that no second copy is loaded."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _NAMES}
    except (OSError, AttributeError):
        return {}


SYMBOLS = _bind()  # empty if torch has no such runtime; kernels are then compiled serial
_has_workers = bool(SYMBOLS)

# (function, its argument, team size, flags). ctypes releases the GIL for the call.
run_parallel = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
)(SYMBOLS.get("GOMP_parallel", 0))


def max_threads() -> int:
    """How many threads a launch may use now."""
    return torch.get_num_threads() if _has_workers else 1


def _lose_workers() -> None:
    """A forked child inherits the pool's books but not its threads, and would wait for ever."""
    global _has_workers
    _has_workers = False


if SYMBOLS:
    os.register_at_fork(after_in_child=_lose_workers)
