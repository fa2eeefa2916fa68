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
from ...spec.quantised import Format
from .linear import finished
from .precision import converted, widened
from .quantised import quantised_rows

__all__ = ["convolution_backward", "convolution_forward", "quantised_convolution"]


def margins(windows: Windows, inputs: Sequence[int], outputs: Sequence[int]) -> list[int]:
    """For `F.pad`, so that the windows cover the padded input exactly."""
    ends = [it.inputs(count) + it.padding for it, count in zip(windows, outputs, strict=True)]
    return [windows[1].padding, ends[1] - inputs[1], windows[0].padding, ends[0] - inputs[0]]


def taps_of(padded: Tensor, windows: Windows, outputs: Sequence[int]) -> Iterator[Tensor]:
    """The view that each tap reads."""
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
        terms = [torch.einsum("ngchw,goc->ngohw", *each) for each in pairs]
        return torch.stack(terms).sum(0).flatten(1, 2)
    edges, x = margins(how.windows, size, x.shape[2:]), _grouped(x, how.groups)
    padded = F.pad(x.new_zeros(*x.shape[:2], weight.shape[1], *size), edges)
    for view, matrix in zip(taps_of(padded, how.windows, x.shape[3:]), matrices, strict=True):
        view += torch.einsum("ngohw,goc->ngchw", x, matrix)
    return F.pad(padded, [-each for each in edges]).flatten(1, 2)


def convolution_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    how: Convolution,
    layout: Layout,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    """epilogue(the sums + bias), with this layout. A transposed convolution has no epilogue."""
    sums = _convolved(x, weight, how, layout.shape[2:]).movedim(1, 3)
    result = finished(sums, bias, epilogue, None if residual is None else residual.movedim(1, 3))
    return converted(result.movedim(3, 1), layout.dtype, layout.strides)


def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, how: Convolution, layouts: Sequence[Layout | None]
) -> tuple[Any, ...]:
    """Returns those gradients of x, the weight and the bias that have a layout."""
    windowed, plain = (grad, x) if how.is_transposed else (x, grad)
    reads, plain = _reads(windowed, how, plain.shape[2:]), _grouped(plain, how.groups)
    grads = (
        _convolved(grad, weight, how.reversed(), x.shape[2:]),
        torch.stack([torch.einsum("ngchw,ngohw->goc", each, plain) for each in reads], 3),
        widened(grad).sum((0, 2, 3)),
    )
    pairs = zip(grads, layouts, strict=True)
    return tuple(it and converted(own.reshape(it.shape), it.dtype, it.strides) for own, it in pairs)


def quantised_convolution(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    how: Convolution,
    layout: Layout,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    """The weights are a matrix of 8 bits, (taps * outputs, channels)."""
    form, wide = Format(how.taps * layout.shape[1], x.shape[1], 8), widened(x[:0]).dtype
    rows = quantised_rows(packed, form, None, wide)
    weight = rows.view(how.windows[0].taps, how.windows[1].taps, -1, form.depth).permute(2, 3, 0, 1)
    return convolution_forward(x, weight, bias, how, layout, epilogue, residual)
