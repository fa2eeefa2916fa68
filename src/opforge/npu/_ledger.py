"""Counts the memory of each device, and holds it to its capacity."""

import weakref
from typing import Any

import torch
from torch import UntypedStorage

from ._settings import MOST_DEVICES, Device, index_of

TOTAL_BYTES = 64 << 30
_GRANULE = 512  # what the caching allocators of real devices round up to


class Ledger:
    """Frees are only queued, by C code, since a Python finalizer would swallow Ctrl-C.

    They are settled before every allocation and every query, so the figures are still exact.
    """

    def __init__(self, index: int) -> None:
        self.index, self.capacity = index, TOTAL_BYTES
        self.sizes: dict[weakref.ref[UntypedStorage], int] = {}
        self._freed: list[weakref.ref[UntypedStorage]] = []
        self._on_free = self._freed.append
        self.current = self.peak = self.reserved = self.peak_reserved = 0
        self.total = self.count = self.peak_count = self.failures = 0

    def settle(self) -> None:
        freed = self._freed
        while freed:
            size = self.sizes.pop(freed.pop(), 0)
            self.current -= size

    def require(self, size: int) -> None:
        self.settle()
        if self.current + size > self.capacity:
            self.failures += 1
            raise torch.OutOfMemoryError(
                f"NPU out of memory. Tried to allocate {size / 2**20:.2f} MiB (NPU {self.index}; "
                f"{self.capacity / 2**20:.2f} MiB allowed; "
                f"{self.current / 2**20:.2f} MiB already allocated)"
            )

    def enter(self, storage: UntypedStorage, size: int) -> None:
        """`size` bytes are in use until the storage dies, or leaves."""
        if size:
            size += -size % _GRANULE
            self.require(size)
            self.sizes[weakref.ref(storage, self._on_free)] = size
            self.current += size
            self.total += size
            self.count += 1
            if self.current > self.peak or self.current > self.reserved:
                self.peak = max(self.peak, self.current)
                self.reserved = max(self.reserved, self.current)
                self.peak_reserved = max(self.peak_reserved, self.reserved)
            if len(self.sizes) > self.peak_count:
                self.peak_count = len(self.sizes)

    def resize(self, storage: UntypedStorage, size: int) -> None:
        """Raises, and changes nothing, if there is no room."""
        before = self.sizes.get(weakref.ref(storage), 0)
        if (growth := size + -size % _GRANULE - before) > 0:
            self.require(growth)
        self.sizes.pop(weakref.ref(storage), None)
        self.current -= before
        self.enter(storage, size)

    def release_cache(self) -> None:
        self.settle()
        self.reserved = self.current

    def reset_peaks(self) -> None:
        self.settle()
        self.peak, self.peak_reserved = self.current, self.reserved
        self.peak_count = len(self.sizes)

    def reset_totals(self) -> None:
        self.settle()
        self.total, self.count, self.failures = self.current, len(self.sizes), 0

    def statistics(self) -> dict[str, Any]:
        """Nested, under CUDA's keys. Reserved memory is the most in use since `release_cache`."""
        self.settle()

        def flow(now: int, peak: int, total: int) -> dict[str, Any]:
            return {"all": {"current": now, "peak": peak, "allocated": total, "freed": total - now}}

        in_bytes = flow(self.current, self.peak, self.total)
        in_blocks = flow(len(self.sizes), self.peak_count, self.count)
        return {
            "active": in_blocks,
            "active_bytes": in_bytes,
            "allocated_bytes": in_bytes,
            "allocation": in_blocks,
            "inactive_split_bytes": flow(0, 0, 0),  # no block is ever split
            "num_alloc_retries": 0,
            "num_ooms": self.failures,
            "reserved_bytes": {"all": {"current": self.reserved, "peak": self.peak_reserved}},
        }


LEDGERS = [Ledger(index) for index in range(MOST_DEVICES)]


def ledger_of(device: Device, error: type[Exception] = AssertionError) -> Ledger:
    return LEDGERS[index_of(device, error)]
