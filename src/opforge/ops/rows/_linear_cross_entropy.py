"""A head and its loss together, a chunk of rows at a time, so that no whole logits are ever held.

The forward pass also computes the gradients, while each chunk's logits are at hand. Rows whose
targets are ignored are left out.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch import checks as check
from ...dispatch import routing
from ...dispatch.declaring import declare
from ...dispatch.derivatives import grads_via_reference
from ...runtime import internals
from ..gemm._linear import linear
from . import _cross_entropy
from ._cross_entropy import MEAN, REDUCTIONS, SUM

_CHUNK_LOGITS = 1 << 23
_LEAST_CHUNK_ROWS = 256  # for which packing the weight again costs little
_SLAB_ELEMENTS = 1 << 21  # of the weight's gradient, to which a chunk adds at a time


def _needed_rows(input: Tensor, is_ignored: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows to compute, and for each of all rows, the place of its gradient there.

    Ignored rows of finite inputs share the first one's gradient, which is zero unless a weight is
    not finite.
    """
    is_dead = is_ignored & input.isfinite().all(1)
    is_skipped = is_dead & (is_dead.cumsum(0) > 1)
    places = (~is_skipped).cumsum(0) - 1
    return (~is_skipped).nonzero()[:, 0], places.where(~is_skipped, is_dead.byte().argmax())


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Returns total + left.T @ right, in the memory of `total`."""
    if total is None:
        return linear(left.T, right.T).float()
    size = max(_SLAB_ELEMENTS // right.shape[1], 1)
    for slab, part in zip(total.split(size), left.split(size, 1), strict=True):
        slab += linear(part.T, right.T)
    return total


def _check(
    input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, reduction: int
) -> None:
    check.alike(input=input, weight=weight, **check.present(bias=bias))
    check.rank(2, input=input, weight=weight)
    check.shape(input.shape[:1], target=target)
    if reduction not in (MEAN, SUM) or 0 in (*input.shape, *weight.shape):
        raise check.ArgumentError("it needs a mean or a sum, of tensors that are not empty")


@declare(
    "opforge::_linear_cross_entropy(Tensor input, Tensor weight, Tensor? bias, Tensor target,"
    " Tensor? class_weight, int reduction, int ignore_index, float label_smoothing, bool[] needs)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
    needs: Sequence[bool],
) -> tuple[Tensor, ...]:
    """Returns the loss, and its float32 gradients for the first three. Unneeded ones are empty."""
    _check(input, weight, bias, target, reduction)
    _cross_entropy.check_classes(target, len(weight), ignore_index)
    needs_input, needs_weight, needs_bias = needs
    is_counted = target != ignore_index
    shares = is_counted if class_weight is None else class_weight[target[is_counted]]
    one = input.new_ones((), dtype=torch.float32)
    divisor = shares.sum(dtype=torch.float32) if reduction == MEAN else one
    rows, places = _needed_rows(input, ~is_counted)
    chunks = -(-len(rows) // max(_CHUNK_LOGITS // len(weight), _LEAST_CHUNK_ROWS))
    losses, grad_inputs, grad_biases = [], [], []
    grad_weight = None
    with internals.without_autocast():
        for chunk in rows.chunk(chunks):
            x = input[chunk]
            labels = target[chunk], class_weight, ignore_index, smoothing
            own, _, log_prob = _cross_entropy.by_rows(linear(x, weight, bias), *labels, any(needs))
            losses.append(own.sum())
            if not any(needs):
                continue
            grad = _cross_entropy.gradient(True, one, divisor, log_prob, *labels)
            if needs_input:
                grad_inputs.append(linear(grad, weight.T))
            if needs_weight:
                grad_weight = _add_product(grad_weight, grad, x)
            if needs_bias:
                grad_biases.append(grad.sum(0, dtype=torch.float32))
            del grad, log_prob
    loss = torch.stack(losses).sum() / divisor
    if smoothing and class_weight is not None:
        loss = loss.masked_fill(divisor == 0, torch.nan)
    return (
        loss.to(input.dtype),
        torch.cat(grad_inputs)[places].float() if needs_input else one.new_empty(0),
        one.new_empty(0) if grad_weight is None else grad_weight,
        torch.stack(grad_biases).sum(0) if needs_bias else one.new_empty(0),
    )


@linear_cross_entropy.register_fake
def _results_like(input: Tensor, weight: Tensor, bias: Any, target: Tensor, *others: Any) -> Any:
    _check(input, weight, bias, target, others[1])
    shapes = zip((input.shape, weight.shape, weight.shape[:1]), others[-1], strict=True)
    grads = [input.new_empty(shape if need else 0, dtype=torch.float32) for shape, need in shapes]
    return input.new_empty(()), *grads


def _plain_loss(input: Tensor, weight: Tensor, bias: Any, target: Tensor, *options: Any) -> Tensor:
    class_weight, reduction, ignore_index, smoothing = options
    named = {"reduction": REDUCTIONS[reduction], "label_smoothing": smoothing}
    return F.cross_entropy(
        F.linear(input, weight, bias), target, class_weight, ignore_index=ignore_index, **named
    )


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        loss, *grads = linear_cross_entropy(*args[:-1], list(ctx.needs_input_grad[:3]))
        ctx.save_for_backward(*args[:5], *grads)
        ctx.options = args[5:-1]
        ctx.mark_non_differentiable(*grads)
        ctx.set_materialize_grads(False)
        return loss, *grads

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        *tensors, grad_input, grad_weight, grad_bias = ctx.saved_tensors
        needs = ctx.needs_input_grad
        if grad is None:
            return (None,) * len(needs)
        if torch.is_grad_enabled():  # a second derivative, which saved gradients cannot carry
            args = *tensors, *ctx.options
            return *grads_via_reference(_plain_loss, args, needs[:-1], [grad]), None
        saved = zip((grad_input, grad_weight, grad_bias), needs, strict=False)
        return *[(own * grad).to(grad.dtype) if need else None for own, need in saved], *[None] * 6


@linear_cross_entropy.register_autograd
def _with_grad(*args: Any) -> Any:
    if internals.needs_grad(args[4]):
        raise check.ArgumentError("class_weight has no derivative, but requires grad")
    return _Differentiable.apply(*args)


def attempt(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor | None:
    """Returns `F.linear_cross_entropy` of plain CPU tensors, or None if it has no such form."""
    floats = [
        tensor for tensor in (input, linear_weight, linear_bias, weight) if tensor is not None
    ]
    is_usual = (
        all(tensor.dtype is input.dtype for tensor in floats)
        and input.dtype in routing.KERNEL_DTYPES
        and (input.dim(), linear_weight.dim(), target.dim(), target.dtype) == (2, 2, 1, torch.int64)
        and (input.shape[1], input.shape[0]) == (linear_weight.shape[1], target.shape[0])
        and all(vector.shape == linear_weight.shape[:1] for vector in floats[2:])
        and reduction in ("mean", "sum")
        and type(label_smoothing) in (int, float)
        and 0 <= label_smoothing <= 1
        and getattr(options, "acc_dtype", None) in (None, torch.float32)
    )
    if not is_usual or internals.needs_grad(weight) or torch.is_autocast_enabled("cpu"):
        return None
    ignored = -100 if ignore_index is None else ignore_index
    labels = target, weight, REDUCTIONS.index(reduction), ignored, label_smoothing
    return linear_cross_entropy(input, linear_weight, linear_bias, *labels, [False] * 3)[0]
