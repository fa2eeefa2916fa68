"""What was asked of the device, and which index is current. Children inherit the former."""

import os
import threading
from functools import cache
from typing import Any

import torch

MOST_DEVICES = 16
CANN_VERSION = "9.0.0"  # programs parse it, and enable operators by it
_DEVICES = "_OPFORGE_NPU_DEVICES"
_STRICT = "_OPFORGE_NPU_STRICT"

Device = torch.device | str | int | None


class _Settings:
    def __init__(self) -> None:
        self.devices = int(os.environ.get(_DEVICES, "1"))
        self.strict = _STRICT in os.environ
        self.takes_cuda = False  # importing `transfer_to_npu` sets this
        self.switches = {
            "ALLOW_INTERNAL_FORMAT": True,
            "ALLOW_CONV_HF32": True,
            "ALLOW_MATMUL_HF32": False,
            "COMPATIBLE_IMPL": False,
            "MM_BMM_ND_ENABLE": True,
            "jitCompile": False,
        }

    def extend(self, devices: int, strict: bool) -> None:
        self.devices = max(self.devices, devices)
        self.strict = self.strict or strict
        os.environ[_DEVICES] = str(self.devices)
        if self.strict:
            os.environ[_STRICT] = "1"


class _Current(threading.local):
    index = 0


settings = _Settings()
current = _Current()


def redirected(device: Any) -> Any:
    """Returns the npu for a CUDA device under `transfer_to_npu`, and any other value as it is."""
    if settings.takes_cuda:
        if isinstance(device, str) and device.partition(":")[0] == "cuda":
            return device.replace("cuda", "npu")
        if isinstance(device, torch.device) and device.type == "cuda":
            return torch.device("npu", device.index)
    return device


@cache  # taking a device apart costs a tenth of an operator
def _own_index(device: torch.device) -> int | None:
    device = redirected(device)
    if device.type != "npu":
        raise ValueError(f"Expected an npu device, but got: {device}")
    return device.index


def index_of(device: Device, error: type[Exception] = AssertionError) -> int:
    """Returns a device's index, or the current one if it has none.

    As in `torch.cuda`, a query about an invalid index raises `AssertionError`.
    """
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        device = _own_index(device)
    if device is None:
        return current.index
    if not isinstance(device, int):
        raise TypeError(f"device must be a torch.device, a str or an int, but got {device!r}")
    if not 0 <= device < settings.devices:
        raise error(
            f"Invalid device id {device}: the device count is {settings.devices}. Ask for more "
            "with install(devices=N), or with ASCEND_RT_VISIBLE_DEVICES under --npu."
        )
    return device
