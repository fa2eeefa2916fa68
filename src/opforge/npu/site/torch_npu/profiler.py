"""`torch_npu.profiler`, on torch's own. Its timings are the host's, not an Ascend chip's."""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

import torch
from torch.profiler import ProfilerAction, schedule

from opforge.npu.plugin._missing import lacking

__all__ = [
    "AiCMetrics",
    "ExportType",
    "ProfilerAction",
    "ProfilerActivity",
    "ProfilerLevel",
    "_ExperimentalConfig",
    "profile",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]
__getattr__ = lacking(__name__)

ProfilerActivity = Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = Enum("ProfilerLevel", "Level_none Level0 Level1 Level2")
ExportType = Enum("ExportType", "Text Db")
AiCMetrics = Enum(
    "AiCMetrics",
    "AiCoreNone PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB"
    " ResourceConflictRatio L2Cache MemoryAccess",
)


class _ExperimentalConfig:
    """Settings for the chip's counters, of which there are none here."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[..., None]:
    return torch.profiler.tensorboard_trace_handler(dir_name or ".", worker_name)


class profile(torch.profiler.profile):
    """Whatever the activities, it records operators as the host runs them."""

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        experimental_config: _ExperimentalConfig | None = None,
        **options: Any,
    ) -> None:
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **options)
