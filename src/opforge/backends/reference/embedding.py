"""The gradient of an embedding table."""

from torch import Tensor

__all__ = ["embedding_backward"]


def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, addend: Tensor | None = None
) -> Tensor:
    """Adds each row of `grad` to the table at its index. As in stock, a bad index adds nothing."""
    is_counted = (indices >= 0) & (indices < rows) & (indices != padding)
    table = grad.new_zeros(rows, grad.shape[-1]) if addend is None else addend
    return table.index_add(0, indices[is_counted], grad[is_counted])
