"""Convolutions of any kind and layout, as correlations of images whose channels are adjacent."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....runtime.plans import Layout
from ....runtime.recording import empty
from ....spec.convolution import Convolution
from ....spec.epilogues import Epilogue
from ..copies import as_rows, copy_into, fill
from ..gemm.plans import multiply_into
from ..gemm.sinks import Result
from ..rows.sums import sum_rows_into
from . import depthwise, direct, shifted_gradient, winograd, winograd_gradient
from .grids import is_pointwise
from .layouts import allocated, by_pixels, chunks, in_chunks, readable, writable
from .methods import F4
from .problems import Correlation, FilterGradient

__all__ = ["convolution_backward", "convolution_forward", "packed_convolution"]

_LEAST_PLANE = 96  # an image of so many pixels is worth a product of its own


def _filters(weight: Tensor, how: Convolution) -> Tensor:
    """Views a weight as a `Correlation`'s filters: (groups, outputs, rows, columns, channels)."""
    grouped = weight.unflatten(0, (how.groups, -1))
    return grouped.permute(0, 2, 3, 4, 1) if how.is_transposed else grouped.permute(0, 1, 3, 4, 2)


def _correlate(work: Correlation) -> None:
    if depthwise.suits(work.filters):
        depthwise.correlate(work)
    elif winograd.suits(work.windows, work.filters.shape):
        winograd.correlate(work)
    else:
        direct.correlate(work)


def _convolve(weight: Tensor, how: Convolution, input: Tensor, result: Result) -> None:
    """Plans a convolution of images that are by pixels.

    A transposed one is a correlation for each phase of its stride, and has no epilogue.
    """
    filters = _filters(weight, how)
    out = result.out
    if not how.is_transposed:
        return _correlate(Correlation(input, filters, how.windows, result))
    phases = list(itertools.product(*(window.phases() for window in how.windows)))
    used = [(down, across) for down, across in phases if down.window.taps and across.window.taps]
    if len(used) < len(phases):  # no tap reaches some of the outputs
        if result.bias is None:
            fill(out)
        else:
            copy_into(out, result.bias)
    for down, across in used:
        own = out[:, down.positions, across.positions]
        if own.numel():
            taps = filters[:, :, down.taps, across.taps]
            windows = down.window, across.window
            _correlate(Correlation(input, taps, windows, result._replace(out=own)))


def _are_planes(how: Convolution, x: Tensor, y: Tensor) -> bool:
    """Says whether each image of y is a matrix times that of x, where both lie plane by plane."""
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


def packed_convolution(
    x: Tensor,
    panels: Tensor,
    bias: Tensor | None,
    how: Convolution,
    layout: Layout,
    epilogue: Epilogue,
    residual: Tensor | None,
) -> Tensor:
    result = Result(bias, residual, allocated(layout), epilogue)
    return in_chunks(
        partial(direct.correlate_packed, panels, how.windows), x, result, panels.nbytes
    )


def _filters_gradient(work: FilterGradient) -> None:
    if depthwise.suits(work.sums):
        depthwise.filters_gradient(work)
    elif not winograd.suits(work.windows, work.sums.shape):
        direct.filters_gradient(work)
    elif F4 in winograd.allowed_methods():
        winograd_gradient.filters_gradient(work)
    else:
        shifted_gradient.filters_gradient(work)


class _PartialSums:
    """A result that is the sum of float32 `parts`, each contiguous with its axes in `order`."""

    def __init__(self, result: Tensor, order: Sequence[int], count: int) -> None:
        self._result = ordered = result.permute(*order)
        self._is_in_place = count == 1 and ordered.is_contiguous() and result.dtype is torch.float32
        if self._is_in_place:
            self._all = ordered[None]
        else:
            self._all = empty((count, *ordered.shape), torch.float32)
        self.parts = self._all.movedim([*range(1, self._all.dim())], [1 + axis for axis in order])

    def add_up(self) -> None:
        if self._is_in_place:
            return
        total = self._all[0]
        if len(self._all) > 1:
            total = sum_rows_into(empty(total.shape, total.dtype), self._all.flatten(1))
        copy_into(self._result, total)


def _backward_by_pixels(
    grad: Tensor, x: Tensor, weight: Tensor, how: Convolution, results: Sequence[Tensor | None]
) -> None:
    """Plans the gradients that have a result. They share each chunk's copy of `grad`."""
    grad_x, grad_weight, grad_bias = results
    parts = chunks(weight.nbytes, grad, x)
    bias_sums = None if grad_bias is None else _PartialSums(grad_bias, [0], len(parts))
    weight_sums = None
    if grad_weight is not None:
        filters = _filters(grad_weight, how._replace(is_transposed=False))
        order = (1, 2, 3, 4, 0) if depthwise.suits(filters) else range(5)
        weight_sums = _PartialSums(filters, order, len(parts))
    for part, images in enumerate(parts):
        own_grad = readable(grad[images])
        if weight_sums:
            own_x = readable(x[images])
            plain, windowed = (own_x, own_grad) if how.is_transposed else (own_grad, own_x)
            _filters_gradient(FilterGradient(weight_sums.parts[part], plain, windowed, how.windows))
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
    results = tuple(None if layout is None else allocated(layout) for layout in layouts)
    grad_x, grad_weight, grad_bias = results
    if grad_x is not None and _are_planes(how, grad, grad_x):
        _multiply_planes(grad_x, grad, weight, how.reversed())
        grad_x = None
    has_room = len(x) * weight.numel() <= x.numel() + grad.numel()  # for each image's own sums
    if grad_weight is not None and has_room and _are_planes(how, grad, x):
        sums = _PartialSums(grad_weight, range(4), len(x))
        left, right = (x, grad) if how.is_transposed else (grad, x)
        multiply_into(sums.parts, left.flatten(2), right.flatten(2).mT, operation=direct.OPERATION)
        sums.add_up()
        grad_weight = None
    remaining = grad_x, grad_weight, grad_bias
    if any(result is not None for result in remaining):
        _backward_by_pixels(grad, x, weight, how, remaining)
    return results
