"""Lays out a thread's scratch once, for both the planner and the kernel."""

from typing import Any, NamedTuple

import torch

from ...jit import CACHE_LINE, Address, Int, Pointer, Value, vectors, zeros
from ...jit.foreign import on_stack
from ...runtime.recording import scratch
from .gemm.matrices import Matrix
from .tuning import LINE_FLOATS, padded


def row_stride(columns: Any) -> Any:
    """Returns a stride one cache line longer than a row, which spreads rows over the L1's sets."""
    return padded(columns) + LINE_FLOATS


def odd_lines(words: Any) -> Any:
    """Rounds a stride up to an odd number of cache lines, which spreads it over a cache's sets."""
    return padded(words) | LINE_FLOATS


def floats_on_stack(count: int) -> Pointer:
    """Allocates an even number of floats from the start of a cache line."""
    return on_stack(count // 2, CACHE_LINE).view(torch.float32)


def clear(buffer: Pointer, floats: Value) -> None:
    """Writes zeros in whole vectors, and so up to one vector past the count."""
    for at in vectors(0, floats):
        buffer[at.whole] = zeros(at.lanes)


class Arena:
    """Hands out consecutive buffers of 4-byte words, each of which begins a cache line.

    A kernel gives it a pointer and traced sizes. A planner runs the same code on plain numbers,
    with no pointer, and reads `size` afterwards.
    """

    def __init__(self, start: Any = 0) -> None:
        self._start = start
        self.size: Any = 0

    def take(self, words: Any) -> Any:
        start = self._start + self.size
        self.size = self.size + padded(words)
        return start

    def matrix(self, rows: Any, columns: Any) -> Matrix:
        stride = row_stride(columns)
        return Matrix(self.take(rows * stride), stride)


class ThreadScratch(NamedTuple):
    """The scratch of all the threads of a launch, which have `stride` words each."""

    start: Address
    stride: Int

    @staticmethod
    def allocate(threads: int, words: int) -> "ThreadScratch":
        return ThreadScratch(scratch(threads * words), words)

    def of_thread(self, index: Value) -> Pointer:
        return self.start + index * self.stride
