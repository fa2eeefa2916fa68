"""RMS norm, and the norms of a sum. Each acts on the trailing axes that `gamma` spans."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...backends.reference.precision import widened
from ...dispatch import checks as check
from ...dispatch import costs, routing
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads
from ...dispatch.planning import Declined, Unplanned
from ...runtime import internals
from ._layer_norm import check_statistics

_FLOAT32_EPSILON = torch.finfo(torch.float32).eps  # stock's default, for 16-bit inputs too


def _check_span(name: str, input: Tensor, gamma: Tensor) -> None:
    if not gamma.dim() or gamma.shape != input.shape[-gamma.dim() :]:
        raise check.ArgumentError(
            f"gamma must have the shape of the last axes of {name}, {tuple(input.shape)}, "
            f"but got {tuple(gamma.shape)}"
        )


def _check_gamma(name: str, input: Tensor, gamma: Tensor) -> None:
    check.floats(**{name: input}, gamma=gamma)
    check.dtype_of(name, input, or_float32=True, gamma=gamma)
    _check_span(name, input, gamma)


@declare(
    "opforge::npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)"
)
def rms_norm(backend: Backend, self: Tensor, gamma: Tensor, epsilon: float) -> Any:
    _check_gamma("self", self, gamma)
    return backend.layer_norm_forward(self, gamma.dim(), gamma, None, epsilon, None, False)


def _plus_one(self: Tensor, gamma: Tensor) -> Tensor:
    """Returns gamma + 1 in float32 at least, since 16 bits would lose a small gamma."""
    check.floats_in_memory(self=self, gamma=gamma)
    check.dtype_of("self", self, or_float32=True, gamma=gamma)
    return widened(gamma) + 1


_gemma = declare("internal::npu_gemma_rms_norm")(rms_norm.body)


@declare(
    "opforge::npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06)"
    " -> (Tensor, Tensor)"
)
def gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float) -> Any:
    return _gemma(self, _plus_one(self, gamma), epsilon)


@declare(
    "opforge::npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)"
    " -> (Tensor, Tensor, Tensor)"
)
def add_rms_norm(backend: Backend, x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> Any:
    check.alike(x1=x1, x2=x2)
    check.shape(x1.shape, x2=x2)
    _check_gamma("x1", x1, gamma)
    return backend.layer_norm_forward(x1, gamma.dim(), gamma, None, epsilon, x2, False)


@declare(
    "opforge::npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta,"
    " float epsilon=1e-05, bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)"
)
def add_layer_norm(
    backend: Backend, x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, _: bool
) -> Any:
    """Returns the sum too, even if it is not asked for, since the backward pass reads it."""
    check.floats(x1=x1, x2=x2, gamma=gamma, beta=beta)
    check.shape(x1.shape, x2=x2)
    _check_span("x1", x1, gamma)
    check.shape(gamma.shape, beta=beta)
    return backend.layer_norm_forward(x1, gamma.dim(), gamma, beta, epsilon, x2, True)


@declare(
    "opforge::_norm_backward(Tensor dy, Tensor self, Tensor? mean, Tensor rstd, Tensor gamma,"
    " Tensor? dx, ScalarType? self_dtype, ScalarType? gamma_dtype, ScalarType? beta_dtype)"
    " -> (Tensor, Tensor, Tensor)",
    label=lambda *args: f"npu_{'rms' if args[2] is None else 'add_layer'}_norm_backward",
)
def _backward(
    backend: Backend,
    dy: Tensor,
    self: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    gamma: Tensor,
    dx: Tensor | None,
    *dtypes: torch.dtype | None,
) -> Sequence[Any]:
    """Returns the gradients that have a dtype. `dx` is what reaches a sum past its norm."""
    grads = check.present(dx=dx) | {"dy": dy}
    statistics = check.present(mean=mean) | {"rstd": rstd}
    check.floats(self=self, gamma=gamma, **grads, **statistics)
    check.dtype_of("self", self, or_float32=False, **grads)
    _check_span("self", self, gamma)
    check.shape(self.shape, **grads)
    check_statistics(self, gamma.dim(), **statistics)
    return backend.layer_norm_backward(dy, self, gamma.dim(), mean, rstd, gamma, dtypes, dx)


@declare(
    "opforge::npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd)"
    " -> (Tensor, Tensor)"
)
def rms_norm_backward(
    backend: Backend, dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor
) -> Any:
    _check_gamma("self", self, gamma)
    wide = torch.promote_types(self.dtype, torch.float32)
    return _backward.body(backend, dy, self, None, rstd, gamma, None, self.dtype, wide, None)[:2]


def _grads(
    dy: Any, x: Tensor, mean: Any, rstd: Tensor, gamma: Tensor, dx: Any, beta: Any, needs: set[str]
) -> Grads:
    """Serves all three norms. `x` is what was normalised, and `beta` that parameter's dtype."""
    dgamma = dbeta = None
    if dy is not None:
        dx, dgamma, dbeta = _backward(
            *(dy, x, mean, rstd, gamma, dx),
            x.dtype if needs & {"self", "x1", "x2"} else None,
            gamma.dtype if "gamma" in needs else None,
            beta if "beta" in needs else None,
        )
    return {"self": dx, "x1": dx, "x2": dx, "gamma": dgamma, "beta": dbeta}


@rms_norm.derivative("y", "rstd")
def _rms_grads(grad_y: Tensor, self: Tensor, rstd: Tensor, gamma: Tensor, needs: Any) -> Grads:
    return _grads(grad_y, self, None, rstd, gamma, None, None, needs)


@add_rms_norm.derivative("y", "rstd", "x")
def _add_rms_grads(grad_y: Any, grad_x: Any, x: Any, rstd: Any, gamma: Any, needs: Any) -> Grads:
    return _grads(grad_y, x, None, rstd, gamma, grad_x, None, needs)


@add_layer_norm.derivative("y", "mean", "rstd", "x")
def _add_layer_grads(
    grad_y: Any, grad_x: Any, x: Any, mean: Any, rstd: Any, gamma: Any, beta_dtype: Any, needs: Any
) -> Grads:
    return _grads(grad_y, x, mean, rstd, gamma, grad_x, beta_dtype, needs)


gemma_rms_norm.register_autograd(
    lambda x, gamma, eps: rms_norm.with_grad(x, _plus_one(x, gamma), eps)
)


def _check_stock(x: Tensor, shape: Sequence[int], weight: Tensor | None) -> None:
    if not x.is_contiguous() and x.dim() > 3 and x.stride(1) <= x.stride(-1):
        raise Declined("the result would have its channels last")
    if (x.shape[-len(shape) :] if weight is None else weight.shape) != tuple(shape):
        raise Declined(routing.UNUSUAL)


_has_few_for_python = costs.by_size("rms_norm", costs.WITH_AUTOGRAD)
_has_few = costs.by_size("rms_norm")


def _is_small(x: Tensor, _: Any, weight: Tensor | None = None, *__: Any) -> bool:
    is_planned = weight is not None and not internals.is_more_than_arithmetic(x, weight)
    return _has_few(x) if is_planned else _has_few_for_python(x)


def _stock_in_python(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: Any) -> Any:
    """Takes a call of `aten::rms_norm` that has no weight, or that autograd records."""
    if not x.is_cpu or routing.is_observed():  # which then gets stock's pieces
        return ""
    if reason := routing.leave_to_torch(x, weight, cpu_only=True):
        return reason
    _check_stock(x, shape, weight)
    gamma = x.new_ones(shape) if weight is None else weight
    eps = _FLOAT32_EPSILON if eps is None else eps
    if not internals.needs_grad(x, gamma):
        return rms_norm.run(x, gamma, eps)[0]
    if not (x.is_contiguous() and x.requires_grad and x.dtype is torch.float32):
        # Here stock's backward pass does not read the input, so the caller is free to change it.
        x = x.clone(memory_format=torch.contiguous_format)
    if not x.requires_grad:  # stock then does not keep the weight either
        gamma = gamma.clone()
    return rms_norm.with_grad(x, gamma, eps)[0]


@declare(
    "aten::rms_norm",
    label="npu_rms_norm",
    is_composite=True,
    cpu_only=True,
    is_small=_is_small,
    unplanned=_stock_in_python,
)
def _stock(
    backend: Backend, x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: Any
) -> Any:
    if weight is None:
        raise Unplanned
    _check_stock(x, shape, weight)
    return rms_norm.body(backend, x, weight, _FLOAT32_EPSILON if eps is None else eps)[0]


@declare("graph::rms_norm")
def _in_graph(backend: Backend, x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return backend.layer_norm_forward(x, 1, gain, None, eps, None, False)[0]
