"""Convolutions of any kind and layout, as correlations of images whose channels are adjacent."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....runtime.plans import Layout
from ....runtime.recording import empty
from ....spec.convolution import Convolution, Windows
from ....spec.epilogues import Epilogue
from ..copies import as_rows, copy_into, fill
from ..gemm.plans import multiply_into
from ..gemm.sinks import Result
from ..rows.sums import sum_rows_into
from . import depthwise, direct, shifted_gradient, winograd, winograd_gradient
from .grids import Correlation, is_pointwise
from .layouts import allocated, by_pixels, chunks, in_chunks, readable, writable
from .methods import F4

__all__ = ["convolution_backward", "convolution_forward"]

_LEAST_PLANE = 96  # pixels that are worth a product of their own


def _filters(weight: Tensor, how: Convolution) -> Tensor:
    grouped = weight.unflatten(0, (how.groups, -1))
    return grouped.permute(0, 2, 3, 4, 1) if how.is_transposed else grouped.permute(0, 1, 3, 4, 2)


def correlate(work: Correlation) -> None:
    if depthwise.suits(work.filters):
        depthwise.correlate(work)
    elif winograd.suits(work.windows, work.filters.shape):
        winograd.correlate(work)
    else:
        direct.correlate(work)


def _convolve(weight: Tensor, how: Convolution, input: Tensor, result: Result) -> None:
    """The images are by pixels. A transposed convolution has no epilogue."""
    filters, out = _filters(weight, how), result.out
    if not how.is_transposed:
        return correlate(Correlation(input, filters, how.windows, result))
    phases = list(itertools.product(*(each.phases() for each in how.windows)))
    used = [(down, across) for down, across in phases if down.window.taps and across.window.taps]
    if len(used) < len(phases):
        fill(out) if result.bias is None else copy_into(out, result.bias)
    for down, across in used:
        if (own := out[:, down.positions, across.positions]).numel():
            taps, windows = filters[:, :, down.taps, across.taps], (down.window, across.window)
            correlate(Correlation(input, taps, windows, result._replace(out=own)))


def _are_planes(how: Convolution, x: Tensor, y: Tensor) -> bool:
    """Whether each image of y is a matrix times that of x, where both lie plane by plane."""
    is_plain = how.groups == 1 and is_pointwise(by_pixels(x), by_pixels(y), how.windows)
    is_planar = x.is_contiguous() and y.is_contiguous()
    return is_plain and is_planar and x.shape[2:].numel() >= _LEAST_PLANE


def _multiply_planes(out: Tensor, x: Tensor, weight: Tensor, how: Convolution) -> None:
    matrix = _filters(weight, how)[0, :, 0, 0]
    multiply_into(out, matrix.expand(len(x), -1, -1), x.flatten(2), operation=direct.OPERATION)


def convolution_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    how: Convolution,
    layout: Layout,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    out = allocated(layout)
    if bias is None and not epilogue and _are_planes(how, x, out):
        _multiply_planes(out, x, weight, how)
        return out
    result = Result(bias, residual, out, epilogue)
    return in_chunks(partial(_convolve, weight, how), x, result, weight.nbytes)


def _filters_gradient(sums: Tensor, grad: Tensor, input: Tensor, windows: Windows) -> None:
    if depthwise.suits(sums):
        depthwise.filters_gradient(sums, grad, input, windows)
    elif not winograd.suits(windows, sums.shape):
        direct.filters_gradient(sums, grad, input, windows)
    elif F4 in winograd.allowed_methods():
        winograd_gradient.filters_gradient(sums, grad, input, windows)
    else:
        shifted_gradient.filters_gradient(sums, grad, input, windows)


class _Sums:
    """A result that is the sum of float32 `parts`, each of which is contiguous in some `order`."""

    def __init__(self, result: Tensor, order: Sequence[int], count: int) -> None:
        self._result = ordered = result.permute(*order)
        self._is_direct = count == 1 and ordered.is_contiguous() and result.dtype is torch.float32
        self._all = (
            ordered[None] if self._is_direct else empty((count, *ordered.shape), torch.float32)
        )
        self.parts = self._all.movedim([*range(1, self._all.dim())], [1 + it for it in order])

    def add_up(self) -> None:
        if self._is_direct:
            return
        total = self._all[0]
        if len(self._all) > 1:
            total = sum_rows_into(empty(total.shape, total.dtype), self._all.flatten(1))
        copy_into(self._result, total)


def _backward_by_pixels(
    grad: Tensor, x: Tensor, weight: Tensor, how: Convolution, results: Sequence[Tensor | None]
) -> None:
    """The three gradients share each chunk's copy of `grad`."""
    (grad_x, grad_weight, grad_bias), parts = results, chunks(weight.nbytes, grad, x)
    weight_sums, bias_sums = None, None if grad_bias is None else _Sums(grad_bias, [0], len(parts))
    if grad_weight is not None:
        filters = _filters(grad_weight, how._replace(is_transposed=False))
        order = (1, 2, 3, 4, 0) if depthwise.suits(filters) else range(5)
        weight_sums = _Sums(filters, order, len(parts))
    for part, images in enumerate(parts):
        own_grad = readable(grad[images])
        if weight_sums:
            plain, windowed = (own_grad, readable(x[images]))[:: -1 if how.is_transposed else 1]
            _filters_gradient(weight_sums.parts[part], plain, windowed, how.windows)
        if bias_sums:
            sum_rows_into(bias_sums.parts[part], as_rows(own_grad))
        if grad_x is not None:
            with writable(grad_x[images]) as own:
                _convolve(weight, how.reversed(), own_grad, Result(None, None, own))
    for sums in filter(None, (weight_sums, bias_sums)):
        sums.add_up()


def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, how: Convolution, layouts: Sequence[Layout | None]
) -> tuple[Any, ...]:
    grad_x, grad_weight, grad_bias = results = tuple(it and allocated(it) for it in layouts)
    if grad_x is not None and _are_planes(how, grad, grad_x):
        _multiply_planes(grad_x, grad, weight, how.reversed())
        grad_x = None
    has_room = len(x) * weight.numel() <= x.numel() + grad.numel()  # for each image's own sums
    if grad_weight is not None and has_room and _are_planes(how, grad, x):
        sums = _Sums(grad_weight, range(4), len(x))
        left, right = (each.flatten(2) for each in ((x, grad) if how.is_transposed else (grad, x)))
        multiply_into(sums.parts, left, right.mT, operation=direct.OPERATION)
        sums.add_up()
        grad_weight = None
    if any(each is not None for each in (grad_x, grad_weight, grad_bias)):
        _backward_by_pixels(grad, x, weight, how, (grad_x, grad_weight, grad_bias))
    return results
