"""Moves tokens to their experts, and back. `opforge.spec.experts` defines the arguments."""

import math
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import routing
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads
from ...spec.experts import MOST_EXPERTS

_OPTIONS: Any = {"cpu_only": True, "integers": (torch.int8, torch.int32, torch.int64)}
_PERMUTE, _UNPERMUTE = "npu_moe_token_permute", "npu_moe_token_unpermute"


@declare("internal::sort_by_expert", **_OPTIONS)
def _sort(backend: Backend, keys: Tensor) -> Tensor:
    return backend.sorted_places(keys)


@declare("opforge::_sorted_places(Tensor keys) -> Tensor")
def sorted_places(keys: Tensor) -> Tensor:
    check.integers("keys", keys, keys)
    check.rank(1, keys=keys)
    low, high = map(int, keys.aminmax()) if check.has_values(keys) and keys.numel() else (0, 0)
    if low >= 0 and high < MOST_EXPERTS:
        return _sort(keys)
    with routing.reference_only(f"an expert is not in [0, {MOST_EXPERTS})"):
        return _sort(keys)


@declare("internal::check_places", **_OPTIONS)
def _is_one_to_one(backend: Backend, places: Tensor, count: int) -> Tensor:
    check.buffer("places", places, torch.int32, 0, places)
    return backend.is_one_to_one(places, count)


def _check(rows: Tensor, places: Tensor, weights: Tensor | None) -> None:
    check.rank(2, rows=rows, places=places)
    check.buffer("places", places, torch.int32, 0, rows)
    if weights is not None:
        check.floats(rows=rows, weights=weights)
        check.shape(places.shape, weights=weights)


@declare("internal::combine_rows", label=lambda *args: args[-1], **_OPTIONS)
def _combine(
    backend: Backend, rows: Tensor, places: Tensor, weights: Tensor | None, name: str
) -> Tensor:
    check.floats(rows=rows)
    _check(rows, places, weights)
    return backend.combine_rows(rows, places, weights)


@declare("internal::spread_rows", label=lambda *args: args[-1], **_OPTIONS)
def _spread(
    backend: Backend,
    tokens: Tensor,
    places: Tensor,
    count: int,
    weights: Tensor | None,
    rows: Tensor | None,
    name: str,
) -> tuple[Tensor, Tensor | None]:
    _check(tokens, places, weights)
    check.shape((places.shape[0], tokens.shape[1]), tokens=tokens)
    if rows is not None:
        check.alike(tokens=tokens, rows=rows)
        check.shape((count, tokens.shape[1]), rows=rows)
    return backend.spread_rows(tokens, places, count, weights, rows)


@declare("opforge::_combine_rows(Tensor rows, Tensor places, Tensor? weights, str name) -> Tensor")
def combine_rows(rows: Tensor, places: Tensor, weights: Tensor | None, name: str) -> Tensor:
    """Returns each token's weighted sum of its rows. `name` is the label for `explain()`."""
    check.within("sorted_indices", places, 0, math.inf)
    return _combine(rows, places, weights, name)


@declare(
    "opforge::_spread_rows(Tensor tokens, Tensor places, SymInt count, Tensor? weights,"
    " Tensor? rows, str name) -> (Tensor, Tensor)"
)
def spread_rows(tokens: Tensor, places: Tensor, count: int, *others: Any) -> Any:
    """Returns the transpose of `combine_rows`, and each token's dot products with its `rows`."""
    if check.has_values(places) and not _is_one_to_one(places, count):
        check.within("places", places, 0, math.inf)
        with routing.reference_only("some rows have several places, or none"):
            return _spread(tokens, places, count, *others)
    return _spread(tokens, places, count, *others)


@combine_rows.derivative(saves_for={"rows": ["weights"]})
def _combine_grads(
    grad_output: Tensor, rows: Any, rows_shape: Any, places: Tensor, weights: Any, name: str
) -> Grads:
    grads = spread_rows(grad_output, places, rows_shape[0], weights, rows, f"{name}_backward")
    return dict(zip(("rows", "weights"), grads, strict=True))


@spread_rows.derivative("spread", "dots", saves_for={"tokens": ["weights", "rows"]})
def _spread_grads(
    grad_spread: Any,
    grad_dots: Any,
    tokens: Any,
    places: Tensor,
    count: int,
    weights: Any,
    rows: Any,
    name: str,
) -> Grads:
    grads: dict[str, Any] = {"tokens": 0}
    name = f"{name}_backward"
    if grad_spread is not None:
        grads["tokens"] = combine_rows(grad_spread, places, weights, name)
        if tokens is not None and weights is not None:
            grads["weights"] = spread_rows(tokens, places, count, weights, grad_spread, name)[1]
    if grad_dots is not None:
        grads["tokens"] += combine_rows(rows, places, grad_dots, name)
        if tokens is not None:
            grads["rows"] = spread_rows(tokens, places, count, grad_dots, None, name)[0]
    return grads


def permute(tokens: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the first `count` copies in the order of the (T, K) `experts`, and all places."""
    places = sorted_places(experts.flatten())
    return spread_rows(tokens, places.view(experts.shape), count, None, None, _PERMUTE)[0], places


def unpermute(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    return combine_rows(rows, places, weights, _UNPERMUTE)
