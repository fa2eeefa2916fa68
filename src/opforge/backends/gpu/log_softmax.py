"""Log-softmax along any axis."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.extents import Extents
from . import devices
from .devices import dense
from .language import Int, Pointer, load, loop, store
from .lines import SIZES, block_at, launch_over_lines, line_sum, lines_of, per_line
from .softmax import logits_at, peak_and_total
from .tuning import ONE_VALUE, TWO_VALUES


@triton.jit(do_not_specialize=SIZES)
def _log_softmax_forward_kernel(
    logits: Pointer, output: Pointer, outer: Int, width: Int, inner: Int, TILE: tl.constexpr
) -> None:
    """Computes y = x - log(sum(exp(x))). Both tensors are (outer, width, inner)."""
    lines = lines_of(tl.program_id(0), outer, width, inner, TILE)
    peak, total = peak_and_total(lines, TILE, logits)
    log_total = tl.log(total)
    for start in loop(0, lines.stop, TILE.block):
        at, inside = block_at(start, lines, TILE)
        x = logits_at(start, lines, TILE, logits)
        # In this order: beside a large peak, the logarithm would be rounded away.
        store(output + at, x - peak - log_total, inside)


@triton.jit(do_not_specialize=SIZES)
def _log_softmax_backward_kernel(
    grad_output: Pointer,
    output: Pointer,
    grad_input: Pointer,
    outer: Int,
    width: Int,
    inner: Int,
    TILE: tl.constexpr,
) -> None:
    """Computes dx = dy - exp(y) sum(dy). All three tensors are (outer, width, inner)."""
    lines = lines_of(tl.program_id(0), outer, width, inner, TILE)
    total = per_line(0, TILE)
    for start in loop(0, lines.stop, TILE.block):
        at, inside = block_at(start, lines, TILE)
        total += line_sum(load(grad_output + at, inside))
    for start in loop(0, lines.stop, TILE.block):
        at, inside = block_at(start, lines, TILE)
        dy = load(grad_output + at, inside)
        y = load(output + at, inside)
        store(grad_input + at, dy - tl.exp(y) * total, inside)


def log_softmax_forward(logits: Tensor, dim: int) -> Tensor:
    output = devices.empty(logits, logits.shape)
    extents = Extents.around(logits.shape, dim)
    launch_over_lines(_log_softmax_forward_kernel, extents, ONE_VALUE, logits.contiguous(), output)
    return output


def log_softmax_backward(
    grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    grad_input = devices.empty(grad, grad.shape, dtype) if out is None else out
    tensors = *dense(grad, output), grad_input
    budget = TWO_VALUES if grad.itemsize == 4 else ONE_VALUE  # y waits unwidened for the sum
    launch_over_lines(
        _log_softmax_backward_kernel, Extents.around(grad.shape, dim), budget, *tensors
    )
    return grad_input
