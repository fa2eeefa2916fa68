"""Rotary embeddings."""

from typing import Any

from torch import Tensor

from ...backends import Backend
from ...backends.reference.precision import rounded, widened
from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads
from ...dispatch.planning import Declined
from ..gemm._linear import linear

_MODES = "half", "interleave"


def _check_tables(self: Tensor, r1: Tensor, r2: Tensor) -> None:
    check.floats(self=self, r1=r1, r2=r2)
    check.dtype_of("self", self, or_float32=True, r1=r1, r2=r2)
    if not self.dim():
        raise check.ArgumentError("self must be at least one-dimensional")
    for name, table in ("r1", r1), ("r2", r2):
        if not check.covers(self.shape, table):
            raise check.ArgumentError(
                f"{name} must broadcast to the shape of self, {tuple(self.shape)}, "
                f"but got {tuple(table.shape)}"
            )


def _check(self: Tensor, r1: Tensor, r2: Tensor) -> None:
    _check_tables(self, r1, r2)
    if self.shape[-1] % 2:
        raise check.ArgumentError(
            f"self must have an even last size, but got shape {tuple(self.shape)}"
        )


@declare(
    "opforge::_rotary(Tensor self, Tensor r1, Tensor r2, bool interleaved, bool transposed)"
    " -> Tensor",
    label=lambda *args: "npu_rotary_mul_backward" if args[-1] else "npu_rotary_mul",
    cpu_only=True,
)
def _rotary(
    backend: Backend, self: Tensor, r1: Tensor, r2: Tensor, interleaved: bool, transposed: bool
) -> Tensor:
    _check(self, r1, r2)
    return backend.rotary_product(self, r1, r2, interleaved, transposed)


@declare("internal::rotary_table_terms", label="npu_rotary_mul_backward", cpu_only=True)
def _table_terms(
    backend: Backend, grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """Returns partial sums of the two tables' gradients."""
    _check(self, r1, r2)
    check.alike(self=self, grad=grad)
    check.shape(self.shape, grad=grad)
    return backend.rotary_table_terms(grad, self, r1, r2, interleaved)


@declare(
    "opforge::_rotary_table_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2,"
    " bool interleaved) -> (Tensor, Tensor)"
)
def _table_backward(grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, interleaved: bool) -> Any:
    pairs = zip(_table_terms(grad, self, r1, r2, interleaved), (r1, r2), strict=True)
    return tuple(rounded(terms.sum_to_size(table.shape), table.dtype) for terms, table in pairs)


@_rotary.derivative("y", saves_for={"self": ["r1", "r2"]})
def _grads(
    grad_y: Tensor, self: Any, r1: Any, r2: Any, interleaved: bool, transposed: bool, needs: Any
) -> Grads:
    """Applies the transposed map: the two are each other's derivative, to any order."""
    grads = {}
    if "self" in needs:
        grads["self"] = _rotary(grad_y, r1, r2, interleaved, not transposed)
    if self is not None:
        sides = (self, grad_y) if transposed else (grad_y, self)
        grads["r1"], grads["r2"] = _table_backward(*sides, r1, r2, interleaved)
    return grads


def _is_interleaved(rotary_mode: str) -> bool:
    if rotary_mode not in _MODES:
        raise check.ArgumentError(
            f"rotary_mode must be 'half' or 'interleave', but got {rotary_mode!r}"
        )
    return rotary_mode == "interleave"


def _composed(self: Tensor, r1: Tensor, r2: Tensor, mode: str, rotate: Tensor | None) -> Tensor:
    """Computes `npu_rotary_mul` from other operators, which have derivatives."""
    is_interleaved = _is_interleaved(mode)
    if rotate is None:
        return _rotary(self, r1, r2, is_interleaved, False)
    _check_tables(self, r1, r2)
    check.alike(self=self, rotate=rotate)
    check.shape((self.shape[-1],) * 2, rotate=rotate)
    x = widened(self)
    rotated = linear(x[None], widened(rotate).t())[0]
    return rounded(x * r1 + rotated * r2, self.dtype)


@declare(
    "opforge::npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half',"
    " Tensor? rotate=None) -> Tensor",
    cpu_only=True,
    otherwise=_composed,
)
def rotary_mul(
    backend: Backend, self: Tensor, r1: Tensor, r2: Tensor, mode: str, rotate: Any
) -> Tensor:
    if rotate is not None:
        raise Declined
    return _rotary.body(backend, self, r1, r2, _is_interleaved(mode), False)


rotary_mul.register_autograd(_composed)


@declare("graph::rotary")
def _in_graph(
    backend: Backend, x: Tensor, cos: Tensor, sin: Tensor, order: tuple[int, ...]
) -> Tensor:
    """Rotates by halves. `order` lists the result's axes as they lie in memory, outermost first."""
    x, cos, sin = (tensor.expand(x.shape).permute(order) for tensor in (x, cos, sin))
    inverse = [order.index(axis) for axis in range(len(order))]
    return backend.rotary_product(x, cos, sin, False, False).permute(inverse)
