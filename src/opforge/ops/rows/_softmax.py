"""Softmax and log-softmax."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import costs, routing
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads
from ...dispatch.operators import Operator
from ...dispatch.planning import Declined
from ...dispatch.takeovers import by_out_form
from ...runtime import internals
from ...runtime.errors import KernelError

_BACKWARD = "Tensor grad_output, Tensor output, int dim, ScalarType input_dtype"


@declare("opforge::_softmax(Tensor self, int dim) -> Tensor")
def softmax(backend: Backend, input: Tensor, dim: int) -> Tensor:
    check.floats(input=input)
    return backend.softmax_forward(input, check.axis(dim, input))


@declare("opforge::_log_softmax(Tensor self, int dim) -> Tensor")
def log_softmax(backend: Backend, input: Tensor, dim: int) -> Tensor:
    check.floats(input=input)
    return backend.log_softmax_forward(input, check.axis(dim, input))


def _checked(
    grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> tuple[Tensor, Tensor, int, torch.dtype]:
    """Returns the same arguments, with the axis counted from the front and the result's dtype."""
    check.alike(grad_output=grad, output=output)
    check.shape(grad.shape, output=output)
    narrows = grad.dtype is torch.float32 and input_dtype in check.HALVES
    return grad, output, check.axis(dim, output), input_dtype if narrows else grad.dtype


@declare(f"opforge::_softmax_backward_data({_BACKWARD}) -> Tensor")
def softmax_backward(backend: Backend, *args: Any) -> Tensor:
    return backend.softmax_backward(*_checked(*args))


@declare(f"opforge::_log_softmax_backward_data({_BACKWARD}) -> Tensor", is_public=True)
def log_softmax_backward(backend: Backend, *args: Any) -> Tensor:
    return backend.log_softmax_backward(*_checked(*args))


@declare("internal::log_softmax_backward_into", label="_log_softmax_backward_data")
def _log_softmax_backward_into(
    backend: Backend, out: Tensor, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype
) -> tuple[()]:
    backend.log_softmax_backward(grad, output, dim, dtype, out)
    return ()


@declare(
    f"opforge::_log_softmax_backward_data.out({_BACKWARD}, *, Tensor(a!) out) -> Tensor(a!)",
    is_composite=True,
)
def log_softmax_backward_out(
    grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, out: Tensor
) -> Tensor:
    _, _, dim, dtype = _checked(grad, output, dim, input_dtype)
    check.same_device("out", out, "grad_output", grad)
    check.has_memory("out", out)
    if out.dtype != dtype:
        raise check.ArgumentError(f"out must have dtype {dtype}, but got {out.dtype}")
    if internals.needs_grad(grad, output, out):
        raise check.ArgumentError("out= does not support autograd, but an argument requires grad")
    fits = out.shape == grad.shape
    is_direct = fits and routing.may_bypass_dispatcher(grad, output, out)
    if is_direct and check.takes_raw_writes(out, grad, output):
        torch.autograd.graph.increment_version(out)
        with suppress(KernelError):  # the operator below deals with that
            _log_softmax_backward_into(out, grad, output, dim, dtype)
            return out
    result = log_softmax_backward(grad, output, dim, input_dtype)
    return (out if fits else out.resize_(result.shape)).copy_(result)


def _declare_pair(forward: Operator, backward: Operator, has_few: Callable[..., bool]) -> None:
    """Makes `backward` the derivative of `forward`, and takes over their namesakes in aten."""

    @forward.derivative()
    def _(grad_output: Tensor, output: Tensor, dim: int) -> Grads:
        return {"self": backward(grad_output, output, dim, grad_output.dtype)}

    @declare(
        f"aten::{forward.short_name}",
        is_small=costs.by_size("softmax"),
        fallback=by_out_form(forward.short_name),
    )
    def _stock(backend: Backend, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
        if half_to_float:
            raise Declined("half_to_float is for CUDA")
        return forward.body(backend, x, dim)

    @declare(
        f"aten::{backward.short_name}",
        is_small=lambda grad, output, *_: has_few(grad) and grad.shape == output.shape,
        fallback=by_out_form(backward.short_name),
        has_unchecked_stock=True,
    )
    def _stock_backward(
        backend: Backend, grad: Tensor, output: Tensor, dim: int, dtype: Any
    ) -> Tensor:
        check.shape(grad.shape, output=output)
        if not grad.dtype == output.dtype == dtype:
            raise Declined("the dtypes differ")
        return backward.body(backend, grad, output, dim, dtype)


# PyTorch keeps up with the first in all that stays in cache, and larger results go through Python.
_declare_pair(softmax, softmax_backward, costs.by_size("softmax_backward", costs.IN_PYTHON))
_declare_pair(log_softmax, log_softmax_backward, costs.by_size("softmax"))
