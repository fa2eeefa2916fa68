"""The thread that shrinks the pool when the rest of the process grows.

PyTorch's own operators cannot use the pool's idle blocks, and allocate without running any code of
ours. So a thread follows the process's resident size for as long as the pool is large and in use.
"""

import threading
import time
from contextlib import suppress
from typing import Protocol

from .system import resident_bytes

_POLL_SECONDS = 0.005  # in which a core touches about 10 MB of fresh pages
_QUIET_SECONDS = 10.0  # without a request, after which the pool is emptied and polling ends
_IDLE_SHARE = 16  # idle blocks may raise the process's peak by one part in this many
_GROWTH_SHARE = 32  # counting them takes a pass over the pool, so it waits for this much growth


class Trimmable(Protocol):
    requests: int

    def idle_bytes(self) -> int: ...

    def trim(self, size: int) -> None: ...

    def release(self) -> None: ...


class Peak:
    """The most that the process has needed, which is its resident size less the idle blocks."""

    def __init__(self) -> None:
        self._needed = 0
        self._lowest = 0  # the least resident size since idle blocks were last counted

    def follow(self, pool: Trimmable) -> None:
        """Reads the resident size, and trims the pool if its idle blocks raise the peak too far."""
        resident = resident_bytes()
        self._lowest = min(self._lowest, resident)
        if resident > max(self._needed, self._lowest + self._needed // _GROWTH_SHARE):
            self._needed = max(self._needed, resident - pool.idle_bytes())
            self._lowest = min(resident, self._needed + self._needed // _IDLE_SHARE)
            if resident > self._lowest:
                pool.trim(resident - self._lowest)


class Monitor(threading.Thread):
    """A thread that polls until the pool is released, and releases it if it cannot go on."""

    def __init__(self, pool: Trimmable) -> None:
        super().__init__(name="opforge-memory", daemon=True)
        self._pool = pool
        self._running = threading.Lock()  # waiting on it is one call, where an Event's takes many
        self._running.acquire()

    def run(self) -> None:
        pool = self._pool
        peak = Peak()
        requests = -1
        deadline = 0.0
        with suppress(OSError):
            while not self._running.acquire(timeout=_POLL_SECONDS):
                peak.follow(pool)
                if requests != pool.requests:
                    requests = pool.requests
                    deadline = time.monotonic() + _QUIET_SECONDS
                elif time.monotonic() > deadline:
                    break
            else:
                return
        pool.release()

    def stop(self) -> None:
        self._running.release()
        if self.is_alive() and self is not threading.current_thread():
            self.join()
