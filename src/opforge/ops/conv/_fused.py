"""The nodes that a compiled graph has in place of convolutions, batch norms and pooling.

The three convolutions take (layout, input, weight, bias, norm, eps, how, epilogue, residual), where
`norm` is None or a batch norm's (mean, variance, weight, bias). A batch norm is a scale and a shift
in the epilogue. They are worked out in each call, so no copy of any weight can go stale. A program
that owns its weights works them out once, and passes them as the bias.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend, CpuBackend
from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...runtime.memory import dense_strides
from ...runtime.plans import Layout
from ...spec.convolution import Convolution, Windows
from ...spec.epilogues import AFFINE, Epilogue
from ..gemm._packed import check_panels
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


@declare("graph::batch_norm_affine", prepares_weights=True)
def _batch_norm_affine(backend: Backend, *operands: Any) -> Tensor:
    return backend.batch_norm_affine(*operands)


@declare("graph::packed_convolution", label=_label("packed_convolution"), takes_layout=True)
def _convolve_packed(
    backend: CpuBackend,
    layout: Layout,
    x: Tensor,
    panels: Tensor,
    bias: Tensor | None,
    how: Convolution,
    epilogue: Epilogue,
    residual: Tensor | None,
) -> Tensor:
    """Convolves with the filters of one group, which were packed as (taps * channels, outputs)."""
    check_panels(backend, panels, how.taps * x.shape[1], layout.shape[1])
    residual = None if residual is None else as_images(residual)
    options = how, _as_images_layout(layout), epilogue, residual
    return like(x, backend.packed_convolution(as_images(x), panels, bias, *options))


@declare("graph::group_norm", label=_label("group_norm"), takes_layout=True)
def _group_norm(
    backend: CpuBackend,
    layout: Layout,
    x: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    groups: int,
    eps: float,
    epilogue: Epilogue,
    _: None,
) -> Tensor:
    check.shape(x.shape[1:2], **check.present(gain=gain, shift=shift))
    if groups < 1 or x.shape[1] % groups:
        raise check.ArgumentError(f"groups must divide the channels, but got {groups}")
    out = torch.empty_strided(layout.shape, layout.strides, device="meta")
    if not (out.is_contiguous() or out.movedim(1, -1).is_contiguous()):
        layout = layout._replace(strides=dense_strides(layout.shape))
    return backend.group_norm(x, gain, shift, groups, eps, layout, epilogue)


@declare("graph::max_pool", takes_layout=True)
def _max_pool(backend: Backend, layout: Layout, x: Tensor, windows: Windows) -> Tensor:
    return backend.max_pool(x, windows, layout)


@declare("graph::channel_means", label="mean")
def _channel_means(backend: Backend, x: Tensor) -> Tensor:
    return backend.channel_means(x)
