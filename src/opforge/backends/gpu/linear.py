"""Linear layers and plain matrix products, all by cuBLAS.

In the interpreter the tensors are on the CPU, where `accelerate()` would send `mm` and `addmm` back
here. It leaves the in-place forms alone. Autocast touches neither those nor an `out=`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...spec.epilogues import Epilogue
from . import devices


def as_rows(tensor: Tensor) -> Tensor:
    """Returns the tensor as a matrix, detached so that autograd takes no note of the products."""
    return tensor.detach().reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def matmul(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    out: Tensor | None = None,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    assert not epilogue, "only the CPU's plans fuse an epilogue"
    out = devices.empty(left, (*left.shape[:-1], right.shape[-1])) if out is None else out
    left, right = left.detach(), right.detach()
    left, target = (as_rows(left), as_rows(out)) if right.dim() == 2 else (left, out)
    add_product = Tensor.addmm_ if right.dim() == 2 else Tensor.baddbmm_
    if bias is None:
        add_product(target, left, right, beta=0)
    elif target.is_cuda and right.dim() == 2:  # cuBLAS adds the bias as it writes
        torch.addmm(bias.detach(), left, right, out=target)
    else:
        add_product(target.copy_(bias.detach()), left, right)
    return out


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies two matrices, and returns the result in float32."""
    left, right = left.detach(), right.detach()
    if left.is_cpu or left.dtype is torch.float32:  # `out_dtype` exists only for cuBLAS
        return matmul(left.float(), right.float(), None)
    out = devices.empty(left, (left.shape[0], right.shape[1]), torch.float32)
    return torch.mm(left, right, out_dtype=torch.float32, out=out)


def column_sums(rows: Tensor) -> Tensor:
    return rows.sum(0, dtype=torch.float32)


def linear_forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return matmul(input, weight.t(), bias)


def linear_backward(
    grad: Tensor, input: Tensor, weight: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    rows = as_rows(grad)
    return (
        matmul(rows.view(grad.shape), weight, None) if needs[0] else None,
        matmul(rows.t(), as_rows(input), None) if needs[1] else None,
        column_sums(rows).to(grad.dtype) if needs[2] else None,
    )
