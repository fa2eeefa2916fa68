"""The default generators, one for each device."""

from collections.abc import Iterable

from torch import Tensor

from opforge.npu.device._generators import default_generator
from opforge.npu.device._settings import Device, current, index_of, settings
from opforge.npu.plugin._missing import lacking

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]
__getattr__ = lacking(__name__)


def manual_seed(seed: int) -> None:
    default_generator(current.index).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(settings.devices):
        default_generator(index).manual_seed(int(seed))


def seed() -> None:
    default_generator(current.index).seed()


def seed_all() -> None:
    manual_seed_all(default_generator(current.index).seed())


def initial_seed() -> int:
    return default_generator(current.index).initial_seed()


def get_rng_state(device: Device = "npu") -> Tensor:
    return default_generator(index_of(device)).get_state()


def set_rng_state(new_state: Tensor, device: Device = "npu") -> None:
    default_generator(index_of(device)).set_state(new_state)


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state(index) for index in range(settings.devices)]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
