"""Skips the checks and the planning of a GRU call that is just like an earlier one.

A streaming step takes a few microseconds, and checking it in Python takes tens. Only shapes,
strides and dtypes are remembered: every call reads its own tensors, so nothing can go stale.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import internals, routing
from ._router import MOST_REMEMBERED, may_skip_checks

# What the tensors must be like, what to run, and the operator to record if that is a bare launch.
_plans: dict[Hashable, tuple[Callable[..., bool], Callable[..., Any], str | None]] = {}


def _key(options: Hashable, tensors: Sequence[Tensor], packed: Sequence[Tensor]) -> Hashable:
    """The shape and the identity only tell likely callers apart. The likeness test decides."""
    state = len(tensors), len(packed), torch.get_num_threads(), torch.is_grad_enabled()
    return options, tensors[0].shape, id(tensors[2]), state, torch.get_autocast_dtype("cpu")


def remember(
    options: Hashable,
    tensors: Sequence[Tensor],
    packed: Sequence[Tensor],
    run: Callable[..., Any],
    op: str | None = None,
) -> None:
    """`tensors` are (input, state, parameters), and `run` takes them.

    With `op` it takes their addresses instead, and `packed`, if any, stands in for the parameters.
    """
    if routing.is_automatic():
        if len(_plans) >= MOST_REMEMBERED:
            _plans.clear()
        _plans[_key(options, tensors, packed)] = internals.likeness_test(tensors), run, op


def attempt(options: Hashable, tensors: Sequence[Tensor], packed: Sequence[Tensor] = ()) -> Any:
    """The call's result, or None if it has to take the long way."""
    if torch.compiler.is_compiling() or type(tensors[0]) is not Tensor:
        return None
    try:
        is_like, run, op = _plans[_key(options, tensors, packed)]
    except (LookupError, RuntimeError):  # unknown, or too odd even to have a shape
        return None
    read = (*tensors[:2], *packed) if packed and op else tensors
    if not (is_like(*tensors) and may_skip_checks(read)):
        return None
    if op is None:
        return run(*tensors)
    routing.record(op, "cpu", "supported")
    return routing.profiled(op, run)(*map(Tensor.data_ptr, read))
