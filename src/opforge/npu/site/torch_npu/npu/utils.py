"""Which devices there are, and which is current."""

import os
import re
from dataclasses import dataclass
from typing import Any

from opforge.npu.bindings import _answers
from opforge.npu.device._settings import Device, current, index_of, settings
from opforge.npu.memory._ledger import TOTAL_BYTES
from opforge.npu.plugin._missing import lacking

from ..utils import get_cann_version

__all__ = [
    "can_device_access_peer",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_cann_version",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_soc_version",
    "init",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "native_device",
    "set_device",
    "synchronize",
    "utilization",
]
__getattr__ = lacking(__name__)

native_device = "npu"  # what `torch.device` calls the device


@dataclass(frozen=True)
class _Properties:
    """The properties of a 910B, since programs choose their code paths by them."""

    name: str = "Ascend910B (opforge)"
    total_memory: int = TOTAL_BYTES
    cube_core_num: int = 24
    vector_core_num: int = 48
    L2_cache_size: int = 192 << 20


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def init() -> None:
    """Does nothing, since importing `torch_npu` has done it all."""


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def device_count() -> int:
    return settings.devices


def current_device() -> int:
    return current.index


def _is_negative(device: Device) -> bool:
    return isinstance(device, int) and device < 0


def set_device(device: Device) -> None:
    """Selects the device for this thread. A negative index changes nothing."""
    if not _is_negative(device):
        current.index = index_of(device, RuntimeError)
        _answers.set_index(current.index)


class device:
    def __init__(self, device: Device) -> None:
        self.idx = -1 if _is_negative(device) else index_of(device, RuntimeError)

    def __enter__(self) -> None:
        self.prev_idx = current.index
        set_device(self.idx)

    def __exit__(self, *_: object) -> None:
        if self.idx >= 0:
            set_device(self.prev_idx)


class device_of(device):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.is_npu else -1)


def synchronize(device: Device = None) -> None:
    """Only checks the device, since every operator has finished by the time it returns."""
    index_of(device)


def ipc_collect() -> None:
    """Does nothing, since no memory is shared with other processes."""


def is_current_stream_capturing() -> bool:
    return False


def utilization(device: Device = None) -> int:
    """Returns 0 percent, since the device is idle whenever a program can ask."""
    index_of(device)
    return 0


def can_device_access_peer(device_id: Device, peer_device_id: Device) -> bool:
    return index_of(device_id) != index_of(peer_device_id)


def get_device_properties(device: Device = None) -> _Properties:
    index_of(device)
    return _Properties()


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def get_soc_version() -> int:
    """Returns the version of a 910B."""
    return 220


def get_device_capability(device: Device = None) -> tuple[int, int] | None:
    index_of(device)
    if not (text := os.environ.get("TORCH_NPU_DEVICE_CAPABILITY")):
        return None
    if not (found := re.fullmatch(r"(\d+)\.(\d+)", text)):
        raise ValueError(f"TORCH_NPU_DEVICE_CAPABILITY must be like 9.0, but got {text!r}")
    return int(found[1]), int(found[2])
