"""The pool of large outputs: which blocks it keeps, and which it lets go."""

import threading
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

import torch

from .blocks import CPU, Block, SizeClass
from .monitor import Monitor
from .system import discard_pages

# The pool may exceed the most that was in use at once by a sixteenth, or by this many bytes. While
# it holds no more than these, it is not worth a monitor.
_LEAST_SLACK = 16 << 20
_SLACK_SHARE = 16


class Statistics(NamedTuple):
    live_bytes: int  # in the pool, and in use by tensors
    idle_bytes: int  # in the pool, and waiting to be reused
    limit_bytes: int
    hits: int
    misses: int


def _bytes(blocks: Iterable[Block]) -> int:
    return sum([block.size for block in blocks])


def _oldest(blocks: list[Block], size: int) -> list[Block]:
    """Returns the least recently used blocks that hold `size` bytes between them, or else all."""
    found = []
    for block in sorted(blocks, key=attrgetter("last_used")) if size > 0 else ():
        found.append(block)
        if (size := size - block.size) <= 0:
            break
    return found


class Pool:
    """A cache of storages, each of exactly the size asked, so no tensor has another's old bytes.

    To evict a live block is only to forget it: its memory is then freed with its last tensor.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.requests = 0
        self._lock = threading.RLock()
        self._classes: dict[int, SizeClass] = {}
        self._monitor: Monitor | None = None
        self._misses = self._held = self._peak_live = 0

    def take(self, size: int) -> torch.UntypedStorage:
        if not self.limit:
            return torch.UntypedStorage(size, device=CPU)
        with self._lock:
            self.requests += 1
            same_size = self._classes.get(size)
            while same_size and (block := same_size.pop_idle()):
                if block.is_intact():
                    block.last_used = self.requests
                    same_size.add(block)
                    return block.storage
                self._held -= size
            self._misses += 1
            self._make_room(size)
            block = self._allocate(size)
            if size <= self.limit and self._is_safe_to_hold(self._held + size):
                block.last_used = self.requests
                self._add(block)
            return block.storage

    def _allocate(self, size: int) -> Block:
        try:
            return Block(size)
        except RuntimeError:  # out of memory, of which idle blocks may hold enough
            self.clear()
            return Block(size)

    def _add(self, block: Block) -> None:
        if block.size not in self._classes:
            self._classes[block.size] = SizeClass(block.size)
        self._classes[block.size].add(block)
        self._held += block.size

    def _is_safe_to_hold(self, size: int) -> bool:
        """Says whether the pool may grow to this size, and starts the monitor if it needs one."""
        if size > _LEAST_SLACK and self._monitor is None:
            monitor = Monitor(self)
            try:
                monitor.start()
            except RuntimeError:  # the process may have no more threads, or is ending
                return False
            self._monitor = monitor
        return True

    def _blocks(self) -> list[Block]:
        return [block for same_size in self._classes.values() for block in same_size]

    def _idle_blocks(self) -> list[Block]:
        return list(filter(Block.is_idle, self._blocks()))

    def _evict(self, blocks: Iterable[Block]) -> None:
        if evicted := set(blocks):
            kept = [block for block in self._blocks() if block not in evicted]
            self._classes = {}
            self._held = 0
            for block in kept:
                self._add(block)

    def _capacity(self) -> tuple[int, int]:
        """Returns the size in bytes past which blocks are evicted, and the size that is left."""
        slack = max(self._peak_live // _SLACK_SHARE, _LEAST_SLACK)
        most = min(self.limit, self._peak_live + slack)
        return most, most - min(slack, most // _SLACK_SHARE) // 2

    def _make_room(self, size: int) -> None:
        """Keeps the pool near the most that was ever in use at once.

        This passes over all blocks, but leaves a 32nd of the capacity free. So the cost for each
        byte that is allocated does not depend on the number of blocks.
        """
        if self._held + size > self._capacity()[0] and size <= self.limit:
            idle = self._idle_blocks()
            self._peak_live = max(self._peak_live, self._held - _bytes(idle) + size)
            capacity = self._capacity()[1] - size
            # Blocks of one size tend to be neighbours, and malloc only joins those that are free.
            stale = {block.size for block in _oldest(idle, self._held - capacity)}
            self._evict(block for block in idle if block.size in stale)
            self._evict(_oldest(self._blocks(), self._held - capacity))  # only at the limit

    def _give_back(self, idle: list[Block]) -> None:
        self._evict(idle)
        for block in idle:
            if block.is_intact():
                discard_pages(block.storage)

    def idle_bytes(self) -> int:
        with self._lock:
            return _bytes(self._idle_blocks())

    def trim(self, size: int) -> None:
        """Gives this many idle bytes back to the system, if there are that many."""
        with self._lock:
            self._give_back(_oldest(self._idle_blocks(), size))

    def clear(self) -> None:
        """Gives all idle blocks back to the system."""
        with self._lock:
            self._give_back(self._idle_blocks())
            self._peak_live = 0

    def release(self) -> None:
        """Evicts every block and ends the monitor. The pool can be used again."""
        with self._lock:
            self.clear()
            self._classes = {}
            self._held = 0
            monitor = self._monitor
            self._monitor = None
        if monitor:
            monitor.stop()

    def reset_in_child(self) -> None:
        """Forgets everything, since a fork copies no thread and a write would copy a block."""
        self._lock = threading.RLock()
        self._monitor = None
        self._classes = {}
        self._held = 0
        self._peak_live = 0

    def statistics(self) -> Statistics:
        with self._lock:
            idle = self.idle_bytes()
            hits = self.requests - self._misses
            return Statistics(self._held - idle, idle, self.limit, hits, self._misses)
