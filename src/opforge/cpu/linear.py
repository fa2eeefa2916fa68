"""Linear layers and plain matrix products."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .. import memory
from .gemm import matmul_into, prepare_product
from .sums import sum_rows_into


def _as_rows(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def matmul(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    if out is None:
        out = memory.empty((*left.shape[:-1], right.shape[-1]), left.dtype)
    return matmul_into(out, left, right, bias)


def linear_forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = memory.empty((*input.shape[:-1], weight.shape[0]), input.dtype)
    return matmul_into(out, _as_rows(input), weight.t(), bias)


def prepare_matmul(
    left: Tensor, right: Tensor, bias: Tensor | None
) -> Callable[..., Tensor] | None:
    return prepare_product((*left.shape[:-1], right.shape[-1]), left, right, bias)


def prepare_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None
) -> Callable[..., Tensor] | None:
    """The views that it plans for begin where the tensors do."""
    if input.dim() > 2 and not input.is_contiguous():
        return None
    return prepare_product((*input.shape[:-1], len(weight)), _as_rows(input), weight.t(), bias)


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
        matmul_into(grad_input, grad, weight)
    if grad_weight is not None:
        matmul_into(grad_weight, grad.t(), _as_rows(input))
    if grad_bias is not None:
        sum_rows_into(grad_bias, grad)
    return grad_input, grad_weight, grad_bias
