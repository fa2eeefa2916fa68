"""How the kernels of every back end see a tensor that is reduced along one axis."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch


class Extents(NamedTuple):
    """A tensor's shape as (outer, width, inner), where the middle axis is the reduced one."""

    outer: int
    width: int
    inner: int

    @staticmethod
    @lru_cache(maxsize=1024)
    def around(shape: torch.Size, dim: int) -> "Extents":
        sizes = shape or (1,)
        return Extents(math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :]))

    @staticmethod
    def of_rows(shape: torch.Size, axes: int) -> "Extents":
        """Returns the extents for reducing the last `axes` axes as one."""
        split = len(shape) - axes
        return Extents(shape[:split].numel(), shape[split:].numel(), 1)
