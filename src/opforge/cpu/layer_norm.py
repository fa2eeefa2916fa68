"""Layer norm over the rows of a contiguous tensor."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import memory
from ..extents import Extents
from ..jit import (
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
from .lines import line_threads, rows
from .plans import Plan, addresses, dtypes_of, remembered
from .steps import Step
from .sums import plan_sums
from .tuning import padded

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
    # Moments are taken about the mean of the first eighth of a row. That is at most sqrt(7)
    # deviations from the true mean, so the variance loses 3 bits at worst, at any offset.
    sample = minimum(padded(ceil_div(width, 8)), width)
    per_element, per_sampled = 1.0 / width.to(FLOAT32), 1.0 / sample.to(FLOAT32)
    for line in rows(*team.share(count), width):
        x, y = line.of(input), line.of(output)
        gain, shift = weight and line.shared(weight), bias and line.shared(bias)
        estimate = line.sum(lambda at: x[at], sample) * per_sampled

        def moments(at: Step) -> list[Value]:
            line.prefetch(at, x, y, half=0)
            deviation = x[at] - estimate
            return [deviation, deviation * deviation]

        missed, mean_square = (total * per_element for total in line.sums(2, moments))
        rstd = 1.0 / sqrt(maximum(mean_square - missed * missed, 0.0) + eps)
        line.write(means, estimate + missed)
        line.write(rstds, rstd)
        correction = -missed * rstd
        for at in line:
            line.prefetch(at, x, y, half=1)
            value = fma(x[at] - estimate, rstd, correction)
            if gain and shift:
                value = fma(value, gain[at], shift[at])
            elif gain:
                value = value * gain[at]
            elif shift:
                value = value + shift[at]
            y[at] = value


@kernel
def _layer_norm_backward_kernel(
    team: Team,
    partials: Pointer,
    grad_output: Pointer,
    input: Pointer,
    means: Pointer,
    rstds: Pointer,
    weight: Pointer | None,
    grad_input: Pointer | None,
    count: Int,
    width: Int,
    parts: Int,
    *,
    sums: bool,
) -> None:
    """dx = rstd (q - mean(q) - xh mean(q xh)), where xh = (x - mean) rstd and q = dy weight.

    The rows are cut into `parts`. With `sums`, `partials` is (parts, 4, padded width): each
    part's sums of dy xh and of dy, then the same for the block of rows at hand.
    """
    stride = padded(width)
    per_element = 1.0 / width.to(FLOAT32)
    for part in loop(*team.share(parts)):
        if sums:
            totals = partials + part * 4 * stride
            weight_sums, bias_sums = totals + 2 * stride, totals + 3 * stride
            for at in vectors(0, 4 * stride):
                totals[at] = zeros(at.lanes)
        for block, length in blocks(*Team(part, parts).share(count), _BLOCK):
            for line in rows(block, block + length, width):
                dy, x, gain = line.of(grad_output), line.of(input), weight and line.shared(weight)
                dx = line.of(grad_input) if grad_input else None
                mean, rstd = line.read(means), line.read(rstds)

                def factors(at: Step) -> tuple[Value, Value, Value]:
                    grad = dy[at]
                    return grad, grad * gain[at] if gain else grad, x[at] - mean

                def terms(at: Step) -> list[Value]:
                    line.prefetch(at, dy, x, dx, half=0)
                    grad, q, centred = factors(at)
                    xh = centred * rstd
                    if sums:
                        at.add_to_columns(weight_sums, grad, xh)
                        at.add_to_columns(bias_sums, grad)
                    return [q, q * xh]

                mean_q, mean_q_xh = (total * per_element for total in line.sums(2, terms))
                if dx:
                    slope = -mean_q_xh * rstd
                    for step in line:
                        line.prefetch(step, dy, x, dx, half=1)
                        _, q, centred = factors(step)
                        dx[step] = fma(centred, slope, q - mean_q) * rstd
            if sums:
                for at in vectors(0, 2 * stride):
                    totals[at] += weight_sums[at]
                    weight_sums[at] = zeros(at.lanes)


def _contiguous(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def prepare_layer_norm_forward(
    input: Tensor, axes: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
    """The result takes an input, a weight and a bias of these shapes and dtypes."""
    count, width, _ = extents = Extents.of_rows(input.shape, axes)
    shape, dtype = input.shape, input.dtype
    reduced = (*shape[: len(shape) - axes], *[1] * axes)
    dtypes = *dtypes_of((input, weight, bias)), dtype, torch.float32, torch.float32
    launch = _layer_norm_forward_kernel.prepare(line_threads(extents), *dtypes, count, width, eps)

    def run(*given: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        output, tensors = memory.empty(shape, dtype), _contiguous(given)
        mean, rstd = memory.empty(reduced, torch.float32), memory.empty(reduced, torch.float32)
        launch(*addresses((*tensors, output, mean, rstd)))
        return output, mean, rstd

    return run


def layer_norm_forward(
    input: Tensor, axes: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    return prepare_layer_norm_forward(input, axes, weight, bias, eps)(input, weight, bias)


@remembered
def _plan_backward(
    extents: Extents, given: Sequence[torch.dtype | None], wanted: Sequence[torch.dtype | None]
) -> Plan:
    """Runs on (grad, input, mean, rstd, weight) and the gradients, where those have a dtype."""
    (count, width, _), parts = extents, max(line_threads(extents), 1)
    stride = 4 * padded(width)
    adders = [
        (which * padded(width), plan_sums(torch.float32, dtype, parts, width, stride))
        for which, dtype in enumerate(wanted[1:])
        if dtype
    ]
    by_rows = _layer_norm_backward_kernel.prepare(
        parts, torch.float32, *given, wanted[0], count, width, parts, sums=bool(adders)
    )

    def run(scratch: int, *tensors: int) -> None:
        split = len(tensors) - len(adders)
        by_rows(scratch, *tensors[:split])
        for (offset, add), total in zip(adders, tensors[split:], strict=True):
            add.run(scratch + 4 * parts * stride, scratch + 4 * offset, total)

    return Plan(max((parts * stride + add.scratch_floats for _, add in adders), default=0), run)


def prepare_layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    axes: int,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    dtypes: tuple[torch.dtype | None, ...],
) -> Callable[..., tuple[Tensor | None, ...]]:
    """The result takes five tensors of these shapes and dtypes."""
    plan = _plan_backward(
        Extents.of_rows(input.shape, axes), dtypes_of((grad, input, mean, rstd, weight)), dtypes
    )
    results = list(zip((input.shape, *[input.shape[-axes:]] * 2), dtypes, strict=True))

    def run(*given: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = [None if dtype is None else memory.empty(shape, dtype) for shape, dtype in results]
        plan(*_contiguous(given), *grads)
        return tuple(grads)

    return run


def layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    axes: int,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    dtypes: tuple[torch.dtype | None, ...],
) -> tuple[Tensor | None, ...]:
    run = prepare_layer_norm_backward(grad, input, axes, mean, rstd, weight, dtypes)
    return run(grad, input, mean, rstd, weight)
