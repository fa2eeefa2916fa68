"""Activations, alone and as gates. The input is rows of adjacent elements, any distance apart."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import (
    Int,
    Pointer,
    Span,
    Team,
    Value,
    ceil_div,
    fma,
    in_any_order,
    kernel,
    loop,
    maximum,
    minimum,
    normal_cdf,
    normal_pdf,
    pipelined,
    sigmoid,
    tanh,
    where,
)
from ....runtime import memory
from ....spec.logistic import LOGISTIC
from ..axes import merged_axes
from ..tuning import ELEMENT_WORK, LINE_FLOATS, threads_for

# Vectors in a step. On AVX2 the longest formulas spill a few, yet two are 4 to 30% slower (Zen 3).
_JOINED = 4
_SATURATED = 1e6  # an x^2 past which a sigmoid's slope is 0, which must not meet an infinity


def _transcendental(x: Value, activation: str) -> list[Value]:
    """The slow part of an activation: its weight, with the density for "gelu"; or all of tanh."""
    if activation == "tanh":
        return [where(x == 0.0, x, tanh(x))]  # as in stock, -0 stays -0
    if activation == "gelu":
        return [normal_cdf(x), normal_pdf(x)]
    linear, cubic = LOGISTIC[activation]
    return [sigmoid(x * (fma(x * x, cubic, linear) if cubic else linear))]


def _value(x: Value, weight: Value, activation: str) -> Value:
    return weight if activation == "tanh" else x * weight


def _slope(x: Value, parts: Sequence[Value], activation: str) -> Value:
    """w + x w', for the weight w. Not for "tanh", whose backward is only a matter of memory."""
    weight = parts[0]
    if activation == "gelu":
        return fma(x, parts[1], weight)
    linear, cubic = LOGISTIC[activation]
    steepness = fma(minimum(x * x, _SATURATED), 3 * cubic, linear) if cubic else linear
    return fma(x * weight, (1.0 - weight) * steepness, weight)


def _runs(team: Team, rows: Value, width: Value) -> Iterator[tuple[Value, Value, Value]]:
    """This thread's even part of (rows, width), as (row, start, stop)."""
    start, stop = team.share(rows * width, LINE_FLOATS)
    for row in loop(start // width, ceil_div(stop, width)):
        yield row, maximum(start - row * width, 0), minimum(stop - row * width, width)


def _steps(
    x: Pointer, start: Value, stop: Value, activation: str
) -> Iterator[tuple[Span, Sequence[Value]]]:
    return pipelined(start, stop, lambda at: _transcendental(x[at], activation), joined=_JOINED)


def _halves(row: Pointer, width: Value, gate_at: Value) -> tuple[Pointer, Pointer]:
    """The gate, and what it multiplies."""
    return row + gate_at, row + (width - gate_at)


@kernel
def _activation_forward_kernel(
    team: Team,
    input: Pointer,
    output: Pointer,
    kept: Pointer | None,
    rows: Int,
    width: Int,
    stride: Int,
    gate_at: Int,
    *,
    activation: str,
    gated: bool,
) -> None:
    """y = f(x), times the other half of x's row if `gated`. `kept` receives f(x) alone.

    Results are (rows, width). A gated row has two such widths, and x starts at `gate_at` in it.
    """
    for row, start, stop in _runs(team, rows, width):
        x, other, y, factor = in_any_order(
            *_halves(input + row * stride, width, gate_at),
            *(each + row * width for each in (output, kept or output)),
        )
        for at, (weight, *_) in _steps(x, start, stop, activation):
            activated = _value(x[at], weight, activation)
            y[at] = activated * other[at] if gated else activated
            if kept:
                factor[at] = activated


@kernel
def _activation_backward_kernel(
    team: Team,
    grad_output: Pointer,
    input: Pointer,
    grad_input: Pointer,
    rows: Int,
    width: Int,
    stride: Int,
    gate_at: Int,
    *,
    activation: str,
    gated: bool,
) -> None:
    """Sizes are as in the forward kernel, and both gradients are contiguous."""
    for row, start, stop in _runs(team, rows, width):
        dy, x, other, dx, d_other = in_any_order(
            grad_output + row * width,
            *_halves(input + row * stride, width, gate_at),
            *_halves(grad_input + row * width * (1 + gated), width, gate_at),
        )
        for at, parts in _steps(x, start, stop, activation):
            grad, gate = dy[at], x[at]
            slope = _slope(gate, parts, activation)
            dx[at] = grad * other[at] * slope if gated else grad * slope
            if gated:
                d_other[at] = grad * _value(gate, parts[0], activation)


class _Rows(NamedTuple):
    """How the kernels read an input, and whether it must be copied first."""

    scalars: tuple[int, int, int, int]  # rows, width, stride, gate_at
    needs_copy: bool

    @property
    def threads(self) -> int:
        return threads_for(self.scalars[0] * self.scalars[1] * ELEMENT_WORK)

    def readable(self, x: Tensor) -> Tensor:
        return x.contiguous() if self.needs_copy else x


_NO_ROWS = _Rows((0, 1, 0, 0), needs_copy=False)  # the kernels divide by the width


def _plain_rows(x: Tensor) -> _Rows:
    if not x.numel():
        return _NO_ROWS
    *others, rows, columns = merged_axes(x.shape, [x.stride()], 2)
    if others or columns.strides != (1,):
        return _Rows((1, x.numel(), 0, 0), needs_copy=True)
    return _Rows((rows.size, columns.size, rows.strides[0], 0), needs_copy=False)


def _gated_rows(x: Tensor, dim: int, gate_first: bool) -> _Rows:
    if not x.numel():
        return _NO_ROWS
    *others, rows = merged_axes(x.shape[:dim], [x.stride()[:dim]], 1)
    width = x.shape[dim:].numel() // 2
    columns = merged_axes(x.shape[dim:], [x.stride()[dim:]], 1)
    needs_copy = bool(others) or columns != [(2 * width, (1,))]
    stride = 2 * width if needs_copy else rows.strides[0]
    return _Rows((x.shape[:dim].numel(), width, stride, 0 if gate_first else width), needs_copy)


def _prepare_forward(
    x: Tensor, rows: _Rows, shape: torch.Size, keeps: bool, activation: str, gated: bool
) -> Callable[[Tensor], list[Tensor]]:
    dtype, dtypes = x.dtype, (x.dtype, x.dtype, x.dtype if keeps else None)
    launch = _activation_forward_kernel.prepare(
        rows.threads, *dtypes, *rows.scalars, activation=activation, gated=gated
    )

    def run(x: Tensor) -> list[Tensor]:
        x, results = rows.readable(x), [memory.empty(shape, dtype) for _ in range(1 + keeps)]
        launch(x.data_ptr(), *map(Tensor.data_ptr, results))
        return results

    return run


def _prepare_backward(
    x: Tensor, rows: _Rows, activation: str, gated: bool
) -> Callable[[Tensor, Tensor], Tensor]:
    shape, dtype = x.shape, x.dtype
    launch = _activation_backward_kernel.prepare(
        rows.threads, *[dtype] * 3, *rows.scalars, activation=activation, gated=gated
    )

    def run(grad: Tensor, x: Tensor) -> Tensor:
        grad, x, grad_input = grad.contiguous(), rows.readable(x), memory.empty(shape, dtype)
        launch(grad.data_ptr(), x.data_ptr(), grad_input.data_ptr())
        return grad_input

    return run


def prepare_activation_forward(x: Tensor, activation: str) -> Callable[[Tensor], Tensor]:
    """The result takes an input that lies like this one, as do those of the functions below."""
    run = _prepare_forward(x, _plain_rows(x), x.shape, False, activation, gated=False)
    return lambda x: run(x)[0]


def prepare_activation_backward(x: Tensor, activation: str) -> Callable[[Tensor, Tensor], Tensor]:
    return _prepare_backward(x, _plain_rows(x), activation, gated=False)


def prepare_gated_forward(
    x: Tensor, dim: int, gate_first: bool, activation: str, keeps_activated: bool
) -> Callable[[Tensor], tuple[Tensor, Tensor | None]]:
    shape = torch.Size([*x.shape[:dim], x.shape[dim] // 2, *x.shape[dim + 1 :]])
    rows = _gated_rows(x, dim, gate_first)
    launch = _prepare_forward(x, rows, shape, keeps_activated, activation, gated=True)

    def run(x: Tensor) -> tuple[Tensor, Tensor | None]:
        results = launch(x)
        return results[0], results[1] if keeps_activated else None

    return run


def prepare_gated_backward(
    x: Tensor, dim: int, gate_first: bool, activation: str
) -> Callable[[Tensor, Tensor], Tensor]:
    return _prepare_backward(x, _gated_rows(x, dim, gate_first), activation, gated=True)


def activation_forward(x: Tensor, activation: str) -> Tensor:
    return prepare_activation_forward(x, activation)(x)


def activation_backward(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    return prepare_activation_backward(x, activation)(grad, x)


def gated_forward(
    x: Tensor, dim: int, gate_first: bool, activation: str, keeps_activated: bool
) -> tuple[Tensor, Tensor | None]:
    return prepare_gated_forward(x, dim, gate_first, activation, keeps_activated)(x)


def gated_backward(grad: Tensor, x: Tensor, dim: int, gate_first: bool, activation: str) -> Tensor:
    return prepare_gated_backward(x, dim, gate_first, activation)(grad, x)
