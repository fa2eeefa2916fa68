"""Softmax of scaled scores, some of which a boolean mask replaces."""

from functools import lru_cache

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import routing
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads

_NAME = "npu_scaled_masked_softmax"
_FILLER = -10000.0  # finite, so a row that is wholly masked is uniform


def _check_mask(x: Tensor, mask: Tensor) -> None:
    if not x.dim():
        raise check.ArgumentError("x must have at least 1 dimensions, but got shape ()")
    check.same_device("mask", mask, "x", x)
    check.buffer("mask", mask, torch.bool, 0, x)
    if not check.covers(x.shape, mask):
        raise check.ArgumentError(
            f"mask must broadcast to the shape of x, {tuple(x.shape)}, but got {tuple(mask.shape)}"
        )


def _above_diagonal(shape: torch.Size, device: torch.device) -> Tensor:
    return torch.ones(shape, dtype=torch.bool, device=device).triu_(1)


_kept_above_diagonal = lru_cache(maxsize=2)(_above_diagonal)


def _hidden(x: Tensor, mask: Tensor, fixed_triu_mask: bool) -> Tensor:
    """Returns the mask to apply: the caller's, or with `fixed_triu_mask` an upper triangle.

    A triangle is cached only for the CPU's kernels, which no graph or other stream can see into.
    """
    if not fixed_triu_mask:
        return mask
    check.same_device("mask", mask, "x", x)  # although it is never read
    check.floats(x=x)
    if x.dim() < 2:
        raise check.ArgumentError(
            f"x must have at least 2 dimensions, but got shape {tuple(x.shape)}"
        )
    is_private = routing.may_bypass_dispatcher(x)
    return (_kept_above_diagonal if is_private else _above_diagonal)(x.shape[-2:], x.device)


@declare("internal::masked_softmax", label=_NAME)
def _forward(backend: Backend, x: Tensor, mask: Tensor, scale: float) -> Tensor:
    check.floats(x=x)
    _check_mask(x, mask)
    return backend.masked_softmax_forward(x, mask, scale, _FILLER)


@declare("internal::masked_softmax_backward", label=f"{_NAME}_backward")
def _gradient(backend: Backend, grad: Tensor, y: Tensor, mask: Tensor, scale: float) -> Tensor:
    check.alike(grad=grad, y=y)
    check.shape(y.shape, grad=grad)
    _check_mask(y, mask)
    return backend.masked_softmax_backward(grad, y, mask, scale)


@declare(
    f"opforge::{_NAME}(Tensor x, Tensor mask, Scalar scale=1, bool fixed_triu_mask=False) -> Tensor"
)
def masked_softmax(x: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool) -> Tensor:
    return _forward(x, _hidden(x, mask, fixed_triu_mask), check.real("scale", scale))


@declare(
    "opforge::_masked_softmax_backward(Tensor grad, Tensor y, Tensor mask, float scale,"
    " bool fixed_triu_mask) -> Tensor"
)
def _backward(grad: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool) -> Tensor:
    return _gradient(grad, y, _hidden(y, mask, fixed_triu_mask), scale)


@masked_softmax.derivative("y")
def _grads(grad_y: Tensor, y: Tensor, mask: Tensor, scale: float, fixed_triu_mask: bool) -> Grads:
    """Takes the mask too, since a probability under it need not be 0."""
    return {"x": _backward(grad_y, y, mask, float(scale), fixed_triu_mask)}
