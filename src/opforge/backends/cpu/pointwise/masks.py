"""The drawing of dropout masks from Philox4x32-10. `opforge.spec.philox` defines the stream."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ....jit import (
    INT16,
    INT32,
    INT64,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    constant,
    kernel,
    loop,
    pack_bits,
    shuffle,
    target,
)
from ....runtime.recording import empty
from ....spec import philox
from ..copies import contiguous
from ..tuning import ELEMENT_WORK, split_for

__all__ = ["draw_mask"]

_CHAINS = 2  # Philox is one long dependency chain, so several vectors of counters run at once
_WORD = 0xFFFFFFFF


def _philox(counter: Sequence[Value], keys: Sequence[Sequence[Value]]) -> list[Value]:
    """Runs the rounds of Philox on a vector of counters, given each round's two key words.

    Each 32-bit word lives in the low half of a 64-bit lane, and the high halves hold rubbish. That
    is the layout of the widening multiply, so no round needs a shuffle.
    """
    a, b, c, d = counter
    for key_low, key_high in keys:
        left = (a & _WORD) * philox.MULTIPLIERS[0]
        right = (c & _WORD) * philox.MULTIPLIERS[1]
        a = (right >> 32) ^ (b ^ key_low)
        b = right
        c = (left >> 32) ^ (d ^ key_high)
        d = left
    return [a, b, c, d]


def _kept_bytes(words: Sequence[Value], threshold: Value) -> Value:
    """Returns a mask byte for each counter, from its eight draws."""
    count = words[0].lanes
    a, b, c, d = (word.view(INT32, 2 * count) for word in words)
    low_halves = [2 * lane + side * 2 * count for lane in range(count) for side in (0, 1)]
    ab, cd = (shuffle(pair, low_halves).view(INT64, count) for pair in ((a, b), (c, d)))
    in_order = [lane + side * count for lane in range(count) for side in (0, 1)]
    draws = shuffle([ab, cd], in_order).view(INT16, 8 * count)
    # Comparisons are signed, so both sides have their top bit flipped.
    return pack_bits((draws ^ -0x8000) >= (threshold ^ 0x8000).to(INT16))


def mask_drawer(seed: Pointer, threshold: Value) -> Callable[[Pointer, Value, Value], None]:
    """Returns `draw(bits, first, stop)`, which writes that range of mask bytes at `bits`.

    It may go on to the next multiple of `philox.MASK_ALIGNMENT` bytes.
    """
    key = seed[0]
    offset = seed[1]
    count = _CHAINS * target().lanes // 2
    # Broadcast here, since no pass of the compiler would lift that out of the loop.
    halves = list(zip((key, key >> 32), philox.BUMPS, strict=True))
    keys = [
        [(half + round_ * bump).broadcast(count) for half, bump in halves]
        for round_ in range(philox.ROUNDS)
    ]
    offsets = offset.broadcast(count), (offset >> 32).broadcast(count)

    def draw(bits: Pointer, first: Value, stop: Value) -> None:
        for byte in loop(first, stop, count):
            index = byte + constant(range(count), INT64)
            words = _philox([index, index >> 32, *offsets], keys)
            bits[Span(byte - first, count)] = _kept_bytes(words, threshold)

    return draw


@kernel
def _draw_kernel(team: Team, seed: Pointer, bits: Pointer, size: Int, threshold: Int) -> None:
    """Fills `size` bytes of mask, a multiple of `philox.MASK_ALIGNMENT`. `seed` is (2,)."""
    first, stop = team.share(size, philox.MASK_ALIGNMENT)
    mask_drawer(seed, threshold)(bits + first, first, stop)


def draw_mask(seed: Tensor, numel: int, p: float) -> Tensor:
    bits = empty((philox.mask_bytes(numel),), torch.uint8)
    split = split_for(numel * ELEMENT_WORK // 2)
    _draw_kernel(split, contiguous(seed), bits, bits.numel(), philox.threshold(p))
    return bits
