"""Rewrites device arguments before C++ sees them. Nothing is wrapped until there is a need."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import _internals
from ._settings import current, redirected, settings

_METHODS = "to", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros"
_LIKES = "empty", "full", "ones", "rand", "randint", "randn", "zeros"
_FROM_DATA = "tensor", "as_tensor", "asarray"


def _indexed(device: Any) -> Any:
    device = redirected(device)
    is_bare = isinstance(device, str | torch.device) and str(device) == "npu"
    return torch.device("npu", current.index) if is_bare else device


def rewriting(function: Callable[..., Any], rewrite: Callable[[Any], Any] = redirected) -> Any:
    """Passes every argument through `rewrite`, which knows a device when it sees one."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*map(rewrite, args), **{key: rewrite(kwargs[key]) for key in kwargs})

    return wrapper


def _replace(name: str, wrapper: Callable[..., Any]) -> None:
    setattr(torch, name, wrapper)
    _internals.script_as(wrapper, name)


def _with_default_device(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") is None and (default := _internals.default_device()):
            kwargs["device"] = default
        return function(*args, **kwargs)

    return wrapper


@functools.cache
def follow_current_index() -> None:
    """These ask C++ which device a bare "npu" is, and it always answers the first."""
    _internals.factories()  # so that the default device knows the unwrapped ones
    for name in _FROM_DATA:
        _replace(name, _with_default_device(rewriting(getattr(torch, name), _indexed)))
    for name in "to", "new_tensor":
        setattr(torch.Tensor, name, rewriting(getattr(torch.Tensor, name), _indexed))


def take_over_cuda() -> None:
    settings.takes_cuda = True
    for name in {*_internals.factories(), *_FROM_DATA, "normal", *(f"{x}_like" for x in _LIKES)}:
        _replace(name, rewriting(getattr(torch, name)))
    for name in _METHODS:
        setattr(torch.Tensor, name, rewriting(getattr(torch.Tensor, name)))
    for owner, name in (
        (torch.nn.Module, "to"),
        (torch.nn.Module, "to_empty"),
        (torch.autocast, "__init__"),
        (torch.amp.GradScaler, "__init__"),
        (torch.UntypedStorage, "to"),
    ):
        setattr(owner, name, rewriting(getattr(owner, name)))
    _internals.redirect_default_device(redirected)
    torch.serialization.register_package(1, lambda _: None, _restore)


def _restore(storage: torch.UntypedStorage, location: str) -> Any:
    """Serves both `map_location="cuda"` and checkpoints that were saved on CUDA."""
    device = redirected(location)
    return None if device is location else storage.to(device=device)
