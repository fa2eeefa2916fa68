"""Replaces the forward pass of one module, in a way that copies and pickles of it survive.

The module keeps its class, since tools pick layers by exact type. Its forward is replaced through
an attribute of the instance, which holds a bound method of a *stand-in*.
"""

import copy
import operator
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from . import _modules

# The attributes that a frozen module gains, and the methods of `StandIn` that they hold. All but
# the first keep a copy of the module from calling the original's forward.
ATTRIBUTES = {
    "forward": "forward",
    "__getstate__": "thawed_state",
    "__deepcopy__": "frozen_copy",
    "__prepare_scriptable__": "scriptable",
    "_replicate_for_data_parallel": "replica",
}


def _is_ours(attribute: Any) -> bool:
    return isinstance(getattr(attribute, "__self__", None), StandIn)


def is_frozen(module: torch.nn.Module) -> bool:
    return _is_ours(vars(module).get("forward"))


def _thaw(state: dict[str, Any]) -> None:
    """Removes our attributes from a module's. Another library's wrapper of our forward stays."""
    for name in ATTRIBUTES:
        if _is_ours(state.get(name)):
            del state[name]


def _release(
    state: dict[str, Any], _: Any, is_exiting: Callable[[], bool] = sys.is_finalizing
) -> None:
    """Runs when a frozen module dies. At exit, this file's globals may be gone by then."""
    if not is_exiting():
        _thaw(state)


def _thawed(kind: type, state: dict[str, Any]) -> Any:
    """Returns an unfrozen module with the same parameters and hooks."""
    twin: Any = object.__new__(kind)
    vars(twin).update(state)
    _thaw(vars(twin))
    return twin


class StandIn:
    """The owner of a frozen module's forward. Each subclass defines `forward` for one kind."""

    # The functions that it stands in for. If the module's class has any other, it calls that.
    originals: tuple[Any, ...]

    def __init__(self, module: torch.nn.Module) -> None:
        self._kind = type(module)
        self._state = vars(module)
        # A cycle would keep a deleted model's weights until the garbage collector's next full pass.
        self._reference = weakref.ref(module, partial(_release, self._state))

    def attach(self) -> None:
        for name, method in ATTRIBUTES.items():
            if name not in self._state:
                self._state[name] = getattr(self, method)

    def detach(self) -> None:
        """Removes this or any other stand-in from the module."""
        _thaw(self._state)

    def module(self) -> Any:
        """Returns the module, or a twin of it if the caller has kept only its forward."""
        module = self._reference()
        return _thawed(self._kind, self._state) if module is None else module

    def thawed(self) -> Any:
        module = self.module()
        return _thawed(type(module), vars(module))

    def thawed_state(self) -> dict[str, Any]:
        """Returns the state of the module as it was before, so a pickle loads without opforge."""
        return self.thawed().__getstate__()

    def frozen_copy(self, memo: dict[int, Any]) -> Any:
        module = self.module()
        twin = memo[id(module)] = object.__new__(type(module))
        # The unfrozen class's `__getstate__`, since a parametrized one's raises.
        twin.__setstate__(copy.deepcopy(self._kind.__getstate__(self.thawed()), memo))
        type(self)(twin).attach()
        return twin

    def scriptable(self) -> Any:
        twin = self.thawed()
        return twin.__prepare_scriptable__() if isinstance(twin, _modules.Scriptable) else twin

    def replica(self) -> Any:
        return self.thawed()._replicate_for_data_parallel()

    # These two are reached when a wrapper holds our forward, as Hugging Face's hooks do.

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        return type(self)(copy.deepcopy(self.module(), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickles as the module, whose class's forward the wrapper then gets."""
        return operator.getitem, ([self.module()], 0)
