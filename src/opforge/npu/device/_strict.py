"""The chip's documented limits, which only strict mode enforces."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._layouts import StorageLayout, family
from ..bindings import _internals
from ._settings import settings

_WIDE = torch.float64, torch.complex128
# The chip holds and moves float64, but does not compute with it.
_MOVES = {f"aten::{name}" for name in ("_local_scalar_dense", "clone", "copy_", "fill_", "zero_")}
_SOFTMAX_SIZES = 128, 256, 384, 512
CAUSAL_MASK_SHAPE = 2048, 2048


def _refuse(op: str, limit: str) -> None:
    raise RuntimeError(f"{op} would fail on an Ascend chip (strict mode): {limit}")


def check_dtype(op: str, name: str, dtype: torch.dtype) -> None:
    if settings.strict and dtype in _WIDE and op not in _MOVES:
        _refuse(op, f"{name} is {dtype}, which it does not support")


def widest_float() -> torch.dtype:
    """Returns the dtype that a cast to float64 on the device gives."""
    if settings.strict:
        warnings.warn("The npu does not support float64; casting to float32 instead", stacklevel=1)
    return torch.float32 if settings.strict else torch.float64


def check_format_cast(before: StorageLayout, after: StorageLayout) -> None:
    is_direct = before.is_internal and after.is_internal
    if settings.strict and is_direct and family(before.format) is not family(after.format):
        _refuse(
            "npu_format_cast",
            f"acl_format {after.format} is of another family than {before.format}",
        )


def check_causal_mask(op: str, mask: Tensor) -> None:
    """Checks the mask that stands for a `sparse_mode` from 2 to 4 in attention for inference."""
    shapes = [(1,) * ones + CAUSAL_MASK_SHAPE for ones in range(3)]
    if settings.strict and mask.shape not in shapes:
        _refuse(op, f"atten_mask must have shape {CAUSAL_MASK_SHAPE}, but got {tuple(mask.shape)}")


def suits_fused_softmax(scores: Tensor) -> bool:
    return (
        scores.dim() == 4
        and scores.shape[2] in _SOFTMAX_SIZES
        and scores.shape[0] * scores.shape[1] % 32 == 0
    )


def _fused_softmax(self: Tensor, x1: Tensor, dim: int, **_: Any) -> str | None:
    if not suits_fused_softmax(self) or self.shape[3] not in _SOFTMAX_SIZES:
        return (
            f"self must be (N, C, H, W) with H and W among {_SOFTMAX_SIZES} and N * C a multiple "
            f"of 32, but got {tuple(self.shape)}"
        )
    if x1.shape != self.shape:
        return f"x1 must have the shape of self, {tuple(self.shape)}, but got {tuple(x1.shape)}"
    return None if dim == -1 else f"dim must be -1, but got {dim}"


def _linear(input: Tensor, **_: Any) -> str | None:
    return None if input.dim() <= 2 else f"input must be a matrix, but got {tuple(input.shape)}"


def _attention(
    query: Tensor,
    key: Tensor,
    input_layout: str,
    atten_mask: Tensor | None = None,
    sparse_mode: int = 0,
    **_: Any,
) -> str | None:
    if atten_mask is None:
        return None
    found = tuple(atten_mask.shape)
    axis = input_layout.upper().find("S")
    if sparse_mode in (2, 3, 4):
        expected: tuple[int, ...] = CAUSAL_MASK_SHAPE
    elif 0 <= axis < min(query.dim(), key.dim()):
        expected = *found[:-2], query.shape[axis], key.shape[axis]
    else:
        return None
    return None if found == expected else f"atten_mask must have shape {expected}, but got {found}"


_LIMITS: dict[str, Callable[..., str | None]] = {
    "npu_dropout_with_add_softmax": _fused_softmax,
    "npu_linear": _linear,
    "npu_linear_backward": _linear,
    "npu_fusion_attention": _attention,
    "npu_fusion_attention_grad": _attention,
}


def check_call(op: str, arguments: dict[str, Any]) -> None:
    if settings.strict and op in _LIMITS and (limit := _LIMITS[op](**arguments)):
        _refuse(op, limit)


def register(library: torch.library.Library) -> None:
    """Checks `repeat_interleave`, which is only moves in PyTorch, but has a kernel on the chip."""
    name = "aten::repeat_interleave.self_int"

    def repeat_interleave(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        check_dtype("aten::repeat_interleave", "self", self.dtype)
        return _internals.operator(name).decompose(self, *args, **kwargs)

    _internals.implement(library, name, repeat_interleave, "AutogradPrivateUse1", "PrivateUse1")
