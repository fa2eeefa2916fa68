"""Cross-entropy with class indices for targets."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import costs, routing
from ...dispatch.declaring import declare
from ...runtime import internals
from ._softmax import log_softmax_backward

_NAME = "npu_cross_entropy_loss"
REDUCTIONS = "none", "mean", "sum"  # in the order of aten's numbers for them
NONE, MEAN, SUM = range(3)


class _TargetError(check.ArgumentError, IndexError):
    """A bad class. It has stock's type and words, since a graph runs our loss for stock's."""


def _check_logits(input: Tensor) -> None:
    check.dense("input", input)
    check.rank(2, input=input)
    if input.shape[1] == 0:
        raise check.ArgumentError("input must have at least one class")


def _check(input: Tensor, target: Tensor, weight: Tensor | None, smoothing: float) -> None:
    parameters = check.present(weight=weight)
    check.floats(input=input, **parameters)
    _check_logits(input)
    check.buffer("target", target, torch.int64, 0, input)
    check.shape(input.shape[:1], target=target)
    check.shape(input.shape[1:], **parameters)
    check.dtype_of("input", input, or_float32=True, **parameters)
    check.probability("label_smoothing", smoothing)


def _is_readable(target: Tensor) -> bool:
    is_plain = type(target) in routing.PLAIN_TYPES and target.is_cpu and not target.is_nested
    return is_plain and internals.has_storage(target) and not internals.storage_was_freed(target)


def check_classes(target: Tensor, classes: int, ignore_index: int) -> None:
    """Checks the targets if their values are at hand. Otherwise indexing does, as in stock."""
    if not (_is_readable(target) and target.dtype is torch.int64 and target.numel()):
        return
    lowest, highest = map(int, target.masked_fill(target == ignore_index, 0).aminmax())
    if lowest < 0 or highest >= classes:
        is_wrong = ((target < 0) | (target >= classes)) & (target != ignore_index)
        first = int(target[is_wrong][0])
        raise _TargetError(
            f"Target {first} is out of bounds. "
            f"target must be in [0, {classes}) or be ignore_index, {ignore_index}, but got {first}"
        )


@declare("internal::cross_entropy", label=_NAME)
def by_rows(
    backend: Backend,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    keeps_log_prob: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns each row's loss, its share of the divisor, and its log-probabilities."""
    _check(input, target, weight, smoothing)
    return backend.cross_entropy_forward(
        input, target, weight, ignore_index, smoothing, keeps_log_prob
    )


@declare("internal::cross_entropy_backward", label=f"{_NAME}_backward")
def _by_rows_backward(backend: Backend, overwrites: bool, *args: Any) -> Any:
    """Returns the gradient of the logits, or with `overwrites` writes it over `log_prob`."""
    grad, divisor, log_prob, target, weight, ignore_index, smoothing = args
    _check(log_prob, target, weight, 0.0)
    check.floats(log_prob=log_prob, grad=grad, divisor=divisor)
    check.shape(target.shape if grad.dim() else (), grad=grad)
    check.shape((), divisor=divisor)
    found = backend.cross_entropy_backward(
        grad, divisor, log_prob, target, weight, ignore_index, smoothing, overwrites
    )
    return () if overwrites else found


@declare(
    "opforge::_cross_entropy(Tensor input, Tensor target, Tensor? weight, int reduction,"
    " int ignore_index, float label_smoothing, bool keeps_log_prob) -> (Tensor, Tensor, Tensor)"
)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
    keeps_log_prob: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns the loss, the log-probabilities, and what the sum of the losses was divided by.

    Without `keeps_log_prob` the second is not for the caller, and may be None or be overwritten.
    """
    _check_logits(input)
    check_classes(target, input.shape[1], ignore_index)
    losses, shares, log_prob = by_rows(
        input, target, weight, ignore_index, smoothing, keeps_log_prob
    )
    divisor = shares.sum() if reduction == MEAN else shares.new_ones(())
    loss = losses if reduction == NONE else losses.sum() / divisor
    if smoothing and weight is not None:  # where the targets weigh nothing, the rest may not
        loss = loss.masked_fill(divisor == 0, torch.nan)
    return loss.to(input.dtype), log_prob, divisor


@declare(
    "opforge::_cross_entropy_backward(Tensor grad, Tensor divisor, Tensor log_prob, Tensor target,"
    " Tensor? weight, int ignore_index, float label_smoothing) -> Tensor"
)
def _backward(*args: Any) -> Tensor:
    return _by_rows_backward(False, *args)


def gradient(
    may_overwrite: bool, grad: Tensor, divisor: Tensor, log_prob: Tensor, *rest: Any
) -> Tensor:
    if may_overwrite and not internals.is_observed() and log_prob.is_contiguous():
        # If this pass is interrupted, another must raise, and not read the gradient.
        torch.autograd.graph.increment_version(log_prob)
        if _by_rows_backward.planned.attempt(True, grad, divisor, log_prob, *rest) is not None:
            return log_prob.detach()
    return _backward(grad, divisor, log_prob, *rest)


class _CrossEntropy(torch.autograd.Function):
    """Saves the log-probabilities, as stock does, so the caller is free to change the logits.

    They are differentiable, since a second derivative flows through them. Unless the caller asked
    for them, the gradient takes their place when it can, which saves a tensor and its traffic.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, target: Tensor, weight: Tensor | None, *options: Any
    ) -> Any:
        reduction, ignore_index, smoothing, is_wanted = options
        ctx.is_shared = is_wanted or internals.saving_hooks() is not None
        ctx.options = ignore_index, smoothing
        loss, log_prob, divisor = cross_entropy(
            input, target, weight, reduction, *ctx.options, True
        )
        ctx.save_for_backward(divisor, log_prob, target, weight)
        ctx.mark_non_differentiable(divisor)
        ctx.set_materialize_grads(False)
        return loss, log_prob, divisor

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_log_prob: Tensor | None, _: None) -> Any:
        saved = ctx.saved_tensors
        log_prob = saved[1]
        shares = []
        if grad_log_prob is not None:
            shares.append(log_softmax_backward(grad_log_prob, log_prob, 1, log_prob.dtype))
        if grad is not None:
            ctx.is_shared |= torch.is_grad_enabled()  # the gradient's own graph now holds them
            may_overwrite = not ctx.is_shared and internals.is_last_backward()
            shares.append(gradient(may_overwrite, grad, *saved, *ctx.options))
        return reduce(torch.add, shares) if shares else None, *[None] * 6


@cross_entropy.register_autograd
def _with_grad(input: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Any:
    if internals.needs_grad(weight):
        raise check.ArgumentError("weight has no derivative, but requires grad")
    return _CrossEntropy.apply(input, target, weight, *options)


@declare(
    f"opforge::{_NAME}(Tensor input, Tensor target, Tensor? weight=None, str reduction='mean',"
    " int ignore_index=-100, float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0,"
    " bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)",
    is_composite=True,
)
def npu_cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    lse_square_scale_for_zloss: float,
    return_zloss: bool,
) -> tuple[Tensor, ...]:
    """Computes no z-loss: those two arguments keep their defaults, and its results are empty."""
    if reduction not in REDUCTIONS:
        raise check.ArgumentError(f"reduction must be one of {REDUCTIONS}, but got {reduction!r}")
    if lse_square_scale_for_zloss or return_zloss:
        raise check.ArgumentError(
            "z-loss is not supported, so lse_square_scale_for_zloss must be 0 and return_zloss "
            f"False, but got {lse_square_scale_for_zloss} and {return_zloss}"
        )
    options = REDUCTIONS.index(reduction), ignore_index, label_smoothing, True
    loss, log_prob, _divisor = cross_entropy(input, target, weight, *options)
    if reduction != "none":
        loss = internals.unshared_view(loss, (1,))
    return loss, log_prob, input.new_empty(0), input.new_empty(0)


@declare(
    "aten::cross_entropy_loss",
    is_composite=True,
    cpu_only=True,
    is_small=costs.by_size("cross_entropy", costs.WITH_AUTOGRAD),
    reads_values=True,
)
def _stock(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> Any:
    """Takes PyTorch's loss over. A call that it declines makes a log-softmax, which may be ours."""
    if not x.is_cpu or routing.is_observed():
        return ""
    if reason := routing.leave_to_torch(x, weight, cpu_only=True):
        return reason
    is_plain = type(target) in routing.PLAIN_TYPES and not (target.is_nested or target.is_neg())
    if not is_plain or target.dtype != torch.int64:
        return "the targets are not a plain tensor of class indices"
    target_shape = x.shape[:1] + x.shape[2:]
    has_usual_shapes = x.dim() >= 2 and x.numel() and target.shape == target_shape
    if not has_usual_shapes or reduction not in (NONE, MEAN, SUM):
        return routing.UNUSUAL
    if weight is not None and (weight.dtype != x.dtype or weight.requires_grad):
        return routing.UNUSUAL
    if x.dim() > 2:
        if x.stride(1) != 1:
            return "the classes are not adjacent in memory"
        x = x.movedim(1, -1).flatten(0, -2)
        target = target.contiguous().flatten()
    loss = cross_entropy(x, target, weight, reduction, ignore_index, smoothing, False)[0]
    return internals.unshared_view(loss, target_shape) if reduction == NONE else loss
