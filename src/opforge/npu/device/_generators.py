"""Generators. Each is a CPU generator that says it is on the device."""

from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch

from ..bindings import _internals
from ._settings import Device, index_of, redirected

# A generator loses its class on the way through the dispatcher.
_on_device: WeakValueDictionary[int, Any] = WeakValueDictionary()


class NpuGenerator(_internals.Generator):
    def __new__(cls, device: Device = None) -> "NpuGenerator":
        generator = super().__new__(cls)
        generator._device = torch.device("npu", index_of(device, RuntimeError))
        _on_device[_internals.identity(generator)] = generator
        return generator

    @property
    def device(self) -> torch.device:
        return self._device

    def clone_state(self) -> "NpuGenerator":
        return NpuGenerator(self.device).set_state(self.get_state())

    def __reduce__(self) -> Any:
        return torch.Generator, (self.device,), self.get_state()

    def __setstate__(self, state: torch.Tensor) -> None:
        self.set_state(state)


@cache
def default_generator(index: int) -> NpuGenerator:
    return NpuGenerator(index).manual_seed(torch.initial_seed())


def checked(generator: torch.Generator | None, index: int) -> torch.Generator:
    """Returns the generator to draw from on this device, or raises if it is another device's."""
    if generator is None:
        return default_generator(index)
    if _internals.identity(generator) not in _on_device:
        raise RuntimeError(
            f"Expected a 'npu' device type for generator but found '{generator.device.type}'"
        )
    return generator


class _AnyGenerator(type(_internals.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        if cls is Generator:
            return isinstance(instance, _internals.Generator)
        return super().__instancecheck__(instance)


class Generator(_internals.Generator, metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`, which asks C++ for a generator that the device lacks."""

    __module__ = "torch"

    def __new__(cls, device: Device = "cpu") -> Any:
        device = torch.device(redirected(device) or "cpu")
        if device.type == "npu":
            return NpuGenerator(device)
        return super().__new__(_internals.Generator if cls is Generator else cls, device)
