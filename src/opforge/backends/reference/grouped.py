"""Products whose rows, or whose depth, are cut into groups."""

import itertools

import torch
from torch import Tensor

from .linear import affine

__all__ = ["grouped_product"]


def grouped_product(
    left: Tensor,
    right: Tensor,
    ends: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    failed: Tensor | None = None,
) -> Tensor:
    """Multiplies `left`, (M, K), by `right` in G groups, whose cumulative sizes are `ends`.

    If `right` is (G, K, N), they cut the rows. The result is then (M, N), with zeros past the last
    group, and `bias` is (G, N). If it is (K, N), they cut the depth, and the result is (G, M, N).

    `right` may be int8. If `left` is too, K is even and the result is the exact sum, as int32.
    `failed` is for the kernel, whose caller in a graph cannot check the `ends`.
    """
    if left.dtype is torch.int8:
        left, right = left.double(), right.double()
    right = right if right.is_floating_point() else right.to(left.dtype)
    by_depth = right.dim() == 2
    columns = right.shape[-1]
    shape = (len(ends), len(left), columns) if by_depth else (len(left), columns)
    out = left.new_zeros(shape, dtype=dtype)
    for group, bounds in enumerate(itertools.pairwise([0, *ends.tolist()])):
        part = slice(*bounds)
        if by_depth:
            out[group] = affine(left[:, part], right[part], None)
        else:
            out[part] = affine(left[part], right[group], None if bias is None else bias[group])
    return out
