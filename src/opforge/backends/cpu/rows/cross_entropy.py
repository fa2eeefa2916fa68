"""Cross-entropy of (rows, classes) logits, before the rows' losses are reduced.

With smoothing s, class weights w and target t, a row's loss is -sum(a log p), where its labels are
a = (1 - s) w onehot(t) + s w / classes. The one-hot part is one element, and is handled as such.
"""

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
    exp_nonpositive,
    fma,
    kernel,
    where,
)
from ....runtime.recording import empty
from ....spec.extents import Extents
from ..copies import contiguous, contiguous_or_none
from .lines import Row, line_split, rows
from .log_softmax import log_softmax_of
from .steps import LineStep

__all__ = ["cross_entropy_backward", "cross_entropy_forward"]


class _Labels(NamedTuple):
    """What the labels of all rows are made from."""

    targets: Address  # (rows,)
    weight: Address  # (classes,), or None
    rows: Int
    classes: Int
    ignore_index: Int
    smoothing: Float

    @staticmethod
    def of(
        shape: torch.Size,
        target: Tensor,
        weight: Tensor | None,
        ignore_index: int,
        smoothing: float,
    ) -> "_Labels":
        targets = contiguous(target)
        weight = contiguous_or_none(weight)
        return _Labels(targets, weight, shape[0], shape[1], ignore_index, smoothing)


class _Targets(NamedTuple):
    """The targets of one line's rows."""

    classes: list[Value]  # for each row; 0 if it is ignored
    is_counted: Value  # false for an ignored row, in the form of a reduction
    weight: Value  # the weight of each row's class, in the same form

    @staticmethod
    def of(line: Row, labels: _Labels) -> "_Targets":
        given = [labels.targets[outer] for outer in line.outers]
        # Targets have been checked. If they were changed since, no address may go astray for it.
        flags = [(t != labels.ignore_index) & (t >= 0) & (t < line.width) for t in given]
        classes = [where(flag, t, 0) for flag, t in zip(flags, given, strict=True)]
        counted = line.gather([flag.to(FLOAT32) for flag in flags])
        weights = line.gather([labels.weight[t] for t in classes]) if labels.weight else counted
        return _Targets(classes, counted != 0.0, weights)

    def pick(self, line: Row, tensor: Pointer) -> Value:
        """Loads each row's element for its class."""
        rows = line.of(tensor).rows
        return line.gather([row[t] for row, t in zip(rows, self.classes, strict=True)])


@kernel
def _cross_entropy_forward_kernel(
    team: Team,
    logits: Pointer,
    labels: _Labels,
    losses: Pointer,
    shares: Pointer,
    log_prob: Pointer | None,
    *,
    smooths: bool,
) -> None:
    """Writes each row's loss, its share in a mean and, optionally, its log-softmax."""
    _, weight, count, width, _, smoothing = labels
    per_class = smoothing / width.to(FLOAT32)
    for line in rows(*team.share(count), width, logits.dtype):
        x = line.of(logits)
        y = line.of(log_prob) if log_prob else None
        w = weight and line.shared(weight)
        log_probability = log_softmax_of(line, x, y)

        def weighted(at: LineStep) -> Value:
            value = log_probability(x[at])
            if y:
                y[at] = value
            return value * w[at] if w else value

        target = _Targets.of(line, labels)
        likelihood = target.weight * log_probability(target.pick(line, logits))
        if smooths:
            likelihood = fma(line.sum(weighted), per_class, likelihood * (1.0 - smoothing))
        elif y:
            for at in line:
                y[at] = log_probability(x[at])
        line.write(losses, where(target.is_counted, -likelihood, 0.0))
        line.write(shares, where(target.is_counted, target.weight, 0.0))


@kernel
def _cross_entropy_backward_kernel(
    team: Team,
    grad_losses: Pointer,
    divisor: Pointer,
    log_prob: Pointer,
    grad_logits: Pointer,
    grad_stride: Int,
    labels: _Labels,
    *,
    smooths: bool,
) -> None:
    """Computes dx = g (p sum(a) - a), where g is the row's `grad_losses` over the divisor.

    `grad_logits` may be `log_prob` itself.
    """
    _, weight, count, width, _, smoothing = labels
    per_class = smoothing / width.to(FLOAT32)
    all_classes = smoothing
    first, stop = team.share(count)
    if weight and smooths:
        whole = Row([first], width)
        all_classes = whole.sum(lambda at: whole.shared(weight)[at]) * per_class
    for line in rows(first, stop, width, log_prob.dtype):
        y = line.of(log_prob)
        dx = line.of(grad_logits)
        w = weight and line.shared(weight)
        target = _Targets.of(line, labels)
        grad = line.gather([grad_losses[outer * grad_stride] for outer in line.outers])
        g = where(target.is_counted, grad / divisor[0], 0.0)
        peak_label = target.weight * (1.0 - smoothing)
        slope = g * (peak_label + all_classes)
        floor = -g * per_class
        label = fma(target.weight, per_class, peak_label)
        at_targets = fma(exp_nonpositive(target.pick(line, log_prob)), slope, -g * label)
        for at in line:
            line.prefetch(at, y, dx)
            p = exp_nonpositive(y[at], subnormal=True)
            dx[at] = fma(p, slope, floor * w[at] if w else floor) if smooths else p * slope
        values = line.scatter(at_targets)
        for row, column, value in zip(dx.rows, target.classes, values, strict=True):
            row[column] = value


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
        line_split(Extents.around(logits.shape, 1)),
        contiguous(logits),
        _Labels.of(logits.shape, target, weight, ignore_index, smoothing),
        losses,
        shares,
        log_prob,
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
        line_split(Extents.around(log_prob.shape, 1)),
        grad,
        divisor,
        contiguous(log_prob),
        grad_logits,
        grad.stride(0) if grad.numel() > 1 else 0,
        _Labels.of(log_prob.shape, target, weight, ignore_index, smoothing),
        smooths=smoothing > 0,
    )
    return grad_logits
