"""Memory statistics, and the limit on them."""

from collections import OrderedDict
from typing import Any

import torch

from opforge.npu.device._settings import Device, index_of
from opforge.npu.memory._ledger import LEDGERS, TOTAL_BYTES, ledger_of
from opforge.npu.plugin._missing import lacking
from opforge.runtime import memory

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]
__getattr__ = lacking(__name__)


def memory_stats(device: Device = None) -> OrderedDict[str, int]:
    return torch.accelerator.memory_stats(index_of(device))


def memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device: Device = None) -> int:
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device: Device = None) -> int:
    return memory_stats(device)["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device: Device = None) -> None:
    ledger_of(device).reset_peaks()


def reset_accumulated_memory_stats(device: Device = None) -> None:
    ledger_of(device).reset_totals()


memory_cached, max_memory_cached = memory_reserved, max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def empty_cache() -> None:
    memory.pool.clear()
    for ledger in LEDGERS:
        ledger.release_cache()


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Returns the free bytes and the total bytes."""
    return TOTAL_BYTES - memory_reserved(device), TOTAL_BYTES


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """Makes allocations beyond this share of the total raise `torch.OutOfMemoryError`."""
    if not isinstance(fraction, float):
        raise TypeError(f"fraction must be a float, but got {fraction!r}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"fraction must be in [0, 1], but got {fraction}")
    ledger_of(device).limit(int(fraction * TOTAL_BYTES))


def _set_allocator_settings(settings: str) -> None:
    """Does nothing, since host memory has no segments to configure."""


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    rows = (f"{name:40}{value:>16,}" for name, value in memory_stats(device).items())
    return "\n".join([f"Memory of npu:{index_of(device)}", *rows])


def memory_snapshot() -> list[dict[str, Any]]:
    """Returns one segment, of one block, for each live storage."""
    return [
        {
            "device": ledger.index,
            "address": storage.data_ptr(),
            **dict.fromkeys(("total_size", "allocated_size", "active_size"), size),
            "blocks": [{"size": size, "requested_size": len(storage), "state": "active_allocated"}],
        }
        for ledger in LEDGERS
        for reference, size in ledger.sizes.copy().items()
        if (storage := reference()) is not None
    ]
