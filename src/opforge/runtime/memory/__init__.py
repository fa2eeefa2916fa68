"""Where the CPU kernels get memory. Fresh pages cost far more than writing to them."""

import atexit
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import internals
from .pooling import Pool, Statistics
from .system import FileMapping, advise_huge_pages, evict_files, file_mappings, return_to_system

_SMALLEST_POOLED = 512 << 10  # bytes; below this malloc reuses its own memory well enough
# Kernels' own blocks fit in this, so that one workspace serves them all at any number of threads.
_KEPT_FLOATS_PER_THREAD = 1 << 19
_LEAST_KEPT_FLOATS = 1 << 21

pool = Pool(limit=4 << 30)
scratch_keepers: list[Callable[[], None]] = []  # each frees scratch that is kept elsewhere


def memory_stats() -> Statistics:
    """Returns the state of the pool that large results come from."""
    return pool.statistics()


def empty_cache() -> None:
    """Frees the pool's idle memory and the kernels' scratch. Tensors in use are not touched."""
    global _kept
    _kept = None
    pool.clear()
    for free in scratch_keepers:
        free()


def release() -> None:
    """Lets go of all memory. Results that are still in use will be freed as PyTorch's own are."""
    empty_cache()
    pool.release()


# A thread that frees a tensor while the interpreter ends can abort the process.
atexit.register(release)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: pool.reset_in_child())


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(reversed(strides))


def is_pooled(shape: Sequence[int], dtype: torch.dtype) -> bool:
    return math.prod(shape) * dtype.itemsize >= _SMALLEST_POOLED


def empty(shape: tuple[int, ...], dtype: torch.dtype, strides: tuple[int, ...] = ()) -> Tensor:
    """Returns an uninitialised CPU tensor in a layout without gaps, by default contiguous."""
    strides = strides or dense_strides(shape)
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_POOLED:
        return internals.empty_strided(tuple(shape), strides, dtype)
    return internals.empty_strided((0,), (1,), dtype).set_(pool.take(size), 0, shape, strides)


def allocation(
    shape: tuple[int, ...], dtype: torch.dtype, strides: tuple[int, ...]
) -> tuple[Any, ...]:
    """Returns a function and its arguments, which do the same as `empty` by the shortest way."""
    if is_pooled(shape, dtype):
        return empty, (shape, dtype, strides)
    return internals.empty_strided, (shape, strides, dtype)


def lasting(floats: int) -> Tensor:
    """Allocates float32 values that will be read many times, outside the pool and on huge pages."""
    tensor = internals.empty_strided((floats,), (1,), torch.float32)
    advise_huge_pages(tensor.untyped_storage())
    return tensor


class _Workspace:
    """A scratch tensor, which is in use for as long as anything else refers to it."""

    def __init__(self, floats: int) -> None:
        self.floats = floats
        self.tensor = lasting(floats)
        self.references_when_taken = sys.getrefcount(self.tensor) + 1


_kept: _Workspace | None = None  # one for all calling threads, however many there are


def most_kept_floats() -> int:
    """Returns the size of the largest workspace that is kept from one call to the next."""
    return max(_KEPT_FLOATS_PER_THREAD * torch.get_num_threads(), _LEAST_KEPT_FLOATS)


def workspace(floats: int) -> Tensor:
    """Returns scratch for at least this many float32 values, aligned to a cache line.

    They are the caller's for as long as it holds the tensor, so it must until its launch is over.
    """
    global _kept
    if (kept := _kept) and floats <= kept.floats:
        tensor = kept.tensor  # before the test, so that two threads cannot both pass it
        if sys.getrefcount(kept.tensor) == kept.references_when_taken:
            return tensor
    elif floats <= most_kept_floats():
        kept = _Workspace(floats)
        tensor, _kept = kept.tensor, kept
        return tensor
    # With only four sizes between powers of two, calls of similar shapes share the pool's blocks.
    step = 1 << max(floats.bit_length() - 3, 0)
    return empty((floats + -floats % step,), torch.float32)
