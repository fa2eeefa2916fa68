"""Norms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import routing
from ..ops import _layer_norm, _npu_norms
from ..runtime import internals
from ._composites import on_cpu
from ._records import Override, fewer_than

_SMALL_NORM = fewer_than(1 << 18)
_FEWEST_RMS_ELEMENTS = 1 << 15  # fewer, since stock's RMS norm takes five operators
_FLOAT32_EPSILON = torch.finfo(torch.float32).eps  # stock's default, for 16-bit inputs too


def _layer_norm_forward(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    dtypes = {each.dtype for each in (weight, bias) if each is not None} or {x.dtype}
    if len(dtypes) > 1 or not x.numel():
        return "the input is empty, or the parameters' dtypes differ"
    if not (results := _layer_norm.repeat_forward(x, shape, weight, bias, eps)):
        if reason := routing.leave_to_torch(x, weight, bias):
            return reason
        results = _layer_norm.forward_anew(x, shape, weight, bias, eps)
    output, mean, rstd = results
    # On a CPU, stock's statistics have the parameters' dtype, and its backward insists on that.
    (dtype,) = dtypes if x.is_cpu else [mean.dtype]
    return results if dtype is mean.dtype else (output, mean.to(dtype), rstd.to(dtype))


def _layer_norm_backward(grad: Tensor, x: Tensor, shape: Sequence[int], *others: Any) -> Any:
    name, args = "native_layer_norm_backward", (grad, x, shape, *others)
    return (
        _layer_norm.route_backward.repeat(name, *args)
        or routing.leave_to_torch(grad, x, *others[:3])  # the bias is never read
        or _layer_norm.backward_anew(name, *args)
    )


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    if reason := routing.leave_to_torch(x, weight, cpu_only=True):
        return reason
    is_dense = x.is_contiguous()
    if not is_dense and x.dim() > 3 and x.stride(1) <= x.stride(-1):
        return "the result would have its channels last"
    gamma = x.new_ones(x.shape[-len(shape) :]) if weight is None else weight
    if gamma.shape != tuple(shape):
        return routing.UNUSUAL
    eps = _FLOAT32_EPSILON if eps is None else eps
    if not internals.needs_grad(x, gamma):
        return _npu_norms.rms_norm.run(x, gamma, eps)[0]
    if not (is_dense and x.requires_grad and x.dtype is torch.float32):
        # Here stock's backward pass does not read the input, so the caller is free to change it.
        x = x.clone(memory_format=torch.contiguous_format)
    if not x.requires_grad:  # nor then the weight
        gamma = gamma.clone()
    return _npu_norms.rms_norm.with_grad(x, gamma, eps)[0]


NORMS = [
    Override("native_layer_norm", _layer_norm_forward, _SMALL_NORM),
    Override("native_layer_norm_backward", _layer_norm_backward, _SMALL_NORM),
    on_cpu("rms_norm", _rms_norm, _FEWEST_RMS_ELEMENTS),
]
