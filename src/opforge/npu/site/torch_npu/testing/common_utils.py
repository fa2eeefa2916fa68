import os
import unittest
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opforge.npu.plugin._missing import lacking

from ..npu import utils

__all__ = [
    "SkipIfNotGteCANNVersion",
    "SupportedDevices",
    "create_common_tensor",
    "create_dtype_tensor",
    "freeze_rng_state",
    "get_npu_device",
    "set_npu_device",
]
__getattr__ = lacking(__name__)


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', '0')}"


def set_npu_device() -> str:
    utils.set_device(device := get_npu_device())
    return device


def freeze_rng_state() -> AbstractContextManager[None]:
    return torch.random.fork_rng([])


def _pair(values: Tensor, npu_format: int, device: Any) -> tuple[Tensor, Tensor]:
    moved = values.to(get_npu_device() if device is None else device, copy=True)
    return values, moved if npu_format == -1 else torch.ops.npu.npu_format_cast(moved, npu_format)


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = None
) -> tuple[Tensor, Tensor]:
    """Returns the same values on the CPU and the npu. `item` is (NumPy dtype, format, shape)."""
    dtype, npu_format, shape = item[:3]
    values = np.random.uniform(minValue, maxValue, shape).astype(dtype)
    return _pair(torch.from_numpy(values), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: Any = None,
) -> tuple[Tensor, Tensor]:
    if dtype is torch.bool:
        values = torch.from_numpy(np.random.randint(0, 2, shape)).bool()
    elif dtype in (torch.float16, torch.float32):
        values = torch.from_numpy(np.random.uniform(min_value, max_value, shape)).to(dtype)
    else:
        values = torch.from_numpy(np.random.randint(min_value, max_value + 1, shape)).int()
    return _pair(values.masked_fill(values == 0, 1) if no_zero else values, npu_format, device)


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[Any], Any]:
    name = utils.get_device_name()[:10]
    return unittest.skipUnless(name in supported_devices, f"only for {supported_devices}")


def SkipIfNotGteCANNVersion(base_version: str, module: str = "CANN") -> Callable[[Any], Any]:
    """Lets the test run, since there is no toolkit to be too old."""
    return lambda test: test
