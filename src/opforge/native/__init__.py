"""Serves a repeated call from PyTorch's dispatcher without entering Python.

Each of our kernels is registered in Python. Once it has seen a call, it publishes what it decided,
and its entry in the dispatcher's table is pointed at a native function. That looks the next call
up, and runs its plan, jumps to PyTorch's kernel, or jumps to the Python kernel after all.

This rests on the layouts of a few C++ classes, so it is used only where it has been tested, and
only if a probe agrees. Everywhere else the Python kernels do the same work, more slowly.
"""

import os
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

from ..runtime import gate, internals, threads

# From here on a result should come from the pool, which only Python can reach. Below, the time that
# Python takes outweighs the fresh pages that the pool might save.
POOLED_BYTES = 2 << 20
IS_SUPPORTED = (
    (sys.platform, platform.machine()) == ("linux", "x86_64")
    and torch.__version__.startswith(("2.13.", "2.14.", "2.15.", "2.16."))
    and internals.IS_COMPLETE
)
_CALLS_BEFORE_LOADING = 32  # LLVM takes a moment to load, which a few small calls do not repay

_calls_left = _CALLS_BEFORE_LOADING
server: Any = None  # a `publishing.Server`, once it is loaded

Publish = Callable[[Any], None]  # takes a `jit.Executable`, or None for PyTorch's kernel


def load() -> None:
    """Loads the native code. If that fails, the Python kernels go on serving every call."""
    global server, _calls_left
    with threads.build_lock, suppress(Exception):
        _calls_left = 0
        if IS_SUPPORTED and server is None:
            server = import_module(".publishing", __name__).Server()


def clear() -> None:
    """Forgets all that was published. It must follow any change of our registrations."""
    if server:
        server.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: server and server.reset_in_child())


class Site:
    """One operator at one dispatch key, which has or will have a Python kernel of ours."""

    def __init__(self, name: str, key: str, stock: Any = None) -> None:
        self.name = name
        self.key = key
        self.stock = stock  # PyTorch's kernel from `get_kernel`, which gets the calls we decline
        self.own: Any = None  # our kernel, as `get_kernel` gave it just after its registration
        self.slot: Any = None

    def registered(self) -> None:
        """Notes our Python kernel, which must have been registered just now."""
        if IS_SUPPORTED:
            self.own = torch.library.get_kernel(self.name, self.key)

    def publisher(self, keys: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Returns a `Publish` for this call, or None. Ask before deciding, so `clear` voids it."""
        global _calls_left
        if self.own is None or gate.closers.value:
            return None
        if server is None:
            if _calls_left > 0 and not (_calls_left := _calls_left - 1):
                load()
            return None
        table = server.table
        return lambda executable: server.publish(table, self, executable, keys, args, kwargs)
