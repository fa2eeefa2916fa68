"""Softmax of scaled scores, some of which a boolean mask replaces."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..backends import reference
from ..dispatch import checks as check
from ..dispatch.operators import primitive
from ..dispatch.router import Router

_NAME = "npu_scaled_masked_softmax"
_FILLER = -10000.0  # finite, so a row that is wholly masked is uniform


def _check_mask(x: Tensor, mask: Tensor, fixed_triu_mask: bool) -> None:
    if x.dim() < 1 + fixed_triu_mask:
        raise check.ArgumentError(
            f"x must have at least {1 + fixed_triu_mask} dimensions, but got shape {tuple(x.shape)}"
        )
    check.same_device("mask", mask, "x", x)
    if fixed_triu_mask:  # its mask is never read
        return
    check.buffer("mask", mask, torch.bool, 0, x)
    if not check.covers(x.shape, mask):
        raise check.ArgumentError(
            f"mask must broadcast to the shape of x, {tuple(x.shape)}, but got {tuple(mask.shape)}"
        )


def _above_diagonal(shape: torch.Size, device: torch.device) -> Tensor:
    return torch.ones(shape, dtype=torch.bool, device=device).triu_(1)


_kept_above_diagonal = lru_cache(maxsize=2)(_above_diagonal)


def _hidden(backend: Any, x: Tensor, mask: Tensor, fixed_triu_mask: bool) -> Tensor:
    """A kept mask is for the CPU's kernels alone, which no graph or other stream can see into."""
    if not fixed_triu_mask:
        return mask
    is_private = x.is_cpu and backend is not reference
    return (_kept_above_diagonal if is_private else _above_diagonal)(x.shape[-2:], x.device)


@Router
def _route_forward(x: Tensor, mask: Tensor, fixed_triu_mask: bool) -> tuple[Sequence[Tensor], None]:
    check.floats(x=x)
    _check_mask(x, mask, fixed_triu_mask)
    return [x], None


@Router
def _route_backward(
    grad: Tensor, y: Tensor, mask: Tensor, fixed_triu_mask: bool
) -> tuple[Any, None]:
    check.alike(grad=grad, y=y)
    check.shape(y.shape, grad=grad)
    _check_mask(y, mask, fixed_triu_mask)
    return [grad, y], None


@primitive(f"{_NAME}(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False) -> Tensor")
def masked_softmax(
    x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False
) -> Tensor:
    scale = check.real("scale", scale)
    backend, _ = _route_forward(_NAME, x, mask, fixed_triu_mask)
    return backend.masked_softmax_forward(
        x, _hidden(backend, x, mask, fixed_triu_mask), scale, _FILLER
    )


@primitive(
    "_masked_softmax_backward(Tensor grad, Tensor y, Tensor mask, float scale,"
    " bool fixed_triu_mask) -> Tensor"
)
def _backward(grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool) -> Tensor:
    backend, _ = _route_backward(f"{_NAME}_backward", grad, y, mask, fixed_triu_mask)
    return backend.masked_softmax_backward(
        grad, y, _hidden(backend, y, mask, fixed_triu_mask), scale
    )


class _MaskedSoftmax(torch.autograd.Function):
    """The mask is saved too: a probability under it need not be 0."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool) -> Tensor:
        y = masked_softmax(x, mask, scale, fixed_triu_mask)
        ctx.save_for_backward(y, mask)
        ctx.options = float(scale), fixed_triu_mask
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None


def _with_grad(x: Tensor, mask: Tensor, scale: float = 1, fixed_triu_mask: bool = False) -> Tensor:
    return _MaskedSoftmax.apply(x, mask, scale, fixed_triu_mask)


masked_softmax.with_grad = _with_grad
