"""Mixed precision."""

from functools import partial
from typing import Any

import torch

from opforge.npu.bindings import _internals
from opforge.npu.plugin._missing import lacking

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]
__getattr__ = lacking(__name__)

custom_fwd = partial(torch.amp.custom_fwd, device_type="npu")
custom_bwd = partial(torch.amp.custom_bwd, device_type="npu")
is_autocast_enabled = partial(torch.is_autocast_enabled, "npu")
set_autocast_enabled = partial(torch.set_autocast_enabled, "npu")
get_autocast_dtype = partial(torch.get_autocast_dtype, "npu")
set_autocast_dtype = partial(torch.set_autocast_dtype, "npu")


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16, torch.float32]


class autocast(torch.autocast):
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """After an overflow, every optimizer's step is skipped until `update`.

    Unless it is `dynamic`, the scale stays as it is, and no step is skipped.
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._is_dynamic = dynamic

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self.is_enabled() and "closure" not in kwargs:
            _internals.share_overflow(self, optimizer, skips=self._is_dynamic)
        return super().step(optimizer, *args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"dynamic": self._is_dynamic} if self.is_enabled() else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._is_dynamic = state_dict.get("dynamic", self._is_dynamic)

    def update(self, new_scale: Any = None) -> None:
        if self._is_dynamic or new_scale is not None or not self.is_enabled():
            super().update(new_scale)
        else:
            _internals.end_step_unchanged(self)
