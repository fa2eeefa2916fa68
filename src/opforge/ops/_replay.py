"""Skips the checks and the planning of an inference call that is just like an earlier one.

A streaming step takes a few microseconds, and checking it in Python takes tens. Only shapes,
strides and dtypes are remembered: every call reads its own tensors, so nothing can go stale.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import internals, routing

_MOST_REMEMBERED = 512


class _Plan(NamedTuple):
    op: str
    is_like: Callable[..., bool]
    requires_grad: bool
    run: Callable[..., Any]


_plans: dict[Hashable, _Plan] = {}


def _key(options: Hashable, tensors: Sequence[Tensor], packed: Sequence[Tensor]) -> Hashable:
    """Only tells likely callers apart. What makes a replay safe is `is_like`."""
    return (
        options,
        tensors[0].shape,
        id(tensors[2]),
        len(tensors),
        len(packed),
        torch.get_num_threads(),
    )


def remember(
    op: str, options: Hashable, tensors: Sequence[Tensor], packed: Sequence[Tensor], plan: Any
) -> None:
    """`tensors` are (input, state, parameters). `packed`, if any, stands in for the parameters."""
    if plan.is_repeatable and routing.is_automatic():
        if len(_plans) >= _MOST_REMEMBERED:
            _plans.clear()
        requires_grad = any(tensor.requires_grad for tensor in tensors)
        is_like = internals.likeness_test(tensors)
        _plans[_key(options, tensors, packed)] = _Plan(op, is_like, requires_grad, plan.run)


def attempt(options: Hashable, tensors: Sequence[Tensor], packed: Sequence[Tensor] = ()) -> Any:
    """The call's result, or None if it has to take the long way."""
    if torch.compiler.is_compiling() or type(tensors[0]) is not Tensor or len(tensors) < 3:
        return None
    plan = None if tensors[0].is_nested else _plans.get(_key(options, tensors, packed))
    if (
        plan is None
        or not plan.is_like(*tensors)
        or (plan.requires_grad and torch.is_grad_enabled())
        or internals.has_dual_level()
        or not routing.is_automatic()
    ):
        return None
    addresses = []
    for tensor in (tensors[0], tensors[1], *packed) if packed else tensors:
        addresses.append(address := tensor.data_ptr())
        if address <= tensor.storage_offset() * 4:  # its storage may have been freed
            return None
    routing.record(plan.op, "cpu", "supported")
    return plan.run(*addresses)
