"""The gradient of an embedding table."""

from torch import Tensor

from ....jit import Int, Pointer, Team, kernel, loop, vectors, when, where, zeros
from ....jit.foreign import word
from ....runtime.recording import empty
from ..copies import contiguous, contiguous_or_none
from ..tuning import ELEMENT_WORK, threads_for

__all__ = ["embedding_backward"]


@kernel
def _embedding_backward_kernel(
    team: Team,
    grad: Pointer,
    indices: Pointer,
    addend: Pointer | None,
    table: Pointer,
    count: Int,
    rows: Int,
    width: Int,
    padding: Int,
) -> None:
    """Adds each of the `count` rows of `grad` to the (rows, width) table, at its index.

    Each thread owns some rows of the table, and adds to them in a fixed order. The table starts as
    the addend, which may be the table itself, or else as zeros.
    """
    first, stop = team.share(rows)
    unset = where(word(addend) == word(table), first, stop) if addend else stop
    for at in vectors(first * width, unset * width, unroll=4):
        table[at] = addend[at] if addend else zeros(at.lanes)
    for position in loop(0, count):
        row = indices[position]
        with when((row >= first) & (row < stop) & (row != padding)):
            for at in vectors(0, width):
                (table + row * width)[at] += (grad + position * width)[at]


def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, addend: Tensor | None = None
) -> Tensor:
    table = empty((rows, grad.shape[-1]), grad.dtype)
    threads = threads_for((table.numel() + grad.numel()) * ELEMENT_WORK // 8)
    _embedding_backward_kernel(
        threads,
        contiguous(grad),
        contiguous(indices),
        contiguous_or_none(addend),
        table,
        indices.numel(),
        rows,
        grad.shape[-1],
        padding,
    )
    return table
