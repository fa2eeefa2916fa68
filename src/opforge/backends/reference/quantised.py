"""Quantised matrices: how they are made, and what they stand for. `spec.quantised` has the format.

Products here use the values of the weights, and leave their input as it is.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.epilogues import Epilogue
from ...spec.quantised import (
    BLOCK,
    GROUP,
    HALF_BLOCK,
    INT4_WEIGHTS,
    INT8_WEIGHTS,
    LARGEST,
    LINE_BYTES,
    PANEL_ROWS,
    WORD_TERMS,
    ZERO_CODE,
    QuantisedForm,
    WeightFormat,
)
from .linear import matmul
from .precision import rounded

__all__ = ["quantised_linear", "quantised_rows"]

_CHUNK = 1 << 18  # elements that are quantised at a time, and stay in cache
_MOST_IMBALANCE = 2.0
_NIBBLE, _BYTE = 15, 255


def _rotated(x: Tensor) -> Tensor:
    """Returns x @ H. Doing it twice multiplies by `BLOCK`."""
    for stage in range(BLOCK.bit_length() - 1):
        low, high = x.unflatten(1, (-1, 2, 1 << stage)).unbind(2)
        x = torch.stack((low + high, low - high), 2).flatten(1)
    return x


def _hadamard(like: Tensor) -> Tensor:
    return _rotated(torch.eye(BLOCK, dtype=like.dtype, device=like.device))


def chunk_rows(form: QuantisedForm) -> int:
    """Returns how many rows to work on at a time. They make whole panels."""
    return max(_CHUNK // form.depth // PANEL_ROWS, 1) * PANEL_ROWS


def stored_balance(packed: Tensor, form: QuantisedForm) -> Tensor:
    return packed[: 4 * form.depth].view(torch.float32)


def _stored_words(packed: Tensor, form: QuantisedForm) -> Tensor:
    """Returns a view of shape (panels, lines, rows of a panel, bytes of a word)."""
    return packed[form.balance_bytes : form.nbytes].view(form.panels, -1, PANEL_ROWS, 4)


def _widened(rows: Tensor) -> Tensor:
    """Returns contiguous float64, so that the bytes do not depend on a weight's layout."""
    return rows.double().contiguous()


def _balance(chunks: tuple[Tensor, ...], seed: int) -> Tensor:
    """Returns each column's size, up to a factor of `_MOST_IMBALANCE`, with an irregular sign.

    The whole size would bound the error for any input. But in real models a large column often
    meets a large feature, and the root of the size then halves the divergence. The signs keep an
    input's mean from piling up in one term of a block. No factor is so large that x @ H overflows.
    """
    squares = sum(F.normalize(_widened(rows), eps=1e-300).square_().sum(0) for rows in chunks)
    assert isinstance(squares, Tensor)
    sizes = squares.sqrt()
    typical = sizes.where(sizes > 0, torch.nan).nanmedian().nan_to_num(1.0)
    factors = sizes / (sizes / typical).sqrt().clamp(1 / _MOST_IMBALANCE, _MOST_IMBALANCE)
    generator = torch.Generator().manual_seed(seed)
    coins = torch.randint(2, sizes.shape, generator=generator, device="cpu")
    signs = 2 * coins.to(sizes.device) - 1
    return (factors * signs / (BLOCK * factors.max().clamp_min(1e-300))).float()


def _nibbles(codes: Tensor) -> tuple[Tensor, Tensor]:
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


def _encode_int4(codes: Tensor) -> Tensor:
    nibbles, fits = _nibbles(codes.view(-1, 2, HALF_BLOCK))
    low, high = nibbles.view(len(nibbles), -1, 2, WORD_TERMS).unbind(2)
    return torch.cat((fits.flatten(1), (low | high << 4).flatten(1)), 1)


def _decode_int4(words: Tensor) -> Tensor:
    blocks = words.unflatten(2, (GROUP // BLOCK, -1))
    steps, starts = blocks[:, :, :, 0].unflatten(-1, (2, 2, 1)).unbind(-2)
    nibbles = torch.stack((blocks[:, :, :, 1:] & _NIBBLE, blocks[:, :, :, 1:] >> 4), -2)
    return starts + steps * nibbles.flatten(3).unflatten(3, (2, HALF_BLOCK))


def _int4_overflows(headers: Tensor) -> bool:
    fits = headers.int()
    return bool((fits[..., 1::2] + _NIBBLE * fits[..., ::2] > _BYTE).any())


class _Codec(NamedTuple):
    encode: Callable[[Tensor], Tensor]  # turns unrounded codes into the bytes of their blocks
    decode: Callable[[Tensor], Tensor]  # turns (rows, groups, lines, 4) bytes into 8-bit codes
    is_damaged: Callable[[Tensor], bool]  # given the first line of some blocks


_CODECS = {
    INT8_WEIGHTS: _Codec(lambda codes: codes.round_().byte(), lambda words: words, lambda _: False),
    INT4_WEIGHTS: _Codec(_encode_int4, _decode_int4, _int4_overflows),
}


def _panels(rows: Tensor, inverses: Tensor, form: QuantisedForm) -> Tensor:
    """Packs whole panels, or the last rows."""
    padding = 0, -form.depth % GROUP, 0, -len(rows) % PANEL_ROWS
    values = F.pad(_widened(rows) * inverses, padding).view(-1, BLOCK)
    values = (values @ _hadamard(values)).view(-1, form.groups, GROUP)
    scales = values.abs().amax(-1, keepdim=True) / LARGEST
    codes = (values / scales.clamp_min(1e-300)).float() + ZERO_CODE
    if not scales.float().isfinite().all():
        raise ValueError("its values are too large for float32")
    blocks = _CODECS[form.format].encode(codes)
    words = torch.cat((scales.float().view(torch.uint8), blocks.view(*scales.shape[:2], -1)), 2)
    lines = words.view(len(words) // PANEL_ROWS, PANEL_ROWS, -1, 4).transpose(1, 2)
    return lines[:, : form.panel_bytes // LINE_BYTES].flatten()


def quantise(
    weight: Tensor, format: WeightFormat, seed: int = 0, balance: Tensor | None = None
) -> Tensor:
    """Packs a matrix that is not empty. A `ValueError` says why it cannot.

    Unless a `balance` is given, `seed` draws its signs. Two seeds give independent rounding errors.
    """
    form = QuantisedForm(len(weight), weight.shape[1], format)
    packed = weight.new_zeros(form.nbytes, dtype=torch.uint8)
    chunks = weight.split(chunk_rows(form))
    if weight.is_meta or not any(chunk.any() for chunk in chunks):
        return packed
    if not all(chunk.isfinite().all() for chunk in chunks):
        raise ValueError("it has values that are not finite")
    balance = _balance(chunks, seed) if balance is None else balance
    inverses = torch.where(balance == 0, 0, 1 / (BLOCK * balance.double()))
    stored_balance(packed, form).copy_(balance)
    destinations = _stored_words(packed, form).split(chunk_rows(form) // PANEL_ROWS)
    for destination, rows in zip(destinations, chunks, strict=True):
        destination.view(-1).copy_(_panels(rows, inverses, form))
    return packed


def copy_rows(
    target: Tensor, form: QuantisedForm, source: Tensor, source_form: QuantisedForm, indices: Tensor
) -> None:
    """Copies the codes and scales of these rows between matrices that have the same balance."""
    rows = indices // PANEL_ROWS, slice(None), indices % PANEL_ROWS
    _stored_words(target, form)[rows] = _stored_words(source, source_form)[rows]


def check_stored(packed: Tensor, form: QuantisedForm) -> None:
    """Raises a `ValueError` for bytes that `quantise` cannot have written."""
    words = _stored_words(packed, form)
    scales = words[:, :: form.format.group_lines].view(torch.float32)
    balance = packed[: form.balance_bytes].view(torch.float32)
    if not (scales.isfinite().all() and balance.isfinite().all()):
        raise ValueError("it is damaged: some of its scales are not finite")
    for first_line in range(1, form.format.group_lines, form.format.block_lines):
        if _CODECS[form.format].is_damaged(words[:, first_line :: form.format.group_lines]):
            raise ValueError("it is damaged: some of its codes do not fit in a byte")


def quantised_rows(
    packed: Tensor,
    form: QuantisedForm,
    indices: Tensor | None,
    dtype: torch.dtype,
    failed: Tensor | None = None,
) -> Tensor:
    """Returns the values of the rows with these indices, or else of all rows.

    An index that is out of range reads the nearest row, and sets the int64 `failed`.
    """
    given = torch.arange(form.rows, device=packed.device) if indices is None else indices.flatten()
    chosen = given.clamp(0, form.rows - 1)
    if failed is not None:
        failed |= (chosen != given).any()
    words = _stored_words(packed, form)[chosen // PANEL_ROWS, :, chosen % PANEL_ROWS]
    words = F.pad(words, (0, 0, 0, form.groups * form.format.group_lines - words.shape[1]))
    words = words.unflatten(1, (form.groups, form.format.group_lines))
    scales = words[:, :, 0].contiguous().view(torch.float32)
    codes = _CODECS[form.format].decode(words[:, :, 1:])
    wide = torch.promote_types(dtype, torch.float32)
    values = _rotated(((codes.flatten(2).to(wide) - ZERO_CODE) * scales).flatten(1))
    values = values[:, : form.depth] * stored_balance(packed, form)
    return rounded(values if indices is None else values.view(*indices.shape, form.depth), dtype)


def quantised_linear(
    input: Tensor,
    packed: Tensor,
    form: QuantisedForm,
    first: int,
    bias: Tensor | None,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    """Returns epilogue(input @ weight[first:].T + bias). `first` begins a panel."""
    weight = quantised_rows(packed, form, None, torch.promote_types(input.dtype, torch.float32))
    return matmul(input, weight[first:].t(), bias, None, epilogue, residual)
