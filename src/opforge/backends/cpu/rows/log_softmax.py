"""Log-softmax along any axis."""

from collections.abc import Callable

import torch
from torch import Tensor

from ....jit import Int, Pointer, Team, Value, exp, exp_nonpositive, fma, kernel, log
from ....runtime.recording import empty
from ....spec.extents import Extents
from .. import tuning
from ..copies import contiguous
from .lines import Line, line_split, lines
from .steps import LineStep, Track

__all__ = ["log_softmax_backward", "log_softmax_forward"]


def log_softmax_of(line: Line, x: Track, y: Track | None) -> Callable[[Value], Value]:
    """Passes twice over the logits `x`, and returns a function from one to its log-probability.

    `y` is where the caller will write its results, and is only prefetched.
    """
    peak = line.max(lambda at: x[at])

    @line.sum
    def total(at: LineStep) -> Value:
        line.prefetch(at, x, y)
        return exp_nonpositive(x[at] - peak)

    log_total = log(total)
    # In this order: beside a large peak, the logarithm would be rounded away.
    return lambda logit: logit - peak - log_total


@kernel
def _log_softmax_forward_kernel(
    team: Team, logits: Pointer, output: Pointer, extents: Extents, streams: Int, *, strips: bool
) -> None:
    """Computes y = x - log(sum(exp(x))). Both tensors are (outer, width, inner)."""
    for line in lines(team, extents, strips, logits.dtype, streams):
        x, y = line.of(logits), line.of(output)
        log_probability = log_softmax_of(line, x, line.unless_streamed(y, x.rows[0]))
        for at in line.writing(y):
            y[at] = log_probability(x[at])


@kernel
def _log_softmax_backward_kernel(
    team: Team,
    grad_output: Pointer,
    output: Pointer,
    grad_input: Pointer,
    extents: Extents,
    streams: Int,
    *,
    strips: bool,
) -> None:
    """Computes dx = dy - exp(y) sum(dy). All three tensors are (outer, width, inner)."""
    for line in lines(team, extents, strips, output.dtype, streams):
        dy, y, dx = line.of(grad_output), line.of(output), line.of(grad_input)
        minus_total = -line.sum(lambda at: dy[at])
        for at in line.writing(dx):
            # In a row, the hardware follows the two tensors that are passed over once.
            line.prefetch(at, dy, *((y, dx) if strips else ()))
            dx[at] = fma(exp(y[at]), minus_total, dy[at])


def log_softmax_forward(logits: Tensor, dim: int) -> Tensor:
    extents = Extents.around(logits.shape, dim)
    output = empty(logits.shape, logits.dtype)
    _log_softmax_forward_kernel(
        line_split(extents),
        contiguous(logits),
        output,
        extents,
        tuning.streams(output.nbytes),
        strips=extents.inner != 1,
    )
    return output


def log_softmax_backward(
    grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    extents = Extents.around(grad.shape, dim)
    grad_input = empty(grad.shape, dtype) if out is None else out
    _log_softmax_backward_kernel(
        line_split(extents),
        contiguous(grad),
        contiguous(output),
        grad_input,
        extents,
        out is None and tuning.streams(grad_input.nbytes),
        strips=extents.inner != 1,
    )
    return grad_input
