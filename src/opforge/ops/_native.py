"""Products on PyTorch's own kernels, for machines and dtypes where those are the faster."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..dispatch import routing
from ..runtime import internals


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of two matrices, or without a bias of two batches of them.

    `addmm` adds the bias before it rounds, which `linear` does not for every layout.
    """
    with internals.without_autocast(), routing.reference_only(""):  # past `accelerate()` too
        if left.dim() == 3:
            return torch.bmm(left, right)
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


def linear_forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = product(input.flatten(0, -2), weight.t(), bias)
    return internals.unshared_view(rows, (*input.shape[:-1], len(weight)))


def linear_backward(
    grad: Tensor, input: Tensor, weight: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    rows = grad.flatten(0, -2)
    return (
        linear_forward(grad, weight.t(), None) if needs[0] else None,
        product(rows.t(), input.flatten(0, -2)) if needs[1] else None,
        rows.sum(0, dtype=torch.float32).to(grad.dtype) if needs[2] else None,
    )
