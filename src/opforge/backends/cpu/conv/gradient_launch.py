"""Launches either kernel for the gradient of 3 x 3 filters, with the direct product behind it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import kernel
from ....runtime.recording import empty, only_if, scratch
from ....spec.convolution import Windows
from ..copies import zeroed
from ..gemm.partitions import ProductShape
from ..rows.sums import sum_rows_into
from . import direct
from .grids import grid_of


class GradientBlocking(NamedTuple):
    threads: int
    sizes: ProductShape
    parts: tuple[int, int, int]  # of the outputs, the channels and the depth
    block: Sequence[int]
    scratch_stride: int


def launch_gradient(
    code: kernel,
    blocking: GradientBlocking,
    sums: Tensor,
    grad: Tensor,
    input: Tensor,
    windows: Windows,
) -> None:
    """Adds up the parts of the depth, and starts over if the kernel flags a sum as not finite."""
    threads, sizes, parts, block, stride = blocking
    failed = zeroed((1,), torch.int64)
    partial = sums if parts[2] == 1 else empty((parts[2], sums.numel()), torch.float32)
    tensors = scratch(threads * stride), failed, grad, input, partial
    geometry = *grid_of(input), *grid_of(grad), *(-window.padding for window in windows)
    code(threads, *tensors, *sizes, *parts, *block, stride, *geometry)
    if partial is not sums:
        sum_rows_into(sums, partial)
    with only_if(failed):
        direct.filters_gradient(sums, grad, input, windows)
