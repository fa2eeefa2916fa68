"""The GELUs and the gated activations."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..dispatch import checks as check
from ..dispatch import routing
from ..dispatch.operators import composite, primitive
from ..dispatch.router import Launch, Router

# The back ends' name for each activation, and the operator that is recorded for it.
_PLAIN = {"gelu": "npu_gelu", "gelu_tanh": "npu_gelu", "fast_gelu": "npu_fast_gelu"}
_GATED = {"gelu": "npu_geglu", "gelu_tanh": "npu_geglu", "silu": "npu_swiglu"}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _check_forward(self: Tensor) -> tuple[Sequence[Tensor], None]:
    check.floats(self=self)
    return [self], None


def _check_backward(grad: Tensor, self: Tensor, name: str = "grad_output") -> tuple[Any, None]:
    check.alike(self=self, **{name: grad})
    check.shape(self.shape, **{name: grad})
    return [grad, self], None


def _check_gated(self: Tensor, dim: int, *_: bool) -> tuple[Sequence[Tensor], int]:
    check.floats(self=self)
    dim = check.axis(dim, self)
    if not self.dim() or self.shape[dim] % 2:
        raise check.ArgumentError(
            f"self must have an even size along dim {dim}, but got shape {tuple(self.shape)}"
        )
    return [self], dim


def _check_gated_backward(grad: Tensor, self: Tensor, dim: int, *_: bool) -> tuple[Any, int]:
    check.alike(self=self, grad_output=grad)
    dim = _check_gated(self, dim)[1]
    shape = self.shape
    check.shape((*shape[:dim], shape[dim] // 2, *shape[dim + 1 :]), grad_output=grad)
    return [grad, self], dim


class Activation:
    """Checks, routes and runs the calls of one activation. `op` is the name to record."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._forward = Router(_check_forward, self._prepare_forward, cpu_only=True)
        self._backward = Router(_check_backward, self._prepare_backward, cpu_only=True)
        self._gated = Router(_check_gated, self._prepare_gated, cpu_only=True)
        self._gated_backward = Router(
            _check_gated_backward, self._prepare_gated_backward, cpu_only=True
        )

    def _prepare_forward(self, _: None, x: Tensor) -> Launch:
        return routing.cpu().prepare_activation_forward(x, self._name)

    def _prepare_backward(self, _: None, grad: Tensor, x: Tensor) -> Launch:
        return routing.cpu().prepare_activation_backward(x, self._name)

    def _prepare_gated(self, dim: int, x: Tensor, _: int, gate_first: bool, keeps: bool) -> Launch:
        run = routing.cpu().prepare_gated_forward(x, dim, gate_first, self._name, keeps)
        return lambda x, *_: run(x)

    def _prepare_gated_backward(
        self, dim: int, grad: Tensor, x: Tensor, _: int, gate_first: bool
    ) -> Launch:
        run = routing.cpu().prepare_gated_backward(x, dim, gate_first, self._name)
        return lambda grad, x, *_: run(grad, x)

    def forward(self, op: str, x: Tensor) -> Tensor:
        if (y := self._forward.repeat(op, x)) is not None:
            return y
        backend, _ = self._forward(op, x)
        return backend.activation_forward(x, self._name)

    def backward(self, op: str, grad: Tensor, x: Tensor) -> Tensor:
        if (grad_input := self._backward.repeat(op, grad, x)) is not None:
            return grad_input
        backend, _ = self._backward(op, grad, x)
        return backend.activation_backward(grad, x, self._name)

    def gated(self, op: str, x: Tensor, dim: int, gate_first: bool, keeps: bool) -> Any:
        if results := self._gated.repeat(op, x, dim, gate_first, keeps):
            return results
        backend, dim = self._gated(op, x, dim, gate_first, keeps)
        return backend.gated_forward(x, dim, gate_first, self._name, keeps)

    def gated_backward(self, op: str, grad: Tensor, x: Tensor, dim: int, gate_first: bool) -> Any:
        if (grad_input := self._gated_backward.repeat(op, grad, x, dim, gate_first)) is not None:
            return grad_input
        backend, dim = self._gated_backward(op, grad, x, dim, gate_first)
        return backend.gated_backward(grad, x, dim, gate_first, self._name)


named = cache(Activation)


@primitive("_activation(Tensor self, str activation) -> Tensor")
def _activation(self: Tensor, activation: str) -> Tensor:
    return named(activation).forward(_PLAIN[activation], self)


@primitive("_activation_backward(Tensor grad_output, Tensor self, str activation) -> Tensor")
def _activation_backward(grad: Tensor, self: Tensor, activation: str) -> Tensor:
    return named(activation).backward(_PLAIN[activation] + "_backward", grad, self)


@primitive(
    "_gated_backward(Tensor grad_output, Tensor self, int dim, bool gate_first, str activation)"
    " -> Tensor"
)
def _gated_backward(grad: Tensor, self: Tensor, dim: int, gate_first: bool, activation: str) -> Any:
    op = _GATED[activation] + "_backward"
    return named(activation).gated_backward(op, grad, self, dim, gate_first)


def gelu_for(approximate: str) -> str:
    if approximate not in _GELUS:
        raise check.ArgumentError(f"approximate must be 'none' or 'tanh', but got {approximate!r}")
    return _GELUS[approximate]


@composite("npu_gelu(Tensor self, *, str approximate='none') -> Tensor")
def gelu(self: Tensor, approximate: str = "none") -> Tensor:
    return _activation(self, gelu_for(approximate))


@composite(
    "npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor"
)
def gelu_backward(grad: Tensor, self: Tensor, approximate: str = "none") -> Tensor:
    return _activation_backward(grad, self, gelu_for(approximate))


@primitive("npu_fast_gelu(Tensor self) -> Tensor")
def fast_gelu(self: Tensor) -> Tensor:
    return _activation.run(self, "fast_gelu")


@composite("npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor")
def fast_gelu_backward(grad: Tensor, self: Tensor) -> Tensor:
    _check_backward(grad, self, "grad")  # under the name that it has here
    return _activation_backward(grad, self, "fast_gelu")


@primitive("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
def swiglu(self: Tensor, dim: int = -1) -> Tensor:
    return named("silu").gated("npu_swiglu", self, dim, True, False)[0]


@composite("npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor")
def swiglu_backward(grad: Tensor, self: Tensor, dim: int = -1) -> Tensor:
    return _gated_backward(grad, self, dim, True, "silu")


def _geglu_for(approximate: int) -> str:
    if approximate not in (0, 1):
        raise check.ArgumentError(f"approximate must be 0 (erf) or 1 (tanh), but got {approximate}")
    return "gelu_tanh" if approximate else "gelu"


@primitive(
    "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False)"
    " -> (Tensor, Tensor)"
)
def geglu(
    self: Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> tuple[Tensor, Tensor]:
    y, activated = named(_geglu_for(approximate)).gated("npu_geglu", self, dim, activate_left, True)
    return y, activated.detach()


class _Activated(torch.autograd.Function):
    """Like the two below, it keeps only the input, and its backward computes the rest again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation = activation
        return _activation(x, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _activation_backward(grad, *ctx.saved_tensors, ctx.activation), None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.dim = dim
        return swiglu(x, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _gated_backward(grad, *ctx.saved_tensors, ctx.dim, True, "silu"), None


class _GeGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, approximate: int, activate_left: bool) -> Any:
        y, activated = geglu(x, dim, approximate, activate_left)
        ctx.save_for_backward(x)
        ctx.mark_non_differentiable(activated)
        ctx.set_materialize_grads(False)
        ctx.options = dim, activate_left, _geglu_for(approximate)
        return y, activated

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        if grad is not None:
            grad = _gated_backward(grad, *ctx.saved_tensors, *ctx.options)
        return grad, None, None, None


_activation.with_grad = _Activated.apply
fast_gelu.with_grad = lambda x: _Activated.apply(x, "fast_gelu")
swiglu.with_grad = lambda x, dim=-1: _SwiGlu.apply(x, dim)
geglu.with_grad = lambda x, dim=-1, approximate=1, left=False: _GeGlu.apply(
    x, dim, approximate, left
)
