"""Rotary embeddings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends.reference.precision import rounded, widened
from ..dispatch import checks as check
from ..dispatch import routing
from ..dispatch.operators import primitive
from ..dispatch.router import Launch, Router
from ._linear import linear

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


def _check(self: Tensor, r1: Tensor, r2: Tensor, *_: bool) -> tuple[Sequence[Tensor], None]:
    _check_tables(self, r1, r2)
    if self.shape[-1] % 2:
        raise check.ArgumentError(
            f"self must have an even last size, but got shape {tuple(self.shape)}"
        )
    return [self, r1, r2], None


def _prepare(_: None, *args: Any) -> Launch | None:
    run = routing.cpu().prepare_rotary_product(*args)
    return run and (lambda x, cos, sin, *_: run(x, cos, sin))


_route = Router(_check, _prepare, cpu_only=True)


@primitive(
    "_rotary(Tensor self, Tensor r1, Tensor r2, bool interleaved, bool transposed) -> Tensor"
)
def _rotary(*args: Any) -> Tensor:
    op = "npu_rotary_mul_backward" if args[-1] else "npu_rotary_mul"
    if (y := _route.repeat(op, *args)) is not None:
        return y
    backend, _ = _route(op, *args)
    return backend.rotary_product(*args)


@primitive(
    "_rotary_table_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, bool interleaved)"
    " -> (Tensor, Tensor)"
)
def _table_backward(grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, interleaved: bool) -> Any:
    _check(self, r1, r2)
    check.alike(self=self, grad=grad)
    check.shape(self.shape, grad=grad)
    backend = routing.choose("npu_rotary_mul_backward", grad, self, r1, r2, cpu_only=True)
    return backend.rotary_table_backward(grad, self, r1, r2, interleaved)


class _Rotary(torch.autograd.Function):
    """The map and its transpose are each other's derivative, to any order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, *options: bool) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:]) else None, cos, sin)
        ctx.options = options
        return _rotary(x, cos, sin, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, *tables), (interleaved, transposed) = ctx.saved_tensors, ctx.options
        grad_x, grad_tables = None, (None, None)
        if ctx.needs_input_grad[0]:
            grad_x = _rotary(grad, *tables, interleaved, not transposed)
        if x is not None:
            sides = (x, grad) if transposed else (grad, x)
            grad_tables = _table_backward(*sides, *tables, interleaved)
        return grad_x, *grad_tables, None, None


_rotary.with_grad = _Rotary.apply


def _by_matrix(self: Tensor, r1: Tensor, r2: Tensor, rotate: Tensor) -> Tensor:
    _check_tables(self, r1, r2)
    check.alike(self=self, rotate=rotate)
    check.shape((self.shape[-1],) * 2, rotate=rotate)
    x = widened(self)
    turned = linear(x[None], widened(rotate).t())[0]
    return rounded(x * r1 + turned * r2, self.dtype)


def _by_mode(
    rotary: Callable[..., Tensor],
    self: Tensor,
    r1: Tensor,
    r2: Tensor,
    rotary_mode: str = "half",
    rotate: Tensor | None = None,
) -> Tensor:
    if rotary_mode not in _MODES:
        raise check.ArgumentError(
            f"rotary_mode must be 'half' or 'interleave', but got {rotary_mode!r}"
        )
    if rotate is not None:
        return _by_matrix(self, r1, r2, rotate)
    return rotary(self, r1, r2, rotary_mode == "interleave", False)


rotary_mul = primitive(
    "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half',"
    " Tensor? rotate=None) -> Tensor"
)(partial(_by_mode, _rotary.run))
rotary_mul.with_grad = partial(_by_mode, _Rotary.apply)
