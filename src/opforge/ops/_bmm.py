"""A broadcasting matrix product."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import checks as check
from ..dispatch.operators import composite, primitive
from ..runtime import internals
from . import _native as native
from ._linear import is_for_torch, linear, route_product

_NAME = "npu_bmmV2"


@primitive("_bmm(Tensor left, Tensor right) -> Tensor")
def _bmm(left: Tensor, right: Tensor) -> Tensor:
    check.rank(3, left=left, right=right)
    if is_for_torch(_NAME, route_product, left, right, None):
        return native.product(left, right)
    if (product := route_product.repeat(_NAME, left, right, None)) is not None:
        return product
    backend, _ = route_product(_NAME, left, right, None)
    return backend.matmul(left, right, None)


class _Bmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        needs_left, needs_right = ctx.needs_input_grad
        ctx.save_for_backward(left if needs_right else None, right if needs_left else None)
        return _bmm(left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        left, right = ctx.saved_tensors
        return (
            None if right is None else _bmm(grad, right.mT),
            None if left is None else _bmm(left.mT, grad),
        )


_bmm.with_grad = _Bmm.apply


def _batch_of(left: Tensor, right: Tensor) -> torch.Size | None:
    """The leading axes of the product, or None if there is no product."""
    try:  # `broadcast_shapes` would take a second to import SymPy
        batch = torch.broadcast_tensors(left[..., :0, :0], right[..., :0, :0])[0].shape[:-2]
    except RuntimeError:
        return None
    return batch if left.shape[-1] == right.shape[-2] else None


@composite("npu_bmmV2(Tensor self, Tensor mat2, int[] output_sizes) -> Tensor")
def bmm_v2(self: Tensor, mat2: Tensor, output_sizes: Sequence[int]) -> Tensor:
    check.alike(self=self, mat2=mat2)
    # As in `matmul`, a vector is a row on the left and a column on the right.
    left = self[None] if self.dim() == 1 else self
    right = mat2[:, None] if mat2.dim() == 1 else mat2
    if not (self.dim() and mat2.dim()) or (batch := _batch_of(left, right)) is None:
        raise check.ArgumentError(
            f"self of shape {tuple(self.shape)} cannot be multiplied by "
            f"mat2 of shape {tuple(mat2.shape)}"
        )
    shape = *batch, *self.shape[-2:-1], *(mat2.shape[-1:] if mat2.dim() > 1 else ())
    if output_sizes:
        check.view("output_sizes", output_sizes, math.prod(shape))
    if math.prod(right.shape[:-2]) == 1:  # one product, which also sums mat2's gradient unrounded
        product = linear(left, right.reshape(right.shape[-2:]).t())
    else:
        operands = (each.expand(*batch, -1, -1).flatten(0, -3) for each in (left, right))
        product = _bmm(*operands)
    return internals.unshared_view(product, output_sizes or shape)
