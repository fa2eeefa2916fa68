"""Pooling over windows, and over whole images."""

from torch import Tensor

from ....jit import (
    FLOAT32,
    Int,
    Pointer,
    Team,
    Variable,
    blocks,
    ceil_div,
    kernel,
    loop,
    minimum,
    vectors,
    zeros,
)
from ....runtime.plans import Layout
from ....runtime.recording import empty
from ....spec.convolution import Windows
from ..gemm.sinks import Result
from ..tuning import ELEMENT_WORK, split_for
from .depthwise import reduce_windows
from .grids import grid_of
from .layouts import allocated, in_chunks, readable

__all__ = ["channel_means", "max_pool"]

_TASK_CHANNELS = 64
_SUM_BLOCK = 256  # pixels summed apart from the total, which keeps rounding errors small


def max_pool(x: Tensor, windows: Windows, layout: Layout) -> Tensor:
    result = Result(None, None, allocated(layout))
    return in_chunks(lambda input, own: reduce_windows(input, None, windows, own), x, result)


@kernel
def _means_kernel(
    team: Team, input: Pointer, means: Pointer, images: Int, pixels: Int, channels: Int, stride: Int
) -> None:
    """Averages each image's pixels, which lie `stride` apart, into (images, channels)."""
    parts = ceil_div(channels, _TASK_CHANNELS)
    for task in loop(*team.share(images * parts)):
        image = task // parts
        first = task % parts * _TASK_CHANNELS
        for at in vectors(first, minimum(first + _TASK_CHANNELS, channels), joined=4):
            total = Variable(zeros(at.lanes))
            for start, count in blocks(image * pixels, (image + 1) * pixels, _SUM_BLOCK):
                partial = Variable(zeros(at.lanes))
                for pixel in loop(start, start + count):
                    partial += (input + pixel * stride)[at]
                total += partial
            (means + image * channels)[at] = total / pixels.to(FLOAT32)


def channel_means(x: Tensor) -> Tensor:
    images, channels = x.shape[:2]
    input = readable(x)
    means = empty((images, channels), x.dtype)
    split = split_for(x.numel() * ELEMENT_WORK // 8)
    stride = grid_of(input).column_stride
    _means_kernel(split, input, means, images, x.shape[2:].numel(), channels, stride)
    return means
