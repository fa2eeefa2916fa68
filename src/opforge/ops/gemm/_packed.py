"""The product with weights that a loaded program has packed once."""

import torch
from torch import Tensor

from ...backends import CpuBackend
from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...spec.epilogues import Epilogue


def check_panels(backend: CpuBackend, panels: Tensor, depth: int, columns: int) -> None:
    check.shape(backend.packed_shape(depth, columns), panels=panels)
    if panels.dtype is not torch.float32 or not panels.is_contiguous():
        raise check.ArgumentError("panels must be float32, and contiguous")


@declare("graph::packed_weights", prepares_weights=True)
def _packed_weights(backend: CpuBackend, right: Tensor) -> Tensor:
    return backend.packed_weights(right)


@declare("graph::packed_linear", label=lambda *args: "+".join(["packed_linear", *args[-2]]))
def _packed_linear(
    backend: CpuBackend,
    left: Tensor,
    panels: Tensor,
    columns: int,
    bias: Tensor | None,
    epilogue: Epilogue,
    operand: Tensor | None,
) -> Tensor:
    """Returns what `graph::linear` does for the matrix of so many `columns` that was packed."""
    check_panels(backend, panels, left.shape[1], columns)
    return backend.packed_matmul(left, panels, columns, bias, epilogue, operand)
