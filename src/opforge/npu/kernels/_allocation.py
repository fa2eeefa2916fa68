"""The operators that cannot simply cross to the host: allocation, views and moves."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime import memory
from ...runtime.internals import empty_strided
from ...spec import philox
from ..bindings import _internals
from ..device import _strict
from ..memory import _storage
from ..memory._ledger import Ledger, ledger_of
from ..memory._storage import CPU, adopt

KERNELS: dict[str, Callable[..., Any]] = {}  # for the device's own dispatch key


def _kernel(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: KERNELS.setdefault(f"aten::{name}", function)


def _on_cpu_key(name: str) -> Callable[..., Any]:
    return _internals.cpu_kernel(_internals.operator(f"aten::{name}"))


# The CPU's kernels for these never look at the memory.
for _name in (
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_.source_Tensor", "set_.source_Storage", "is_set_to"),
):
    _kernel(_name)(_on_cpu_key(_name))


def _room_for(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Ledger:
    """Returns the device's ledger if it has room, so that it runs out of memory before the host."""
    ledger = ledger_of(device, RuntimeError)
    ledger.require(math.prod(size) * dtype.itemsize)
    return ledger


_empty_on_host = _on_cpu_key("empty.memory_format")


@_kernel("empty.memory_format")
def _empty(
    size: Sequence[int],
    *,
    device: torch.device,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
    **_: Any,
) -> Tensor:
    ledger = _room_for(size, dtype := dtype or torch.get_default_dtype(), device)
    if memory_format is None and min(size, default=0) >= 0:
        return adopt(memory.empty(tuple(size), dtype), ledger)
    return adopt(_empty_on_host(size, dtype=dtype, memory_format=memory_format), ledger)


@_kernel("empty_strided")
def _empty_strided(
    size: Sequence[int],
    strides: Sequence[int],
    *,
    device: torch.device,
    dtype: torch.dtype | None = None,
    **_: Any,
) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    ledger = _room_for([_storage.extent(size, strides)], dtype, device)
    return adopt(empty_strided(tuple(size), tuple(strides), dtype), ledger)


@_kernel("_efficientzerotensor")
def _zeros(size: Sequence[int], **options: Any) -> Tensor:
    return torch.zeros(size, **options)


_set_storage = _on_cpu_key("set_.source_Storage_storage_offset")


@_kernel("set_.source_Storage_storage_offset")
def _set(self: Tensor, source: Any, offset: int, shape: Any, strides: Any = ()) -> Tensor:
    reach = _storage.extent(shape, strides) if strides else math.prod(shape)
    needed = (offset + reach) * self.itemsize
    if reach and source.device == self.device and needed > source.nbytes():
        _storage.resize(source, needed)
    _set_storage(self, source, offset, shape, strides)
    _storage.claim(self)
    return self


_resize_in_storage = _on_cpu_key("resize_")


@_kernel("resize_")
def _resize(self: Tensor, size: Sequence[int], **options: Any) -> Tensor:
    storage = self.untyped_storage()
    numel = math.prod(size)
    needed = (int(self.storage_offset()) + numel) * self.itemsize
    if numel and min(size, default=0) >= 0 and needed > _storage.logical_bytes(storage):
        _storage.resize(storage, needed)
    _resize_in_storage(self, size, **options)
    _storage.claim(self)
    return self


@_kernel("set_")
def _set_empty(self: Tensor) -> Tensor:
    return self.set_(self.new_empty(0).untyped_storage())


@_kernel("_copy_from")
def _copy_from(self: Tensor, destination: Tensor, non_blocking: bool = False) -> Tensor:
    return destination.copy_(self)


_copy_on_host = _on_cpu_key("_to_copy")


@_kernel("_to_copy")
def _to_copy(
    self: Tensor,
    *,
    device: torch.device | None = None,
    non_blocking: bool = False,
    pin_memory: bool | None = None,
    **options: Any,
) -> Tensor:
    """Copies a tensor to, from or on the device. Nothing is asynchronous, or pinned for it."""
    target = device or self.device
    is_leaving = target.type != "npu"
    if self.device.type == "npu":
        if not is_leaving and options.get("dtype") is torch.float64 is not self.dtype:
            options["dtype"] = _strict.widest_float()
        host = _storage.plain(self, [])
        self = _storage.values_of(self) if host is None else host
    if is_leaving:
        return _copy_on_host(self, device=target, **options)
    return adopt(_copy_on_host(self, device=CPU, **options), ledger_of(target, RuntimeError))


@_kernel("record_stream")
def _record_stream(self: Tensor, stream: torch.Stream) -> None:
    """Does nothing: every stream is always idle, so freed memory is safe to reuse at once."""


@_kernel("_nested_tensor_from_mask_left_aligned")
def _may_nest(tensor: Tensor, mask: Tensor) -> bool:
    """Keeps `nn.TransformerEncoder` from making nested tensors, which the device lacks."""
    return False


@_kernel("native_dropout")
def _native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Draws from the device's generator, where the CPU's kernel would draw from the CPU's."""
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    if input.is_floating_point():  # of any strides, since a checkpoint may change those
        results = torch.ops.opforge._dropout(input, philox.new_seed(input.device), p)
        if input.is_contiguous():
            return results
        output, mask = (
            torch.empty_like(input, dtype=result.dtype).copy_(result) for result in results
        )
        return output, mask
    mask = torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p)
    return input * mask * philox.boost(p), mask


def _can_swap_data(self: Tensor, other: Tensor) -> bool:
    """Lets `Module.to` keep its parameters, since new ones would untie shared weights."""
    return all(
        tensor.device.type in ("cpu", "npu")
        and tensor.layout is torch.strided
        and not tensor.is_quantized
        for tensor in (self, other)
    )


def register(library: torch.library.Library) -> None:
    for name, kernel in KERNELS.items():
        _internals.implement(library, name, kernel)
    keys = "PrivateUse1", "AutogradPrivateUse1"
    _internals.implement(library, "aten::_has_compatible_shallow_copy_type", _can_swap_data, *keys)
    _internals.implement(library, "aten::is_pinned", _internals.is_pinned, "CPU")
