"""Quantised values: their dtypes, their rounding, and their packing into 4 bits."""

from typing import Any

import torch
from torch import Tensor

from .declaring import require

# The numbers that `torch_npu` has for types that PyTorch lacks, or that the chip spells otherwise.
DTYPE_NUMBERS = {
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}
INT4 = torch.quint4x2
_BY_NUMBER = {  # as the dispatcher passes a dtype for an `int`
    **dict.fromkeys([0, 13], torch.uint8),
    **dict.fromkeys([1, 12], torch.int8),
    **dict.fromkeys([3, 14], torch.int32),
    **dict.fromkeys([16, DTYPE_NUMBERS["int4"]], INT4),
    **{5: torch.float16, 6: torch.float32, 7: torch.float64, 15: torch.bfloat16},
}
_IN_A_WORD = 8
# A packed scale has a float32 in its low half, then a signed offset in bits 37 to 45, then a 1.
_OFFSET_BIT = 37
_OFFSET_LIMIT = 256
_MARK_BIT = 46


def chosen(name: str, given: Any, *allowed: torch.dtype) -> torch.dtype:
    """Returns the dtype that an argument asks for. The default is the first that is allowed."""
    dtype = allowed[0] if given is None else _BY_NUMBER.get(given, given)
    require(dtype in allowed, name, f"be {' or '.join(map(str, dict.fromkeys(allowed)))}", dtype)
    return dtype


def packed(name: str, codes: Tensor) -> Tensor:
    """Packs eight codes of the last axis into each int32, from its lowest bits up."""
    require(codes.shape[-1] % _IN_A_WORD == 0, name, "have a last size that 8 divides", codes)
    small = codes.to(torch.int8)
    pairs = small[..., ::2] & 15 | small[..., 1::2] << 4
    return _viewed(pairs, torch.int32)


def _viewed(x: Tensor, dtype: torch.dtype) -> Tensor:
    flat = x.new_empty(x.numel()) if not x.numel() else x.flatten().contiguous()
    width = x.shape[-1] * x.itemsize // dtype.itemsize
    return flat.as_strided(flat.shape, (1,)).view(dtype).view(*x.shape[:-1], width)


def unpacked(codes: Tensor, depth: int | None = None) -> Tensor:
    """Returns the codes as int8. A transposed view of a weight is packed along its `depth`."""
    if codes.dtype is not torch.int32:
        return codes
    is_ambiguous = depth is not None and 0 < codes.shape[-2] * _IN_A_WORD == depth  # at a size of 1
    if codes.dim() > 1 and codes.stride(-2) == 1 and (codes.stride(-1) != 1 or is_ambiguous):
        return unpacked(codes.mT.clone(memory_format=torch.contiguous_format)).mT
    pairs = _viewed(codes, torch.int8)
    return torch.stack((pairs << 4 >> 4, pairs >> 4), -1).flatten(-2)


def cast(values: Tensor, dtype: torch.dtype, name: str = "the input") -> Tensor:
    """Casts the values. An integer is rounded half to even and saturates, and NaN gives 0."""
    if dtype is INT4:
        return packed(name, values.round().nan_to_num().clamp(-8, 7))
    if dtype.is_floating_point:
        return values.to(dtype)
    limits = torch.iinfo(dtype)
    exact = values.double() if dtype is torch.int32 else values
    return exact.round().nan_to_num().clamp(limits.min, limits.max).to(dtype)


def by_rows(
    values: Tensor, dtype: torch.dtype = torch.int8, name: str = "the input"
) -> tuple[Tensor, Tensor]:
    """Returns codes, and the scale that takes each row's largest magnitude to the largest code."""
    peaks = values.abs().amax(-1) if values.shape[-1] else values.sum(-1)
    scales = peaks / (7 if dtype is INT4 else 127)
    return cast(values / scales[..., None], dtype, name), scales.float()


def packed_scale(scale: Tensor, offset: Tensor | None, rounds: bool) -> Tensor:
    """Returns an int64 with the top 19 bits of the float32 `scale`, and 9 bits of `offset`."""
    bits = scale.view(torch.int32).long() & 0xFFFFFFFF
    if rounds:  # to nearest, and ties to even
        bits += 0xFFF + (bits >> 13 & 1)
    bits = bits & 0xFFFFE000 | 1 << _MARK_BIT
    if offset is None:
        return bits
    field = offset.round().clamp(-_OFFSET_LIMIT, _OFFSET_LIMIT - 1).long() % (2 * _OFFSET_LIMIT)
    return bits | field << _OFFSET_BIT


def scale_and_offset(scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Undoes `packed_scale` for a result of this dtype. Only int8 gets the offset.

    A float scale is returned as it is, with no offset.
    """
    if scale.dtype is not torch.int64:
        return scale, None
    factor = scale.int().view(torch.float32)
    if dtype is not torch.int8:
        return factor, None
    return factor, ((scale >> _OFFSET_BIT) + _OFFSET_LIMIT) % (2 * _OFFSET_LIMIT) - _OFFSET_LIMIT
