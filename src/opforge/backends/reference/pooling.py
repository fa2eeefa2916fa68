"""Pooling of (images, channels, height, width)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime.plans import Layout
from ...spec.convolution import Windows
from .convolution import margins, taps_of
from .precision import converted, widened

__all__ = ["channel_means", "max_pool"]


def max_pool(x: Tensor, windows: Windows, layout: Layout) -> Tensor:
    padded = F.pad(x, margins(windows, x.shape[2:], layout.shape[2:]), value=-torch.inf)
    peaks = torch.stack([*taps_of(padded, windows, layout.shape[2:])]).amax(0)
    return converted(peaks, layout.dtype, layout.strides)


def channel_means(x: Tensor) -> Tensor:
    """Returns the mean of each channel of each image, as (images, channels)."""
    return converted(widened(x).mean((2, 3)), x.dtype)
