"""Puts our kernels in front of PyTorch's, and takes them away again."""

import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from .. import internals, routing
from ..ops._checks import ArgumentError
from ._aten import OVERRIDES, Override

_lock = threading.Lock()
_library: torch.library.Library | None = None
_enabled = False


def _stock_kernel(override: Override, key: str) -> Callable[..., Any]:
    """What PyTorch would have done at this key. Must be looked up before ours is registered."""
    if key == "BackendSelect":
        return internals.past_backend_select(override.name)
    return torch.library.get_kernel(f"aten::{override.name}", key).call_boxed


def _in_front_of(stock: Callable[..., Any], override: Override) -> Callable[..., Any]:
    name, run, is_small = override.name.partition(".")[0], override.run, override.is_small

    out_name = override.with_out and internals.last_parameter(override.with_out)

    def hand_over(keys: Any, args: Any, kwargs: Any) -> Any:
        """A boxed call keeps the GIL, which would stall other threads for as long as it takes."""
        if override.with_out is not None:
            out = {out_name: args[0].new_empty(0)}
            with suppress(RuntimeError):  # the plain form may allow it, or else has the usual words
                return override.with_out(*args, **kwargs, **out)
        return stock(keys, *args, **kwargs)

    @internals.hidden_from_dynamo
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if is_small and is_small(*args) and not routing.is_forced():
            if _enabled:
                routing.record(name, "torch", routing.TOO_SMALL)
            return stock(keys, *args, **kwargs)
        if _enabled and not routing.is_pinned():
            try:
                result = run(*args, **kwargs)
            except ArgumentError:
                if override.has_unchecked_stock:
                    raise
                result = "the arguments are unusual or wrong"  # PyTorch knows which, and says so
            if type(result) is not str:
                return result
            if result:
                routing.record(name, "torch", result)
        return hand_over(keys, args, kwargs)

    return kernel


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for override in OVERRIDES:
            for key in override.keys:
                kernel = _in_front_of(_stock_kernel(override, key), override)
                library.impl(override.name, kernel, key, with_keyset=True)
    return library


def _switch(enabled: bool) -> bool:
    """Returns the state before."""
    global _enabled, _library
    with _lock:
        before, _enabled = _enabled, enabled
        if enabled and _library is None:
            _library = _register()
        # Torch cannot remove a kernel that another thread may be in. Ours then stay, switched off.
        elif not enabled and _library is not None and threading.active_count() == 1:
            internals.unregister(_library)
            _library = None
    return before


class _Accelerated:
    def __init__(self, before: bool) -> None:
        self._before = before

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _switch(self._before)


def accelerate() -> _Accelerated:
    """Runs unmodified models on our kernels, in every thread, from now until `restore()`.

    As a context manager, it puts back the earlier state on the way out.
    """
    return _Accelerated(_switch(True))


def restore() -> None:
    """Gives stock PyTorch again, bit for bit."""
    _switch(False)
