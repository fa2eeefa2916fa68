"""Skips the checks and the planning of a recurrent call that is just like an earlier one.

A streaming step takes a few microseconds, and checking it in Python takes tens. Only shapes,
strides and dtypes are remembered: every call reads its own tensors, so nothing can go stale.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import internals, routing
from ..recurrent import Cell
from ._router import MOST_REMEMBERED, may_skip_checks

# What the tensors must be like, what to run, and whether that is a bare launch.
_plans: dict[Hashable, tuple[Callable[..., bool], Callable[..., Any], bool]] = {}


def _key(
    cell: Cell, options: Hashable, tensors: Sequence[Tensor], packed: Sequence[Tensor]
) -> Hashable:
    """The shape and the identity only tell likely callers apart. The likeness test decides."""
    state = len(tensors), len(packed), torch.get_num_threads(), torch.is_grad_enabled()
    return cell, options, tensors[0].shape, id(tensors[-1]), state, torch.get_autocast_dtype("cpu")


def remember(
    cell: Cell,
    options: Hashable,
    tensors: Sequence[Tensor],
    packed: Sequence[Tensor],
    run: Callable[..., Any],
    is_bare: bool = False,
) -> None:
    """`tensors` are (input, states, parameters), and `run` takes them.

    A bare launch takes their addresses instead, with `packed`, if any, for the parameters'.
    """
    if routing.is_automatic():
        if len(_plans) >= MOST_REMEMBERED:
            _plans.clear()
        _plans[_key(cell, options, tensors, packed)] = (
            internals.likeness_test(tensors),
            run,
            is_bare,
        )


def attempt(
    cell: Cell, options: Hashable, tensors: Sequence[Tensor], packed: Sequence[Tensor] = ()
) -> Any:
    """The call's result, or None if it has to take the long way."""
    if torch.compiler.is_compiling() or type(tensors[0]) is not Tensor:
        return None
    try:
        is_like, run, is_bare = _plans[_key(cell, options, tensors, packed)]
    except (LookupError, RuntimeError):  # unknown, or too odd even to have a shape
        return None
    read = (*tensors[: 1 + len(cell.states)], *packed) if packed and is_bare else tensors
    if not (is_like(*tensors) and may_skip_checks(read)):
        return None
    if not is_bare:
        return run(*tensors)
    routing.record(cell.name, "cpu", "supported")
    return routing.profiled(cell.name, run)(*map(Tensor.data_ptr, read))
