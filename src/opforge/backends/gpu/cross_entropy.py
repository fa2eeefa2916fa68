"""Cross-entropy of (rows, classes) logits. The one-hot labels never exist in memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.extents import Extents
from . import devices
from .devices import dense
from .language import Blocks, Float, Int, Pointer, load, loop, store
from .lines import (
    SIZES,
    Lines,
    block_at,
    features_at,
    launch_over_lines,
    line_sum,
    lines_of,
    per_line,
    weights_at,
)
from .softmax import logits_at, peak_and_total
from .tuning import ONE_VALUE, TWO_VALUES


@triton.jit
def _targets_of(target: Pointer, weight: Pointer, ignore_index: Int, lines: Lines) -> Blocks:
    """Returns each row's class, whether the row counts, and its class's weight, or else 0.

    The host cannot see the targets without waiting, so one that is out of range stops the device,
    as it does in stock.
    """
    classes = tl.load(target + lines.outers, lines.outers < lines.outer, other=0)
    is_counted = (lines.outers < lines.outer) & (classes != ignore_index)
    is_class = (classes >= 0) & (classes < lines.width)
    tl.device_assert(is_class | ~is_counted, "target must be a class or be ignore_index")
    is_counted &= is_class
    shares = is_counted.to(tl.float32) if weight is None else load(weight + classes, is_counted)
    return classes, is_counted, shares


@triton.jit(do_not_specialize=["ignore_index", *SIZES], debug=True)
def _cross_entropy_forward_kernel(
    logits: Pointer,
    target: Pointer,
    weight: Pointer,
    losses: Pointer,
    shares: Pointer,
    log_prob: Pointer,
    ignore_index: Int,
    smoothing: Float,
    outer: Int,
    width: Int,
    inner: Int,
    TILE: tl.constexpr,
) -> None:
    """Computes loss = -(1 - smoothing) w[t] y[t] - smoothing mean(w y), for y = log_softmax(x).

    The losses and the shares, w[t], are (outer,). The weight, `log_prob` and the smoothing may be
    None, and without the last two there is no second pass.
    """
    lines = lines_of(tl.program_id(0), outer, width, inner, TILE)
    classes, is_counted, share = _targets_of(target, weight, ignore_index, lines)
    picked = load(logits + lines.outers.to(tl.int64) * width + classes, is_counted)
    peak, total = peak_and_total(lines, TILE, logits)
    log_total = tl.log(total)
    weighted_sum = per_line(0, TILE)
    loss = -share * (picked - peak - log_total)
    if log_prob is not None or smoothing is not None:
        for start in loop(0, lines.stop, TILE.block):
            at, inside = block_at(start, lines, TILE)
            y = logits_at(start, lines, TILE, logits) - peak - log_total
            if smoothing is not None:
                w = weights_at(start, weight, lines, TILE)
                weighted_sum += line_sum(tl.where(inside, w * y, 0))
            if log_prob is not None:
                store(log_prob + at, y, inside)
    if smoothing is not None:
        loss = (1 - smoothing) * loss - smoothing * weighted_sum / width
    store(losses + lines.outers, tl.where(is_counted, loss, 0), lines.outers < lines.outer)
    store(shares + lines.outers, share, lines.outers < lines.outer)


@triton.jit(do_not_specialize=["grad_stride", "ignore_index", *SIZES], debug=True)
def _cross_entropy_backward_kernel(
    log_prob: Pointer,
    target: Pointer,
    weight: Pointer,
    mean_weight: Pointer,
    grad: Pointer,
    divisor: Pointer,
    grad_logits: Pointer,
    grad_stride: Int,
    ignore_index: Int,
    smoothing: Float,
    outer: Int,
    width: Int,
    inner: Int,
    TILE: tl.constexpr,
) -> None:
    """Computes dx = grad / divisor (exp(y) sum(labels) - labels), in one pass.

    The labels are w (smoothing / width), plus (1 - smoothing) w[t] at the target. The weight and
    the smoothing may be None, and `mean_weight` is None unless there are both.
    """
    lines = lines_of(tl.program_id(0), outer, width, inner, TILE)
    classes, is_counted, at_target = _targets_of(target, weight, ignore_index, lines)
    factor = load(grad + lines.outers.to(tl.int64) * grad_stride, is_counted)
    factor = tl.where(is_counted, factor / tl.load(divisor).to(tl.float32), 0)
    label_sum = at_target
    if smoothing is not None:
        at_target *= 1 - smoothing
        label_sum = at_target + smoothing * (1.0 if mean_weight is None else tl.load(mean_weight))
    for start in loop(0, lines.stop, TILE.block):
        at, inside = block_at(start, lines, TILE)
        labels = tl.where(features_at(start, lines, TILE)[0] == classes, at_target, 0)
        if smoothing is not None:
            labels += weights_at(start, weight, lines, TILE) * (smoothing / width)
        probabilities = tl.exp(load(log_prob + at, inside))
        store(grad_logits + at, factor * (probabilities * label_sum - labels), inside)


def cross_entropy_forward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    keeps_log_prob: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    losses, shares = (devices.empty(logits, target.shape, torch.float32) for _ in range(2))
    log_prob = devices.empty(logits, logits.shape) if keeps_log_prob else None
    launch_over_lines(
        _cross_entropy_forward_kernel,
        Extents.of_rows(logits.shape, 1),
        TWO_VALUES if smoothing else ONE_VALUE,
        *dense(logits, target, weight),
        losses,
        shares,
        log_prob,
        ignore_index,
        smoothing or None,
    )
    return losses, shares, log_prob


def cross_entropy_backward(
    grad: Tensor,
    divisor: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    overwrites: bool = False,
) -> Tensor:
    grad_logits = log_prob if overwrites else devices.empty(log_prob, log_prob.shape)
    mean_weight = weight.mean(dtype=torch.float32) if smoothing and weight is not None else None
    launch_over_lines(
        _cross_entropy_backward_kernel,
        Extents.of_rows(log_prob.shape, 1),
        TWO_VALUES,
        *dense(log_prob, target, weight, mean_weight, grad, divisor),
        grad_logits,
        grad.dim(),  # which is its stride: 0 for a scalar, and 1 for a vector
        ignore_index,
        smoothing or None,
    )
    return grad_logits
