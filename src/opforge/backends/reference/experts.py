"""The moves of tokens to their experts, and back. `opforge.spec.experts` defines the arguments."""

import torch
from torch import Tensor

from .precision import rounded, widened

__all__ = ["combine_rows", "is_one_to_one", "sorted_places", "spread_rows"]


def sorted_places(keys: Tensor) -> Tensor:
    """Returns the index that each of a vector's keys has after a stable sort."""
    return keys.argsort(stable=True).argsort().int()


def is_one_to_one(places: Tensor, count: int) -> Tensor:
    """Says whether each of `count` rows is in `places` just once, and no place is negative."""
    kept = places[places < count].sort().values
    return places.new_tensor(
        len(kept) == count and kept.tolist() == [*range(count)], dtype=torch.bool
    )


def _picked(rows: Tensor, places: Tensor) -> Tensor:
    """Returns each copy's row, or zeros if it was dropped, as (T, K, width)."""
    with_zeros = torch.cat([widened(rows), widened(rows.new_zeros(1, rows.shape[1]))])
    return with_zeros[places.clamp(max=rows.shape[0])]


def combine_rows(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    """Returns the sum over k of weights[t, k] * rows[places[t, k]], for each token t."""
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
    """Scatters tokens onto `count` rows, as the transpose of `combine_rows`.

    A kernel needs each row to be in `places` just once. Given the `rows`, it also returns the dot
    product of each token with the rows at its places.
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
