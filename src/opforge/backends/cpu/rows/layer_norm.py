"""Layer norm over the rows of a contiguous tensor. RMS norm is the same without the means."""

import torch
from torch import Tensor

from ....jit import (
    FLOAT32,
    Float,
    Int,
    Pointer,
    Team,
    Value,
    blocks,
    ceil_div,
    fma,
    kernel,
    loop,
    maximum,
    minimum,
    sqrt,
    vectors,
    zeros,
)
from ....runtime.recording import empty
from ....spec.extents import Extents
from ..copies import all_contiguous
from ..tuning import padded
from .lines import line_threads, rows
from .steps import Step
from .sums import sum_rows_into

__all__ = ["layer_norm_backward", "layer_norm_forward"]

_BLOCK = 128  # rows summed apart from the parameters' totals, which keeps rounding errors small


def _about(value: Value, centre: Value | None) -> Value:
    return value if centre is None else value - centre


def _affine(value: Value, gain: Value | None, shift: Value | None) -> Value:
    if gain is None:
        return value if shift is None else value + shift
    return value * gain if shift is None else fma(value, gain, shift)


@kernel
def _layer_norm_forward_kernel(
    team: Team,
    input: Pointer,
    residual: Pointer | None,
    weight: Pointer | None,
    bias: Pointer | None,
    output: Pointer,
    means: Pointer | None,
    rstds: Pointer,
    summed: Pointer | None,
    count: Int,
    width: Int,
    eps: Float,
) -> None:
    """Normalises the input, or else `summed`, which first receives input + residual.

    The parameters are (width,), the statistics (count,), and the others (count, width).
    """
    # Moments are taken about the mean of the first eighth of a row. That is at most sqrt(7)
    # deviations from the true mean, so the variance loses 3 bits at worst, at any offset.
    sample = minimum(padded(ceil_div(width, 8)), width)
    per_element, per_sampled = 1.0 / width.to(FLOAT32), 1.0 / sample.to(FLOAT32)
    for line in rows(*team.share(count), width, output.dtype):
        x, y = line.of(summed or input), line.of(output)
        addends = [line.of(input), line.of(residual)] if residual else []
        gain, shift = weight and line.shared(weight), bias and line.shared(bias)

        def first_read(at: Step) -> Value:
            if addends:  # and read back, so that every pass sees the sum as it was rounded
                x[at] = addends[0][at] + addends[1][at]
            return x[at]

        estimate = line.sum(first_read, sample) * per_sampled if means else None

        def moments(at: Step) -> list[Value]:
            line.prefetch(at, *addends, x, y, half=0)
            deviation = _about(first_read(at), estimate)
            return [deviation * deviation, deviation] if means else [deviation * deviation]

        variance, *missed = (total * per_element for total in line.sums(2 if means else 1, moments))
        if means and estimate is not None:
            variance = maximum(variance - missed[0] * missed[0], 0.0)
            line.write(means, missed[0] + estimate)
        rstd = 1.0 / sqrt(variance + eps)
        line.write(rstds, rstd)
        correction = -missed[0] * rstd if means else None
        for at in line:
            line.prefetch(at, *addends, x, y, half=1)
            xh = _affine(_about(x[at], estimate), rstd, correction)
            y[at] = _affine(xh, gain[at] if gain else None, shift[at] if shift else None)


@kernel
def _layer_norm_backward_kernel(
    team: Team,
    partials: Pointer,
    grad_output: Pointer,
    input: Pointer,
    means: Pointer | None,
    rstds: Pointer,
    weight: Pointer | None,
    grad_summed: Pointer | None,
    grad_input: Pointer | None,
    count: Int,
    width: Int,
    parts: Int,
    *,
    sums: int,
) -> None:
    """dx = rstd (q - mean(q) - xh mean(q xh)), where xh = (x - mean) rstd and q = dy weight.

    Without `means`, mean(q) drops out too. `grad_summed` is added to dx.

    The rows are cut into `parts`. `partials` is (parts, 2, sums, padded width): each part's sums
    of dy xh and, if there are two, of dy; then the same for the block of rows at hand.
    """
    stride = padded(width)
    per_element = 1.0 / width.to(FLOAT32)
    for part in loop(*team.share(parts)):
        if sums:
            totals = partials + part * 2 * sums * stride
            weight_sums, bias_sums = totals + sums * stride, totals + (sums + 1) * stride
            for at in vectors(0, 2 * sums * stride):
                totals[at] = zeros(at.lanes)
        for block, length in blocks(*Team(part, parts).share(count), _BLOCK):
            for line in rows(block, block + length, width, input.dtype):
                dy, x, gain = line.of(grad_output), line.of(input), weight and line.shared(weight)
                dx = line.of(grad_input) if grad_input else None
                bypass = line.of(grad_summed) if grad_summed and dx else None
                mean, rstd = line.read(means) if means else None, line.read(rstds)

                def factors(at: Step) -> tuple[Value, Value, Value]:
                    grad = dy[at]
                    return grad, grad * gain[at] if gain else grad, _about(x[at], mean)

                def terms(at: Step) -> list[Value]:
                    line.prefetch(at, dy, x, bypass, dx, half=0)
                    grad, q, centred = factors(at)
                    xh = centred * rstd
                    if sums:
                        at.add_to_columns(weight_sums, grad, xh)
                    if sums == 2:
                        at.add_to_columns(bias_sums, grad)
                    return [q * xh, q] if means else [q * xh]

                row_sums = line.sums(2 if means else 1, terms)
                if dx:
                    slope = -row_sums[0] * per_element * rstd
                    mean_q = row_sums[1] * per_element if means else None
                    for step in line:
                        line.prefetch(step, dy, x, bypass, dx, half=1)
                        _, q, centred = factors(step)
                        unscaled = fma(centred, slope, _about(q, mean_q))
                        dx[step] = _affine(unscaled, rstd, bypass[step] if bypass else None)
            if sums:
                for at in vectors(0, sums * stride):
                    totals[at] += weight_sums[at]
                    weight_sums[at] = zeros(at.lanes)


def layer_norm_forward(
    input: Tensor,
    axes: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    centres: bool = True,
) -> tuple[Tensor, ...]:
    extents = Extents.of_rows(input.shape, axes)
    dtype = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
    per_row = *input.shape[: input.dim() - axes], *[1] * axes
    results = (
        empty(input.shape, dtype),
        empty(per_row, torch.float32) if centres else None,
        empty(per_row, torch.float32),
        None if residual is None else empty(input.shape, dtype),
    )
    given = all_contiguous((input, residual, weight, bias))
    _layer_norm_forward_kernel(line_threads(extents), *given, *results, *extents[:2], eps)
    return tuple(each for each in results if each is not None)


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
    count, width, _ = extents = Extents.of_rows(input.shape, axes)
    shapes, parts = (input.shape, *[input.shape[-axes:]] * 2), max(line_threads(extents), 1)
    wanted = zip(shapes, dtypes, strict=True)
    grads = [empty(shape, dtype) if dtype else None for shape, dtype in wanted]
    # A layer norm takes both sums or neither, which halves the kernels to compile.
    sums = 0 if not any(dtypes[1:]) else 2 if mean is not None or dtypes[2] else 1
    partials = empty((parts, 2 * sums, padded(width)), torch.float32)
    given = all_contiguous((grad, input, mean, rstd, weight, grad_summed))
    _layer_norm_backward_kernel(parts, partials, *given, grads[0], count, width, parts, sums=sums)
    for which, total in enumerate(grads[1:]):
        if total is not None:
            sum_rows_into(total, partials[:, which, :width])
    return tuple(grads)
