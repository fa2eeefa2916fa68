"""The nodes that a compiled graph has in place of convolutions, batch norms and pooling.

The three convolutions take (layout, input, weight, bias, norm, eps, how, epilogue, residual), where
`norm` is None or a batch norm's (mean, variance, weight, bias). A batch norm is a scale and a shift
in the epilogue. They are worked out in each call, so no copy of any weight can go stale.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch.declaring import declare
from ...runtime.plans import Layout
from ...spec.convolution import Convolution, Windows
from ...spec.epilogues import AFFINE, Epilogue
from ._convolution import as_images, like


def _as_images_layout(layout: Layout) -> Layout:
    """Gives a signal, which is (batch, channels, width), a height of 1."""
    if len(layout.shape) == 4:
        return layout
    (images, channels, width), (*leading, step), dtype = layout
    return Layout((images, channels, 1, width), (*leading, width * step, step), dtype)


def _convolve(
    backend: Backend,
    layout: Layout,
    x: Tensor,
    weight: Tensor | None,
    bias: Any,
    norm: Sequence[Any] | None,
    eps: float,
    how: Convolution,
    epilogue: Epilogue,
    residual: Tensor | None,
) -> Tensor:
    if norm:
        mean, variance, gain, shift = norm
        bias = backend.batch_norm_affine(mean, variance, gain, shift, bias, eps)
    if weight is None:  # a batch norm alone is a depthwise convolution of one tap
        weight, bias = bias[0].view(-1, 1, 1, 1), bias[1]
    is_quantised = weight.dtype is torch.uint8
    run = backend.quantised_convolution if is_quantised else backend.convolution_forward
    residual = None if residual is None else as_images(residual)
    layout = _as_images_layout(layout)
    return like(x, run(as_images(x), as_images(weight), bias, how, layout, epilogue, residual))


def _label(name: str) -> Callable[..., str]:
    return lambda *args: "+".join([name, *args[-2]]).replace(AFFINE, "batch_norm")


declare("graph::convolution", label=_label("convolution"), takes_layout=True)(_convolve)
declare("graph::batch_norm", label=_label("batch_norm"), takes_layout=True)(_convolve)
declare("graph::quantised_convolution", label=_label("convolution_int8"), takes_layout=True)(
    _convolve
)


@declare("graph::max_pool", takes_layout=True)
def _max_pool(backend: Backend, layout: Layout, x: Tensor, windows: Windows) -> Tensor:
    return backend.max_pool(x, windows, layout)


@declare("graph::channel_means", label="mean")
def _channel_means(backend: Backend, x: Tensor) -> Tensor:
    return backend.channel_means(x)
