"""How each weight format rounds a group of rotated terms, and reads it back.

An encoder takes values of shape (rows, groups, GROUP), and gives the bytes of each group's words. A
decoder takes those as (rows, groups, lines, 4), and gives the scales and the 8-bit codes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...spec.quantised import (
    BLOCK,
    GROUP,
    HALF_BLOCK,
    INT4_V1_WEIGHTS,
    INT4_WEIGHTS,
    INT8_WEIGHTS,
    LARGEST,
    LEAST_SCALE,
    LEVELS,
    SCALE_MASK,
    SHIFTS,
    TRIED_PEAKS,
    WORD_TERMS,
    ZERO_CODE,
)

_NIBBLE, _BYTE = 15, 255


def _scales(values: Tensor, peak_code: int) -> Tensor:
    peaks = values.abs().amax(-1, keepdim=True)
    return (peaks / peak_code).clamp_min(LEAST_SCALE).where(peaks != 0, 0).float()


def _unrounded(values: Tensor, scales: Tensor) -> Tensor:
    return (values / scales.clamp_min(LEAST_SCALE)).float().nan_to_num_() + ZERO_CODE


def _whole_scales(words: Tensor) -> Tensor:
    return words[:, :, 0].contiguous().view(torch.float32)


def _joined(nibbles: Tensor) -> Tensor:
    """Packs the nibbles along the last axis into words."""
    low, high = nibbles.byte().unflatten(-1, (-1, 2, WORD_TERMS)).unbind(-2)
    return (low | high << 4).flatten(-2)


def _separated(words: Tensor) -> Tensor:
    """Undoes `_joined`, for bytes whose last two axes are (lines, 4)."""
    return torch.stack((words & _NIBBLE, words >> 4), -2).flatten(-3)


def _encode_int8(values: Tensor) -> Tensor:
    scales = _scales(values, LARGEST)
    return torch.cat((scales.view(torch.uint8), _unrounded(values, scales).round_().byte()), -1)


def _decode_int8(words: Tensor) -> tuple[Tensor, Tensor]:
    return _whole_scales(words), words[:, :, 1:].flatten(2)


def _encode_int4(values: Tensor) -> Tensor:
    """Tries each shift with a few scales, and keeps what has the least squared error."""
    device = values.device
    shifted = torch.tensor(LEVELS, device=device) + 2 * torch.arange(SHIFTS, device=device)[:, None]
    distances = torch.arange(_BYTE + 1, device=device)[:, None, None] - shifted
    misses, nearest = distances.square().float().min(-1)  # by code and shift

    tried = torch.stack([_scales(values, peak) for peak in TRIED_PEAKS])
    tried = (tried.view(torch.int32) & SCALE_MASK).view(torch.float32)
    codes = _unrounded(values, tried).round_().clamp_(0, _BYTE).long()
    halves = codes.unflatten(-1, (-1, HALF_BLOCK))
    sums = torch.nn.functional.embedding_bag(halves.view(-1, HALF_BLOCK), misses, mode="sum")
    errors, shifts = sums.view(*halves.shape[:-1], SHIFTS).min(-1)
    best = (errors.sum(-1, keepdim=True) * tried.double().square()).min(0, keepdim=True).indices
    scales, codes, shifts = (found.take_along_dim(best, 0)[0] for found in (tried, codes, shifts))

    shift_bytes = (shifts[..., ::2] | shifts[..., 1::2] << 4).byte()
    nibbles = nearest[codes, shifts.repeat_interleave(HALF_BLOCK, -1)]
    return torch.cat((shift_bytes, scales.view(torch.uint8)[..., 2:], _joined(nibbles)), -1)


def _decode_int4(words: Tensor) -> tuple[Tensor, Tensor]:
    scales = (_whole_scales(words).view(torch.int32) & SCALE_MASK).view(torch.float32)
    shift_bytes = words[:, :, 0, :2]
    shifts = torch.stack((shift_bytes & _NIBBLE, shift_bytes >> 4), -1).flatten(2)
    levels = words.new_tensor(LEVELS)[_separated(words[:, :, 1:]).int()]
    return scales, levels + 2 * shifts.repeat_interleave(HALF_BLOCK, -1)


def _fit_evenly(codes: Tensor) -> tuple[Tensor, Tensor]:
    """Fits start + step * nibble to the last axis of unrounded codes. Gives (step, start) too."""
    low, high = codes.aminmax(dim=-1, keepdim=True)
    tried = torch.tensor([-1, 0, 1], device=codes.device).view(-1, *[1] * codes.dim())
    steps = (((high - low) / _NIBBLE).floor() + tried).clamp(1, _BYTE // _NIBBLE)
    starts = (low + high - _NIBBLE * steps) / 2
    for is_last in False, True:
        starts = starts.round().clamp_min(0).minimum(_BYTE - _NIBBLE * steps)
        exact = (codes - starts).div_(steps)
        nibbles = exact.round().clamp_(0, _NIBBLE)
        misses = exact.sub_(nibbles)
        if not is_last:
            starts = starts + steps * misses.mean(-1, keepdim=True)
    best = (steps * misses.norm(dim=-1, keepdim=True)).min(0, keepdim=True).indices
    fits = torch.cat((steps, starts), -1)
    return nibbles.take_along_dim(best, 0)[0].byte(), fits.take_along_dim(best, 0)[0].byte()


def _encode_int4_v1(values: Tensor) -> Tensor:
    """Serves writes to a weight that was loaded in this format, whose size they cannot change."""
    scales = _scales(values, LARGEST)
    nibbles, fits = _fit_evenly(_unrounded(values, scales).view(-1, 2, HALF_BLOCK))
    blocks = torch.cat((fits.flatten(1), _joined(nibbles.flatten(1))), 1)
    return torch.cat((scales.view(torch.uint8), blocks.view(*scales.shape[:2], -1)), -1)


def _decode_int4_v1(words: Tensor) -> tuple[Tensor, Tensor]:
    blocks = words[:, :, 1:].unflatten(2, (GROUP // BLOCK, -1))
    steps, starts = blocks[:, :, :, 0].unflatten(-1, (2, 2, 1)).unbind(-2)
    nibbles = _separated(blocks[:, :, :, 1:]).unflatten(3, (2, HALF_BLOCK))
    return _whole_scales(words), (starts + steps * nibbles).flatten(2)


def _int4_v1_overflows(headers: Tensor) -> bool:
    fits = headers.int()
    return bool((fits[..., 1::2] + _NIBBLE * fits[..., ::2] > _BYTE).any())


class Codec(NamedTuple):
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], tuple[Tensor, Tensor]]
    is_damaged: Callable[[Tensor], bool] = lambda _: False  # given the first line of some blocks


CODECS = {
    INT8_WEIGHTS: Codec(_encode_int8, _decode_int8),
    INT4_WEIGHTS: Codec(_encode_int4, _decode_int4),
    INT4_V1_WEIGHTS: Codec(_encode_int4_v1, _decode_int4_v1, _int4_v1_overflows),
}
