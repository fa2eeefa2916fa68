"""The products of the catalog, on our grouped kernel.

`x` is (M, K), `weight` is (G, K, N), and the G running totals in `ends` divide the rows. What
scales or shifts the sums has one row for each group.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.reference.precision import widened
from ...dispatch.checks import has_values
from ...ops.gemm._grouped import DEEPEST_EXACT, multiply
from .codes import cast, scale_and_offset
from .declaring import require


def even_ends(x: Tensor, groups: int = 1) -> Tensor:
    """Returns the running totals that divide the rows of `x` into equal groups."""
    return torch.arange(1, groups + 1, device=x.device) * (x.shape[0] // max(groups, 1))


def for_each_row(table: Tensor, ends: Tensor, rows: int) -> Tensor:
    """Returns for each row its group's row of the table, or zeros past the last group."""
    groups = torch.searchsorted(ends, torch.arange(rows, device=ends.device), right=True)
    return F.pad(table, (0, 0, 0, 1))[groups]


def exact(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Returns the exact product of int8 operands, as int32."""
    require(x.shape[1] <= DEEPEST_EXACT, "x", "be short enough for sums in int32", x)
    if x.shape[1] % 2:  # the kernel multiplies two terms of the depth at a time
        x, weight = F.pad(x, (0, 1)), F.pad(weight, (0, 0, 0, 1))
    return multiply(x, weight, ends)


def shifted(values: Tensor, *terms: Tensor | None) -> Tensor:
    """Adds the terms that are given."""
    return sum((term for term in terms if term is not None), values)


def dequantised(
    sums: Tensor,
    scale: Tensor,
    by_token: Tensor | None,
    bias: Tensor | None,
    offset: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the values that a result of this dtype is rounded from. All tensors broadcast.

    An int32 `bias` belongs to the sums, and a float one to the result. `scale` may be packed.
    """
    factor, packed_offset = scale_and_offset(scale, dtype)
    is_integer = bias is not None and not bias.is_floating_point()
    values = (sums.long() + bias if bias is not None and is_integer else sums).float() * factor
    values = values if by_token is None else values * by_token
    return shifted(values, None if is_integer else bias, offset, packed_offset)


def unscaled(sums: Tensor, bias: Tensor | None, **unusable: Tensor | None) -> Tensor:
    """Returns an int32 result. The `unusable` arguments must be None."""
    for name, tensor in unusable.items():
        require(tensor is None, name, "be None for an int32 result", tensor)
    if bias is None:
        return sums
    require(bias.dtype is torch.int32, "bias", "be int32 for an int32 result", bias.dtype)
    return cast(sums.long() + bias, torch.int32)


def with_codes(
    x: Tensor, weight: Tensor, ends: Tensor, scale: Tensor, offset: Tensor | None, run: int
) -> Tensor:
    """Returns x @ ((weight + offset) * scale), unrounded.

    The scale and the offset are (G, P, N), for P runs of the depth.

    With one run the kernel reads the int8 weights where they lie, and the offset follows from each
    row's sum. That will not do if it overflows before it is scaled, or if it meets an infinity.
    """
    if scale.shape[1] == 1:
        sums = multiply(x, weight, ends, widens=True)
        rows = x.shape[0]
        if offset is not None:
            sums += widened(x).sum(1, keepdim=True) * for_each_row(offset[:, 0], ends, rows)
        if not has_values(x) or sums.sum().isfinite():
            return sums * for_each_row(scale[:, 0], ends, rows)
    values = weight.to((x := widened(x)).dtype)
    for at in range(scale.shape[1]):
        own = values[:, at * run : (at + 1) * run]
        own.add_(0 if offset is None else offset[:, at, None]).mul_(scale[:, at, None])
    return multiply(x, values, ends)
