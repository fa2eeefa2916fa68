"""Launches that are planned once for a set of shapes, and then run on bare addresses.

Planning takes tens of microseconds of Python, which is more than many kernels do.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...jit import max_threads, target
from ...runtime import memory

Planner = TypeVar("Planner", bound=Callable[..., Any])


class Plan(NamedTuple):
    scratch_floats: int
    run: Callable[..., None]  # takes the address of the scratch, then those of the tensors

    def __call__(self, *tensors: Tensor | None) -> None:
        workspace = memory.workspace(self.scratch_floats)
        self.run(workspace.data_ptr(), *addresses(tensors))


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    """The tensors must outlive the launch that these are for."""
    return [tensor.data_ptr() for tensor in tensors if tensor is not None]


def contiguous(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    """For kernels that take no strides."""
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def dtypes_of(tensors: Iterable[Tensor | None]) -> tuple[torch.dtype | None, ...]:
    return tuple([None if tensor is None else tensor.dtype for tensor in tensors])


def remembered(planner: Planner) -> Planner:
    """Caches a planner of hashable arguments, apart for each target and number of threads."""
    cached = lru_cache(maxsize=256)(lambda _target, _threads, *args: planner(*args))
    return wraps(planner)(lambda *args: cached(target(), max_threads(), *args))  # type: ignore[return-value]
