"""Linear layers and plain matrix products."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...spec.epilogues import AFFINE, GATE, RESIDUAL, Epilogue
from .activations import activated
from .precision import product, rounded, widened

__all__ = ["linear_backward", "linear_forward", "matmul"]


def affine(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return product(left, right) if bias is None else product(left, right) + widened(bias)


def finished(sums: Tensor, bias: Any, epilogue: Epilogue, residual: Any) -> Tensor:
    """Returns epilogue(sums + bias), where the bias runs along the last axis."""
    result = sums if bias is None or AFFINE in epilogue else sums + widened(bias)
    for step in epilogue:
        if step == AFFINE:
            result = result * bias[0] + bias[1]
        elif step == RESIDUAL:
            result = result + residual
        elif step == GATE:
            result = result * residual
        else:
            result = activated(result, step)
    return result


def matmul(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    out: Tensor | None = None,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    """Returns epilogue(left @ right + bias), for two matrices or two equal batches of them.

    `bias` is one row. `out` is contiguous, and shares no memory with the others.
    """
    result = finished(product(left, right), bias, epilogue, residual)
    return rounded(result, left.dtype) if out is None else out.copy_(result)


def linear_forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return matmul(input, weight.t(), bias)


def linear_backward(
    grad: Tensor, input: Tensor, weight: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Returns those gradients of input, weight and bias that are needed."""
    # Not `flatten`, which fails when autograd batches gradients.
    rows = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
    return (
        matmul(grad, weight, None) if needs[0] else None,
        matmul(rows.t(), input.flatten(0, -2), None) if needs[1] else None,
        rounded(widened(rows).sum(0), grad.dtype) if needs[2] else None,
    )
