"""Puts our kernels in front of PyTorch's, and takes them away again."""

import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from .. import internals, routing
from ._aten import OVERRIDES
from ._records import Override

_lock = threading.Lock()
_library: torch.library.Library | None = None
_enabled = False


def _before_backend_select(override: Override) -> Callable[..., Any]:
    """Every device passes this key, so a call that is not ours has to go on from it."""
    onwards = internals.past_backend_select(override.name)

    @internals.hidden_from_dynamo
    def kernel(keys: Any, *args: Any) -> Any:
        result = override.attempt(args, {}) if _enabled else None
        return onwards(keys, *args) if result is None else result

    return kernel


def _in_place_of_stock(override: Override, key: str) -> Callable[..., Any]:
    """Must be made before it is registered, while the key still has PyTorch's kernel."""
    stock = internals.boxed_kernel(f"aten::{override.name}", key)
    is_small, detour, watchers = override.is_small, override.detour, routing.watchers
    unlocked = internals.decomposition(override.name) if key.startswith("Autograd") else stock

    @internals.hidden_from_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        small = bool(is_small and is_small(*args))
        if small and not watchers:  # all that a tiny call pays for
            return stock(*args, **kwargs)
        if _enabled and (result := override.attempt(args, kwargs, small)) is not None:
            return result
        if small:
            return stock(*args, **kwargs)
        if detour and key == "CPU":
            with suppress(RuntimeError):  # the plain form may allow it, or else has the usual words
                return detour(*args, **kwargs)
        return unlocked(*args, **kwargs)

    return kernel


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    has_gpu_kernels = torch.backends.cuda.is_built() and routing.has_triton()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for override in OVERRIDES:
            for key in override.keys:
                if key == "BackendSelect":
                    kernel = _before_backend_select(override)
                    library.impl(override.name, kernel, key, with_keyset=True)
                elif has_gpu_kernels or not key.endswith("CUDA"):
                    library.impl(override.name, _in_place_of_stock(override, key), key)
    return library


def switch(enabled: bool, *, others_are_idle: bool = False) -> bool:
    """Returns the state before. Other threads are taken to be computing, unless said."""
    global _enabled, _library
    with _lock:
        before, _enabled = _enabled, enabled
        if enabled and _library is None:
            _library = _register()
        # Torch cannot remove a kernel that another thread may be in. Ours then stay, switched off.
        elif (
            not enabled
            and _library is not None
            and (others_are_idle or threading.active_count() == 1)
        ):
            internals.unregister(_library)
            _library = None
    return before


class _Accelerated:
    def __init__(self, before: bool) -> None:
        self._before = before

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        switch(self._before)


def accelerate() -> _Accelerated:
    """Runs unmodified models on our kernels, in every thread, from now until `restore()`.

    As a context manager, it puts back the earlier state on the way out.
    """
    return _Accelerated(switch(True))


def restore() -> None:
    """Gives stock PyTorch again, bit for bit."""
    switch(False)
