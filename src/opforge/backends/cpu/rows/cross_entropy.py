"""Cross-entropy of (rows, classes) logits, before the rows' losses are reduced.

With smoothing s, class weights w and target t, a row's loss is -sum(a log p), where its labels are
a = (1 - s) w onehot(t) + s w / classes. The one-hot part is one element, and is handled as such.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import FLOAT32, Float, Int, Pointer, Team, Value, exp_nonpositive, fma, kernel, where
from ....runtime.recording import empty
from ....spec.extents import Extents
from ..copies import (
    all_contiguous,
)
from .lines import Row, line_threads, rows
from .log_softmax import log_softmax_of
from .steps import Step

__all__ = ["cross_entropy_backward", "cross_entropy_forward"]


class _Targets(NamedTuple):
    """Those of a line's rows."""

    classes: list[Value]  # for each row; 0 if it is ignored
    counts: Value  # whether it is not, in the form of a reduction
    weight: Value  # that of its class, likewise

    @staticmethod
    def of(line: Row, targets: Pointer, weight: Pointer | None, ignore_index: Value) -> "_Targets":
        given = [targets[outer] for outer in line.outers]
        # Targets have been checked. If they were changed since, no address may go astray for it.
        flags = [(each != ignore_index) & (each >= 0) & (each < line.width) for each in given]
        classes = [where(flag, each, 0) for flag, each in zip(flags, given, strict=True)]
        counted = line.gather([flag.to(FLOAT32) for flag in flags])
        weights = line.gather([weight[each] for each in classes]) if weight else counted
        return _Targets(classes, counted != 0.0, weights)

    def pick(self, line: Row, tensor: Pointer) -> Value:
        """Each row's element for its class."""
        return line.gather(
            [row[at] for row, at in zip(line.of(tensor).rows, self.classes, strict=True)]
        )


@kernel
def _cross_entropy_forward_kernel(
    team: Team,
    logits: Pointer,
    targets: Pointer,
    weight: Pointer | None,
    losses: Pointer,
    shares: Pointer,
    log_prob: Pointer | None,
    count: Int,
    width: Int,
    ignore_index: Int,
    smoothing: Float,
    *,
    smooths: bool,
) -> None:
    """The logits and `log_prob` are (count, width), the weight (width,), the others (count,)."""
    per_class = smoothing / width.to(FLOAT32)
    for line in rows(*team.share(count), width, logits.dtype):
        x, y = line.of(logits), line.of(log_prob) if log_prob else None
        w = weight and line.shared(weight)
        log_probability = log_softmax_of(line, x, y)

        def weighted(at: Step) -> Value:
            value = log_probability(x[at])
            if y:
                y[at] = value
            return value * w[at] if w else value

        own = _Targets.of(line, targets, weight, ignore_index)
        gain = own.weight * log_probability(own.pick(line, logits))
        if smooths:
            gain = fma(line.sum(weighted), per_class, gain * (1.0 - smoothing))
        elif y:
            for at in line:
                y[at] = log_probability(x[at])
        line.write(losses, where(own.counts, -gain, 0.0))
        line.write(shares, where(own.counts, own.weight, 0.0))


@kernel
def _cross_entropy_backward_kernel(
    team: Team,
    grad_losses: Pointer,
    divisor: Pointer,
    log_prob: Pointer,
    targets: Pointer,
    weight: Pointer | None,
    grad_logits: Pointer,
    count: Int,
    width: Int,
    grad_stride: Int,
    ignore_index: Int,
    smoothing: Float,
    *,
    smooths: bool,
) -> None:
    """dx = g (p sum(a) - a), where g is the row's element of `grad_losses` over the divisor.

    `grad_logits` may be `log_prob` itself.
    """
    per_class, all_classes = smoothing / width.to(FLOAT32), smoothing
    first, stop = team.share(count)
    if weight and smooths:
        whole = Row([first], width)
        all_classes = whole.sum(lambda at: whole.shared(weight)[at]) * per_class
    for line in rows(first, stop, width, log_prob.dtype):
        y, dx, w = line.of(log_prob), line.of(grad_logits), weight and line.shared(weight)
        own = _Targets.of(line, targets, weight, ignore_index)
        grad = line.gather([grad_losses[outer * grad_stride] for outer in line.outers])
        g = where(own.counts, grad / divisor[0], 0.0)
        peak_label = own.weight * (1.0 - smoothing)
        slope, floor = g * (peak_label + all_classes), -g * per_class
        label = fma(own.weight, per_class, peak_label)
        at_targets = fma(exp_nonpositive(own.pick(line, log_prob)), slope, -g * label)
        for at in line:
            line.prefetch(at, y, dx)
            p = exp_nonpositive(y[at], subnormal=True)
            dx[at] = fma(p, slope, floor * w[at] if w else floor) if smooths else p * slope
        for row, place, value in zip(dx.rows, own.classes, line.scatter(at_targets), strict=True):
            row[place] = value


def cross_entropy_forward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    keeps_log_prob: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    losses, shares = (empty(target.shape, torch.float32) for _ in range(2))
    log_prob = empty(logits.shape, logits.dtype) if keeps_log_prob else None
    _cross_entropy_forward_kernel(
        line_threads(Extents.around(logits.shape, 1)),
        *all_contiguous((logits, target, weight)),
        losses,
        shares,
        log_prob,
        *logits.shape,
        ignore_index,
        smoothing,
        smooths=smoothing > 0,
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
    grad_logits = log_prob if overwrites else empty(log_prob.shape, log_prob.dtype)
    _cross_entropy_backward_kernel(
        line_threads(Extents.around(log_prob.shape, 1)),
        grad,
        divisor,
        *all_contiguous((log_prob, target, weight)),
        grad_logits,
        *log_prob.shape,
        grad.stride(0) if grad.numel() > 1 else 0,
        ignore_index,
        smoothing,
        smooths=smoothing > 0,
    )
    return grad_logits
