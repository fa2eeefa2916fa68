"""Questions about how one tensor lies in memory."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from ..runtime.plans import Layout


def is_strided_on_cpu(value: Any) -> bool:
    is_strided = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
    return is_strided and value.is_cpu


def is_ordinary(value: Any) -> bool:
    """Returns whether a kernel could find this tensor's values by its address and strides."""
    if not is_strided_on_cpu(value) or value.device.type != "cpu":
        return False
    return not (value.is_neg() or value.is_conj() or value.is_quantized)


def span_in_bytes(layout: Layout) -> int:
    """Returns the distance from a tensor's first byte to just past its last."""
    shape, strides, dtype = layout
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else (last + 1) * dtype.itemsize


def bytes_of(tensor: Tensor) -> bytes:
    """Returns the elements of an ordinary tensor, in row-major order."""
    dense = tensor.contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def has_strides(tensor: Tensor, wanted: tuple[int, ...]) -> bool:
    """Returns whether a tensor has these strides, along every axis that has several elements."""
    return tensor.stride() == wanted or all(
        size <= 1 or stride == other
        for size, stride, other in zip(tensor.shape, tensor.stride(), wanted, strict=True)
    )
