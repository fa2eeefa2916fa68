"""`index_put_` and `index_copy_` in a compiled program, which keeps the old values to undo them."""

from collections.abc import Sequence

from torch import Tensor

from ...backends import CpuBackend
from ...dispatch.declaring import declare


@declare("graph::exchange", label="index_put_")
def _exchange(
    backend: CpuBackend,
    target: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    wraps: bool,
    failed: Tensor,
) -> Tensor:
    """Does `target[indices] = values` in place, and returns what was there."""
    return backend.exchange(target, indices, values, wraps, failed)
