"""Log-softmax along any axis."""

import torch
from torch import Tensor

from .. import memory
from ..jit import Int, Pointer, Span, Team, Value, exp, fma, kernel, log
from .lines import Extents, lines


@kernel
def _log_softmax_forward_kernel(
    team: Team,
    logits: Pointer,
    output: Pointer,
    outer: Int,
    width: Int,
    inner: Int,
    *,
    strips: bool,
) -> None:
    """y = x - log(sum(exp(x))). Both tensors are (outer, width, inner)."""
    for line in lines(team, outer, width, inner, strips):
        x, y = logits + line.start, output + line.start
        peak = line.max(lambda at: x[at])

        @line.sum
        def total(at: Span) -> Value:
            line.prefetch_next(at, x, y)
            return exp(x[at] - peak)

        log_total = log(total)
        for at in line:
            # In this order: beside a large peak, the logarithm would be rounded away.
            y[at] = x[at] - peak - log_total


@kernel
def _log_softmax_backward_kernel(
    team: Team,
    grad_output: Pointer,
    output: Pointer,
    grad_input: Pointer,
    outer: Int,
    width: Int,
    inner: Int,
    *,
    strips: bool,
) -> None:
    """dx = dy - exp(y) sum(dy). All three tensors are (outer, width, inner)."""
    for line in lines(team, outer, width, inner, strips):
        dy, y, dx = grad_output + line.start, output + line.start, grad_input + line.start
        minus_total = -line.sum(lambda at: dy[at])
        for at in line:
            line.prefetch_next(at, dy)
            dx[at] = fma(exp(y[at]), minus_total, dy[at])


def log_softmax_forward(logits: Tensor, dim: int) -> Tensor:
    extents = Extents.around(logits, dim)
    output = memory.empty(logits.shape, logits.dtype)
    _log_softmax_forward_kernel(
        extents.threads(), logits.contiguous(), output, *extents, strips=extents.inner != 1
    )
    return output


def log_softmax_backward(
    grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    extents = Extents.around(grad, dim)
    grad_input = memory.empty(grad.shape, dtype) if out is None else out
    tensors = grad.contiguous(), output.contiguous(), grad_input
    _log_softmax_backward_kernel(extents.threads(), *tensors, *extents, strips=extents.inner != 1)
    return grad_input
