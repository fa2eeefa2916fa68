"""Quantised matrices: how they are made, and what they stand for. `spec.quantised` has the format.

Products here use the values of the weights, and leave their input as it is.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.epilogues import Epilogue
from ...spec.quantised import (
    BLOCK,
    GROUP,
    LINE_BYTES,
    PANEL_ROWS,
    ZERO_CODE,
    QuantisedForm,
)
from .codecs import CODECS
from .linear import matmul
from .precision import rounded

__all__ = [
    "column_statistics",
    "encode_panels",
    "quantised_linear",
    "quantised_linear_backward",
    "quantised_rows",
]

_CHUNK = 1 << 18  # elements that are quantised at a time, and stay in cache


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


def with_balance(balance: Tensor, form: QuantisedForm) -> Tensor:
    """Returns new bytes that have this balance, and whose panels are yet to be written."""
    packed = balance.new_empty(form.nbytes, dtype=torch.uint8)
    packed[: form.balance_bytes] = 0
    stored_balance(packed, form).copy_(balance)
    return packed


def _stored_words(packed: Tensor, form: QuantisedForm) -> Tensor:
    """Returns a view of shape (panels, lines, rows of a panel, bytes of a word)."""
    return packed[form.balance_bytes : form.nbytes].view(form.panels, -1, PANEL_ROWS, 4)


def _widened(rows: Tensor) -> Tensor:
    """Returns contiguous float64, so that the bytes do not depend on a weight's layout."""
    return rows.double().contiguous()


def column_statistics(matrix: Tensor) -> Tensor:
    """Returns each column's sum, sum of squares and peak, once the rows are scaled to length 1."""
    found = matrix.new_zeros(3, matrix.shape[1], dtype=torch.float64)
    sums, squares, peaks = found
    for rows in matrix.split(max(_CHUNK // matrix.shape[1], 1)):
        shrunk = F.normalize(_widened(rows), torch.inf, eps=1e-300)  # so that no square overflows
        unit = F.normalize(shrunk)
        sums += unit.sum(0)
        squares += unit.square().sum(0)
        peaks.copy_(peaks.maximum(unit.abs().amax(0)))
    return found.float()


def _panels(rows: Tensor, inverses: Tensor, form: QuantisedForm) -> Tensor:
    """Packs whole panels, or the last rows."""
    padding = 0, -form.depth % GROUP, 0, -len(rows) % PANEL_ROWS
    values = F.pad(_widened(rows) * inverses, padding).view(-1, BLOCK)
    values = (values @ _hadamard(values)).view(-1, form.groups, GROUP)
    words = CODECS[form.format].encode(values)
    lines = words.view(len(words) // PANEL_ROWS, PANEL_ROWS, -1, 4).transpose(1, 2)
    return lines[:, : form.panel_bytes // LINE_BYTES].flatten()


def _has_finite_scales(packed: Tensor, form: QuantisedForm) -> Tensor:
    scales = _stored_words(packed, form)[:, :: form.format.group_lines]
    return scales.view(torch.float32).isfinite().all()


def encode_panels(matrix: Tensor, inverses: Tensor, packed: Tensor, form: QuantisedForm) -> Tensor:
    """Rounds (matrix * inverses) @ H into the panels of `packed`.

    It returns an int64 that is set if a scale is not finite.
    """
    destinations = _stored_words(packed, form).split(chunk_rows(form) // PANEL_ROWS)
    for destination, rows in zip(destinations, matrix.split(chunk_rows(form)), strict=True):
        destination.view(-1).copy_(_panels(rows, inverses, form))
    return (~_has_finite_scales(packed, form)).long()


def copy_rows(
    target: Tensor, form: QuantisedForm, source: Tensor, source_form: QuantisedForm, indices: Tensor
) -> None:
    """Copies the codes and scales of these rows between matrices that have the same balance."""
    rows = indices // PANEL_ROWS, slice(None), indices % PANEL_ROWS
    _stored_words(target, form)[rows] = _stored_words(source, source_form)[rows]


def copy_groups(
    target: Tensor, form: QuantisedForm, part: Tensor, part_form: QuantisedForm, row: int, term: int
) -> None:
    """Copies a matrix into a larger one, at the start of a panel and of a group."""
    words = _stored_words(part, part_form)
    line = term // GROUP * form.format.group_lines
    corner = _stored_words(target, form)[row // PANEL_ROWS :, line:]
    corner[: len(words), : words.shape[1]] = words


def scale_rows(packed: Tensor, form: QuantisedForm, factors: Tensor) -> None:
    """Multiplies each row by a factor, as nearly as the format's scales allow."""
    words = _stored_words(packed, form)[:, :: form.format.group_lines].view(torch.int32)
    mask = form.format.scale_mask
    factors = F.pad(factors, (0, -form.rows % PANEL_ROWS)).view(-1, 1, PANEL_ROWS, 1)
    scales = ((words & mask).view(torch.float32) * factors).float()
    nearest = (scales.view(torch.int32) + -mask // 2) & mask
    words.copy_(nearest | words & ~mask)


def check_stored(packed: Tensor, form: QuantisedForm) -> None:
    """Raises a `ValueError` for bytes that `quantise` cannot have written."""
    words = _stored_words(packed, form)
    balance = packed[: form.balance_bytes].view(torch.float32)
    if not (_has_finite_scales(packed, form) and balance.isfinite().all()):
        raise ValueError("it is damaged: some of its scales are not finite")
    for first_line in range(1, form.format.group_lines, form.format.block_lines):
        if CODECS[form.format].is_damaged(words[:, first_line :: form.format.group_lines]):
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
    scales, codes = CODECS[form.format].decode(words)
    wide = torch.promote_types(dtype, torch.float32)
    values = _rotated(((codes.to(wide) - ZERO_CODE) * scales).flatten(1))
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


def quantised_linear_backward(
    grad: Tensor,
    packed: Tensor,
    form: QuantisedForm,
    first: int,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    """Returns epilogue(grad @ weight[first:])."""
    weight = quantised_rows(packed, form, None, torch.promote_types(grad.dtype, torch.float32))
    return matmul(grad, weight[first:], None, None, epilogue, residual)
