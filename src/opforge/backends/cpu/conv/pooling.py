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
from ..tuning import ELEMENT_WORK, threads_for
from .depthwise import slide
from .grids import grid_of
from .layouts import allocated, in_chunks, readable

__all__ = ["channel_means", "max_pool"]

_CHANNELS = 64  # in a task
_SUM_BLOCK = 256  # pixels summed apart from the total, which keeps rounding errors small


def max_pool(x: Tensor, windows: Windows, layout: Layout) -> Tensor:
    result = Result(None, None, allocated(layout))
    return in_chunks(lambda input, own: slide(input, None, windows, own), x, result)


@kernel
def _means_kernel(
    team: Team, input: Pointer, means: Pointer, images: Int, pixels: Int, channels: Int, stride: Int
) -> None:
    parts = ceil_div(channels, _CHANNELS)
    for task in loop(*team.share(images * parts)):
        image, first = task // parts, task % parts * _CHANNELS
        for at in vectors(first, minimum(first + _CHANNELS, channels), joined=4):
            total = Variable(zeros(at.lanes))
            for start, count in blocks(image * pixels, (image + 1) * pixels, _SUM_BLOCK):
                partial = Variable(zeros(at.lanes))
                for pixel in loop(start, start + count):
                    partial += (input + pixel * stride)[at]
                total += partial
            (means + image * channels)[at] = total / pixels.to(FLOAT32)


def channel_means(x: Tensor) -> Tensor:
    input, means = readable(x), empty(x.shape[:2], x.dtype)
    sizes = len(x), x.shape[2:].numel(), x.shape[1], grid_of(input)[-1]
    _means_kernel(threads_for(x.numel() * ELEMENT_WORK // 8), input, means, *sizes)
    return means
