"""Skips the checks and the planning of a recurrent call that is just like an earlier one.

A streaming step takes a few microseconds, and checking it in Python takes tens. Only shapes,
strides and dtypes are remembered: every call reads its own tensors, so nothing can go stale.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime import internals
from ..spec.recurrent import Cell
from . import routing
from .router import MOST_REMEMBERED, may_skip_checks


class _Remembered(NamedTuple):
    is_like: Callable[..., bool]
    conditions: Hashable  # under which the call was ours
    run: Callable[..., Any]
    is_bare: bool


_plans: dict[Hashable, _Remembered] = {}


def _key(cell: Cell, options: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    """The shape and the identity only tell likely callers apart. The likeness test decides."""
    state = len(tensors), torch.get_num_threads(), torch.is_grad_enabled()
    return cell, options, tensors[0].shape, id(tensors[-1]), state, torch.get_autocast_dtype("cpu")


def remember(
    cell: Cell,
    options: Hashable,
    tensors: Sequence[Tensor],
    run: Callable[..., Any],
    is_bare: bool = False,
) -> None:
    """`tensors` are (input, states, parameters). `run` takes them, or if bare their addresses."""
    if routing.is_automatic():
        if len(_plans) >= MOST_REMEMBERED:
            _plans.clear()
        _plans[_key(cell, options, tensors)] = _Remembered(
            internals.likeness_test(tensors), routing.cpu().conditions(), run, is_bare
        )


def attempt(cell: Cell, options: Hashable, tensors: Sequence[Tensor]) -> Any:
    """The call's result, or None if it has to take the long way."""
    if torch.compiler.is_compiling() or type(tensors[0]) is not Tensor:
        return None
    try:
        is_like, conditions, run, is_bare = _plans[_key(cell, options, tensors)]
    except (LookupError, RuntimeError):  # unknown, or too odd even to have a shape
        return None
    if not (is_like(*tensors) and may_skip_checks(tensors)):
        return None
    if conditions != routing.cpu().conditions():
        return None
    if not is_bare:
        return run(*tensors)
    routing.record(cell.name, "cpu", "supported")
    return routing.profiled(cell.name, run)(*map(Tensor.data_ptr, tensors))
