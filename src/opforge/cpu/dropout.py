"""Dropout masks from Philox4x32-10, and plain dropout. `opforge.philox` defines the stream."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import memory, philox
from ..jit import (
    INT8,
    INT16,
    INT32,
    INT64,
    Float,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    blocks,
    constant,
    either,
    kernel,
    loop,
    pack_bits,
    shuffle,
    target,
    vectors,
    where,
)
from .tuning import ELEMENT_WORK, threads_for

_CHAINS = 2  # Philox is one long dependency chain, so several vectors of counters run at once
_UNPACKED = 32  # mask bytes at a time
_WORD = 0xFFFFFFFF


def _philox(counter: Sequence[Value], keys: Sequence[Sequence[Value]]) -> list[Value]:
    """Each 32-bit word lives in the low half of a 64-bit lane; the high halves hold rubbish.

    That is the layout of the widening multiply, so no round needs a shuffle.
    """
    a, b, c, d = counter
    for key_low, key_high in keys:
        left, right = (a & _WORD) * philox.MULTIPLIERS[0], (c & _WORD) * philox.MULTIPLIERS[1]
        a, b, c, d = (right >> 32) ^ (b ^ key_low), right, (left >> 32) ^ (d ^ key_high), left
    return [a, b, c, d]


def _kept_bytes(words: Sequence[Value], threshold: Value) -> Value:
    """A mask byte for each counter, from its eight draws."""
    count = words[0].lanes
    a, b, c, d = (word.view(INT32, 2 * count) for word in words)
    low_halves = [2 * lane + side * 2 * count for lane in range(count) for side in (0, 1)]
    ab, cd = (shuffle(pair, low_halves).view(INT64, count) for pair in ((a, b), (c, d)))
    in_order = [lane + side * count for lane in range(count) for side in (0, 1)]
    draws = shuffle([ab, cd], in_order).view(INT16, 8 * count)
    # Comparisons are signed, so both sides have their top bit flipped.
    return pack_bits((draws ^ -0x8000) >= (threshold ^ 0x8000).to(INT16))


@kernel
def _draw_kernel(team: Team, seed: Pointer, bits: Pointer, size: Int, threshold: Int) -> None:
    """Fills `size` bytes of mask, a multiple of `philox.MASK_ALIGNMENT`. `seed` is (2,)."""
    key, offset, count = seed[0], seed[1], _CHAINS * target().lanes // 2
    # Broadcast here, since no pass of the compiler would lift that out of the loop.
    halves = list(zip((key, key >> 32), philox.BUMPS, strict=True))
    keys = [
        [(half + round_ * bump).broadcast(count) for half, bump in halves]
        for round_ in range(philox.ROUNDS)
    ]
    offsets = offset.broadcast(count), (offset >> 32).broadcast(count)
    for first in loop(*team.share(size, philox.MASK_ALIGNMENT), count):
        index = first + constant(range(count), INT64)
        words = _philox([index, index >> 32, *offsets], keys)
        bits[Span(first, count)] = _kept_bytes(words, threshold)


def draw_mask(seed: Tensor, numel: int, p: float) -> Tensor:
    bits = memory.empty((philox.mask_bytes(numel),), torch.uint8)
    threads = threads_for(numel * ELEMENT_WORK // 2)
    _draw_kernel(threads, seed.contiguous(), bits, bits.numel(), philox.threshold(p))
    return bits


def is_kept(mask: Pointer, start: Value, at: Span, packed: bool) -> Value:
    """Reads a mask of bytes or of bits, for the elements at `start` + `at`."""
    if not packed:
        return (mask + start)[at].to(INT32) != 0
    # A span may begin inside a byte. The mask is padded so that these eight bytes exist.
    first = start + at.offset
    bits = ((mask + (first >> 3)).view(torch.int64)[0] >> (first & 7)).to(INT32)
    lane_bits = constant([1 << lane for lane in range(at.lanes)], INT32)
    return bits & lane_bits == lane_bits


def noise(kept: Value, boost: Value) -> Value:
    """Dropout multiplies by this, as stock does, so that dropping NaN or infinity gives NaN."""
    return where(kept, boost, 0.0)


def unpack_mask(team: Team, bits: Pointer, byte_mask: Pointer, numel: Value) -> None:
    """Writes `numel` bits as a byte each, many more at a time than a vector of floats has."""
    places = constant([1, 2, 4, 8, 16, 32, 64, -128] * (_UNPACKED // 8), INT8)
    for first, count in blocks(*team.share(numel, 2 * _UNPACKED), _UNPACKED):
        packed = bits[Span(first >> 3, _UNPACKED // 8)]
        kept = shuffle([packed], [lane // 8 for lane in range(_UNPACKED)]) & places == places
        for whole in either(count == _UNPACKED):
            byte_mask[Span(first, _UNPACKED, None if whole else count)] = kept


@kernel
def _dropout_kernel(
    team: Team,
    x: Pointer,
    mask: Pointer,
    y: Pointer,
    byte_mask: Pointer | None,
    numel: Int,
    boost: Float,
    *,
    packed: bool,
) -> None:
    """y = x * mask * boost, over `numel` elements. `byte_mask` receives the mask as bytes."""
    for at in vectors(*team.share(numel, 128), unroll=4):
        y[at] = x[at] * noise(is_kept(mask, constant(0, INT64), at, packed), boost)
    if byte_mask:
        unpack_mask(team, mask, byte_mask, numel)


def dropout_forward(x: Tensor, bits: Tensor, boost: float) -> tuple[Tensor, Tensor]:
    y, mask = memory.empty(x.shape, x.dtype), memory.empty(x.shape, torch.bool)
    threads = threads_for(x.numel() * ELEMENT_WORK // 4)
    _dropout_kernel(threads, x.contiguous(), bits, y, mask, x.numel(), boost, packed=True)
    return y, mask


def dropout_backward(grad: Tensor, mask: Tensor, boost: float) -> Tensor:
    grad_input = memory.empty(grad.shape, grad.dtype)
    threads = threads_for(grad.numel() * ELEMENT_WORK // 4)
    tensors = grad.contiguous(), mask.contiguous(), grad_input, None
    _dropout_kernel(threads, *tensors, grad.numel(), boost, packed=False)
    return grad_input
