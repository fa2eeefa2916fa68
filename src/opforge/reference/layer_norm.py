"""Layer norm over the last `axes` axes."""

import math

import torch
from torch import Tensor

from .precision import rounded, widened


def _row_mean(tensor: Tensor, axes: int) -> Tensor:
    return tensor.mean(tuple(range(-axes, 0)), keepdim=True)


def layer_norm_forward(
    input: Tensor, axes: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, and the mean and reciprocal deviation in float32 or better."""
    x = widened(input)
    estimate = _row_mean(x, axes)
    missed = _row_mean(x - estimate, axes)  # far from zero, the mean's own rounding shows
    centred = x - estimate - missed
    rstd = (_row_mean(centred * centred, axes) + eps).rsqrt()
    output = centred * rstd
    if weight is not None:
        output = output * widened(weight)
    if bias is not None:
        output = output + widened(bias)
    return rounded(output, input.dtype), rounded(estimate + missed, x.dtype), rounded(rstd, x.dtype)


def _following(x: Tensor, axes: int, mean: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    """The given statistics, unchanged in value, but with the derivatives of those of `x`."""
    own_mean = _row_mean(x, axes)
    variance = _row_mean((x - own_mean).square(), axes)
    mean, rstd = mean.detach(), rstd.detach()
    growth = (variance - variance.detach()) * rstd.square()
    return mean + (own_mean - own_mean.detach()), rstd * (1 + growth).rsqrt()


def layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    axes: int,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    dtypes: tuple[torch.dtype | None, ...],
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of input, weight and bias in `dtypes`; None where that is None."""
    x, grad = widened(input), widened(grad)
    leading, trailing = x.shape[: x.dim() - axes], x.shape[x.dim() - axes :]
    mean, rstd = (each.to(x.dtype).reshape(*leading, *[1] * axes) for each in (mean, rstd))
    mean, rstd = _following(x, axes, mean, rstd)
    xh = (x - mean) * rstd
    q = grad if weight is None else grad * widened(weight)
    grads = (
        rstd * (q - _row_mean(q, axes) - xh * _row_mean(q * xh, axes)),
        *(terms.reshape(math.prod(leading), *trailing).sum(0) for terms in (grad * xh, grad)),
    )
    return tuple(
        None if dtype is None else rounded(each, dtype)
        for each, dtype in zip(grads, dtypes, strict=True)
    )
