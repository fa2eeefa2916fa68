"""Dropout masks from Philox4x32-10, and plain dropout. `opforge.spec.philox` defines the stream."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec import philox
from ...spec.extents import Extents
from . import devices, tuning
from .devices import dense, launch
from .language import Block, Float, Int, Pointer, load, store
from .lines import SIZES, Lines, block_at, launch_over_lines, lines_of
from .tuning import ONE_VALUE, ceil_div

_ROUNDS = tl.constexpr(philox.ROUNDS)


@triton.jit(do_not_specialize=["threshold"])
def _draw_kernel(
    seed: Pointer, bits: Pointer, size: Int, threshold: Int, BYTES: tl.constexpr
) -> None:
    """Fills `size` bytes of mask. The seed is read here, so a CUDA graph sees it change."""
    key, offset = tl.load(seed), tl.load(seed + 1)
    index = tl.program_id(0).to(tl.int64) * BYTES + tl.arange(0, BYTES)
    low, high = index.to(tl.uint32), (index >> 32).to(tl.uint32)
    words = tl.philox(key, low, high, offset.to(tl.uint32), (offset >> 32).to(tl.uint32), _ROUNDS)
    # A half reaches the threshold if, at the top of a word, it reaches the threshold moved there.
    least = threshold.to(tl.uint32) << 16
    verdicts = tl.full((BYTES,), 0, tl.int32)
    for word in tl.static_range(4):
        verdicts |= tl.where(words[word] << 16 >= least, 1 << 2 * word, 0)
        verdicts |= tl.where(words[word] >= least, 2 << 2 * word, 0)
    tl.store(bits + index, verdicts.to(tl.uint8), index < size)


def draw_mask(seed: Tensor, numel: int, p: float) -> Tensor:
    size = philox.mask_bytes(numel)
    bits = devices.empty(seed, (size,), torch.uint8)
    arguments = seed.contiguous(), bits, size, philox.threshold(p), tuning.DRAW_BYTES
    launch(_draw_kernel, seed, ceil_div(size, tuning.DRAW_BYTES), tuning.DRAW_WARPS, *arguments)
    return bits


@triton.jit
def is_kept(
    mask: Pointer, start: Int, lines: Lines, TILE: tl.constexpr, PACKED: tl.constexpr
) -> Block:
    """Reads a mask of bytes or of bits, for a block of the lines."""
    if PACKED:
        # A vector's bits share a byte, which is loaded once, by the thread that has the vector.
        at, inside = block_at(start, lines, TILE, EVERY=TILE.vector)
        bits = tl.load(mask + (at >> 3), inside, other=0).to(tl.int32) >> (at & 7).to(tl.int32)
        kept = tl.expand_dims(bits, -1) & (1 << tl.arange(0, TILE.vector)) != 0
        return tl.reshape(kept, TILE.outers, TILE.block, TILE.columns)
    else:
        at, inside = block_at(start, lines, TILE)
        return tl.load(mask + at, inside, other=0) != 0


@triton.jit
def dropped(value: Block, kept: Block, boost: Float) -> Block:
    """Applies a mask by multiplying, as stock does, so that a dropped NaN or infinity gives NaN."""
    return value * tl.where(kept, boost, 0.0)


@triton.jit(do_not_specialize=SIZES)
def _dropout_kernel(
    x: Pointer,
    mask: Pointer,
    y: Pointer,
    byte_mask: Pointer,
    boost: Float,
    PACKED: tl.constexpr,
    outer: Int,
    width: Int,
    inner: Int,
    TILE: tl.constexpr,
) -> None:
    """Computes y = x * mask * boost. `byte_mask`, unless None, receives the mask as bytes."""
    lines = lines_of(tl.program_id(0), outer, width, inner, TILE)
    at, inside = block_at(0, lines, TILE)
    kept = is_kept(mask, 0, lines, TILE, PACKED)
    store(y + at, dropped(load(x + at, inside), kept, boost), inside)
    if byte_mask is not None:
        tl.store(byte_mask + at, kept, inside)


def _dropped(
    x: Tensor, mask: Tensor, byte_mask: Tensor | None, boost: float, packed: bool
) -> Tensor:
    """Launches dropout. Nothing is reduced, so each element is a line of its own."""
    y = devices.empty(x, x.shape)
    arguments = *dense(x, mask), y, byte_mask, boost, packed
    launch_over_lines(_dropout_kernel, Extents(1, 1, x.numel()), ONE_VALUE, *arguments)
    return y


def dropout_forward(x: Tensor, bits: Tensor, boost: float) -> tuple[Tensor, Tensor]:
    mask = devices.empty(x, x.shape, torch.bool)
    return _dropped(x, bits, mask, boost, packed=True), mask


def dropout_backward(grad: Tensor, mask: Tensor, boost: float) -> Tensor:
    return _dropped(grad, mask, None, boost, packed=False)


def apply_mask(x: Tensor, bits: Tensor, boost: float) -> Tensor:
    return _dropped(x, bits, None, boost, packed=True)
