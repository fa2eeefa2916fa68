"""Activations, alone and as gates. The input is rows of adjacent elements, any distance apart."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import memory
from ..jit import (
    Int,
    Pointer,
    Span,
    Team,
    Value,
    ceil_div,
    fma,
    kernel,
    loop,
    maximum,
    minimum,
    normal_cdf,
    normal_pdf,
    sigmoid,
    tanh,
    vectors,
)
from .axes import merged_axes
from .tuning import ELEMENT_WORK, LINE_FLOATS, STEP_VECTORS, threads_for

_TANH_LINEAR = math.sqrt(8 / math.pi)
_TANH_CUBIC = 0.044715 * _TANH_LINEAR
_SATURATED = 1e6  # an x^2 past which a sigmoid's slope is 0, which must not meet an infinity


def _activated(x: Value, activation: str) -> tuple[Value, Value]:
    """x w(x) and its slope, w + x w', for a weight w. LLVM drops whichever goes unused."""
    if activation == "tanh":
        return tanh(x), fma(-x, x, 1.0)
    if activation == "gelu":
        weight, rise = normal_cdf(x), normal_pdf(x)
    elif activation == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2 u), which does not cancel
        weight = sigmoid(x * fma(x * x, _TANH_CUBIC, _TANH_LINEAR))
        steepness = fma(minimum(x * x, _SATURATED), 3 * _TANH_CUBIC, _TANH_LINEAR)
        rise = weight * (1.0 - weight) * steepness
    else:
        steepness = {"silu": 1.0, "fast_gelu": 1.702}[activation]
        weight = sigmoid(x * steepness)
        rise = weight * (1.0 - weight) * steepness
    return x * weight, fma(x, rise, weight)


def _runs(team: Team, rows: Value, width: Value) -> Iterator[tuple[Value, Iterator[Span]]]:
    """This thread's even part of (rows, width), which may begin and end inside a row."""
    start, stop = team.share(rows * width, LINE_FLOATS)
    for row in loop(start // width, ceil_div(stop, width)):
        first, last = maximum(start - row * width, 0), minimum(stop - row * width, width)
        yield row, vectors(first, last, joined=STEP_VECTORS)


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
    for row, spans in _runs(team, rows, width):
        x, other = input + row * stride + gate_at, input + row * stride + (width - gate_at)
        y, factor = output + row * width, kept and kept + row * width
        for at in spans:
            activated, _ = _activated(x[at], activation)
            y[at] = activated * other[at] if gated else activated
            if factor:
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
    for row, spans in _runs(team, rows, width):
        x, other = input + row * stride + gate_at, input + row * stride + (width - gate_at)
        dy, grads = grad_output + row * width, grad_input + row * width * (1 + gated)
        dx, d_other = grads + gate_at, grads + (width - gate_at)
        for at in spans:
            grad, (activated, slope) = dy[at], _activated(x[at], activation)
            dx[at] = grad * other[at] * slope if gated else grad * slope
            if gated:
                d_other[at] = grad * activated


class _Rows(NamedTuple):
    """How the kernels read an input: their scalars, and whether it must be copied first."""

    scalars: tuple[int, int, int, int]
    needs_copy: bool

    @property
    def threads(self) -> int:
        return threads_for(self.scalars[0] * self.scalars[1] * ELEMENT_WORK)

    def readable(self, x: Tensor) -> Tensor:
        return x.contiguous() if self.needs_copy else x


_NO_ROWS = _Rows((0, 1, 0, 0), needs_copy=False)


def _plain_rows(x: Tensor) -> _Rows:
    if not x.numel():
        return _NO_ROWS
    *others, rows, columns = merged_axes(x.shape, [x.stride()], 2)
    if others or columns.strides != (1,):
        return _Rows((1, x.numel(), 0, 0), needs_copy=True)
    return _Rows((rows.size, columns.size, *rows.strides, 0), needs_copy=False)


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
