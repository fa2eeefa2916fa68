"""The functions that the dispatcher calls in place of PyTorch's kernels."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ..dispatch import routing
from ..runtime import internals
from ..runtime.errors import KernelError
from ._journal import Journal
from ._records import Override

is_enabled = False


def _before_backend_select(override: Override, journal: Journal) -> Callable[..., Any]:
    """Every device passes this key, so a call that is not ours has to go on from it."""
    onwards = internals.past_backend_select(override.name)
    is_small, draws, watchers = override.is_small, override.draws, routing.watchers
    took_small = journal.took_small

    @internals.hidden_from_dynamo
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        small = bool(is_small and is_small(*args))
        if small and not watchers and not took_small:
            result = None
        elif draws and draws(*args):
            result = journal.attempt(args, kwargs, small, is_enabled)
        else:
            result = override.attempt(args, kwargs, small) if is_enabled else None
        return onwards(keys, *args, **kwargs) if result is None else result

    return kernel


def _before_functorch(override: Override, journal: Journal) -> Callable[..., Any]:
    """Takes nothing but the draws that `torch.func.vjp` repeats for a checkpoint."""
    stock = internals.boxed_kernel(f"aten::{override.name}", internals.FUNCTORCH_KEY)
    is_small = override.is_small

    @internals.hidden_from_dynamo
    def kernel(*args: Any) -> Any:
        if torch.compiler.is_compiling():  # sizes may be symbolic
            return stock(*args)
        result = journal.attempt(args, {}, bool(is_small and is_small(*args)), False)
        return stock(*args) if result is None else result

    return kernel


def _in_place_of_stock(override: Override, journal: Journal, key: str) -> Callable[..., Any]:
    stock = internals.boxed_kernel(f"aten::{override.name}", key)
    is_small, draws, detour = override.is_small, override.draws, override.detour
    watchers, took_small, hooks = routing.watchers, journal.took_small, internals.saving_hooks
    is_composite = key.startswith("Autograd")
    unlocked = internals.decomposition(override.name) if is_composite else stock

    @internals.hidden_from_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            small = bool(is_small and is_small(*args))
        except KernelError as error:  # the size to beat may depend on the kernels
            routing.give_up(error)
            small = False
        if small and not watchers and not took_small:  # all that a tiny call pays for
            return stock(*args, **kwargs)
        if (draws and draws(*args)) or (is_composite and hooks()):
            result = journal.attempt(args, kwargs, small, is_enabled)
        else:
            result = override.attempt(args, kwargs, small) if is_enabled else None
        if result is not None:
            return result
        if small:
            return stock(*args, **kwargs)
        if detour and key == "CPU":
            with suppress(RuntimeError):  # the plain form may allow it, or else has the usual words
                return detour(*args, **kwargs)
        return unlocked(*args, **kwargs)

    return kernel


def register(
    library: torch.library.Library, override: Override, journal: Journal, key: str
) -> None:
    """The key must still have PyTorch's kernel."""
    if key == "BackendSelect":
        kernel = _before_backend_select(override, journal)
    elif key == internals.FUNCTORCH_KEY:
        kernel = _before_functorch(override, journal)
    else:
        kernel = _in_place_of_stock(override, journal, key)
    library.impl(override.name, kernel, key, with_keyset=key == "BackendSelect")
