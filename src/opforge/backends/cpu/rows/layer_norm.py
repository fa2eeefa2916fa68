"""Layer norm over the rows of a contiguous tensor. RMS norm is the same without the means."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import (
    FLOAT32,
    Address,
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
from .. import tuning
from ..copies import all_contiguous
from ..tuning import padded
from .lines import line_split, rows
from .steps import LineStep
from .sums import sum_rows_into

__all__ = ["layer_norm_backward", "layer_norm_forward"]

_BLOCK = 128  # rows summed apart from the parameters' totals, which keeps rounding errors small


class _NormInputs(NamedTuple):
    """The tensors that the forward kernel reads. All but the first may be None."""

    input: Address  # (rows, width)
    residual: Address  # (rows, width)
    weight: Address  # (width,)
    bias: Address  # (width,)


class _NormOutputs(NamedTuple):
    output: Address  # (rows, width)
    means: Address  # (rows,), or None for RMS norm
    rstds: Address  # (rows,)
    summed: Address  # input + residual, or None


class _NormBackwardInputs(NamedTuple):
    grad_output: Address
    input: Address
    means: Address  # None for RMS norm
    rstds: Address
    weight: Address  # may be None
    grad_summed: Address  # is added to the input's gradient, unless it is None


def _partial_rows(sums: int) -> int:
    """Returns the rows of scratch for one part: its totals, then the same for the current block.

    The first sum is that of dy xh, and any second one that of dy. Rows are `padded`.
    """
    return 2 * sums


def _centred(value: Value, centre: Value | None) -> Value:
    return value if centre is None else value - centre


def _affine(value: Value, gain: Value | None, shift: Value | None) -> Value:
    if gain is None:
        return value if shift is None else value + shift
    return value * gain if shift is None else fma(value, gain, shift)


@kernel
def _layer_norm_forward_kernel(
    team: Team,
    inputs: _NormInputs,
    outputs: _NormOutputs,
    count: Int,
    width: Int,
    eps: Float,
    streams: Int,
) -> None:
    """Normalises `count` rows of the input, or of `summed`, which first gets input + residual."""
    input, residual, weight, bias = inputs
    output, means, rstds, summed = outputs
    # Moments are taken about the mean of the first eighth of a row. That is at most sqrt(7)
    # deviations from the true mean, so the variance loses 3 bits at worst, at any offset.
    sample = minimum(padded(ceil_div(width, 8)), width)
    per_element = 1.0 / width.to(FLOAT32)
    per_sampled = 1.0 / sample.to(FLOAT32)
    for line in rows(*team.share(count), width, output.dtype, streams):
        x, y = line.of(summed or input), line.of(output)
        addends = [line.of(input), line.of(residual)] if residual else []
        gain = weight and line.shared(weight)
        shift = bias and line.shared(bias)
        fetched = *addends, x, line.unless_streamed(y, x.rows[0])

        def first_read(at: LineStep) -> Value:
            if addends:  # and read back, so that every pass sees the sum as it was rounded
                x[at] = addends[0][at] + addends[1][at]
            return x[at]

        estimate = line.sum(first_read, sample) * per_sampled if means else None

        def moments(at: LineStep) -> list[Value]:
            line.prefetch(at, *fetched, half=0)
            deviation = _centred(first_read(at), estimate)
            return [deviation * deviation, deviation] if means else [deviation * deviation]

        totals = line.sums(2 if means else 1, moments)
        variance = totals[0] * per_element
        if means and estimate is not None:
            mean_error = totals[1] * per_element
            variance = maximum(variance - mean_error * mean_error, 0.0)
            line.write(means, mean_error + estimate)
        rstd = 1.0 / sqrt(variance + eps)
        line.write(rstds, rstd)
        correction = -mean_error * rstd if means else None
        for at in line.writing(y):
            line.prefetch(at, *fetched, half=1)
            xh = _affine(_centred(x[at], estimate), rstd, correction)
            y[at] = _affine(xh, gain[at] if gain else None, shift[at] if shift else None)


@kernel
def _layer_norm_backward_kernel(
    team: Team,
    partials: Pointer,
    inputs: _NormBackwardInputs,
    grad_input: Pointer | None,
    count: Int,
    width: Int,
    parts: Int,
    streams: Int,
    *,
    sums: int,
) -> None:
    """Computes dx = rstd (q - mean(q) - xh mean(q xh)), for xh = (x - mean) rstd, q = dy weight.

    Without the means, mean(q) drops out too. The `count` rows are cut into `parts`, and each part
    leaves its column sums for the parameters' gradients in its `_partial_rows` of `partials`.
    """
    grad_output, input, means, rstds, weight, grad_summed = inputs
    stride = padded(width)
    per_element = 1.0 / width.to(FLOAT32)
    for part in loop(*team.share(parts)):
        if sums:
            totals = partials + part * _partial_rows(sums) * stride
            weight_sums = totals + sums * stride
            bias_sums = totals + (sums + 1) * stride
            for at in vectors(0, _partial_rows(sums) * stride):
                totals[at] = zeros(at.lanes)
        for block, length in blocks(*Team(part, parts).share(count), _BLOCK):
            for line in rows(block, block + length, width, input.dtype, streams):
                dy = line.of(grad_output)
                x = line.of(input)
                gain = weight and line.shared(weight)
                dx = line.of(grad_input) if grad_input else None
                bypass = line.of(grad_summed) if grad_summed and dx else None
                fetched = dy, x, bypass, line.unless_streamed(dx, x.rows[0])
                mean = line.read(means) if means else None
                rstd = line.read(rstds)

                def factors(at: LineStep) -> tuple[Value, Value, Value]:
                    grad = dy[at]
                    return grad, grad * gain[at] if gain else grad, _centred(x[at], mean)

                def terms(at: LineStep) -> list[Value]:
                    line.prefetch(at, *fetched, half=0)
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
                    for step in line.writing(dx):
                        line.prefetch(step, *fetched, half=1)
                        _, q, centred = factors(step)
                        unscaled = fma(centred, slope, _centred(q, mean_q))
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
    outputs = _NormOutputs(
        output=empty(input.shape, dtype),
        means=empty(per_row, torch.float32) if centres else None,
        rstds=empty(per_row, torch.float32),
        summed=None if residual is None else empty(input.shape, dtype),
    )
    inputs = _NormInputs._make(all_contiguous((input, residual, weight, bias)))
    split = line_split(extents)
    _layer_norm_forward_kernel(
        split,
        inputs,
        outputs,
        extents.outer,
        extents.width,
        eps,
        tuning.streams(outputs.output.nbytes),
    )
    return tuple(tensor for tensor in outputs if tensor is not None)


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
    shapes = input.shape, *[input.shape[-axes:]] * 2
    split = line_split(extents)
    parts = max(split.threads, min(split.tasks, count // _BLOCK), 1)
    wanted = zip(shapes, dtypes, strict=True)
    grads = [empty(shape, dtype) if dtype else None for shape, dtype in wanted]
    # A layer norm takes both sums or neither, which halves the kernels to compile.
    sums = 0 if not any(dtypes[1:]) else 2 if mean is not None or dtypes[2] else 1
    partials = empty((parts, _partial_rows(sums), padded(width)), torch.float32)
    inputs = _NormBackwardInputs._make(
        all_contiguous((grad, input, mean, rstd, weight, grad_summed))
    )
    _layer_norm_backward_kernel(
        split.within(parts),
        partials,
        inputs,
        grads[0],
        count,
        width,
        parts,
        tuning.streams(input.nbytes),
        sums=sums,
    )
    for which, total in enumerate(grads[1:]):
        if total is not None:
            sum_rows_into(total, partials[:, which, :width])
    return tuple(grads)
