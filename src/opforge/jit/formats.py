"""How each dtype lies in memory. Floats are always float32 in registers."""

import math

import torch

from .targets import target
from .values import FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, Value, where

STORED = {
    torch.float64: FLOAT64,  # only for long sums, and the one float that is not converted
    torch.float32: FLOAT32,
    torch.bfloat16: INT16,
    torch.float16: INT16,
    torch.int64: INT64,
    torch.int32: INT32,
    torch.int8: INT8,  # a quantised value, and so float32 in registers too
    torch.uint8: INT8,
    torch.bool: INT8,
}


def widen(stored: Value, dtype: torch.dtype) -> Value:
    """Converts elements of this dtype from their form in memory to their form in registers."""
    if dtype is torch.bfloat16:
        return (stored.to(INT32) << 16).view(FLOAT32)
    if dtype is torch.float16:
        return stored.view(FLOAT16).to(FLOAT32) if _has_half_instructions() else _widen_half(stored)
    return stored.to(FLOAT32) if dtype is torch.int8 else stored


def narrow(value: Value, dtype: torch.dtype) -> Value:
    """Undoes `widen`, rounding to nearest with ties to even, as torch does."""
    if dtype is torch.bfloat16:
        # Rounding a NaN could carry into the exponent and make it a number.
        return _round_off(where(value != value, math.nan, value).view(INT32), 16).to(INT16)
    if dtype is torch.float16:
        return value.to(FLOAT16).view(INT16) if _has_half_instructions() else _narrow_half(value)
    return value.to(STORED[dtype])


def widen_pairs(words: Value) -> list[Value]:
    """Returns the low and the high bfloat16 of each 32-bit word, as two float32 values."""
    return [(words << 16).view(FLOAT32), (words & -0x10000).view(FLOAT32)]


def narrow_pairs(low: Value, high: Value, *, any_nan: bool = False) -> Value:
    """Undoes `widen_pairs`, rounding as `narrow` does.

    Without `any_nan`, the values must be results of arithmetic on bfloat16. A NaN among those has
    an operand's payload or none, so it has no low bits that could carry, and needs no test.
    """
    low, high = (
        narrow(half, torch.bfloat16).to(INT32) if any_nan else _round_off(half.view(INT32), 16)
        for half in (low, high)
    )
    return low | high << 16


def _round_off(bits: Value, count: int) -> Value:
    """Drops the lowest `count` bits, rounding to nearest with ties to even."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def _has_half_instructions() -> bool:
    """Says whether the CPU converts float16. If not, LLVM calls a library that may be absent."""
    return target().name != "generic"


_REBIAS = (127 - 15) << 23  # the difference between the exponent fields of float32 and float16
_HALF_INFINITY, _HALF_NAN = 0x7C00, 0x7E00


def _widen_half(stored: Value) -> Value:
    bits = stored.to(INT32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + where(magnitude >= _HALF_INFINITY, 2 * _REBIAS, _REBIAS).to(INT32)
    subnormal = (magnitude.to(FLOAT32) * 2.0**-24).view(INT32)
    return (where(magnitude < 0x400, subnormal, normal) | (bits >> 15 << 31)).view(FLOAT32)


def _narrow_half(value: Value) -> Value:
    bits = value.view(INT32)
    magnitude_bits = bits & 0x7FFFFFFF
    magnitude = magnitude_bits.view(FLOAT32)
    # Next to 0.5 floats are 2^-24 apart, as subnormal halves are, so the addition rounds for us.
    subnormal = (magnitude + 0.5).view(INT32) & 0x7FF
    half = where(magnitude < 2.0**-14, subnormal, _round_off(magnitude_bits - _REBIAS, 13))
    half = where(value != value, _HALF_NAN, where(magnitude >= 65520.0, _HALF_INFINITY, half))
    return (half | (bits >> 31 << 15)).to(INT16)
