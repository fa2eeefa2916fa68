"""Stock's convolutions over one axis or two, and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import costs
from ...dispatch.declaring import declare
from ...dispatch.planning import decline_if
from ...runtime import internals
from ...runtime.plans import Layout
from ...spec.convolution import Convolution, windows_of

Ints = Sequence[int]


def as_images(x: Tensor) -> Tensor:
    """Gives a signal, which is (batch, channels, width), a height of 1."""
    return x.unsqueeze(2) if x.dim() == 3 else x


def images_layout(shape: Ints, dtype: torch.dtype, is_channels_last: bool) -> Layout:
    _, channels, height, width = shape
    within = (1, width * channels, channels) if is_channels_last else (height * width, width, 1)
    return Layout(tuple(shape), (channels * height * width, *within), dtype)


def for_each_axis(name: str, values: Ints, axes: int, least: int) -> Ints:
    """Checks an option with one number for each axis or one for all, and returns the former."""
    if len(values) not in (1, axes) or min(values) < least:
        raise check.ArgumentError(
            f"{name} must be {axes} numbers of {least} or more, but got {values}"
        )
    return [*values] * (axes // len(values))


def checked(
    x: Tensor,
    weight_shape: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool = False,
    output_padding: Ints = (0,),
    groups: int = 1,
) -> tuple[Convolution, tuple[int, ...]]:
    """Checks a convolution's shapes. Returns its description, and the result's shape as images."""
    if x.dim() not in (3, 4) or len(weight_shape) != x.dim() or 0 in (*x.shape, *weight_shape):
        raise check.ArgumentError("input and weight must have 3 or 4 dimensions, none of them 0")
    axes = x.dim() - 2
    leading, inner, *taps = weight_shape
    windows = windows_of(
        taps,
        for_each_axis("stride", stride, axes, 1),
        for_each_axis("padding", padding, axes, 0),
        for_each_axis("dilation", dilation, axes, 1),
    )
    extras = [0, *for_each_axis("output_padding", output_padding, axes, 0)][-2:]
    if groups < 1 or leading % groups:
        raise check.ArgumentError(f"groups must divide {leading}, but got {groups}")
    channels, outputs = (leading, inner * groups) if transposed else (inner * groups, leading)
    check.shape((x.shape[0], channels, *x.shape[2:]), input=x)
    sizes = []
    for window, size, extra in zip(windows, as_images(x).shape[2:], extras, strict=True):
        sizes.append(window.inputs(size, extra) if transposed else window.outputs(size))
        if sizes[-1] < 1 or extra >= (window.stride if transposed else 1):
            raise check.ArgumentError("the window does not fit the input and its padding")
    return Convolution(windows, groups, transposed), (x.shape[0], outputs, *sizes)


def checked_call(
    x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> tuple[Convolution, Layout]:
    """Checks the arguments of `aten::convolution`. Returns its description and result's layout."""
    given = check.present(bias=bias)
    check.alike(input=x, weight=weight, **given)
    how, shape = checked(x, weight.shape, *options)
    check.shape(shape[1:2], **given)
    return how, images_layout(shape, x.dtype, _is_channels_last(x, weight))


def _is_channels_last(x: Tensor, weight: Tensor) -> bool:
    """Returns whether stock's results are channels-last. It makes a signal contiguous first."""
    if x.dim() == 4 and internals.is_channels_last(x):
        return True
    return internals.is_channels_last(as_images(weight))


def like(x: Tensor, images: Tensor) -> Tensor:
    """Undoes `as_images` for a result, if `x` is a signal."""
    return images.squeeze(2) if x.dim() == 3 else images


def _is_small(x: Tensor, weight: Tensor, *_: Any) -> bool:
    return costs.is_small_convolution(x, weight)


def _by_torch(*args: Any) -> Tensor:
    """Calls what `aten::convolution` itself calls. The last four settings are cuDNN's."""
    return internals.convolution(*args, False, False, False, False)


@declare("aten::convolution", is_small=_is_small, fallback=_by_torch, cpu_only=True)
def forward(
    backend: Backend, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    how, out = checked_call(x, weight, bias, *options)
    decline_if(costs.stock_convolution_loses, weight, how, out, False)
    return like(x, backend.convolution_forward(as_images(x), as_images(weight), bias, how, out))


@declare(
    "aten::convolution_backward",
    is_small=lambda _, *others: _is_small(*others),
    cpu_only=True,
)
def backward(
    backend: Backend, grad: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any
) -> Any:
    *geometry, needs = options
    check.alike(grad_output=grad, input=x)
    how, out = checked_call(x, weight, None, *geometry)
    check.shape(out.shape if x.dim() == 4 else (*out.shape[:2], out.shape[3]), grad_output=grad)
    decline_if(costs.stock_convolution_loses, weight, how, out, True)
    is_last = _is_channels_last(x, weight)
    images, filters = as_images(x), as_images(weight)
    layouts = (
        images_layout(images.shape, x.dtype, is_last),
        images_layout(filters.shape, x.dtype, is_last),
        Layout(out.shape[1:2], (1,), x.dtype),
    )
    wanted = [
        layout if is_needed else None for layout, is_needed in zip(layouts, needs, strict=True)
    ]
    *grads, grad_bias = backend.convolution_backward(as_images(grad), images, filters, how, wanted)
    return *(None if found is None else like(x, found) for found in grads), grad_bias
