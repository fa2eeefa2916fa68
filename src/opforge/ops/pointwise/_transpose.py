"""Copies into another layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...runtime import internals


def _check_permutation(perm: Sequence[int], rank: int) -> None:
    if sorted(axis + rank if axis < 0 else axis for axis in perm) != list(range(rank)):
        raise check.ArgumentError(f"perm must name each of {rank} axes once, but got {list(perm)}")


@declare(
    "opforge::npu_confusion_transpose(Tensor self, int[] perm, int[] shape, bool transpose_first)"
    " -> Tensor",
    is_composite=True,
)
def confusion_transpose(
    self: Tensor, perm: Sequence[int], shape: Sequence[int], transpose_first: bool
) -> Tensor:
    check.dense("self", self)
    check.has_memory("self", self)
    _check_permutation(perm, self.dim() if transpose_first else len(shape))
    check.view("shape", shape, self.numel())
    permuted = (self if transpose_first else self.reshape(shape)).permute(list(perm))
    result = permuted.clone(memory_format=torch.contiguous_format)
    return internals.unshared_view(result, shape) if transpose_first else result


@declare("graph::copy", label="clone")
def _copy(backend: Backend, x: Tensor, strides: Sequence[int]) -> Tensor:
    return backend.converted(x, x.dtype, strides)
