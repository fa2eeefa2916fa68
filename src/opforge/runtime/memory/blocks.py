"""The pool's storages, and how an idle one is found in constant time.

Torch does not report that a tensor has died, so a block is known to be idle only by testing it.
"""

import sys
from collections import deque
from collections.abc import Iterator

import torch

from .. import internals
from .system import advise_huge_pages

CPU = torch.device("cpu")
_RECENT_BLOCKS = 8
# A search tests one older block for this many of the bytes that it is after. That takes about 2% of
# the time that fresh pages would.
_BYTES_PER_TEST = 32 << 10


class Block:
    """An ordinary storage that the pool holds on to."""

    def __init__(self, size: int) -> None:
        self.storage = torch.UntypedStorage(size, device=CPU)
        self.size = size
        self.address = self.storage.data_ptr()
        self.last_used = 0
        self._own_references = sys.getrefcount(self.storage)
        advise_huge_pages(self.storage)

    def is_idle(self) -> bool:
        """Says whether the storage is used by no tensor, and held by no other Python code."""
        return (
            internals.use_count(self.storage) == 1
            and sys.getrefcount(self.storage) == self._own_references
        )

    def is_intact(self) -> bool:
        """Says whether the storage still has its own memory, and can be handed out again.

        Resizing and sharing replace the memory, and `.numpy()` forbids resizing for good.
        """
        storage = self.storage
        unmoved = storage.data_ptr() == self.address and storage.nbytes() == self.size
        return unmoved and storage.resizable() and not storage.is_shared()


class SizeClass:
    """The blocks of one size.

    The few that were handed out last are tested first: temporaries die young, and leave their
    memory in the CPU's cache. The older ones take turns, a bounded number in each search.
    """

    def __init__(self, size: int) -> None:
        self._most_tests = size // _BYTES_PER_TEST
        self._recent: list[Block] = []
        self._older: deque[Block] = deque()

    def __iter__(self) -> Iterator[Block]:
        return iter([*self._older, *self._recent])

    def add(self, block: Block) -> None:
        self._recent.append(block)
        if len(self._recent) > _RECENT_BLOCKS:
            self._older.append(self._recent.pop(0))

    def pop_idle(self) -> Block | None:
        recent, older = self._recent, self._older
        for block in reversed(recent):
            if block.is_idle():
                recent.remove(block)
                return block
        for _ in range(min(len(older), self._most_tests)):
            if older[0].is_idle():
                return older.popleft()
            older.rotate(-1)
        return None
