"""Activations, alone and as gates. Each is x times a weight that rises from 0 to 1.

The exceptions are "tanh", "relu", "relu6" and "hardswish", which have only a forward.
"""

import math

import torch
from torch import Tensor

from ...runtime import internals
from ...spec.logistic import LOGISTIC
from .precision import rounded, widened

__all__ = ["activation_backward", "activation_forward", "gated_backward", "gated_forward"]

_SATURATED = 1e3  # every weight is 0 or 1 by here, even in float64, and no power overflows yet


def _weight(x: Tensor, activation: str) -> Tensor:
    x = x.clamp(-_SATURATED, _SATURATED)
    if activation == "gelu":
        scaled = x * -math.sqrt(0.5)
        return (1 - scaled.erf() if internals.is_exporting_onnx() else scaled.erfc()) / 2
    linear, cubic = LOGISTIC[activation]
    return (x * (linear + cubic * x * x)).sigmoid()


def activated(x: Tensor, activation: str) -> Tensor:
    if activation == "tanh":
        return x.tanh()
    if activation == "relu":
        return x.relu()
    if activation == "hardswish":
        return x * (x + 3).clamp(0, 6) / 6
    if activation == "relu6":
        return x.clamp(0, 6)
    return x * _weight(x, activation)


def _slope(x: Tensor, activation: str) -> Tensor:
    weight = _weight(x, activation)
    square = x.clamp(-_SATURATED, _SATURATED).square()
    if activation == "gelu":
        return weight + x * ((-square / 2).exp() / math.sqrt(2 * math.pi))
    linear, cubic = LOGISTIC[activation]
    return weight + x * (weight * (1 - weight) * (linear + 3 * cubic * square))


def activation_forward(x: Tensor, activation: str) -> Tensor:
    return rounded(activated(widened(x), activation), x.dtype)


def activation_backward(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    return rounded(widened(grad) * _slope(widened(x), activation), x.dtype)


def _gate_and_other(x: Tensor, dim: int, gate_first: bool) -> tuple[Tensor, Tensor]:
    half = x.shape[dim] // 2
    first, second = (widened(x).narrow(dim, start, half) for start in (0, half))
    return (first, second) if gate_first else (second, first)


def gated_forward(
    x: Tensor, dim: int, gate_first: bool, activation: str, keeps_activated: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns one activated half of `dim` times the other half, and the former if it is kept."""
    gate, other = _gate_and_other(x, dim, gate_first)
    factor = activated(gate, activation)
    kept = rounded(factor, x.dtype) if keeps_activated else None
    return rounded(factor * other, x.dtype), kept


def gated_backward(grad: Tensor, x: Tensor, dim: int, gate_first: bool, activation: str) -> Tensor:
    grad = widened(grad)
    gate, other = _gate_and_other(x, dim, gate_first)
    halves = [grad * other * _slope(gate, activation), grad * activated(gate, activation)]
    return rounded(torch.cat(halves if gate_first else halves[::-1], dim), x.dtype)
