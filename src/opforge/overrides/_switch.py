"""Puts our kernels in front of PyTorch's, and takes them away again."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import internals, routing
from ..ops._checks import ArgumentError
from ._aten import OVERRIDES, Override

_BRIEF_ELEMENTS = 1 << 15

_lock = threading.Lock()
_library: torch.library.Library | None = None
_enabled = False


def _stock_kernel(override: Override, key: str) -> Callable[..., Any]:
    """What PyTorch would have done at this key. Must be looked up before ours is registered."""
    if key == "BackendSelect":
        return internals.past_backend_select(override.name)
    boxed = torch.library.get_kernel(f"aten::{override.name}", key).call_boxed
    if (with_out := override.with_out) is None:
        return boxed
    out_name = internals.last_parameter(with_out)

    def stock(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # A boxed call keeps the GIL, which would stall other threads for as long as it takes.
        for arg in args:
            if isinstance(arg, Tensor) and arg.numel() > _BRIEF_ELEMENTS:
                try:
                    return with_out(*args, **kwargs, **{out_name: arg.new_empty(0)})
                except RuntimeError:
                    break  # the plain form may allow it, or else has the usual words
        return boxed(keys, *args, **kwargs)

    return stock


def _in_front_of(stock_kernel: Callable[..., Any], override: Override) -> Callable[..., Any]:
    name, run = override.name.partition(".")[0], override.run

    @internals.hidden_from_dynamo
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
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
        return stock_kernel(keys, *args, **kwargs)

    return kernel


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for override in OVERRIDES:
            stock = [_stock_kernel(override, key) for key in override.keys]
            for key, kernel in zip(override.keys, stock, strict=True):
                library.impl(override.name, _in_front_of(kernel, override), key, with_keyset=True)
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
