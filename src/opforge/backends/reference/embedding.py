"""The gradient of an embedding table."""

from torch import Tensor

__all__ = ["embedding_backward"]


def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, addend: Tensor | None = None
) -> Tensor:
    """`grad` has a row for each index. As in stock, one that is out of range adds nothing."""
    counts = (indices >= 0) & (indices < rows) & (indices != padding)
    table = grad.new_zeros(rows, grad.shape[-1]) if addend is None else addend
    return table.index_add(0, indices[counts], grad[counts])
