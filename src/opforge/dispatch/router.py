"""Checks a call and picks its back end, once for all the calls that are just like it.

Checking takes longer than many kernels do. Only shapes, strides and dtypes are remembered.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..backends import reference
from ..runtime import internals
from . import routing

MOST_REMEMBERED = 512
_CONSTANTS = frozenset([type(None), bool, int, float, torch.dtype])
_SEQUENCES = frozenset([list, tuple, torch.Size])  # of such constants

Found = TypeVar("Found")
Launch = Callable[..., Any]


def may_skip_checks(tensors: Sequence[Tensor]) -> bool:
    """All that a likeness test cannot see."""
    is_plain = routing.is_automatic() and not internals.has_dual_level()
    return is_plain and not any(map(internals.storage_was_freed, tensors))


def _split(args: Sequence[Any]) -> tuple[Hashable, Sequence[Tensor]]:
    """A key that tells likely callers apart, and the tensors. No tensors if any is unusual."""
    key: list[Any] = [torch.get_num_threads()]
    tensors: dict[int, Tensor] = {}  # by identity, since a likeness test refuses repeats
    for arg in args:
        if (kind := type(arg)) in routing.PLAIN_TYPES and not arg.is_nested:
            if id(arg) in tensors:
                key.append((arg.shape, [*tensors].index(id(arg))))
            else:
                key.append((arg.shape, arg.requires_grad, arg.is_contiguous()))
                tensors[id(arg)] = arg
        elif kind in _CONSTANTS:
            key.append(arg)
        elif kind in _SEQUENCES:
            key.append(tuple(arg))
        else:
            return None, ()
    return tuple(key), tuple(tensors.values())


class _Passed(NamedTuple):
    is_like: Callable[..., bool]
    found: Any
    launch: Launch | None


class Router(Generic[Found]):
    """`check` returns a call's floating-point tensors, and what it found out about the call.

    It may look at no tensor's values, and keep no tensor. Nor may `prepare`, which takes what was
    found and the arguments, and gives the CPU's launch for arguments like those, if it has one.
    """

    def __init__(
        self,
        check: Callable[..., tuple[Sequence[Tensor | None], Found]],
        prepare: Callable[..., Launch | None] | None = None,
        cpu_only: bool = False,
    ) -> None:
        self._check, self._prepare, self._cpu_only = check, prepare, cpu_only
        self._passed: dict[Hashable, _Passed] = {}

    def _recall(self, key: Hashable, tensors: Sequence[Tensor]) -> _Passed | None:
        passed = self._passed.get(key)
        return passed if passed and passed.is_like(*tensors) and may_skip_checks(tensors) else None

    def __call__(self, op: str, *args: Any) -> tuple[Any, Found]:
        """Returns the back end, and what was found."""
        key, tensors = _split(args)
        if passed := self._recall(key, tensors):
            return routing.chosen(op), passed.found
        floats, found = self._check(*args)
        backend = routing.choose(op, *floats, cpu_only=self._cpu_only)
        if tensors and tensors[0].is_cpu and backend is not reference and routing.is_automatic():
            if len(self._passed) >= MOST_REMEMBERED:
                self._passed.clear()
            launch = self._prepare and self._prepare(found, *args)
            self._passed[key] = _Passed(internals.likeness_test(tensors), found, launch)
        return backend, found

    def repeat(self, op: str, *args: Any) -> Any:
        """The call's result by a prepared launch, or None if it has to take the long way."""
        passed = self._recall(*_split(args))
        if passed is None or passed.launch is None:
            return None
        routing.record(op, "cpu", "supported")
        return routing.profiled(op, passed.launch)(*args)
