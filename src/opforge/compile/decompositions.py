"""The operators that tracing takes apart, since their pieces are ones that we fuse.

Where stock's vector loop and its scalar tail disagree about NaN, these follow the vector loop.
"""

from typing import Any

import torch
from torch import Tensor

from . import tracing

aten = torch.ops.aten

_AS_IN_PYTORCH = [
    *(aten.addcdiv, aten.addcmul, aten.elu, aten.hardsigmoid),
    *(aten.leaky_relu_backward, aten.stack),
]


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _elu_backward(
    grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    wide_grad = _widened(grad)
    wide_x = _widened(x)
    if is_result:
        below = wide_grad * input_scale * (wide_x + alpha * scale)
    else:
        below = wide_grad * (input_scale * alpha * scale) * (wide_x * input_scale).exp()
    return torch.where(wide_x > 0, wide_grad * scale, below).to(grad.dtype)


def _hardtanh_backward(grad: Tensor, x: Tensor, least: float, most: float) -> Tensor:
    wide = _widened(x)
    return torch.where((wide > least) & (wide < most), grad, 0.0)


def _weight_norm(direction: Tensor, gain: Tensor, dim: int = 0) -> Any:
    if direction.dim() < 2:
        return NotImplemented
    wide = _widened(direction)
    others = [axis for axis in range(wide.dim()) if axis != dim]
    norm = (wide * wide).sum(others).sqrt().view(gain.shape)
    return (wide * (gain / norm)).to(direction.dtype), norm


DECOMPOSITIONS = tracing.decompositions_of(_AS_IN_PYTORCH) | {
    aten._weight_norm_interface.default: _weight_norm,
    aten.elu_backward.default: _elu_backward,
    aten.hardtanh_backward.default: _hardtanh_backward,
}
