"""Moves tokens to their experts, and back. `opforge.spec.experts` defines the arguments."""

import torch
from torch import Tensor

from .precision import rounded, widened

__all__ = ["combine_rows", "is_one_to_one", "sorted_places", "spread_rows"]


def sorted_places(keys: Tensor) -> Tensor:
    """Where each of a vector's keys goes in a stable sort."""
    return keys.argsort(stable=True).argsort().int()


def is_one_to_one(places: Tensor, count: int) -> Tensor:
    """Whether each of `count` rows has just one place, and no place is negative."""
    kept = places[places < count].sort().values
    return places.new_tensor(
        len(kept) == count and kept.tolist() == [*range(count)], dtype=torch.bool
    )


def _picked(rows: Tensor, places: Tensor) -> Tensor:
    """(T, K, width)."""
    with_zeros = torch.cat([widened(rows), widened(rows.new_zeros(1, rows.shape[1]))])
    return with_zeros[places.clamp(max=rows.shape[0])]


def combine_rows(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """result[t] = sum over k of weights[t, k] * rows[places[t, k]]"""
    picked = _picked(rows, places)
    if weights is not None:
        picked = picked * widened(weights).where(places < rows.shape[0], 0)[..., None]
    return rounded(picked.sum(1), rows.dtype)


def spread_rows(
    tokens: Tensor,
    places: Tensor,
    count: int,
    weights: Tensor | None = None,
    rows: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The transpose of `combine_rows`, onto `count` rows. A kernel needs one place for each.

    Given the `rows`, it also returns the dot product of each token with those at its places.
    """
    wide = widened(tokens) if tokens.is_floating_point() else tokens
    copies = wide[:, None] if weights is None else wide[:, None] * widened(weights)[..., None]
    copies = copies.expand(*places.shape, -1).flatten(0, 1)
    spread = wide.new_zeros(count + 1, wide.shape[1]).index_add(
        0, places.flatten().clamp(max=count), copies
    )
    dots = None
    if rows is not None and weights is not None:
        sums = (_picked(rows, places) * wide[:, None]).sum(-1)
        dots = rounded(sums.where(places < count, 0), weights.dtype)
    return rounded(spread[:count], tokens.dtype), dots
