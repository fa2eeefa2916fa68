"""Norms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import routing
from ..ops import _layer_norm
from ._records import Override, fewer_than

_SMALL_NORM = fewer_than(1 << 18)


def _layer_norm_forward(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    repeat, args = _layer_norm.route_forward.repeat, (x, shape, weight, bias, eps)
    if x.dtype is torch.float32 and (results := repeat("native_layer_norm", *args)):
        return results
    if reason := routing.leave_to_torch(x, weight, bias):
        return reason
    dtypes = {each.dtype for each in (weight, bias) if each is not None} or {x.dtype}
    if len(dtypes) > 1 or not x.numel():
        return "the input is empty, or the parameters' dtypes differ"
    output, mean, rstd = _layer_norm.layer_norm.run(*args)
    # On a CPU, stock's statistics have the parameters' dtype, and its backward insists on that.
    (dtype,) = dtypes if x.is_cpu else [mean.dtype]
    return (output, mean, rstd) if dtype is mean.dtype else (output, mean.to(dtype), rstd.to(dtype))


def _layer_norm_backward(grad: Tensor, x: Tensor, shape: Sequence[int], *others: Any) -> Any:
    if grads := _layer_norm.route_backward.repeat(
        "native_layer_norm_backward", grad, x, shape, *others
    ):
        return grads
    reason = routing.leave_to_torch(grad, x, *others[:3])  # the bias is never read
    return reason or _layer_norm.layer_norm_backward.run(grad, x, shape, *others)


NORMS = [
    Override("native_layer_norm", _layer_norm_forward, _SMALL_NORM),
    Override("native_layer_norm_backward", _layer_norm_backward, _SMALL_NORM),
]
