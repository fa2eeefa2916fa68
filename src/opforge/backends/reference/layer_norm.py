"""Layer norm over the last `axes` axes. RMS norm is the same without the means."""

import math

import torch
from torch import Tensor

from .precision import rounded, widened

__all__ = ["layer_norm_backward", "layer_norm_forward"]


def _row_mean(tensor: Tensor, axes: int) -> Tensor:
    return tensor.mean(tuple(range(-axes, 0)), keepdim=True)


def layer_norm_forward(
    input: Tensor,
    axes: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    centres: bool = True,
) -> tuple[Tensor, ...]:
    """Returns the output, the mean if it `centres`, and the reciprocal deviation.

    The statistics are float32 or better. With a `residual`, what is normalised is its rounded sum
    with the input, which is returned last.
    """
    if residual is not None:
        summed = (input + residual).contiguous()
        return *layer_norm_forward(summed, axes, weight, bias, eps, centres=centres), summed
    x = widened(input)
    means = []
    if centres:
        estimate = _row_mean(x, axes)
        correction = _row_mean(x - estimate, axes)  # far from zero, the mean's own rounding shows
        x = x - estimate - correction
        means = [estimate + correction]
    rstd = (_row_mean(x * x, axes) + eps).rsqrt()
    output = x * rstd
    if weight is not None:
        output = output * widened(weight)
    if bias is not None:
        output = output + widened(bias)
    statistics = (rounded(statistic.detach(), x.dtype) for statistic in (*means, rstd))
    return rounded(output, input.dtype), *statistics


def _differentiable_statistics(
    x: Tensor, axes: int, mean: Tensor | None, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns x - mean and rstd, with the given statistics' values and the derivatives of x's."""

    def given(statistic: Tensor) -> Tensor:
        return statistic.detach().to(x.dtype).reshape(*x.shape[: x.dim() - axes], *[1] * axes)

    centred = deviation = x
    if mean is not None:
        own_mean = _row_mean(x, axes)
        centred = x - (given(mean) + (own_mean - own_mean.detach()))
        deviation = x - own_mean
    variance = _row_mean(deviation.square(), axes)
    rstd = given(rstd)
    growth = (variance - variance.detach()) * rstd.square()
    return centred, rstd * (1 + growth).rsqrt()


def layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    axes: int,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    dtypes: tuple[torch.dtype | None, ...],
    grad_summed: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of input, weight and bias in `dtypes`; None where that is None.

    If the input is a sum that the forward pass returned, `grad_summed` is that result's gradient.
    """
    x = widened(input)
    grad = widened(grad)
    leading, trailing = x.shape[: x.dim() - axes], x.shape[x.dim() - axes :]
    centred, rstd = _differentiable_statistics(x, axes, mean, rstd)
    xh = centred * rstd
    q = grad if weight is None else grad * widened(weight)
    grad_x = rstd * ((q if mean is None else q - _row_mean(q, axes)) - xh * _row_mean(q * xh, axes))
    grads = (
        grad_x if grad_summed is None else grad_x + grad_summed,
        *(terms.reshape(math.prod(leading), *trailing).sum(0) for terms in (grad * xh, grad)),
    )
    return tuple(
        None if dtype is None else rounded(result, dtype)
        for result, dtype in zip(grads, dtypes, strict=True)
    )
