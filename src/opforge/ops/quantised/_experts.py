"""The product with a stack of quantised matrices, of which each row of the input chooses one."""

from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads
from ...spec.quantised import QuantisedForm, format_name
from ._quantised import checked_form, values


def _checked_stack(
    input: Tensor, packed: Tensor, indices: Tensor, count: int, *numbers: int
) -> QuantisedForm:
    rows, depth, bits = numbers
    form = checked_form(packed, rows, depth, bits, input)
    if count < 1:
        raise check.ArgumentError(f"count must be positive, but got {count}")
    check.buffer("packed", packed, torch.uint8, count * form.nbytes, input)
    check.buffer("indices", indices, torch.int64, 0, input)
    check.rank(2, indices=indices)
    return form


def _checked_product(
    input: Tensor, packed: Tensor, bias: Tensor | None, indices: Tensor, count: int, *numbers: int
) -> QuantisedForm:
    given = check.present(bias=bias)
    check.alike(input=input, **given)
    form = _checked_stack(input, packed, indices, count, *numbers)
    check.rank(3, input=input)
    tokens, copies = indices.shape
    check.shape((tokens, 1 if input.shape[1] == 1 else copies, form.depth), input=input)
    check.shape((count, form.rows), **given)
    return form


@declare(
    "opforge::_quantised_experts(Tensor input, Tensor packed, Tensor? bias, Tensor indices,"
    " int count, int rows, int depth, int bits) -> Tensor",
    label=lambda *args: f"experts_{format_name(args[-1])}",
    cpu_only=True,
)
def product(
    backend: Backend,
    input: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    indices: Tensor,
    count: int,
    *numbers: int,
) -> Tensor:
    """Returns input[t, c] @ weight[e].T + bias[e], where e is indices[t, c].

    If the input's second axis has one element, that serves every c. `spec.stacks` says what an
    index that is out of range gives.
    """
    form = _checked_product(input, packed, bias, indices, count, *numbers)
    return backend.quantised_experts(input, packed, form, count, indices, bias)


@product.register_fake
def _product_like(
    input: Tensor, packed: Tensor, bias: Tensor | None, indices: Tensor, *sizes: int
) -> Tensor:
    form = _checked_product(input, packed, bias, indices, *sizes)
    return input.new_empty(*indices.shape, form.rows)


@product.derivative()
def _product_grads(
    grad_output: Tensor,
    input_shape: torch.Size,
    packed: Tensor,
    indices: Tensor,
    count: int,
    rows: int,
    depth: int,
    bits: int,
    needs: Any,
) -> Grads:
    """Passes the gradient through the rounding of the input unchanged."""
    grads = {}
    if "input" in needs:
        spread = _product_backward(grad_output, packed, indices, count, rows, depth, bits)
        grads["input"] = spread.sum_to_size(input_shape)
    if "bias" in needs:
        is_chosen = indices.flatten() == torch.arange(count, device=indices.device)[:, None]
        grads["bias"] = is_chosen.to(grad_output.dtype) @ grad_output.flatten(0, 1)
    return grads


def _checked_backward(grad: Tensor, packed: Tensor, indices: Tensor, *sizes: int) -> QuantisedForm:
    check.floats(grad=grad)
    form = _checked_stack(grad, packed, indices, *sizes)
    check.shape((*indices.shape, form.rows), grad=grad)
    return form


@declare(
    "opforge::_quantised_experts_backward(Tensor grad, Tensor packed, Tensor indices, int count,"
    " int rows, int depth, int bits) -> Tensor"
)
def _product_backward(
    grad: Tensor, packed: Tensor, indices: Tensor, count: int, *numbers: int
) -> Tensor:
    """Returns grad[t, c] @ weight[indices[t, c]]. It decodes one chosen expert at a time."""
    form = _checked_backward(grad, packed, indices, count, *numbers)
    out = grad.new_zeros(*indices.shape, form.depth)
    for expert in set(indices.flatten().tolist()).intersection(range(count)):
        chosen = (indices == expert).nonzero().unbind(1)
        weight = values(packed[expert * form.nbytes :], None, *numbers, grad.dtype)
        out[chosen] = (grad[chosen] @ weight).to(grad.dtype)  # whatever autocast makes of it
    return out


@_product_backward.register_fake
def _backward_like(grad: Tensor, packed: Tensor, indices: Tensor, *sizes: int) -> Tensor:
    return grad.new_empty(*indices.shape, _checked_backward(grad, packed, indices, *sizes).depth)
