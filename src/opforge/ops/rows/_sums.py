"""The sum over leading axes, which is the gradient of a bias in a compiled graph."""

from torch import Tensor

from ...backends import CpuBackend
from ...dispatch.declaring import declare


@declare("graph::column_sums", label="sum")
def _column_sums(backend: CpuBackend, x: Tensor, axes: int) -> Tensor:
    """Sums a contiguous tensor over its first `axes` axes."""
    return backend.column_sums(x.view(x.shape[:axes].numel(), x.shape[axes:].numel()))
