"""Keeps formats through `torch.save`, pickle and `deepcopy`. docs/npu.md has the stored form.

A checkpoint holds logical values, so stock torch reads it. The format rides along as an attribute
of the tensor, which stock torch sets and ignores, and which here is a property that applies it.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _layouts
from .._layouts import Format, StorageLayout
from ..bindings import _internals
from . import _formats, _storage
from ._ledger import Ledger

_ATTRIBUTE = "_opforge_npu_format"
_VERSION = 1


def _stand_in(storage: Any) -> UntypedStorage:
    """Returns a storage with the logical values. Views share it while a pickler holds it."""
    values = _storage.logical(storage)
    twin = vars(storage).get("_stand_in", lambda: None)()
    if twin is not None and twin.nbytes() == values.nbytes():
        return twin.copy_(values)
    twin = _storage.wrap(values, Ledger(storage.device.index))  # on nobody's account
    storage._stand_in = weakref.ref(twin)
    return twin


def _describe(tensor: Tensor) -> tuple[UntypedStorage, dict[str, Any]] | None:
    """Returns the storage to save and the record of its format, unless it has the default."""
    if tensor.device.type != "npu" or _internals.is_fake(tensor):
        return None
    layout = _formats.layout_of(tensor)
    storage = tensor.untyped_storage()
    is_unremarkable = layout.format is Format.ND is _layouts.default_format(tensor.dim())
    if is_unremarkable or layout == StorageLayout.of(tensor):  # loading gives that format anyway
        return None
    record = {"version": _VERSION, **layout._asdict(), "format": int(layout.format)}
    return _stand_in(storage) if layout.is_internal else storage, {_ATTRIBUTE: record}


def _restore(tensor: Tensor, record: dict[str, Any]) -> None:
    """Applies a stored format to a tensor that has just been loaded."""
    if tensor.device.type != "npu":
        return
    if record.get("version") != _VERSION:
        raise RuntimeError(
            f"this checkpoint stores npu formats in version {record.get('version')}, and this "
            f"opforge reads {_VERSION}. Upgrade it, or load with map_location='cpu'."
        )
    storage = tensor.untyped_storage()
    format = _layouts.known(record["format"])
    base = StorageLayout(
        format, tuple(record["shape"]), tuple(record["strides"]), record["itemsize"]
    )
    # A tensor that was read without the device keeps its record, and may have been resized since.
    if not _storage.is_blocked(storage) and base.logical_bytes == storage.nbytes():
        _storage.lay_out(storage, base.cast(format, record["c0"]))


def _keeping_format(deepcopy: Any) -> Any:
    """Wraps a parameter's `__deepcopy__`, whose `clone` would give a base format."""

    def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
        twin = deepcopy(self, memo)
        if type(self.data) is Tensor and self.device.type == "npu":
            layout = _formats.layout_of(self)
            if (own := _formats.layout_of(twin)).shape == layout.shape:
                _storage.lay_out(twin.untyped_storage(), own.cast(layout.format, layout.c0))
        return twin

    return __deepcopy__


def register() -> None:
    _internals.intercept_pickling(_describe)
    setattr(Tensor, _ATTRIBUTE, property(fset=_restore))
    parameter: Any = torch.nn.Parameter
    parameter.__deepcopy__ = _keeping_format(parameter.__deepcopy__)
