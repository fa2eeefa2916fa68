"""Log-softmax along any axis."""

import torch
from torch import Tensor

from .precision import rounded, widened
from .softmax import below_peak

__all__ = ["log_softmax_backward", "log_softmax_forward"]


def log_softmax_forward(logits: Tensor, dim: int) -> Tensor:
    shifted = below_peak(widened(logits), dim)
    return rounded(shifted - shifted.exp().sum(dim, keepdim=True).log(), logits.dtype)


def log_softmax_backward(
    grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """Returns the gradient of the logits.

    `out`, if given, is contiguous, has the result's shape and dtype, and overlaps nothing.
    """
    grad = widened(grad)
    grad_input = grad - widened(output).exp() * grad.sum(dim, keepdim=True)
    return rounded(grad_input, dtype) if out is None else out.copy_(grad_input)
