"""Where the CPU kernels get memory. Fresh pages cost far more than writing to them."""

import ctypes
import math
import mmap
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from . import internals

_CPU = torch.device("cpu")
_SMALLEST_POOLED = 512 << 10  # bytes; below this malloc reuses its own memory well enough
_LARGEST_KEPT_WORKSPACE = 8 << 20  # floats
_HUGE_PAGE = 2 << 20


class Statistics(NamedTuple):
    live_bytes: int  # in the pool, and in use by tensors
    idle_bytes: int  # in the pool, and waiting to be reused
    limit_bytes: int
    hits: int
    misses: int


def _advise_huge_pages(storage: torch.UntypedStorage) -> None:
    """Makes first touch 512 times rarer, where the system grants huge pages on request."""
    if _madvise is not None and storage.nbytes() >= 2 * _HUGE_PAGE:
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        length = (storage.nbytes() - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(storage.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)


_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None
if _madvise is not None:
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _Block:
    """An ordinary storage that the pool holds on to."""

    def __init__(self, size: int) -> None:
        self.storage = torch.UntypedStorage(size, device=_CPU)
        self.size, self.address, self.last_used = size, self.storage.data_ptr(), 0
        self._own_references = sys.getrefcount(self.storage)
        _advise_huge_pages(self.storage)

    def is_idle(self) -> bool:
        """No tensor uses the storage, and no other Python code holds it."""
        return (
            internals.use_count(self.storage) == 1
            and sys.getrefcount(self.storage) == self._own_references
        )

    def is_intact(self) -> bool:
        """Resizing and sharing replace the memory, and `.numpy()` forbids resizing for good."""
        storage = self.storage
        unmoved = storage.data_ptr() == self.address and storage.nbytes() == self.size
        return unmoved and storage.resizable() and not storage.is_shared()


class Pool:
    """Hands out storages of exactly the size asked, so no tensor carries another's old bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lock = threading.RLock()
        self._blocks: dict[int, list[_Block]] = {}  # by size, most recently used last
        self._hits = self._misses = self._peak_live = 0

    def take(self, size: int) -> torch.UntypedStorage:
        if not self.limit:
            return torch.UntypedStorage(size, device=_CPU)
        with self._lock:
            block = self._reuse(size)
            if block is None:
                self._misses += 1
                fits = self._make_room(size)
                block = self._allocate(size)
                if not fits:
                    return block.storage
            else:
                self._hits += 1
            block.last_used = self._hits + self._misses
            self._blocks.setdefault(size, []).append(block)
            return block.storage

    def _allocate(self, size: int) -> _Block:
        try:
            return _Block(size)
        except RuntimeError:  # out of memory, of which idle blocks may hold enough
            self.clear()
            return _Block(size)

    def _reuse(self, size: int) -> _Block | None:
        blocks = self._blocks.get(size, [])
        for place in reversed(range(len(blocks))):
            if blocks[place].is_idle() and (block := blocks.pop(place)).is_intact():
                return block
        return None

    def _survey(self) -> tuple[int, list[_Block]]:
        """The bytes in use, and the idle blocks, most recently used first."""
        blocks = [block for same_size in self._blocks.values() for block in same_size]
        idle = sorted(filter(_Block.is_idle, blocks), key=lambda block: -block.last_used)
        return sum(block.size for block in blocks) - sum(block.size for block in idle), idle

    def _evict(self, idle: list[_Block], room: int) -> None:
        for block in idle:
            if block.size <= room and block.is_intact():
                room -= block.size
            else:
                self._blocks[block.size].remove(block)
        self._blocks = {size: blocks for size, blocks in self._blocks.items() if blocks}

    def _make_room(self, size: int) -> bool:
        """Evicts so that the pool stays near the most that was ever in use at once."""
        live, idle = self._survey()
        self._peak_live = max(self._peak_live, live + size)
        budget = min(self.limit, self._peak_live + max(self._peak_live // 16, 32 << 20))
        self._evict(idle, budget - live - size)
        return live + size <= self.limit

    def clear(self) -> None:
        with self._lock:
            self._evict(self._survey()[1], 0)
            self._peak_live = 0

    def statistics(self) -> Statistics:
        with self._lock:
            live, idle = self._survey()
            idle_bytes = sum(block.size for block in idle)
            return Statistics(live, idle_bytes, self.limit, self._hits, self._misses)


pool = Pool(limit=4 << 30)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=pool._lock.acquire,
        after_in_parent=pool._lock.release,
        after_in_child=pool._lock._at_fork_reinit,  # type: ignore[attr-defined]
    )


def memory_stats() -> Statistics:
    """The state of the pool that large results come from."""
    return pool.statistics()


def empty_cache() -> None:
    """Gives the pool's idle memory back to the system. Tensors in use are not touched."""
    pool.clear()


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(
        math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))
    )


@lru_cache(maxsize=4096)
def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, strides: tuple[int, ...] | None = None
) -> Callable[[], torch.Tensor]:
    """Makes uninitialised CPU tensors of one layout without gaps, by default contiguous."""
    shape, strides = tuple(shape), strides or dense_strides(shape)
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_POOLED:
        return partial(internals.empty_strided, shape, strides, dtype)
    return lambda: internals.empty_strided((0,), (1,), dtype).set_(
        pool.take(size), 0, shape, strides
    )


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return allocator(shape, dtype)()


def lasting(floats: int) -> torch.Tensor:
    """Float32 values that will be read again and again: outside the pool, and on huge pages."""
    tensor = internals.empty_strided((floats,), (1,), torch.float32)
    _advise_huge_pages(tensor.untyped_storage())
    return tensor


class _Workspace(threading.local):
    floats = -1
    tensor: torch.Tensor


_workspace = _Workspace()


def workspace(floats: int) -> torch.Tensor:
    """At least this many float32 values, aligned to a cache line, for one launch's private use."""
    if floats > _LARGEST_KEPT_WORKSPACE:
        return empty((floats,), torch.float32)
    if floats > _workspace.floats:
        _workspace.tensor = lasting(floats)
        _workspace.floats = floats
    return _workspace.tensor
