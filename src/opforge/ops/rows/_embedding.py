"""The gradient of an embedding table, for which PyTorch fills fresh pages with zeros."""

from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import costs
from ...dispatch.declaring import declare
from ...dispatch.planning import Declined


def _is_small(grad: Tensor, _: Tensor, rows: int, *__: Any) -> bool:
    return rows * grad.shape[-1:].numel() < costs.least_size("fresh_pages", costs.IN_PYTHON)


@declare("aten::embedding_dense_backward", is_small=_is_small, cpu_only=True)
def embedding_backward(
    backend: Backend,
    grad: Tensor,
    indices: Tensor,
    rows: int,
    padding: int,
    by_frequency: bool,
    addend: Tensor | None = None,
) -> Tensor:
    if by_frequency or grad.dtype is not torch.float32 or not grad.dim() or rows < 0:
        raise Declined("the gradient is scaled by frequency, or is not float32")
    check.buffer("indices", indices, torch.int64, 0, grad)
    check.shape(grad.shape[:-1], indices=indices)
    given = check.present(addend=addend)
    check.alike(grad=grad, **given)
    check.shape((rows, grad.shape[-1]), **given)
    return backend.embedding_backward(grad, indices, rows, padding, addend)


# A table that an output layer shares has two gradients, and this adds the second to the first.
declare("graph::embedding_backward", label="embedding_dense_backward+residual", may_overwrite=True)(
    embedding_backward.body
)
