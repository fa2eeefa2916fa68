"""`torch.npu`, which follows `torch.cuda`."""

from opforge.npu.device._generators import default_generator
from opforge.npu.device._settings import settings
from opforge.npu.plugin._missing import lacking

from . import _tensor_types, amp, memory, mstx, options, random, streams, utils
from ._tensor_types import *  # noqa: F403
from .amp import (
    get_amp_supported_dtype,
    get_autocast_dtype,
    is_autocast_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
)
from .memory import *  # noqa: F403
from .options import *  # noqa: F403
from .random import *  # noqa: F403
from .streams import *  # noqa: F403
from .utils import *  # noqa: F403

__all__ = ["amp", "default_generators", "memory", "mstx", "random", "utils"]  # noqa: F405
__all__ += ["get_amp_supported_dtype", "get_autocast_dtype", "set_autocast_dtype"]
__all__ += ["is_autocast_enabled", "set_autocast_enabled"]
for _module in _tensor_types, memory, options, random, streams, utils:
    __all__ += _module.__all__


def __getattr__(name: str) -> object:
    if name == "default_generators":  # devices can be added
        return tuple(map(default_generator, range(settings.devices)))
    return lacking(__name__)(name)
