"""Linear layers, and the broadcasting matrix product."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import costs, routing
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads
from ...dispatch.planning import decline_if
from ...runtime import internals
from ._products import check_product


def _check(**tensors: Tensor) -> None:
    check.alike(**tensors)
    for name, tensor in tensors.items():
        if name != "bias" and tensor.dim() < 2:
            raise check.ArgumentError(f"{name} must be at least two-dimensional")
    input, weight = tensors["input"], tensors["weight"]
    check.rank(2, weight=weight)
    if input.shape[-1] != weight.shape[1]:
        raise check.ArgumentError(
            f"input and weight must have the same last size, "
            f"but got shapes {tuple(input.shape)} and {tuple(weight.shape)}"
        )


def _torchs_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiplies on PyTorch, for the machines and dtypes where its kernels are the faster.

    `addmm` adds the bias before it rounds, which `linear` does not for every layout.
    """
    with internals.without_autocast(), routing.past_take_overs():
        if left.dim() == 3:
            return torch.bmm(left, right)
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


def _torchs_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = _torchs_product(input.flatten(0, -2), weight.t(), bias)
    return internals.unshared_view(rows, (*input.shape[:-1], len(weight)))


def _torchs_linear_backward(grad: Tensor, input: Tensor, weight: Tensor, *needs: bool) -> Any:
    needs_input, needs_weight, needs_bias = needs
    rows = grad.flatten(0, -2)
    return (
        _torchs_linear(grad, weight.t(), None) if needs_input else None,
        _torchs_product(rows.t(), input.flatten(0, -2)) if needs_weight else None,
        rows.sum(0, dtype=torch.float32).to(grad.dtype) if needs_bias else None,
    )


@declare(
    "opforge::npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
    autocasts=True,
    otherwise=_torchs_linear,
)
def linear(backend: Backend, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    given = check.present(bias=bias)
    _check(input=input, weight=weight, **given)
    check.shape(weight.shape[:1], **given)
    decline_if(costs.own_product_loses, input, weight)
    return backend.linear_forward(input, weight, bias)


@declare(
    "opforge::_linear_backward(Tensor grad, Tensor input, Tensor weight, bool needs_input,"
    " bool needs_weight, bool needs_bias) -> (Tensor, Tensor, Tensor)",
    label="npu_linear_backward",
    otherwise=_torchs_linear_backward,
)
def _backward(backend: Backend, grad: Tensor, input: Tensor, weight: Tensor, *needs: bool) -> Any:
    _check(input=input, weight=weight, grad=grad)
    check.shape((*input.shape[:-1], weight.shape[0]), grad=grad)
    decline_if(costs.own_product_loses, grad, input, weight)
    return backend.linear_backward(grad, input, weight, needs)


@linear.derivative(saves_for={"input": ["weight"], "weight": ["input"]})
def _linear_grads(
    grad_output: Tensor, input: Any, weight: Any, input_shape: Any, weight_shape: Any, needs: Any
) -> Grads:
    if input is None:  # a stand-in that holds no memory
        input = grad_output.new_zeros(()).expand(input_shape)
    if weight is None:
        weight = grad_output.new_zeros(()).expand(weight_shape)
    names = "input", "weight", "bias"
    grads = _backward(grad_output, input, weight, *[name in needs for name in names])
    return dict(zip(names, grads, strict=True))


@declare(
    "opforge::npu_linear_backward(Tensor grad, Tensor input, Tensor weight) -> (Tensor, Tensor)",
    is_composite=True,
)
def npu_linear_backward(grad: Tensor, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _backward(grad, input, weight, True, True, False)[:2]


@declare(
    "opforge::_bmm(Tensor left, Tensor right) -> Tensor",
    label="npu_bmmV2",
    otherwise=_torchs_product,
)
def _bmm(backend: Backend, left: Tensor, right: Tensor) -> Tensor:
    check_product(3, left, right, None)
    decline_if(costs.own_product_loses, left, right)
    return backend.matmul(left, right, None)


@_bmm.derivative(saves_for={"left": ["right"], "right": ["left"]})
def _bmm_grads(grad_output: Tensor, left: Tensor | None, right: Tensor | None) -> Grads:
    return {
        "left": None if right is None else _bmm(grad_output, right.mT),
        "right": None if left is None else _bmm(left.mT, grad_output),
    }


def batch_of(left: Tensor, right: Tensor) -> torch.Size | None:
    """Returns the leading axes of the product, or None if the shapes allow no product."""
    try:  # `broadcast_shapes` would take a second to import SymPy
        batch = torch.broadcast_tensors(left[..., :0, :0], right[..., :0, :0])[0].shape[:-2]
    except RuntimeError:
        return None
    return batch if left.shape[-1] == right.shape[-2] else None


@declare(
    "opforge::npu_bmmV2(Tensor self, Tensor mat2, int[] output_sizes) -> Tensor", is_composite=True
)
def bmm_v2(self: Tensor, mat2: Tensor, output_sizes: Sequence[int]) -> Tensor:
    check.alike(self=self, mat2=mat2)
    # As in `matmul`, a vector is a row on the left and a column on the right.
    left = self[None] if self.dim() == 1 else self
    right = mat2[:, None] if mat2.dim() == 1 else mat2
    if not (self.dim() and mat2.dim()) or (batch := batch_of(left, right)) is None:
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
        operands = (operand.expand(*batch, -1, -1).flatten(0, -3) for operand in (left, right))
        product = _bmm(*operands)
    return internals.unshared_view(product, output_sizes or shape)
