"""Importing this sends a program that was written for CUDA to the npu."""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.device_mesh

from opforge.npu.bindings import _internals
from opforge.npu.device._settings import redirected, settings

from .. import npu

_LIKES = "empty", "full", "ones", "rand", "randint", "randn", "zeros"
_NEWS = "empty", "empty_strided", "full", "ones", "tensor", "zeros"


def _rewrite(owner: Any, *names: str, using: Callable[[Any], Any] = redirected) -> None:
    """Passes every argument of these functions through one that knows a device when it sees it."""

    def rewriting(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(*map(using, args), **{key: using(kwargs[key]) for key in kwargs})

        return wrapper

    for name in names:
        setattr(owner, name, rewriting(getattr(owner, name)))


def _forward(source: ModuleType, target: ModuleType) -> None:
    for name in filter(functools.partial(hasattr, target), source.__all__):
        if isinstance(value := getattr(source, name), ModuleType):
            _forward(value, getattr(target, name))
        else:
            setattr(target, name, value)


def _restore(storage: Any, location: str) -> Any:
    """Serves both `map_location="cuda"` and checkpoints that were saved on CUDA."""
    device = redirected(location)
    return None if device is location else storage.to(device=device)


def _as_hccl(value: Any) -> Any:
    is_nccl = isinstance(value, str) and "nccl" in value.lower().replace(":", ",").split(",")
    return "hccl" if is_nccl else redirected(value)


def _transfer() -> None:
    settings.takes_cuda = True
    _forward(npu, torch.cuda)
    for name in {*_internals.factories(), "normal", *(f"{kind}_like" for kind in _LIKES)}:
        _rewrite(torch, name)
        _internals.script_as(getattr(torch, name), name)
    tensor: Any = torch.Tensor
    module: Any = torch.nn.Module
    tensor.cuda = tensor.npu
    tensor.is_cuda = tensor.is_npu
    module.cuda = module.npu
    _rewrite(tensor, "cuda", "to", *(f"new_{kind}" for kind in _NEWS))
    _rewrite(module, "cuda", "to", "to_empty")
    for owner in torch.autocast, torch.amp.GradScaler, _internals.DefaultDevice:
        _rewrite(owner, "__init__")
    torch.serialization.register_package(1, lambda _: None, _restore)
    if dist.is_available():
        _rewrite(dist, "init_process_group", "new_group", "is_backend_available", using=_as_hccl)
        _rewrite(dist.device_mesh, "init_device_mesh")
        dist.is_nccl_available = dist.is_gloo_available


_transfer()
warnings.warn(
    "transfer_to_npu: torch.cuda, .cuda(), CUDA devices and nccl now mean the npu and hccl",
    RuntimeWarning,
    stacklevel=1,
)
