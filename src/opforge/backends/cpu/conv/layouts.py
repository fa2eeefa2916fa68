"""Brings images of any layout to the kernels, and their results back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from ....jit import ceil_div, max_threads
from ....runtime.plans import Layout
from ....runtime.recording import empty
from ..copies import contiguous, copy_into
from ..gemm.sinks import Result
from .grids import is_even

_CHUNK_BYTES = 4 << 20  # for each thread, of the images that change their layout at a time
_MOST_CHUNKS = 64


def allocated(layout: Layout) -> Tensor:
    return empty(layout.shape, layout.dtype, layout.strides)


def by_pixels(x: Tensor) -> Tensor:
    """Views (images, channels, height, width) as (images, height, width, channels)."""
    return x.permute(0, 2, 3, 1)


def _is_readable(x: Tensor) -> bool:
    has_adjacent_channels = x.stride(1) == 1 or x.shape[1] == 1
    return has_adjacent_channels and is_even(by_pixels(x)) and 0 not in x.stride()


def readable(x: Tensor) -> Tensor:
    """Returns x by pixels, evenly spaced and with adjacent channels. It copies only if it must."""
    return by_pixels(x) if _is_readable(x) else contiguous(by_pixels(x))


@contextmanager
def writable(out: Tensor) -> Iterator[Tensor]:
    """Yields contiguous images by pixels: a view of `out`, or a buffer to be copied to it."""
    pixels = by_pixels(out)
    own = pixels if pixels.is_contiguous() else empty(pixels.shape, out.dtype)
    yield own
    if own is not pixels:
        copy_into(pixels, own)


def chunks(weight_bytes: int, *tensors: Tensor) -> list[slice]:
    """Cuts the batch into chunks whose copies stay in cache, yet are large beside the weights."""
    images = len(tensors[0])
    copied = sum(tensor.nbytes for tensor in tensors if not _is_readable(tensor))
    count = copied // max(_CHUNK_BYTES * max_threads(), 4 * weight_bytes)
    size = ceil_div(images, max(min(count, _MOST_CHUNKS), 1))
    return [slice(first, first + size) for first in range(0, images, size)]


def in_chunks(
    plan: Callable[[Tensor, Result], None], x: Tensor, result: Result, weight_bytes: int = 0
) -> Tensor:
    """Calls `plan` with each chunk's input and result, by pixels, and returns the whole output."""
    bias, residual, out, epilogue = result
    bias = None if bias is None else contiguous(bias)
    for images in chunks(weight_bytes, x, out):
        addend = None if residual is None else contiguous(by_pixels(residual[images]))
        with writable(out[images]) as own:
            plan(readable(x[images]), Result(bias, addend, own, epilogue))
    return out
