"""Plain dropout, and how kernels read a mask."""

import torch
from torch import Tensor

from ....jit import (
    INT8,
    INT32,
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
    shuffle,
    target,
    unify,
    vectors,
    where,
)
from ....runtime.recording import empty
from ..copies import contiguous
from ..tuning import ELEMENT_WORK, split_for

__all__ = ["apply_mask", "dropout_backward", "dropout_forward"]

_UNPACKED = 32  # mask bytes at a time
_WORD = 32  # bits


def is_kept(mask: Pointer, start: Value, at: Span, packed: bool) -> Value:
    """Reads a mask of bytes or of bits, for the elements at `start` + `at`."""
    if not packed:
        return (mask + start)[at].to(INT32) != 0
    # A span may begin inside a byte. The mask is padded so that these eight bytes exist.
    first = start + at.offset
    return _flags((mask + (first >> 3)).view(torch.int64)[0] >> (first & 7), at.lanes)


def _is_kept_in_word(bits: Pointer, at: Span) -> Value:
    """Reads the bits of a span within one aligned word of the mask, and nothing past that word."""
    (first,) = unify(at.offset)
    word = bits.view(torch.int32)[first >> 5]
    return _flags(word if at.lanes == _WORD else word >> (first % _WORD).to(INT32), at.lanes)


def _flags(word: Value, lanes: int) -> Value:
    """Returns the word's lowest bits as booleans, one in each lane."""
    lane_bits = constant([1 << lane for lane in range(lanes)], INT32)
    return word.to(INT32) & lane_bits == lane_bits


def dropout_factor(kept: Value, boost: Value) -> Value:
    """Returns what dropout multiplies by. As in stock, a dropped NaN or infinity gives NaN."""
    return where(kept, boost, 0.0)


def unpack_mask(team: Team, bits: Pointer, byte_mask: Pointer, numel: Value) -> None:
    """Writes `numel` bits as a byte each, many more at a time than a vector of floats has."""
    lane_bits = constant([1, 2, 4, 8, 16, 32, 64, -128] * (_UNPACKED // 8), INT8)
    for first, count in blocks(*team.share(numel, 2 * _UNPACKED), _UNPACKED):
        packed = bits[Span(first >> 3, _UNPACKED // 8)]
        kept = shuffle([packed], [lane // 8 for lane in range(_UNPACKED)]) & lane_bits == lane_bits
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
    """Computes y = x * mask * boost. `byte_mask` receives the mask as bytes."""
    for at in vectors(*team.share(numel, 128), joined=_WORD // target().lanes):
        kept = _is_kept_in_word(mask, at) if packed else mask[at].to(INT32) != 0
        y[at] = x[at] * dropout_factor(kept, boost)
    if byte_mask:
        unpack_mask(team, mask, byte_mask, numel)


def _dropped(
    x: Tensor, mask: Tensor, byte_mask: Tensor | None, boost: float, packed: bool
) -> Tensor:
    y = empty(x.shape, x.dtype)
    split = split_for(x.numel() * ELEMENT_WORK // 4)
    _dropout_kernel(
        split, contiguous(x), contiguous(mask), y, byte_mask, x.numel(), boost, packed=packed
    )
    return y


def dropout_forward(x: Tensor, bits: Tensor, boost: float) -> tuple[Tensor, Tensor]:
    mask = empty(x.shape, torch.bool)
    return _dropped(x, bits, mask, boost, packed=True), mask


def dropout_backward(grad: Tensor, mask: Tensor, boost: float) -> Tensor:
    return _dropped(grad, mask, None, boost, packed=False)


def apply_mask(x: Tensor, bits: Tensor, boost: float) -> Tensor:
    return _dropped(x, bits, None, boost, packed=True)
