"""Softmax and log-softmax."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..dispatch import checks as check
from ..dispatch import routing
from ..dispatch.operators import Operator, composite, primitive
from ..dispatch.router import Router
from ..runtime import internals
from ..runtime.errors import KernelError


@Router
def _route_forward(input: Tensor, dim: int) -> tuple[Sequence[Tensor], int]:
    check.floats(input=input)
    return [input], check.axis(dim, input)


@primitive("_softmax(Tensor self, int dim) -> Tensor")
def softmax(self: Tensor, dim: int) -> Tensor:
    backend, dim = _route_forward("_softmax", self, dim)
    return backend.softmax_forward(self, dim)


@primitive("_log_softmax(Tensor self, int dim) -> Tensor")
def log_softmax(self: Tensor, dim: int) -> Tensor:
    backend, dim = _route_forward("_log_softmax", self, dim)
    return backend.log_softmax_forward(self, dim)


def _check_backward(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> tuple[Sequence[Tensor], tuple[int, torch.dtype]]:
    """Finds the axis, and the dtype of the result."""
    check.alike(grad_output=grad_output, output=output)
    check.shape(grad_output.shape, output=output)
    narrows = grad_output.dtype is torch.float32 and input_dtype in check.HALVES
    dtype = input_dtype if narrows else grad_output.dtype
    return [grad_output, output], (check.axis(dim, output), dtype)


_route_backward = Router(_check_backward)
_BACKWARD = "Tensor grad_output, Tensor output, int dim, ScalarType input_dtype"


@primitive(f"_softmax_backward_data({_BACKWARD}) -> Tensor")
def softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    backend, found = _route_backward("_softmax_backward_data", grad, output, dim, input_dtype)
    return backend.softmax_backward(grad, output, *found)


@primitive(f"_log_softmax_backward_data({_BACKWARD}) -> Tensor")
def log_softmax_backward(
    grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor:
    backend, found = _route_backward("_log_softmax_backward_data", grad, output, dim, input_dtype)
    return backend.log_softmax_backward(grad, output, *found)


@composite(f"_log_softmax_backward_data.out({_BACKWARD}, *, Tensor(a!) out) -> Tensor(a!)")
def log_softmax_backward_out(
    grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, *, out: Tensor
) -> Tensor:
    _, (dim, dtype) = _check_backward(grad, output, dim, input_dtype)
    check.same_device("out", out, "grad_output", grad)
    check.has_memory("out", out)
    if out.dtype != dtype:
        raise check.ArgumentError(f"out must have dtype {dtype}, but got {out.dtype}")
    if internals.needs_grad(grad, output, out):
        raise check.ArgumentError("out= does not support autograd, but an argument requires grad")
    fits = out.shape == grad.shape
    if (
        fits
        and routing.may_bypass_dispatcher(grad, output, out)
        and check.takes_raw_writes(out, grad, output)
    ):
        torch.autograd.graph.increment_version(out)
        with suppress(KernelError):  # the operator below deals with that
            backend = routing.chosen("_log_softmax_backward_data")
            return backend.log_softmax_backward(grad, output, dim, dtype, out)
    result = log_softmax_backward(grad, output, dim, input_dtype)
    return (out if fits else out.resize_(result.shape)).copy_(result)


class _FromOutput(torch.autograd.Function):
    """Both derivatives need the output alone."""

    @staticmethod
    def forward(ctx: Any, op: Operator, backward: Operator, logits: Tensor, dim: int) -> Tensor:
        output = op(logits, dim)
        ctx.save_for_backward(output)
        ctx.backward_op, ctx.dim = backward, dim
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, ctx.backward_op(grad, *ctx.saved_tensors, ctx.dim, grad.dtype), None


softmax.with_grad = partial(_FromOutput.apply, softmax, softmax_backward)
log_softmax.with_grad = partial(_FromOutput.apply, log_softmax, log_softmax_backward)
