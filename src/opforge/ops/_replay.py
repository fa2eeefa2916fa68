"""Skips the checks of a call that is just like an earlier one, and for a GRU the planning too.

A streaming step takes a few microseconds, and checking it in Python takes tens. Only shapes,
strides and dtypes are remembered: every call reads its own tensors, so nothing can go stale.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import internals, reference, routing

_MOST_REMEMBERED = 512
_CONSTANTS = frozenset([type(None), bool, int, float, torch.dtype])
_SEQUENCES = frozenset([list, tuple, torch.Size])  # of such constants

Found = TypeVar("Found")
Check = Callable[..., tuple[Sequence[Tensor | None], Found]]

# What the tensors must be like, what to run, and the operator to record if that is a bare launch.
_plans: dict[Hashable, tuple[Callable[..., bool], Callable[..., Any], str | None]] = {}


def _may_skip_checks(tensors: Sequence[Tensor]) -> bool:
    """All that a likeness test cannot see."""
    is_plain = routing.is_automatic() and not internals.has_dual_level()
    return is_plain and not any(map(internals.storage_was_freed, tensors))


def _split(args: Sequence[Any]) -> tuple[Hashable, list[Tensor]]:
    """A key that tells likely callers apart, and the tensors. No tensors if any is unusual."""
    key: list[Any] = []
    tensors: dict[int, Tensor] = {}  # by identity, since a likeness test refuses repeats
    for arg in args:
        if (kind := type(arg)) in routing.PLAIN_TYPES and not arg.is_nested:
            key.append((arg.shape, [*tensors].index(id(arg))) if id(arg) in tensors else arg.shape)
            tensors[id(arg)] = arg
        elif kind in _CONSTANTS:
            key.append(arg)
        elif kind in _SEQUENCES:
            key.append(tuple(arg))
        else:
            return None, []
    return tuple(key), [*tensors.values()]


def routed(check: Check[Found]) -> Callable[..., tuple[Any, Found]]:
    """Makes a function of (operator's name, *arguments) that gives (back end, what was found).

    `check` may look at no tensor's values. It returns the floating-point tensors, and whatever it
    found out, which must hold no tensor.
    """
    passed: dict[Hashable, tuple[Callable[..., bool], Found]] = {}

    def route(op: str, *args: Any) -> tuple[Any, Found]:
        key, tensors = _split(args)
        if (known := passed.get(key)) and known[0](*tensors) and _may_skip_checks(tensors):
            return routing.chosen(op), known[1]
        floats, found = check(*args)
        backend = routing.choose(op, *floats)
        if tensors and tensors[0].is_cpu and backend is not reference and routing.is_automatic():
            if len(passed) >= _MOST_REMEMBERED:
                passed.clear()
            passed[key] = internals.likeness_test(tensors), found
        return backend, found

    return route


def _key(options: Hashable, tensors: Sequence[Tensor], packed: Sequence[Tensor]) -> Hashable:
    """The shape and the identity only tell likely callers apart. The likeness test decides."""
    state = len(tensors), len(packed), torch.get_num_threads(), torch.is_grad_enabled()
    return options, tensors[0].shape, id(tensors[2]), state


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
        if len(_plans) >= _MOST_REMEMBERED:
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
    if not (is_like(*tensors) and _may_skip_checks(read)):
        return None
    if op is None:
        return run(*tensors)
    routing.record(op, "cpu", "supported")
    return routing.profiled(f"cpu::{op}", run)(*map(Tensor.data_ptr, read))
