"""Layer norm over the rows of a contiguous tensor."""

import torch
from torch import Tensor

from .. import memory
from ..jit import (
    CACHE_LINE,
    FLOAT32,
    Float,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    blocks,
    ceil_div,
    fma,
    kernel,
    loop,
    maximum,
    sqrt,
    vectors,
    zeros,
)
from .lines import Extents, rows
from .sums import sum_rows_into

_BLOCK = 128  # rows summed apart from the parameters' totals, which keeps rounding errors small


@kernel
def _layer_norm_forward_kernel(
    team: Team,
    input: Pointer,
    weight: Pointer | None,
    bias: Pointer | None,
    output: Pointer,
    means: Pointer,
    rstds: Pointer,
    count: Int,
    width: Int,
    eps: Float,
) -> None:
    """Input and output are (count, width), the parameters (width,), the statistics (count,)."""
    per_element = 1.0 / width.to(FLOAT32)
    for row in rows(*team.share(count), width):
        x, y = input + row.start, output + row.start
        estimate = row.sum(lambda at: x[at]) * per_element

        def moments(at: Span) -> list[Value]:
            row.prefetch_next(at, x, y)
            deviation = x[at] - estimate
            return [deviation, deviation * deviation]

        # Far from zero, the mean's own rounding shows. The mean deviation is what it missed.
        missed, mean_square = (total * per_element for total in row.sums(2, moments))
        rstd = 1.0 / sqrt(maximum(mean_square - missed * missed, 0.0) + eps)
        means[row.outer], rstds[row.outer] = estimate + missed, rstd
        for at in row:
            value = (x[at] - estimate - missed) * rstd
            if weight and bias:
                value = fma(value, weight[at], bias[at])
            elif weight:
                value = value * weight[at]
            elif bias:
                value = value + bias[at]
            y[at] = value


@kernel
def _layer_norm_backward_kernel(
    team: Team,
    grad_output: Pointer,
    input: Pointer,
    means: Pointer,
    rstds: Pointer,
    weight: Pointer | None,
    grad_input: Pointer | None,
    partials: Pointer | None,
    count: Int,
    width: Int,
    padded: Int,
    parts: Int,
) -> None:
    """dx = rstd (q - mean(q) - xh mean(q xh)), where xh = (x - mean) rstd and q = dy weight.

    The rows are cut into `parts`. `partials` is (parts, 4, padded): each part's sums of dy xh
    and of dy, then the same for the block of rows at hand.
    """
    per_element = 1.0 / width.to(FLOAT32)
    for part in loop(*team.share(parts)):
        if partials:
            totals = partials + part * 4 * padded
            weight_sums, bias_sums = totals + 2 * padded, totals + 3 * padded
            for at in vectors(0, 4 * padded):
                totals[at] = zeros(at.lanes)
        for block, length in blocks(*Team(part, parts).share(count), _BLOCK):
            for row in rows(block, block + length, width):
                dy, x = grad_output + row.start, input + row.start
                mean, rstd = means[row.outer], rstds[row.outer]

                def factors(at: Span) -> tuple[Value, Value, Value]:
                    grad = dy[at]
                    return grad, grad * weight[at] if weight else grad, (x[at] - mean) * rstd

                def terms(at: Span) -> list[Value]:
                    grad, q, xh = factors(at)
                    if partials:
                        weight_sums[at.whole] = fma(grad, xh, weight_sums[at.whole])
                        bias_sums[at.whole] += grad
                    return [q, q * xh]

                mean_q, mean_q_xh = (total * per_element for total in row.sums(2, terms))
                if grad_input:
                    for at in row:
                        row.prefetch_next(at, dy, x)
                        _, q, xh = factors(at)
                        (grad_input + row.start)[at] = fma(xh, -mean_q_xh, q - mean_q) * rstd
            if partials:
                for at in vectors(0, 2 * padded):
                    totals[at] += weight_sums[at]
                    weight_sums[at] = zeros(at.lanes)


def _extents(input: Tensor, axes: int) -> Extents:
    split = input.dim() - axes
    return Extents(input.shape[:split].numel(), input.shape[split:].numel(), 1)


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def layer_norm_forward(
    input: Tensor, axes: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    count, width, _ = extents = _extents(input, axes)
    output = memory.empty(input.shape, input.dtype)
    reduced = (*input.shape[: input.dim() - axes], *[1] * axes)
    mean, rstd = memory.empty(reduced, torch.float32), memory.empty(reduced, torch.float32)
    _layer_norm_forward_kernel(
        extents.threads(), *_contiguous(input, weight, bias), output, mean, rstd, count, width, eps
    )
    return output, mean, rstd


def layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    axes: int,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    dtypes: tuple[torch.dtype | None, ...],
) -> tuple[Tensor | None, ...]:
    count, width, _ = extents = _extents(input, axes)
    parts, padded = max(extents.threads(), 1), ceil_div(width, CACHE_LINE) * CACHE_LINE
    input_dtype, *parameter_dtypes = dtypes
    grad_input = None if input_dtype is None else memory.empty(input.shape, input_dtype)
    partials = memory.empty((parts, 4, padded), torch.float32) if any(parameter_dtypes) else None
    tensors = _contiguous(grad, input, mean, rstd, weight)
    _layer_norm_backward_kernel(parts, *tensors, grad_input, partials, count, width, padded, parts)
    grads = [grad_input]
    for which, dtype in enumerate(parameter_dtypes):
        if partials is None or dtype is None:
            grads.append(None)
        else:
            total = memory.empty(input.shape[input.dim() - axes :], dtype)
            grads.append(sum_rows_into(total, partials[:, which, :width]))
    return tuple(grads)
