"""Softmax and log-softmax."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import internals, routing
from . import _checks as check
from ._registry import Operator, composite, primitive


@primitive("_softmax(Tensor self, int dim) -> Tensor")
def softmax(self: Tensor, dim: int) -> Tensor:
    check.floats(input=self)
    dim = check.axis(dim, self)
    return routing.choose("_softmax", self).softmax_forward(self, dim)


@primitive("_log_softmax(Tensor self, int dim) -> Tensor")
def log_softmax(self: Tensor, dim: int) -> Tensor:
    check.floats(input=self)
    dim = check.axis(dim, self)
    return routing.choose("_log_softmax", self).log_softmax_forward(self, dim)


def _check_backward(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> tuple[int, torch.dtype]:
    """Returns the axis, and the dtype of the result."""
    check.alike(grad_output=grad_output, output=output)
    check.shape(grad_output.shape, output=output)
    narrows = grad_output.dtype is torch.float32 and input_dtype in check.HALVES
    return check.axis(dim, output), input_dtype if narrows else grad_output.dtype


_BACKWARD = "Tensor grad_output, Tensor output, int dim, ScalarType input_dtype"


@primitive(f"_softmax_backward_data({_BACKWARD}) -> Tensor")
def softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    dim, dtype = _check_backward(grad, output, dim, input_dtype)
    backend = routing.choose("_softmax_backward_data", grad, output)
    return backend.softmax_backward(grad, output, dim, dtype)


@primitive(f"_log_softmax_backward_data({_BACKWARD}) -> Tensor")
def log_softmax_backward(
    grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Tensor:
    dim, dtype = _check_backward(grad, output, dim, input_dtype)
    backend = routing.choose("_log_softmax_backward_data", grad, output)
    return backend.log_softmax_backward(grad, output, dim, dtype)


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    """By address, since two storages may wrap one buffer."""
    a, b = first.untyped_storage(), second.untyped_storage()
    return a.data_ptr() < b.data_ptr() + b.nbytes() and b.data_ptr() < a.data_ptr() + a.nbytes()


@composite(f"_log_softmax_backward_data.out({_BACKWARD}, *, Tensor(a!) out) -> Tensor(a!)")
def log_softmax_backward_out(
    grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, *, out: Tensor
) -> Tensor:
    dim, dtype = _check_backward(grad, output, dim, input_dtype)
    check.same_device("out", out, "grad_output", grad)
    if out.dtype != dtype:
        raise check.ArgumentError(f"out must have dtype {dtype}, but got {out.dtype}")
    if internals.needs_grad(grad, output, out):
        raise check.ArgumentError("out= does not support autograd, but an argument requires grad")
    fits = out.shape == grad.shape
    if (
        routing.may_bypass_dispatcher(grad, output, out)
        and fits
        and out.is_contiguous()
        and not (_shares_memory(out, grad) or _shares_memory(out, output))
    ):
        backend = routing.chosen_cpu("_log_softmax_backward_data")
        torch.autograd.graph.increment_version(out)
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
