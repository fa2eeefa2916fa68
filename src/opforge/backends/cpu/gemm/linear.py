"""Linear layers and plain matrix products."""

from collections.abc import Sequence

from torch import Tensor

from ....runtime.recording import empty
from ....spec.epilogues import Epilogue
from ..copies import as_rows, contiguous
from ..rows.sums import sum_rows_into
from .plans import multiply_into

__all__ = ["linear_backward", "linear_forward", "matmul"]


def matmul(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    out: Tensor | None = None,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    if out is None:
        out = empty((*left.shape[:-1], right.shape[-1]), left.dtype)
    return multiply_into(out, left, right, bias, epilogue, residual)


def linear_forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = empty((*input.shape[:-1], weight.shape[0]), input.dtype)
    return multiply_into(out, as_rows(input), weight.t(), bias)


def linear_backward(
    grad: Tensor, input: Tensor, weight: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    grad, dtype = as_rows(grad), grad.dtype
    if 1 not in grad.stride() or needs[2]:
        grad = contiguous(grad)  # once, not once for each gradient
    return (
        multiply_into(empty(input.shape, dtype), grad, weight) if needs[0] else None,
        multiply_into(empty(weight.shape, dtype), grad.t(), as_rows(input)) if needs[1] else None,
        sum_rows_into(empty(weight.shape[:1], dtype), grad) if needs[2] else None,
    )
