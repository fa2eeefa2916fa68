"""The keys and the values of all layers, in memory with spare capacity."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime import memory

_GRANULE = 64  # rows
_LEAST_PEAK = 2.0**-8  # beside which the subnormal numbers of float16 are fine enough
_LARGEST_HALF = torch.finfo(torch.float16).max


def _fits_float16(tensor: Tensor) -> bool:
    least, most = tensor.aminmax()
    peak = max(-float(least), float(most))
    return peak == 0 or _LEAST_PEAK <= peak <= _LARGEST_HALF


def stored_dtype(tensors: Sequence[Tensor], dtype: torch.dtype, may_round: bool) -> torch.dtype:
    """Returns the dtype in which to keep these rows of a model that computes in `dtype`."""
    is_halved = may_round and dtype is torch.float32 and all(map(_fits_float16, tensors))
    return torch.float16 if is_halved else dtype


def capacity_for(needed: int) -> int:
    """Returns a capacity with a quarter to spare, so that each row is moved only a few times."""
    wanted = needed + max(needed // 4, _GRANULE // 2)
    return wanted + -wanted % _GRANULE


def _with_own_storage(part: Tensor) -> Tensor:
    """Returns the same memory under a storage of its size, since a pickle has a whole storage."""
    start = int(part.storage_offset()) * part.itemsize
    storage = part.untyped_storage()[start : start + part.nbytes]
    return part.new_empty(0).set_(storage, 0, part.shape, part.stride())


def _allocate_like(
    tensors: Sequence[Tensor], capacity: int, dtype: torch.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns one block for each shape among the tensors, and each tensor's part of its block."""
    by_shape = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_shape[(*tensor.shape[:2], capacity, tensor.shape[3])].append(index)
    blocks = [memory.empty((len(members), *shape), dtype) for shape, members in by_shape.items()]
    parts = {
        index: _with_own_storage(part)
        for block, members in zip(blocks, by_shape.values(), strict=True)
        for index, part in zip(members, block, strict=True)
    }
    return blocks, [parts[index] for index in range(len(tensors))]


class Rows:
    """The keys and the values of every layer, each as (batch, heads, capacity, features)."""

    def __init__(self, tensors: Sequence[Tensor], length: int, dtype: torch.dtype) -> None:
        """Copies tensors that end at `length`. Those of a sliding window may begin later than 0."""
        self._fill(tensors, length, length + 1, dtype)
        self.model_dtype = tensors[0].dtype  # in which the model gave its last keys
        batch = len(tensors[0])
        # For each two sequences, a number of first rows that they are known to have in common.
        self._common: list[dict[int, int]] = [{} for _ in range(batch)]

    @torch.inference_mode(False)
    def _fill(self, tensors: Sequence[Tensor], length: int, needed: int, dtype: Any) -> None:
        capacity = capacity_for(needed)
        blocks, parts = _allocate_like(tensors, capacity, dtype)
        for block in blocks:  # a pickle of a view has all of its storage
            block[..., length:, :] = 0
        for part, tensor in zip(parts, tensors, strict=True):
            if first := length - tensor.shape[2]:
                part[:, :, :first] = 0
            part[:, :, first:length] = tensor
        self._by_beam = [block.unbind(1) for block in blocks]
        self.tensors = parts
        self.capacity = capacity
        self.dtype = dtype

    def reserve(self, needed: int, dtype: torch.dtype | None = None) -> None:
        """Moves the rows to new tensors, if they need more room or another dtype."""
        if needed > self.capacity or dtype not in (None, self.dtype):
            self._fill(self.tensors, self.capacity, max(needed, self.capacity), dtype or self.dtype)

    def forget_beams(self) -> None:
        for common in self._common:
            common.clear()

    def reorder(self, parents: Sequence[int], length: int, beams: int) -> None:
        """Gives each beam the rows of its parent, and copies only those in which the two differ."""
        common = self._common
        moves = [
            (beam, parent, common[beam].get(parent, 0))
            for beam, parent in enumerate(parents)
            if beam != parent
        ]
        for by_beam in self._by_beam:
            sources = [
                by_beam[parent].narrow(2, first, length - first) for _, parent, first in moves
            ]
            for index, (_, parent, _) in enumerate(moves):
                if parents[parent] != parent:  # so it is overwritten too
                    sources[index] = sources[index].clone()
            for (beam, _, first), source in zip(moves, sources, strict=True):
                by_beam[beam].narrow(2, first, length - first).copy_(source)
        self._common = [
            {
                other: length if parents[other] == parent else common[parent].get(parents[other], 0)
                for other in range(beam - beam % beams, beam - beam % beams + beams)
            }
            for beam, parent in enumerate(parents)
        ]
