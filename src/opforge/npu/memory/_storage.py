"""An npu storage is a CPU storage under another label. This ties the two together.

Each npu storage carries three attributes, which torch keeps for as long as the storage:

- `_host`, a CPU tensor on the same memory. Its shape is that of the storage's first tensor.
- `_layout`, set once the format has been cast.
- `_ledger`, its device's. It is None unless `_host` spans the storage and holds logical values,
  which is all that the quick way through an operator has to ask.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ...runtime.internals import empty_strided
from .._layouts import StorageLayout
from ..bindings import _internals
from ..bindings._internals import relabelled, restrided
from ._ledger import LEDGERS, Ledger, ledger_of

CPU = torch.device("cpu")
_Storage: Any = UntypedStorage
_Base: Any = UntypedStorage.__mro__[1]  # the C class


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns the number of elements of storage that a tensor reaches over."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _is_dense(tensor: Tensor) -> bool:
    """Returns whether its elements fill a stretch of memory, in any order of the axes."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def adopt(host: Tensor, ledger: Ledger) -> Tensor:
    """Turns a CPU tensor that nobody else holds into an npu tensor, without a copy."""
    try:
        if host.storage_offset() or host.is_conj():
            host = host.clone()
        tensor = relabelled(host, ledger.index)
    except (BufferError, RuntimeError) as error:
        raise NotImplementedError(
            f"opforge's npu device has no tensors of {host.layout} and {host.dtype}"
        ) from error
    storage: Any = tensor.untyped_storage()
    ledger.enter(storage, storage.nbytes())
    storage._host, storage._ledger = host, ledger
    return tensor


def plain(tensor: Tensor | None, ledgers: list[Ledger | None], may_be_lazy: bool = True) -> Any:
    """Returns the tensor as one on the CPU and appends its ledger, or else None for both."""
    if tensor is None:
        return None
    storage: Any = tensor.untyped_storage()
    ledger, host = storage._ledger, storage._host
    if (
        ledger is None
        or tensor.dtype is not host.dtype
        or (may_be_lazy and (tensor.is_conj() or tensor.is_neg()))
    ):
        return ledgers.append(None)
    ledgers.append(ledger)
    shape, strides = tensor.shape, tensor.stride()
    if shape == host.shape and strides == host.stride():
        return host
    return restrided(host, tuple(shape), strides, tensor.storage_offset())


def on_storage(storage: UntypedStorage, like: Tensor) -> Tensor:
    """Returns a CPU tensor on `storage`, with the dtype, shape, strides and offset of `like`."""
    shape, strides, offset = like.shape, like.stride(), like.storage_offset()
    reach = extent(shape, strides)
    if reach and (offset + reach) * like.itemsize > storage.nbytes():
        raise RuntimeError(
            f"a tensor of shape {tuple(shape)} reaches past the {storage.nbytes()} bytes of its "
            "storage that hold values; was it freed or shrunk?"
        )
    return empty_strided((0,), (1,), like.dtype).set_(storage, offset, shape, strides)


def _bytes(host: UntypedStorage) -> Tensor:
    return empty_strided((0,), (1,), torch.uint8).set_(host)


def raw(storage: Any) -> UntypedStorage:
    """Returns the memory as it lies, as a CPU storage of the same size."""
    if storage._host is not None and len(host := storage._host.untyped_storage()) == len(storage):
        return host
    # Torch made this storage itself, to wrap memory, or a kernel returned part of a larger one.
    return _internals.borrowed_storage(storage.data_ptr(), CPU, storage.nbytes())


def is_blocked(storage: Any) -> bool:
    """Returns whether the storage is in an internal format, which cuts its axes into blocks."""
    return storage._layout is not None and storage._layout.is_internal


def logical(storage: Any) -> UntypedStorage:
    """Returns the values where strides expect them. That is a copy if the storage `is_blocked`."""
    return storage._layout.unblocked(raw(storage)) if is_blocked(storage) else raw(storage)


def values_of(tensor: Tensor, values: UntypedStorage | None = None) -> Tensor:
    """Returns the tensor as one on the CPU. `values` are its storage's `logical`, if at hand."""
    host = on_storage(logical(tensor.untyped_storage()) if values is None else values, tensor)
    _internals.copy_lazy_bits(tensor, host)
    return host


def layout_of(storage: Any) -> StorageLayout | None:
    """Returns the storage's layout, or None if no tensor of known shape fills it."""
    if storage._layout is None and storage._ledger and _is_dense(storage._host):
        return StorageLayout.of(storage._host)
    return storage._layout


def rebind(storage: Any, host: UntypedStorage, layout: StorageLayout | None = None) -> None:
    """Moves the storage, and so every tensor on it, to other memory."""
    LEDGERS[storage.device.index].resize(storage, host.nbytes())
    follow(storage, host)
    storage._layout = layout


def follow(storage: Any, host: UntypedStorage) -> None:
    """Does the part of `rebind` that cannot fail, for memory that has already moved."""
    _internals.repoint(storage, host)
    storage._host, storage._ledger = _bytes(host), None


def claim(tensor: Tensor) -> None:
    """Makes a tensor the base of a storage that has none, if it fills it."""
    storage: Any = tensor.untyped_storage()
    if storage._host is not None and not storage._ledger and not is_blocked(storage):
        host = on_storage(raw(storage), tensor)
        if host.nbytes == storage.nbytes() and _is_dense(host):
            storage._host, storage._ledger = host, LEDGERS[storage.device.index]


def logical_bytes(storage: Any) -> int:
    return storage._layout.logical_bytes if is_blocked(storage) else storage.nbytes()


def resize(storage: Any, size: int) -> Any:
    """Resizes a storage. It goes back to a base format, since a layout suits only one size."""
    LEDGERS[storage.device.index].require(size - storage.nbytes())
    kept = _bytes(logical(storage))[:size]
    resized = UntypedStorage(size, device=CPU)
    _bytes(resized)[: len(kept)] = kept
    rebind(storage, resized)
    return storage


def lay_out(storage: Any, layout: StorageLayout) -> None:
    """Changes the format in place. Every view keeps its values."""
    if layout.is_internal:
        rebind(storage, layout.blocked(logical(storage)), layout)
    elif is_blocked(storage):
        rebind(storage, logical(storage), layout)
    else:
        storage._layout = layout


def wrap(host: UntypedStorage, ledger: Ledger) -> UntypedStorage:
    """Returns an npu storage on the memory of a CPU one, with no known shape."""
    storage: Any = adopt(_bytes(host), ledger).untyped_storage()
    storage._ledger = None
    return storage


def _clone(storage: Any) -> UntypedStorage:
    twin: Any = wrap(raw(storage).clone(), LEDGERS[storage.device.index])
    twin._layout = storage._layout
    if storage._ledger:
        twin._host, twin._ledger = on_storage(raw(twin), storage._host), storage._ledger
    return twin


def _new(cls: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "npu":
        return _Base.__new__(cls, *args, **kwargs)
    ledger = ledger_of(device, RuntimeError)
    ledger.require(args[0] if args and isinstance(args[0], int) else 0)
    return wrap(UntypedStorage(*args, **kwargs | {"device": CPU}), ledger)


def _copy(storage: Any, source: Any, non_blocking: bool | None = None) -> Any:
    """Copies bytes as they lie, whatever the format."""
    if isinstance(source, torch.TypedStorage):
        source = source.untyped()
    pair = (raw(side) if getattr(side, "is_npu", False) else side for side in (storage, source))
    _Base.copy_(*pair, non_blocking)
    return storage


def _item(storage: Any, at: int | slice) -> Any:
    return _Base.__getitem__(storage if isinstance(at, slice) else raw(storage), at)


def _for_npu(name: str, method: Any) -> None:
    stock = getattr(UntypedStorage, name)

    def either(storage: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        return (method if storage.device.type == "npu" else stock)(storage, *args, **kwargs)

    setattr(UntypedStorage, name, either)


def register() -> None:
    """Replaces the methods of storages that would crash, as torch has no allocator for the npu."""
    _Storage._host = _Storage._layout = _Storage._ledger = None
    _Storage.__new__ = staticmethod(_new)
    _Storage.copy_ = _copy
    _for_npu("new", lambda storage: UntypedStorage(0, device=storage.device))
    _for_npu("resize_", lambda self, size: self if size == len(self) else resize(self, size))
    _for_npu("clone", _clone)
    _for_npu("__getitem__", _item)
