"""RMS norm, and the norms of a sum. Each acts on the trailing axes that `gamma` spans."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.reference.precision import widened
from ..dispatch import checks as check
from ..dispatch import routing
from ..dispatch.operators import Operator, primitive
from ..dispatch.router import Launch, Router
from ._layer_norm import check_statistics

_RMS_EPSILON, _LAYER_EPSILON = 1e-6, 1e-5


def _check_span(name: str, input: Tensor, gamma: Tensor) -> None:
    if not gamma.dim() or gamma.shape != input.shape[-gamma.dim() :]:
        raise check.ArgumentError(
            f"gamma must have the shape of the last axes of {name}, {tuple(input.shape)}, "
            f"but got {tuple(gamma.shape)}"
        )


def _check_rms(self: Tensor, gamma: Tensor, _: float) -> tuple[Sequence[Tensor], None]:
    check.floats(self=self, gamma=gamma)
    check.dtype_of("self", self, or_float32=True, gamma=gamma)
    _check_span("self", self, gamma)
    return [self, gamma], None


def _check_add_rms(x1: Tensor, x2: Tensor, gamma: Tensor, _: float) -> tuple[Any, None]:
    check.floats(x1=x1, x2=x2, gamma=gamma)
    check.dtype_of("x1", x1, x2=x2)
    check.dtype_of("x1", x1, or_float32=True, gamma=gamma)
    check.shape(x1.shape, x2=x2)
    _check_span("x1", x1, gamma)
    return [x1, x2, gamma], None


def _check_add_layer(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, _: float
) -> tuple[Sequence[Tensor], None]:
    check.floats(x1=x1, x2=x2, gamma=gamma, beta=beta)
    check.shape(x1.shape, x2=x2)
    _check_span("x1", x1, gamma)
    check.shape(gamma.shape, beta=beta)
    return [x1, x2, gamma, beta], None


def _arranged(*args: Any) -> tuple[Any, ...]:
    """Takes what the checks above take, and gives the arguments of `layer_norm_forward`."""
    match args:
        case input, gamma, eps:
            return input, gamma.dim(), gamma, None, eps, None, False
        case x1, x2, gamma, eps:
            return x1, gamma.dim(), gamma, None, eps, x2, False
    x1, x2, gamma, beta, eps = args
    return x1, gamma.dim(), gamma, beta, eps, x2, True


def _prepare_forward(_: None, *args: Any) -> Launch:
    run = routing.cpu().prepare_layer_norm_forward(*_arranged(*args))
    return lambda *args: run(*args[:-1])


_route_rms, _route_add_rms, _route_add_layer = (
    Router(each, _prepare_forward) for each in (_check_rms, _check_add_rms, _check_add_layer)
)


def _forward(name: str, route: Router[None], *args: Any) -> tuple[Tensor, ...]:
    return route.repeat(name, *args) or route(name, *args)[0].layer_norm_forward(*_arranged(*args))


@primitive("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def rms_norm(self: Tensor, gamma: Tensor, epsilon: float = _RMS_EPSILON) -> Any:
    return _forward("npu_rms_norm", _route_rms, self, gamma, epsilon)


def _plus_one(gamma: Tensor) -> Tensor:
    """In 16 bits, the sum would lose a small gamma."""
    return widened(gamma) + 1


def _prepare_gemma(_: None, self: Tensor, gamma: Tensor, epsilon: float) -> Launch:
    run = _prepare_forward(None, self, _plus_one(gamma), epsilon)
    return lambda self, gamma, epsilon: run(self, _plus_one(gamma), epsilon)


_route_gemma = Router(_check_rms, _prepare_gemma)


@primitive("npu_gemma_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def gemma_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = _RMS_EPSILON) -> Any:
    if results := _route_gemma.repeat("npu_gemma_rms_norm", self, gamma, epsilon):
        return results
    backend, _ = _route_gemma("npu_gemma_rms_norm", self, gamma, epsilon)
    return backend.layer_norm_forward(*_arranged(self, _plus_one(gamma), epsilon))


@primitive(
    "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)"
    " -> (Tensor, Tensor, Tensor)"
)
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = _RMS_EPSILON) -> Any:
    return _forward("npu_add_rms_norm", _route_add_rms, x1, x2, gamma, epsilon)


@primitive(
    "npu_add_layer_norm(Tensor x1, Tensor x2, Tensor gamma, Tensor beta, float epsilon=1e-05,"
    " bool additional_output=False) -> (Tensor, Tensor, Tensor, Tensor)"
)
def add_layer_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor, epsilon: float = _LAYER_EPSILON, *_: bool
) -> Any:
    """The sum is returned whether or not it is asked for, since the backward pass reads it."""
    return _forward("npu_add_layer_norm", _route_add_layer, x1, x2, gamma, beta, epsilon)


def _check_backward(
    dy: Tensor,
    self: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    gamma: Tensor,
    dx: Tensor | None,
    _: Any,
) -> tuple[Sequence[Tensor | None], None]:
    grads, statistics = check.present(dx=dx) | {"dy": dy}, check.present(mean=mean) | {"rstd": rstd}
    check.floats(self=self, gamma=gamma, **grads, **statistics)
    check.dtype_of("self", self, or_float32=False, **grads)
    _check_span("self", self, gamma)
    check.shape(self.shape, **grads)
    check_statistics(self, gamma.dim(), **statistics)
    return [dy, self, mean, rstd, gamma, dx], None


def _prepare_backward(_: None, *args: Any) -> Launch:
    dy, self, mean, rstd, gamma, dx, dtypes = args
    prepare = routing.cpu().prepare_layer_norm_backward
    run = prepare(dy, self, gamma.dim(), mean, rstd, gamma, dtypes, dx)
    return lambda *args: run(*args[:-1])


_route_backward = Router(_check_backward, _prepare_backward)


@primitive(
    "_norm_backward(Tensor dy, Tensor self, Tensor? mean, Tensor rstd, Tensor gamma, Tensor? dx,"
    " ScalarType? self_dtype, ScalarType? gamma_dtype, ScalarType? beta_dtype)"
    " -> (Tensor, Tensor, Tensor)"
)
def _backward(*args: Any) -> Sequence[Any]:
    """`dx` is what reaches a sum past its norm. A gradient without a dtype is not computed."""
    dy, self, mean, rstd, gamma, dx = tensors = args[:6]
    name = "npu_rms_norm_backward" if mean is None else "npu_add_layer_norm_backward"
    if grads := _route_backward.repeat(name, *tensors, dtypes := args[6:]):
        return grads
    backend, _ = _route_backward(name, *tensors, dtypes)
    return backend.layer_norm_backward(dy, self, gamma.dim(), mean, rstd, gamma, dtypes, dx)


@primitive(
    "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)"
)
def rms_norm_backward(dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor) -> Sequence[Tensor]:
    check.floats(self=self, gamma=gamma)
    check.dtype_of("self", self, or_float32=True, gamma=gamma)
    wide = torch.promote_types(self.dtype, torch.float32)
    return _backward.run(dy, self, None, rstd, gamma, None, self.dtype, wide, None)[:2]


class _Norm(torch.autograd.Function):
    """The operator takes one or two `addends`, then gamma, and beta if it has a mean."""

    @staticmethod
    def forward(ctx: Any, op: Operator, addends: int, *args: Any) -> Any:
        results = op(*args)
        x, statistics = (args[0], results[1:]) if addends == 1 else (results[-1], results[1:-1])
        ctx.save_for_backward(x, args[addends], *statistics)
        ctx.mark_non_differentiable(*statistics)
        ctx.set_materialize_grads(False)
        ctx.addends, ctx.beta_dtype = addends, args[3].dtype if len(statistics) == 2 else None
        return results

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *others: Tensor | None) -> Any:
        addends, needs = ctx.addends, ctx.needs_input_grad[2:]
        dx, dgamma, dbeta = others[-1] if addends == 2 else None, None, None
        if dy is not None:
            x, gamma, *means, rstd = ctx.saved_tensors
            dx, dgamma, dbeta = _backward(
                *(dy, x, means[0] if means else None, rstd, gamma, dx),
                x.dtype if any(needs[:addends]) else None,
                gamma.dtype if needs[addends] else None,
                ctx.beta_dtype if means and needs[3] else None,
            )
        return None, None, *(*[dx] * addends, dgamma, dbeta, None, None)[: len(needs)]


def _gemma_with_grad(self: Tensor, gamma: Tensor, epsilon: float = _RMS_EPSILON) -> Any:
    _check_rms(self, gamma, epsilon)
    check.has_memory("gamma", gamma)
    return rms_norm.with_grad(self, _plus_one(gamma), epsilon)


rms_norm.with_grad = partial(_Norm.apply, rms_norm, 1)
gemma_rms_norm.with_grad = _gemma_with_grad
add_rms_norm.with_grad = partial(_Norm.apply, add_rms_norm, 2)
add_layer_norm.with_grad = partial(_Norm.apply, add_layer_norm, 2)
