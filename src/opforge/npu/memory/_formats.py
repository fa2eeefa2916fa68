"""`npu_format_cast`, and the other operators that set or report a storage's format."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch.declaring import declare
from ...runtime.internals import is_transformed
from .. import _layouts
from .._layouts import Format, StorageLayout
from ..bindings import _internals
from ..device import _strict
from ..device._settings import index_of, settings
from . import _storage

_INT32 = 3  # as `customize_dtype` spells it


def layout_of(tensor: Tensor) -> StorageLayout:
    """Returns the layout of the tensor's storage, which is flat if it has no known shape."""
    storage = tensor.untyped_storage()
    itemsize = math.gcd(tensor.itemsize, storage.nbytes())
    flat = StorageLayout(Format.ND, (storage.nbytes() // itemsize,), (1,), itemsize)
    return _storage.layout_of(storage) or flat


@functools.cache
def _warn_of_base_formats() -> None:
    warnings.warn("allow_internal_format is False, so tensors are given base formats", stacklevel=1)


def _requested(
    before: StorageLayout,
    acl_format: int | Tensor,
    is_new: bool = False,
    customize_dtype: int | None = None,
    input_dtype: int | None = None,
) -> StorageLayout:
    """Returns the layout that a request for this format gives, as the chip's rules have it."""
    if customize_dtype not in (None, _INT32):
        raise RuntimeError(f"customize_dtype must be None or 3 (int32), but got {customize_dtype}")
    if input_dtype is not None:
        raise NotImplementedError("input_dtype is for packed dtypes, which opforge's npu lacks")
    if isinstance(acl_format, Tensor):
        acl_format = layout_of(acl_format).format
    format = _layouts.known(acl_format)
    base = _layouts.family(format)
    if format is not base and not settings.switches["ALLOW_INTERNAL_FORMAT"]:
        _warn_of_base_formats()
        format = base
    if format is base and (is_new or before.is_internal):
        format = _layouts.for_rank(format, len(before.shape))
    if format is before.format and customize_dtype is None:
        return before
    after = before.cast(format, 8 if customize_dtype else None)
    _strict.check_format_cast(before, after)
    return after


class _Relaid(torch.autograd.Function):
    """The same view of a copy of the whole storage. The values and the gradient are unchanged."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layout: StorageLayout) -> Tensor:
        storage = tensor.untyped_storage().clone()
        _storage.lay_out(storage, layout)
        geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(storage, *geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def cast(self: Tensor, acl_format: int | Tensor, **options: int | None) -> Tensor:
    if _internals.is_fake(self) or is_transformed():  # there are no bytes to lay out
        return self.clone()
    self = self.resolve_conj().resolve_neg()
    after = _requested(before := layout_of(self), acl_format, False, **options)
    return self if after == before else _Relaid.apply(self, after)


def cast_(self: Tensor, acl_format: int | Tensor, **options: int | None) -> Tensor:
    after = _requested(before := layout_of(self), acl_format, False, **options)
    if after != before:
        _storage.lay_out(self.untyped_storage(), after)
    return self


def _empty(size: Sequence[int], *, acl_format: int = Format.ND, **options: Any) -> Tensor:
    options.pop("base_addr_aligned_kb", None)
    options["device"] = torch.device("npu", index_of(options.get("device"), RuntimeError))
    tensor = torch.empty(size, **options)
    _storage.lay_out(tensor.untyped_storage(), _requested(layout_of(tensor), acl_format, True))
    return tensor


def _storage_size(self: Tensor) -> int:
    return self.untyped_storage().nbytes() // self.itemsize


_CAST = "*, int? customize_dtype=None, int? input_dtype=None"
_OPERATORS: dict[str, Callable[..., Any]] = {
    f"npu_format_cast(Tensor self, int acl_format, {_CAST}) -> Tensor": cast,
    f"npu_format_cast.Tensor(Tensor self, Tensor dst, {_CAST}) -> Tensor": cast,
    f"npu_format_cast_.acl_format(Tensor(a!) self, int acl_format, {_CAST}) -> Tensor(a!)": cast_,
    f"npu_format_cast_(Tensor(a!) self, Tensor src, {_CAST}) -> Tensor(a!)": cast_,
    "get_npu_format(Tensor self) -> int": lambda self: int(layout_of(self).format),
    "get_storage_size(Tensor self) -> int": _storage_size,
    "empty_with_format(int[] size, *, ScalarType? dtype=None, Layout? layout=None,"
    " Device? device=None, bool? pin_memory=None, int acl_format=2,"
    " int? base_addr_aligned_kb=None) -> Tensor": _empty,
}
for _schema, _function in _OPERATORS.items():
    declare(f"npu::{_schema}", is_composite=True)(_function)


def _linear_weights_follow_option(to_npu: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Module.npu`, which casts linear weights to FRACTAL_NZ unless an option forbids it."""

    @functools.wraps(to_npu)
    def npu(self: torch.nn.Module, device: Any = None) -> torch.nn.Module:
        to_npu(self, device)
        if not settings.switches["MM_BMM_ND_ENABLE"]:
            for module in self.modules():
                if isinstance(module, torch.nn.Linear):
                    cast_(module.weight, Format.FRACTAL_NZ)
        return self

    return npu


def register() -> None:
    module: Any = torch.nn.Module
    module.npu = _linear_weights_follow_option(module.npu)
