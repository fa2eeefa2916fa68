"""Plain dropout."""

from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import costs, routing
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads
from ...runtime import internals
from ...spec import philox
from .._layouts import in_memory_order


# The seed is an argument, so that a compiled graph neither freezes it nor merges two calls.
@declare(
    "opforge::_dropout(Tensor input, Tensor seed, float p) -> (Tensor, Tensor)",
    label="native_dropout",
)
def seeded_dropout(
    backend: Backend, input: Tensor, seed: Tensor, p: float
) -> tuple[Tensor, Tensor]:
    check.floats(input=input)
    check.seed(seed, input)
    check.probability("p", p)
    bits = backend.draw_mask(seed, input.numel(), p)
    return backend.dropout_forward(input, bits, philox.boost(p))


@declare(
    "opforge::_dropout_backward(Tensor grad_output, Tensor mask, float scale) -> Tensor",
    label="native_dropout_backward",
)
def dropout_backward(backend: Backend, grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    check.floats(grad_output=grad_output)
    check.buffer("mask", mask, torch.bool, 0, grad_output)
    check.shape(grad_output.shape, mask=mask)
    return backend.dropout_backward(grad_output, mask, scale)


@seeded_dropout.derivative("output", "mask")
def _grads(grad_output: Tensor, mask: Tensor, p: float) -> Grads:
    return {"input": dropout_backward(grad_output, mask, philox.boost(p))}


# Autograd, which is above stock's operator, applies the mask to a tangent.
@declare("internal::native_dropout", allows_dual=True)
def _in_stocks_layout(backend: Backend, x: Tensor, seed: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Returns the output and the mask of `aten::native_dropout`, with stock's strides."""
    bits = backend.draw_mask(seed, x.numel(), p)
    boost = philox.boost(p)
    output, mask = in_memory_order(lambda x: backend.dropout_forward(x, bits, boost), x)
    if mask.is_contiguous():
        return output, mask
    # The bits were used in the order of memory, but must follow the logical index, since a
    # checkpoint that offloads its inputs changes their strides. Bytes are the cheapest to reorder.
    in_order = mask.as_strided((x.numel(),), (1,)).view(x.shape)
    mask = backend.converted(in_order, torch.bool, mask.stride())
    (output,) = in_memory_order(lambda mask, x: [backend.dropout_backward(x, mask, boost)], mask, x)
    return output, mask


_has_few = costs.by_size("dropout", costs.WITH_AUTOGRAD)


@declare("aten::native_dropout", is_small=_has_few, draws=lambda x, p, train: train is not False)
def _native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not 0 <= p <= 1:
        return "nothing is dropped"
    reason = routing.leave_to_torch(x, allows_dual=True)
    return reason or _in_stocks_layout(x, philox.new_seed(x.device), p)


@declare("aten::native_dropout_backward", is_small=costs.by_size("dropout_backward"))
def _native_dropout_backward(backend: Backend, grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    check.shape(grad.shape, mask=mask)
    run = dropout_backward.body
    return in_memory_order(lambda mask, grad: [run(backend, grad, mask, scale)], mask, grad)[0]


def _drops(x: Tensor, p: float, train: bool) -> bool:
    return train and 0 < p < 1 and x.is_cpu  # other devices have a fused operator of their own


@declare(
    "aten::dropout",
    is_composite=True,
    keys=("AutogradCPU", "BackendSelect", internals.FUNCTORCH_KEY),
    is_small=lambda x, p, train: not (train and p) or _has_few(x),
    draws=_drops,
    is_explained=_drops,
)
def _stock_dropout(x: Tensor, p: float, train: bool) -> Any:
    """Calls `native_dropout`, where stock on a CPU would make a Bernoulli draw and two products."""
    if not _drops(x, p, train):
        return ""
    # Neither a dispatch mode nor forward-mode AD is a reason, since they would change the mask.
    if reason := routing.leave_to_torch(x, allows_dual=True):
        return reason
    if internals.has_dual_level():  # the leaf's backward pass would refuse a tangent
        return x * torch.native_dropout(x.detach(), p, True)[1] * philox.boost(p)
    return torch.native_dropout(x, p, True)[0]
