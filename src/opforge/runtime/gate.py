"""The switch that lets native code serve repeated calls without entering Python.

Native code sees torch's state but none of ours. So whatever changes or watches our routing for a
while, on any thread, closes this gate meanwhile.
"""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

closers = ctypes.c_int64(0)  # how many blocks keep the gate closed; native code reads this word
_lock = threading.RLock()


@contextmanager
def closed() -> Iterator[None]:
    with _lock:
        closers.value += 1
    try:
        yield
    finally:
        with _lock:
            closers.value -= 1
