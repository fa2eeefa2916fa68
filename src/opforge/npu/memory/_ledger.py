"""Counts the memory of each device, and holds it to its capacity."""

import weakref
from typing import Any

import torch
from torch import UntypedStorage

from ..device._settings import MOST_DEVICES, Device, index_of

TOTAL_BYTES = 64 << 30
_GRANULE = 512  # what the caching allocators of real devices round up to


class Ledger:
    """The account of one device, in bytes.

    Frees are only queued, by C code, since a Python finalizer would swallow Ctrl-C. They are
    settled before every allocation and every query, so the figures are still exact.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self._capacity = TOTAL_BYTES
        self.sizes: dict[weakref.ref[UntypedStorage], int] = {}
        self._freed: list[weakref.ref[UntypedStorage]] = []
        self._on_free = self._freed.append
        self.current = self.peak = self.reserved = self.peak_reserved = 0
        self.total = 0  # of all allocations so far
        self.failures = 0
        self._unchecked_up_to = 0  # bytes, within which no peak is set and no limit is met

    def settle(self) -> None:
        """Takes the storages that have died off the account."""
        freed = self._freed
        while freed:
            size = self.sizes.pop(freed.pop(), 0)
            self.current -= size

    def require(self, size: int) -> None:
        """Raises `OutOfMemoryError` unless there is room for `size` more bytes."""
        self.settle()
        if self.current + size > self._capacity:
            self.failures += 1
            raise torch.OutOfMemoryError(
                f"NPU out of memory. Tried to allocate {size / 2**20:.2f} MiB (NPU {self.index}; "
                f"{self._capacity / 2**20:.2f} MiB allowed; "
                f"{self.current / 2**20:.2f} MiB already allocated)"
            )

    def enter(self, storage: UntypedStorage, size: int) -> None:
        """Counts `size` bytes as in use until the storage dies."""
        if size:
            size += -size % _GRANULE
            self.settle()
            if self.current + size > self._unchecked_up_to:
                self._raise_peaks(size)
            self.sizes[weakref.ref(storage, self._on_free)] = size
            self.current += size
            self.total += size

    def _raise_peaks(self, size: int) -> None:
        self.require(size)
        self.peak = max(self.peak, self.current + size)
        self.reserved = max(self.reserved, self.current + size)
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        self._unchecked_up_to = min(self.peak, self.reserved, self._capacity)

    def resize(self, storage: UntypedStorage, size: int) -> None:
        """Counts a storage at its new size. If there is no room, it raises and changes nothing."""
        before = self.sizes.get(weakref.ref(storage), 0)
        if (growth := size + -size % _GRANULE - before) > 0:
            self.require(growth)
        self.sizes.pop(weakref.ref(storage), None)
        self.current -= before
        self.enter(storage, size)

    def limit(self, capacity: int) -> None:
        self._capacity = capacity
        self._unchecked_up_to = 0

    def release_cache(self) -> None:
        self.settle()
        self.reserved = self.current
        self._unchecked_up_to = 0

    def reset_peaks(self) -> None:
        self.settle()
        self.peak = self.current
        self.peak_reserved = self.reserved
        self._unchecked_up_to = 0

    def reset_totals(self) -> None:
        self.settle()
        self.total = self.current
        self.failures = 0

    def statistics(self) -> dict[str, Any]:
        """Returns the figures under CUDA's keys.

        Reserved memory is the most that was in use since `release_cache`.
        """
        self.settle()
        flow = {"allocated": self.total, "freed": self.total - self.current}
        in_bytes = {"all": {"current": self.current, "peak": self.peak, **flow}}
        in_blocks = {"all": {"current": len(self.sizes)}}
        return {
            "active": in_blocks,
            "active_bytes": in_bytes,
            "allocated_bytes": in_bytes,
            "allocation": in_blocks,
            "inactive_split_bytes": {"all": {"current": 0, "peak": 0}},  # no block is ever split
            "num_alloc_retries": 0,
            "num_ooms": self.failures,
            "reserved_bytes": {"all": {"current": self.reserved, "peak": self.peak_reserved}},
        }


LEDGERS = [Ledger(index) for index in range(MOST_DEVICES)]


def ledger_of(device: Device, error: type[Exception] = AssertionError) -> Ledger:
    return LEDGERS[index_of(device, error)]
