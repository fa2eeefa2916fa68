"""Linear layers and plain matrix products."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ....runtime import memory
from ..plans import Plan
from ..rows.sums import sum_rows_into
from .plans import Sizes, plan_matmul, with_unit_stride


def _plan_for(
    left: Tensor, right: Tensor, bias: Tensor | None, columns: int, dtype: torch.dtype
) -> tuple[Plan, list[Tensor | None]]:
    """The plan, and the operands in layouts that it can read."""
    batches, rows, depth = (1, *left.shape)[-3:]
    bias = None if bias is None else bias.contiguous()
    left, left_strides = with_unit_stride(left)
    right, right_strides = with_unit_stride(right)
    dtypes = left.dtype, right.dtype, None if bias is None else bias.dtype, dtype
    sizes = Sizes(batches, rows, columns, depth)
    return plan_matmul(dtypes, sizes, left_strides, right_strides), [left, right, bias]


def _matmul_into(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """out = left @ right + bias, for two matrices or two equal batches of them.

    `out` is contiguous, and may split its rows over more axes. Each tensor may have its own dtype.
    """
    if not (left.numel() and out.numel()):
        return out.zero_() if bias is None else out.copy_(bias)
    plan, operands = _plan_for(left, right, bias, out.shape[-1], out.dtype)
    plan(*operands, out)
    return out


def _prepare(
    shape: tuple[int, ...], left: Tensor, right: Tensor, bias: Tensor | None
) -> Callable[..., Tensor] | None:
    """Makes results of this shape from operands that lie like these. None if they need copying."""
    if not (left.numel() and right.numel()):
        return None
    dtype = left.dtype
    plan, operands = _plan_for(left, right, bias, shape[-1], dtype)
    if not all(map(operator.is_, operands, (left, right, bias))):
        return None

    def run(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
        plan(left, right, bias, out := memory.empty(shape, dtype))
        return out

    return run


def _as_rows(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def matmul(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    if out is None:
        out = memory.empty((*left.shape[:-1], right.shape[-1]), left.dtype)
    return _matmul_into(out, left, right, bias)


def linear_forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = memory.empty((*input.shape[:-1], weight.shape[0]), input.dtype)
    return _matmul_into(out, _as_rows(input), weight.t(), bias)


def prepare_matmul(
    left: Tensor, right: Tensor, bias: Tensor | None
) -> Callable[..., Tensor] | None:
    return _prepare((*left.shape[:-1], right.shape[-1]), left, right, bias)


def prepare_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None
) -> Callable[..., Tensor] | None:
    """The views that it plans for begin where the tensors do."""
    if input.dim() > 2 and not input.is_contiguous():
        return None
    return _prepare((*input.shape[:-1], len(weight)), _as_rows(input), weight.t(), bias)


def linear_backward(
    grad: Tensor, input: Tensor, weight: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    grad = _as_rows(grad)
    if 1 not in grad.stride() or needs[2]:
        grad = grad.contiguous()  # once, not once for each gradient
    grad_input, grad_weight, grad_bias = (
        memory.empty(shape, grad.dtype) if needed else None
        for shape, needed in zip((input.shape, weight.shape, weight.shape[:1]), needs, strict=True)
    )
    if grad_input is not None:
        _matmul_into(grad_input, grad, weight)
    if grad_weight is not None:
        _matmul_into(grad_weight, grad.t(), _as_rows(input))
    if grad_bias is not None:
        sum_rows_into(grad_bias, grad)
    return grad_input, grad_weight, grad_bias
