"""Registers the device with torch: once, and for good."""

import warnings
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch

from . import catalog  # noqa: F401  (importing it declares its operators)
from .bindings import _internals
from .device import _generators, _strict
from .device._settings import CANN_VERSION, index_of
from .kernels import _allocation, _autocast, _fallback, _hccl, _recurrent, _supplements
from .memory import _checkpoints, _formats, _storage
from .memory._ledger import ledger_of
from .plugin import _namespaces

_libraries: dict[str, torch.library.Library] = {}  # dropping one would unregister its kernels


def _serve_accelerator(npu: Any) -> None:
    def exchange(device: int) -> int:
        before = npu.current_device()
        npu.set_device(device)
        return before

    _internals.serve_accelerator(
        getDeviceIndex=npu.current_device,
        setDeviceIndex=npu.set_device,
        exchangeDevice=exchange,
        maybeExchangeDevice=exchange,
        synchronizeDevice=npu.synchronize,
        getStream=npu.current_stream,
        setStream=npu.set_stream,
        isAllocatorInitialized=npu.is_initialized,
        emptyCache=npu.empty_cache,
        getDeviceStats=lambda device: ledger_of(device).statistics(),
        getMemoryInfo=npu.mem_get_info,
        resetPeakStats=npu.reset_peak_memory_stats,
        resetAccumulatedStats=npu.reset_accumulated_memory_stats,
    )


def _hide_mps() -> None:
    """Hides MPS, which libraries would pick before the npu, and which no variable can hide."""
    if torch.backends.mps.is_available():
        vars(torch.backends.mps)["is_available"] = cache(lambda: False)
        vars(torch.mps)["device_count"] = lambda: 0


def register(npu: ModuleType) -> dict[str, Callable[..., Any]]:
    """Makes `npu` the module `torch.npu`, and returns the operators' Python functions by name."""
    _internals.register_device(npu, index_of)
    _libraries.update(
        {name: torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d", "opforge")},
        # Projects add operators of their own to these.
        **{name: torch.library.Library(name, "FRAGMENT") for name in ("npu", "atb")},
    )
    _storage.register()
    _allocation.register(_libraries["aten"])
    with warnings.catch_warnings(action="ignore"):  # that torch's collectives are being replaced
        _fallback.register(_libraries)
    _recurrent.register(_libraries["aten"])
    _supplements.register(_libraries["aten"])
    _strict.register(_libraries["aten"])
    _autocast.register(_libraries)
    _formats.register()
    _checkpoints.register()
    _hccl.register()
    _serve_accelerator(npu)
    _hide_mps()
    _internals.keep_from_inductor()
    _internals.print_from_host()
    vars(torch.version)["cann"] = CANN_VERSION
    vars(torch)["Generator"] = _generators.Generator
    return _namespaces.register(_libraries)
