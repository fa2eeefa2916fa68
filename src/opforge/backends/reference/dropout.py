"""Dropout masks from Philox4x32-10, and plain dropout. `opforge.spec.philox` defines the stream."""

import math

import torch
from torch import Tensor

from ...spec import philox
from .precision import rounded, widened

__all__ = ["apply_mask", "draw_mask", "dropout_backward", "dropout_forward"]

_WORD = 0xFFFFFFFF


def philox_words(index: Tensor, key: Tensor, offset: Tensor) -> Tensor:
    """Returns four words for each index, as int64 (..., 4). Products wrap, and so lose no bits."""
    a, b, c, d = index & _WORD, (index >> 32) & _WORD, offset & _WORD, (offset >> 32) & _WORD
    key_low, key_high = key & _WORD, (key >> 32) & _WORD
    for _ in range(philox.ROUNDS):
        left, right = a * philox.MULTIPLIERS[0], c * philox.MULTIPLIERS[1]
        words = (right >> 32) ^ b ^ key_low, right, (left >> 32) ^ d ^ key_high, left
        a, b, c, d = (word & _WORD for word in words)
        key_low, key_high = key_low + philox.BUMPS[0], key_high + philox.BUMPS[1]
    return torch.stack([a, b, c, d], dim=-1)


def _bit_numbers(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


def draw_mask(seed: Tensor, numel: int, p: float) -> Tensor:
    index = torch.arange(philox.mask_bytes(numel), device=seed.device)
    words = philox_words(index, seed[0], seed[1])
    kept = torch.stack([words & 0xFFFF, words >> 16], dim=-1).flatten(1) >= philox.threshold(p)
    return (kept.to(torch.uint8) << _bit_numbers(seed)).sum(1, dtype=torch.uint8)


def unpack_mask(bits: Tensor, shape: torch.Size) -> Tensor:
    flags = bits[:, None] & 2 ** _bit_numbers(bits)  # ONNX has no shifts of these
    return flags.flatten()[: math.prod(shape)].view(shape) != 0


def dropped(value: Tensor, kept: Tensor, boost: float) -> Tensor:
    """Applies a mask by multiplying, as stock does, so that a dropped NaN or infinity gives NaN."""
    return value * (kept.to(value.dtype) * boost)


def dropout_forward(x: Tensor, bits: Tensor, boost: float) -> tuple[Tensor, Tensor]:
    """Returns the output, and the mask as booleans."""
    kept = unpack_mask(bits, x.shape)
    return rounded(dropped(widened(x), kept, boost), x.dtype), kept


def dropout_backward(grad: Tensor, mask: Tensor, boost: float) -> Tensor:
    return rounded(dropped(widened(grad), mask, boost), grad.dtype)


def apply_mask(x: Tensor, bits: Tensor, boost: float) -> Tensor:
    """Applies a flat bit mask. It covers a multiple of 128 elements, and needs no room beyond."""
    return dropout_forward(x, bits, boost)[0]
