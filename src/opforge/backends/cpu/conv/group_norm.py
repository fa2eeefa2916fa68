"""Group norm in inference: batch norm's two passes for each image, with other statistics."""

import torch
from torch import Tensor

from ....jit import (
    FLOAT32,
    FLOAT64,
    Float,
    Int,
    Pointer,
    Team,
    Variable,
    fold,
    kernel,
    loop,
    maximum,
    sqrt,
    target,
    vectors,
    zeros,
)
from ....runtime.plans import Layout
from ....runtime.recording import empty
from ....spec.epilogues import Epilogue
from ..copies import all_contiguous, converted
from ..tuning import ELEMENT_WORK, threads_for
from .channels import ChannelAxes, channel_sums, mapped, totals_over_parts

__all__ = ["group_norm"]


@kernel
def _group_statistics_kernel(
    team: Team,
    sums: Pointer,
    centres: Pointer,
    gain: Pointer | None,
    shift: Pointer | None,
    means: Pointer,
    factors: Pointer,
    axes: ChannelAxes,
    parts: Int,
    groups: Int,
    eps: Float,
) -> None:
    """Gives each channel of each image its group's mean, and the factors that `mapped` takes."""
    channels = axes.channels
    width = channels // groups
    count = axes.per_channel
    elements = count * width.to(FLOAT32).to(FLOAT64)
    for task in loop(*team.share(axes.images * groups)):
        image = task // groups
        first = task % groups * width
        own_sums = sums + image * parts * 2 * channels
        own_centres = centres + image * channels
        # These are about one value of the group, so that a large mean cancels no digits.
        origin = own_centres[first].to(FLOAT64)
        total, squares = (Variable(zeros(target().lanes, FLOAT64)) for _ in range(2))
        for at in vectors(first, first + width):
            linear, square = totals_over_parts(own_sums, parts, channels, at)
            offset = at.fill(own_centres[at].to(FLOAT64) - origin, 0.0)
            total += linear + offset * count
            squares += square + offset * (linear + linear + offset * count)
        mean = fold(total) / elements
        variance = maximum(fold(squares) / elements - mean * mean, 0.0).to(FLOAT32)
        inverse = 1.0 / sqrt(variance + eps)
        for at in vectors(first, first + width):
            (means + image * channels)[at] = (origin + mean).to(FLOAT32)
            (factors + 2 * image * channels)[at] = inverse * gain[at] if gain else inverse
            (factors + (2 * image + 1) * channels)[at] = shift[at] if shift else zeros(at.lanes)


def group_norm(
    x: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    groups: int,
    eps: float,
    layout: Layout,
    epilogue: Epilogue,
) -> Tensor:
    """Returns the result in `layout`, which is contiguous or has adjacent channels."""
    strides = zip(x.shape, x.stride(), layout.strides, strict=True)
    if any(size > 1 and own != wanted for size, own, wanted in strides):
        x = converted(x, x.dtype, layout.strides)
    axes = ChannelAxes.of_each_image(x)
    images, channels = x.shape[:2]
    centres = converted(x.as_strided(x.shape[:2], x.stride()[:2]), torch.float32, (channels, 1))
    sums = channel_sums(x, None, centres, axes)
    means = empty((images, channels), torch.float32)
    factors = empty((images, 2, channels), torch.float32)
    tensors = sums, centres, *all_contiguous((gain, shift)), means, factors
    threads = threads_for(sums.numel() * ELEMENT_WORK)
    _group_statistics_kernel(threads, *tensors, axes, sums.shape[1], groups, eps)
    return mapped(x, None, means, factors, axes, epilogue)
