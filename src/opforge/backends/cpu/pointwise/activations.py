"""Activations, alone and as gates. The input is rows of adjacent elements, any distance apart."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ....jit import (
    Address,
    Int,
    Pointer,
    Span,
    Split,
    Team,
    Value,
    fma,
    in_any_order,
    kernel,
    minimum,
    normal_cdf,
    normal_pdf,
    pipelined,
    sigmoid,
    tanh,
    where,
)
from ....runtime.recording import empty
from ....spec.logistic import LOGISTIC
from ..axes import merged_axes, own_runs
from ..copies import contiguous
from ..tuning import ELEMENT_WORK, split_for

__all__ = ["activation_backward", "activation_forward", "gated_backward", "gated_forward"]

ACTIVATIONS = "relu", "tanh", "gelu", *LOGISTIC

# Vectors in a step. On AVX2 the longest formulas spill a few, yet two are 4 to 30% slower (Zen 3).
_JOINED = 4
_SATURATED = 1e6  # an x^2 past which a sigmoid's slope is 0, which must not meet an infinity


def _transcendental(x: Value, activation: str) -> list[Value]:
    """Returns the slow part of an activation, which is the weight w in f(x) = x w.

    For "gelu" the normal density follows, and for "tanh" it is the whole function.
    """
    if activation == "tanh":
        return [where(x == 0.0, x, tanh(x))]  # as in stock, -0 stays -0
    if activation == "gelu":
        return [normal_cdf(x), normal_pdf(x)]
    linear, cubic = LOGISTIC[activation]
    return [sigmoid(x * (fma(x * x, cubic, linear) if cubic else linear))]


def _value(x: Value, weight: Value, activation: str) -> Value:
    return weight if activation == "tanh" else x * weight


def _slope(x: Value, parts: Sequence[Value], activation: str) -> Value:
    """Returns the derivative, w + x w'. It is not for "tanh", whose backward is bound by memory."""
    weight = parts[0]
    if activation == "gelu":
        return fma(x, parts[1], weight)
    linear, cubic = LOGISTIC[activation]
    steepness = fma(minimum(x * x, _SATURATED), 3 * cubic, linear) if cubic else linear
    return fma(x * weight, (1.0 - weight) * steepness, weight)


def activated(x: Value, activation: str) -> Value:
    if activation == "relu":
        return where(x < 0.0, 0.0, x)
    if activation == "relu6":
        return minimum(activated(x, "relu"), 6.0)
    if activation == "hardswish":
        return x * activated(x + 3.0, "relu6") * (1 / 6)
    return _value(x, _transcendental(x, activation)[0], activation)


def slope_of(x: Value, activation: str) -> Value:
    return _slope(x, _transcendental(x, activation), activation)


def _steps(
    x: Pointer, start: Value, stop: Value, activation: str
) -> Iterator[tuple[Span, Sequence[Value]]]:
    return pipelined(start, stop, lambda at: _transcendental(x[at], activation), joined=_JOINED)


class _Rows(NamedTuple):
    """An input as rows of adjacent elements. Results are contiguous, with `width` in a row."""

    x: Address
    row_count: Int
    width: Int  # never 0, since the kernels divide by it; a gated row has two such halves
    stride: Int
    gate_at: Int = 0  # where the half that is activated starts

    def halves(self, row: Pointer) -> tuple[Pointer, Pointer]:
        """Returns a row's gate, and the half that the gate multiplies."""
        return row + self.gate_at, row + (self.width - self.gate_at)

    @property
    def split(self) -> Split:
        return split_for(self.row_count * self.width * ELEMENT_WORK)


@kernel
def _activation_forward_kernel(
    team: Team, rows: _Rows, output: Pointer, kept: Pointer | None, *, activation: str, gated: bool
) -> None:
    """Computes y = f(x), times the row's other half if `gated`. `kept` receives f(x) alone."""
    for row, start, stop in own_runs(team, rows.row_count, rows.width):
        x, other, y, factor = in_any_order(
            *rows.halves(rows.x + row * rows.stride),
            output + row * rows.width,
            (kept or output) + row * rows.width,
        )
        for at, (weight, *_) in _steps(x, start, stop, activation):
            value = _value(x[at], weight, activation)
            y[at] = value * other[at] if gated else value
            if kept:
                factor[at] = value


@kernel
def _activation_backward_kernel(
    team: Team,
    grad_output: Pointer,
    rows: _Rows,
    grad_input: Pointer,
    *,
    activation: str,
    gated: bool,
) -> None:
    """Computes the gradient of the input, in both halves if `gated`. Gradients are contiguous."""
    for row, start, stop in own_runs(team, rows.row_count, rows.width):
        dy, x, other, dx, d_other = in_any_order(
            grad_output + row * rows.width,
            *rows.halves(rows.x + row * rows.stride),
            *rows.halves(grad_input + row * rows.width * (1 + gated)),
        )
        for at, parts in _steps(x, start, stop, activation):
            grad = dy[at]
            gate = x[at]
            slope = _slope(gate, parts, activation)
            dx[at] = grad * other[at] * slope if gated else grad * slope
            if gated:
                d_other[at] = grad * _value(gate, parts[0], activation)


def _plain_rows(x: Tensor) -> _Rows:
    if not x.numel():
        return _Rows(x, 0, 1, 0)
    *others, rows, columns = merged_axes(x.shape, [x.stride()], 2)
    if others or columns.strides != (1,):
        return _Rows(contiguous(x), 1, x.numel(), 0)
    return _Rows(x, rows.size, columns.size, rows.strides[0])


def _gated_rows(x: Tensor, dim: int, gate_first: bool) -> _Rows:
    if not x.numel():
        return _Rows(x, 0, 1, 0)
    *others, rows = merged_axes(x.shape[:dim], [x.stride()[:dim]], 1)
    width = x.shape[dim:].numel() // 2
    stride = rows.strides[0]
    if others or merged_axes(x.shape[dim:], [x.stride()[dim:]], 1) != [(2 * width, (1,))]:
        x = contiguous(x)
        stride = 2 * width
    return _Rows(x, x.shape[:dim].numel(), width, stride, 0 if gate_first else width)


def activation_forward(x: Tensor, activation: str) -> Tensor:
    rows = _plain_rows(x)
    y = empty(x.shape, x.dtype)
    _activation_forward_kernel(rows.split, rows, y, None, activation=activation, gated=False)
    return y


def gated_forward(
    x: Tensor, dim: int, gate_first: bool, activation: str, keeps_activated: bool
) -> tuple[Tensor, Tensor | None]:
    rows = _gated_rows(x, dim, gate_first)
    y = empty((*x.shape[:dim], x.shape[dim] // 2, *x.shape[dim + 1 :]), x.dtype)
    kept = empty(y.shape, x.dtype) if keeps_activated else None
    _activation_forward_kernel(rows.split, rows, y, kept, activation=activation, gated=True)
    return y, kept


def _backward(grad: Tensor, rows: _Rows, activation: str, gated: bool) -> Tensor:
    grad_input = empty(rows.x.shape, grad.dtype)
    _activation_backward_kernel(
        rows.split, contiguous(grad), rows, grad_input, activation=activation, gated=gated
    )
    return grad_input


def activation_backward(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    return _backward(grad, _plain_rows(x), activation, gated=False)


def gated_backward(grad: Tensor, x: Tensor, dim: int, gate_first: bool, activation: str) -> Tensor:
    return _backward(grad, _gated_rows(x, dim, gate_first), activation, gated=True)
