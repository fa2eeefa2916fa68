"""Finds the bytes for a quantised weight's new values, without losing what it holds or the change.

Values that have nothing to do with the present ones get the bytes that `freeze` would give them.
Those that were computed from the present ones lie on or near its grid, and need more care:

- A row that has not changed keeps its bytes, since rounding it again would add to its error.
- A change of less than a step mostly rounds back. On another grid it is kept, with new noise.
- A change that is smaller than that noise raises.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...backends.reference.quantised import chunk_rows, copy_rows, stored_balance
from ...dispatch import routing
from . import refusals
from .tensors import Quantised, as_rows, read_as_floats

# A row that moves by less than this, relative to its norm, has met only float32's rounding.
_UNCHANGED = 1e-6
_TINY = torch.finfo(torch.float64).tiny
# The least share of a change that has to survive rounding.
_LEAST_KEPT = 0.95
# The least change, relative to the rounding error. The weight's own floats, and any that were
# trained from them, differ from it by at least 1.
_LEAST_CHANGE = 0.7
# How much the present balance may add to the error of new rows, before it is fitted again.
_MOST_MISFIT = 2.0

Rows = Callable[[int, int], Tensor]  # from the first row and the stop


def _distances(first: Rows, second: Rows, count: int, step: int) -> Tensor:
    """Returns the distance between each pair of rows, of which it decodes `step` at a time."""
    spans = [(start, min(start + step, count)) for start in range(0, count, step)]
    return torch.cat([(first(*span).double() - second(*span)).norm(dim=1) for span in spans])


class _Change:
    """Compares a weight with its new values, in the rows that both have."""

    def __init__(self, weight: Quantised, rows: Tensor) -> None:
        count = min(len(rows), weight.form.rows)
        self._distances = partial(_distances, count=count, step=chunk_rows(weight.form))
        self._new: Rows = lambda first, stop: rows[first:stop]
        self._old = partial(weight.rows, dtype=torch.float32)
        norms = self._distances(self._new, lambda *_: rows.new_zeros(()))
        # The values may have been read in the weight's dtype, or converted first.
        moves = [
            self._distances(self._new, partial(weight.rows, dtype=dtype))
            for dtype in {weight.dtype, rows.dtype}
        ]
        is_unchanged = torch.stack(moves).amin(0) < _UNCHANGED * norms + _TINY
        self.is_changed = ~is_unchanged  # which a row that is not finite is too
        self.is_partial = bool(norms[is_unchanged].any())
        self.sizes = self._distances(self._new, self._old)[self.is_changed]

    def _from(self, rows: Rows, result: Quantised) -> Tensor:
        return self._distances(rows, partial(result.rows, dtype=torch.float32))[self.is_changed]

    def errors(self, result: Quantised) -> Tensor:
        """Returns the rounding error of each changed row."""
        return self._from(self._new, result)

    def is_kept(self, result: Quantised) -> bool:
        """Projects each row's actual change on the wanted one, by the law of cosines."""
        actual = self._from(self._old, result) / self.sizes
        errors = self.errors(result) / self.sizes
        shares = (1 + actual.square() - errors.square()) / 2
        return not len(shares) or bool(shares.mean() >= _LEAST_KEPT)


def _is_alike(values: Quantised, weight: Quantised) -> bool:
    has_format = values.form.format == weight.form.format
    return has_format and values.is_transposed == weight.is_transposed and values.is_whole()


def _has_same_bytes(first: Quantised, second: Quantised) -> bool:
    return first.form == second.form and torch.equal(first.packed, second.packed)


def _quantised_like(weight: Quantised, values: Tensor, **options: object) -> Quantised:
    try:
        return Quantised.of(values, weight.form.format, weight.is_transposed, **options)
    except ValueError as error:
        raise ValueError(f"the new weight cannot be quantised: {error}") from None


def _total_error(result: Quantised, rows: Tensor, skipped: Tensor) -> Tensor:
    decoded = partial(result.rows, dtype=torch.float32)
    step = chunk_rows(result.form)
    errors = _distances(lambda first, stop: rows[first:stop], decoded, len(rows), step)
    return errors.index_fill(0, skipped, 0).norm()


def _with_rows_kept(
    weight: Quantised, values: Tensor, fresh: Quantised, change: _Change
) -> Quantised | None:
    """Rounds only the rows that are new. Returns None if all have to be rounded afresh."""
    edited = _quantised_like(weight, values, balance=stored_balance(weight.packed, weight.form))
    unchanged = (~change.is_changed).nonzero()[:, 0]
    copy_rows(edited.packed, edited.form, weight.packed, weight.form, unchanged)
    rows = as_rows(values, weight.is_transposed)
    if _total_error(edited, rows, unchanged) > _MOST_MISFIT * _total_error(fresh, rows, unchanged):
        return None
    if change.is_kept(edited) or _has_same_bytes(edited, weight):
        return edited
    if weight.packed in read_as_floats:
        raise RuntimeError(refusals.TOO_SMALL.format(weight.form.format.bits))
    return None  # the rows agree by chance, as those with a single term do


def _with_change_kept(weight: Quantised, values: Tensor, change: _Change) -> Quantised:
    fresh = _quantised_like(weight, values)
    if _has_same_bytes(fresh, weight):
        return fresh
    # Its rounding errors are independent of the present ones.
    independent = fresh if change.is_kept(fresh) else _quantised_like(weight, values, seed=1)
    if (change.sizes / change.errors(independent)).median() < _LEAST_CHANGE:
        raise RuntimeError(refusals.TOO_SMALL.format(weight.form.format.bits))
    if change.is_partial and (edited := _with_rows_kept(weight, values, fresh, change)) is not None:
        return edited
    # Floats that were trained from the weight's own look the same, and should get `freeze`'s bytes.
    return independent if weight.packed in read_as_floats else fresh


def requantised(weight: Quantised, values: Tensor) -> Quantised:
    """Returns the values in the weight's format and orientation, whatever their sizes."""
    if type(values) is Quantised and _is_alike(values, weight):
        return values
    with torch.inference_mode(False), torch.no_grad(), routing.past_take_overs():
        rows = as_rows(values, weight.is_transposed)
        has_shape = values.shape == weight.shape
        has_rows = has_shape or (not weight.window and rows.shape[1] == weight.form.depth)
        is_beside = rows.device == weight.device and not rows.is_meta
        if not (has_rows and is_beside and weight.is_whole() and rows.any()):
            return _quantised_like(weight, values)
        change = _Change(weight, rows)
        if has_shape and not change.is_changed.any():
            return weight.with_bytes(weight.packed.clone(), values.dtype)
        if refusals.is_called_by("peft"):
            raise RuntimeError(refusals.NO_MERGING)
        return _with_change_kept(weight, values, change)
