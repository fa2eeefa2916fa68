"""The GELUs, the gated activations, and stock's activations."""

from typing import Any

from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import costs
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads
from ...dispatch.planning import Declined
from ...dispatch.takeovers import by_out_form
from .._layouts import in_memory_order

# The back ends' name for each activation, and the operator that is recorded for it.
_PLAIN = {"gelu": "npu_gelu", "gelu_tanh": "npu_gelu", "fast_gelu": "npu_fast_gelu"}
_GATED = {"gelu": "npu_geglu", "gelu_tanh": "npu_geglu", "silu": "npu_swiglu"}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _check_grad(grad: Tensor, self: Tensor, name: str = "grad_output") -> None:
    check.alike(self=self, **{name: grad})
    check.shape(self.shape, **{name: grad})


def _gated_axis(self: Tensor, dim: int) -> int:
    """Checks that the axis can be halved, and returns it counted from the front."""
    check.floats(self=self)
    dim = check.axis(dim, self)
    if not self.dim() or self.shape[dim] % 2:
        raise check.ArgumentError(
            f"self must have an even size along dim {dim}, but got shape {tuple(self.shape)}"
        )
    return dim


def _gelu_for(approximate: str) -> str:
    if approximate not in _GELUS:
        raise check.ArgumentError(f"approximate must be 'none' or 'tanh', but got {approximate!r}")
    return _GELUS[approximate]


def _geglu_for(approximate: int) -> str:
    if approximate not in (0, 1):
        raise check.ArgumentError(f"approximate must be 0 (erf) or 1 (tanh), but got {approximate}")
    return "gelu_tanh" if approximate else "gelu"


@declare(
    "opforge::_activation(Tensor self, str activation) -> Tensor",
    label=lambda _, activation: _PLAIN[activation],
    cpu_only=True,
)
def _activation(backend: Backend, self: Tensor, activation: str) -> Tensor:
    check.floats(self=self)
    return backend.activation_forward(self, activation)


@declare(
    "opforge::_activation_backward(Tensor grad_output, Tensor self, str activation) -> Tensor",
    label=lambda *args: _PLAIN[args[-1]] + "_backward",
    cpu_only=True,
)
def _activation_backward(backend: Backend, grad: Tensor, self: Tensor, activation: str) -> Tensor:
    _check_grad(grad, self)
    return backend.activation_backward(grad, self, activation)


@declare(
    "opforge::_gated_backward(Tensor grad_output, Tensor self, int dim, bool gate_first,"
    " str activation) -> Tensor",
    label=lambda *args: _GATED[args[-1]] + "_backward",
    cpu_only=True,
)
def _gated_backward(
    backend: Backend, grad: Tensor, self: Tensor, dim: int, gate_first: bool, activation: str
) -> Tensor:
    check.alike(self=self, grad_output=grad)
    dim = _gated_axis(self, dim)
    shape = self.shape
    check.shape((*shape[:dim], shape[dim] // 2, *shape[dim + 1 :]), grad_output=grad)
    return backend.gated_backward(grad, self, dim, gate_first, activation)


@declare("opforge::npu_gelu(Tensor self, *, str approximate='none') -> Tensor", is_composite=True)
def gelu(self: Tensor, approximate: str) -> Tensor:
    return _activation(self, _gelu_for(approximate))


@declare(
    "opforge::npu_gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none')"
    " -> Tensor",
    is_composite=True,
)
def gelu_backward(grad: Tensor, self: Tensor, approximate: str) -> Tensor:
    return _activation_backward(grad, self, _gelu_for(approximate))


@declare("opforge::npu_fast_gelu(Tensor self) -> Tensor", cpu_only=True)
def fast_gelu(backend: Backend, self: Tensor) -> Tensor:
    return _activation.body(backend, self, "fast_gelu")


@declare("opforge::npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor", is_composite=True)
def fast_gelu_backward(grad: Tensor, self: Tensor) -> Tensor:
    _check_grad(grad, self, "grad")  # under the name that it has here
    return _activation_backward(grad, self, "fast_gelu")


@declare("opforge::npu_swiglu(Tensor self, int dim=-1) -> Tensor", cpu_only=True)
def swiglu(backend: Backend, self: Tensor, dim: int) -> Tensor:
    return backend.gated_forward(self, _gated_axis(self, dim), True, "silu", False)[0]


@declare(
    "opforge::npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
    is_composite=True,
)
def swiglu_backward(grad: Tensor, self: Tensor, dim: int) -> Tensor:
    return _gated_backward(grad, self, dim, True, "silu")


@declare(
    "opforge::npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False)"
    " -> (Tensor, Tensor)",
    cpu_only=True,
)
def geglu(backend: Backend, self: Tensor, dim: int, approximate: int, activate_left: bool) -> Any:
    activation = _geglu_for(approximate)
    dim = _gated_axis(self, dim)
    y, activated = backend.gated_forward(self, dim, activate_left, activation, True)
    assert activated is not None
    return y, activated.detach()


# Each derivative keeps only the input, and computes the rest again.


@_activation.derivative()
def _activation_grads(grad_output: Tensor, self: Tensor, activation: str) -> Grads:
    return {"self": _activation_backward(grad_output, self, activation)}


@fast_gelu.derivative()
def _fast_gelu_grads(grad_output: Tensor, self: Tensor) -> Grads:
    return _activation_grads(grad_output, self, "fast_gelu")


@swiglu.derivative()
def _swiglu_grads(grad_output: Tensor, self: Tensor, dim: int) -> Grads:
    return {"self": _gated_backward(grad_output, self, dim, True, "silu")}


@geglu.derivative("y", "activated")
def _geglu_grads(
    grad_y: Tensor, self: Tensor, dim: int, approximate: int, activate_left: bool
) -> Grads:
    return {"self": _gated_backward(grad_y, self, dim, activate_left, _geglu_for(approximate))}


def _take_over(name: str, gain: str) -> None:
    is_backward = name.endswith("_backward")
    activation = name.removesuffix("_backward")
    run = _activation_backward.body if is_backward else _activation.body
    fallback = by_out_form(name, "grad_input" if is_backward else "out")

    @declare(f"aten::{name}", is_small=costs.by_size(gain), fallback=fallback, cpu_only=True)
    def _stock(backend: Backend, *args: Any) -> Tensor:
        tensors = args[:2] if is_backward else args[:1]
        kind = _gelu_for(args[-1]) if activation == "gelu" else activation
        if len({(tensor.shape, tensor.dtype) for tensor in tensors}) > 1:
            raise Declined("the shapes or the dtypes differ")
        return in_memory_order(lambda *permuted: [run(backend, *permuted, kind)], *tensors)[0]


_take_over("gelu", "gelu")
_take_over("gelu_backward", "gelu_backward")
_take_over("silu", "silu")
_take_over("silu_backward", "silu")
_take_over("tanh", "tanh")  # its backward already runs as fast as memory does
