"""The views and conversions of a weight that stay quantised, and the aliases that it refuses."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...dispatch.checks import FLOATS, axis
from ...runtime import internals
from . import refusals
from .tensors import FUNCTIONS, OPERATORS, Quantised, of_weight, read_as_floats

aten = torch.ops.aten


@of_weight
def _alias(weight: Quantised) -> Quantised:
    return weight.part(weight.first, weight.stop)


@of_weight
def _permuted(weight: Quantised, order: Sequence[int] = (1, 0)) -> Any:
    if weight.window or [axis(dim, weight) for dim in order] != [1, 0]:
        return NotImplemented
    return weight.part(weight.first, weight.stop, transposed=True)


@of_weight
def _transposed(weight: Quantised, *dims: int) -> Any:
    is_swap = axis(dims[0], weight) != axis(dims[1], weight)
    return _permuted(weight) if is_swap else NotImplemented


@of_weight
def _sliced(
    weight: Quantised, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    if axis(dim, weight) != weight.is_transposed or step != 1 or weight.window:
        return NotImplemented
    rows = range(weight.first, weight.stop)[start:end]
    return weight.part(rows.start, rows.stop) if rows else NotImplemented


@of_weight
def _split(weight: Quantised, sizes: Any, dim: int = 0) -> Any:
    parts = torch.empty(weight.shape[dim], device="meta").split(sizes)
    return [weight.narrow(dim, part.storage_offset(), len(part)) for part in parts]


@of_weight
def _converted(weight: Quantised, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    dtype = dtype or weight.dtype
    if dtype not in FLOATS or not weight.is_whole():
        return NotImplemented
    read_as_floats[weight.packed] = True  # as `weight.float() + change` would read the copy
    return weight.with_bytes(weight.packed.to(device, copy=True), dtype)


def _empty_like(weight: Tensor, **options: Any) -> Tensor:
    """Gives zeros, since `Module.to_empty` goes on to have these values quantised."""
    return aten.zeros_like.default(weight, **options)


def _refuse_memory(name: str, error: type[Exception], *args: Any, **kwargs: Any) -> None:
    raise error(refusals.NO_MEMORY.format(name))


def _exported(weight: Tensor, *, copy: bool | None = None, **options: Any) -> Any:
    if not copy:
        _refuse_memory("DLPack", BufferError)
    return weight.clone().__dlpack__(**options)


def _refuse_stray(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(refusals.STRAY)


_library = torch.library.Library("_", "IMPL")
_library.fallback(_refuse_stray, internals.STRAY_KEY)

FUNCTIONS[Tensor.__dlpack__] = _exported
for _name in "apply_", "map_", "map2_":
    FUNCTIONS[getattr(Tensor, _name)] = partial(_refuse_memory, _name, RuntimeError)
OPERATORS.update(
    {
        aten.detach.default: _alias,
        aten.alias.default: _alias,
        aten.t.default: _permuted,
        aten.permute.default: _permuted,
        aten.transpose.int: _transposed,
        aten.slice.Tensor: _sliced,
        aten.split.Tensor: _split,
        aten.split_with_sizes.default: _split,
        aten.unsafe_split.Tensor: _split,
        aten.unsafe_split_with_sizes.default: _split,
        internals.TO_COPY: _converted,
        aten.empty_like.default: _empty_like,
        aten.set_.source_Tensor: partial(_refuse_memory, "set_", RuntimeError),
    }
)
