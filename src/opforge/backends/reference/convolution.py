"""Convolutions of (images, channels, height, width), as one product for each tap."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.plans import Layout
from ...spec.convolution import Convolution, Windows
from ...spec.epilogues import Epilogue
from ...spec.quantised import INT8_WEIGHTS, QuantisedForm
from .linear import finished
from .precision import converted, widened
from .quantised import quantised_rows

__all__ = ["convolution_backward", "convolution_forward", "quantised_convolution"]


def margins(windows: Windows, inputs: Sequence[int], outputs: Sequence[int]) -> list[int]:
    """Returns the amounts for `F.pad` with which the windows cover the padded input exactly."""
    down, across = windows
    bottom = down.inputs(outputs[0]) + down.padding - inputs[0]
    right = across.inputs(outputs[1]) + across.padding - inputs[1]
    return [across.padding, right, down.padding, bottom]


def taps_of(padded: Tensor, windows: Windows, outputs: Sequence[int]) -> Iterator[Tensor]:
    """Yields the view of the padded input that each tap reads."""
    down, across = windows
    for i, j in itertools.product(range(down.taps), range(across.taps)):
        view = padded[..., i * down.dilation :: down.stride, j * across.dilation :: across.stride]
        yield view[..., : outputs[0], : outputs[1]]


def _grouped(x: Tensor, groups: int, axis: int = 1) -> Tensor:
    return widened(x).unflatten(axis, (groups, -1))


def _reads(x: Tensor, how: Convolution, outputs: Sequence[int]) -> Iterator[Tensor]:
    padded = F.pad(_grouped(x, how.groups), margins(how.windows, x.shape[2:], outputs))
    return taps_of(padded, how.windows, outputs)


def _convolved(x: Tensor, weight: Tensor, how: Convolution, size: Sequence[int]) -> Tensor:
    matrices = _grouped(weight, how.groups, 0).flatten(3).unbind(3)
    if not how.is_transposed:
        pairs = zip(_reads(x, how, size), matrices, strict=True)
        terms = [torch.einsum("ngchw,goc->ngohw", view, matrix) for view, matrix in pairs]
        return torch.stack(terms).sum(0).flatten(1, 2)
    edges = margins(how.windows, size, x.shape[2:])
    x = _grouped(x, how.groups)
    padded = F.pad(x.new_zeros(*x.shape[:2], weight.shape[1], *size), edges)
    for view, matrix in zip(taps_of(padded, how.windows, x.shape[3:]), matrices, strict=True):
        view += torch.einsum("ngohw,goc->ngchw", x, matrix)
    return F.pad(padded, [-edge for edge in edges]).flatten(1, 2)


def convolution_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    how: Convolution,
    layout: Layout,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    """Returns epilogue(sums + bias) in this layout. A transposed convolution has no epilogue."""
    sums = _convolved(x, weight, how, layout.shape[2:]).movedim(1, 3)
    result = finished(sums, bias, epilogue, None if residual is None else residual.movedim(1, 3))
    return converted(result.movedim(3, 1), layout.dtype, layout.strides)


def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, how: Convolution, layouts: Sequence[Layout | None]
) -> tuple[Any, ...]:
    """Returns those gradients of x, the weight and the bias that have a layout."""
    windowed, plain = (grad, x) if how.is_transposed else (x, grad)
    reads = _reads(windowed, how, plain.shape[2:])
    plain = _grouped(plain, how.groups)
    grads = (
        _convolved(grad, weight, how.reversed(), x.shape[2:]),
        torch.stack([torch.einsum("ngchw,ngohw->goc", view, plain) for view in reads], 3),
        widened(grad).sum((0, 2, 3)),
    )
    return tuple(
        layout and converted(result.reshape(layout.shape), layout.dtype, layout.strides)
        for result, layout in zip(grads, layouts, strict=True)
    )


def quantised_convolution(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    how: Convolution,
    layout: Layout,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    """Convolves with weights that are one int8 matrix of (taps * outputs, channels)."""
    form = QuantisedForm(how.taps * layout.shape[1], x.shape[1], INT8_WEIGHTS)
    wide = widened(x[:0]).dtype
    rows = quantised_rows(packed, form, None, wide)
    weight = rows.view(how.windows[0].taps, how.windows[1].taps, -1, form.depth).permute(2, 3, 0, 1)
    return convolution_forward(x, weight, bias, how, layout, epilogue, residual)
