"""Products whose rows, or whose depth, are cut into groups. The reference has the shapes."""

from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import costs, routing
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads
from ...dispatch.planning import Declined, decline_if

DEEPEST_EXACT = (1 << 17) - 2  # terms of int8 whose sum fits in int32
_INTEGERS = torch.int8, torch.int32
_STOCK_ALIGNMENT = 16  # bytes


def _grouped_size(left: Tensor, right: Tensor) -> int:
    """Returns the size of the axis that is cut into groups: the depth, or else the rows."""
    return left.shape[1] if right.dim() == 2 else left.shape[0]


def check_operands(
    left: Tensor, right: Tensor, ends: Tensor, bias: Tensor | None = None
) -> tuple[int, ...]:
    """Checks the operands, and returns the shape of the result."""
    check.integers("ends", ends, left)
    check.rank(1, ends=ends)
    check.rank(2, left=left)
    check.same_device("right", right, "left", left)
    if left.dtype is torch.int8:
        check.dtype_of("left", left, right=right)
        has_usual_depth = left.shape[1] % 2 == 0 and left.shape[1] <= DEEPEST_EXACT
        if not has_usual_depth or right.dim() != 3 or bias is not None:
            raise check.ArgumentError(
                f"int8 needs groups of rows, an even depth up to {DEEPEST_EXACT}, and no bias"
            )
    else:
        check.alike(left=left, **({} if right.dtype is torch.int8 else {"right": right}))
    rows, depth = left.shape
    groups = ends.shape[0]
    columns = right.shape[-1:]
    if right.dim() == 2 and bias is None:
        check.shape((depth, *columns), right=right)
        return groups, rows, *columns
    check.shape((groups, depth, *columns), right=right)
    if bias is not None:
        check.floats(left=left, bias=bias)
        check.shape((groups, *columns), bias=bias)
    return rows, *columns


@declare("internal::grouped_product", label="grouped_mm", cpu_only=True, integers=_INTEGERS)
def _product(
    backend: Backend,
    left: Tensor,
    right: Tensor,
    ends: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    check_operands(left, right, ends, bias)
    if left.shape[1] == 0 and bias is not None:
        raise check.ArgumentError("a bias needs a depth of 1 or more")
    return backend.grouped_product(left, right, ends, bias, dtype)


def multiply(
    left: Tensor,
    right: Tensor,
    ends: Tensor,
    bias: Tensor | None = None,
    *,
    widens: bool = False,
    name: str = "ends",
) -> Tensor:
    """Returns the grouped product, which has no derivative. Errors call `ends` by `name`.

    With `widens`, sums of 16-bit values stay in float32.
    """
    shape = check_operands(left, right, ends, bias)
    dtype = torch.promote_types(left.dtype, torch.float32) if widens else left.dtype
    dtype = torch.int32 if left.dtype is torch.int8 else dtype
    if not check.has_values(ends):
        return left.new_empty(shape, dtype=dtype)
    check.running_totals(name, ends, _grouped_size(left, right))
    return _product(left, right, ends, bias, dtype)


@declare("opforge::_grouped_product(Tensor left, Tensor right, Tensor offs) -> Tensor")
def grouped_product(left: Tensor, right: Tensor, offs: Tensor) -> Tensor:
    check.alike(left=left, right=right)
    return multiply(left, right, offs, name="offs")


@grouped_product.derivative()
def _grads(grad_output: Tensor, left: Tensor, right: Tensor, offs: Tensor, needs: Any) -> Grads:
    """Uses the other way of grouping: the two are each other's derivative, to any order."""
    grads = {}
    if "left" in needs and right.dim() == 2:
        grads["left"] = grouped_product(right, grad_output.mT, offs).T
    elif "left" in needs:
        grads["left"] = grouped_product(grad_output, right.mT, offs)
    if "right" in needs and right.dim() == 3 and right.stride(1) == 1:  # to lie as the weights do
        grads["right"] = grouped_product(grad_output.T, left, offs).mT
    elif "right" in needs:
        grads["right"] = grouped_product(left.T, grad_output, offs)
    return grads


def suits_stock(left: Tensor, right: Tensor, offs: Any, bias: Any, dtype: Any) -> bool:
    """Returns whether stock takes the call, gives a result without gaps, and groups as we do."""

    def is_aligned(matrix: Tensor) -> bool:
        rows, columns = matrix.shape[-2:]
        down, across = matrix.stride()[-2:]
        is_column_major = down == 1 and across >= max(rows, 1)
        is_row_major = across == 1 and down >= max(columns, 1)
        step = across if is_column_major else down
        return (is_column_major or is_row_major) and step * matrix.itemsize % _STOCK_ALIGNMENT == 0

    return (
        getattr(offs, "dtype", None) is torch.int32
        and bias is None
        and left.dim() == 2
        and right.dim() in (2, 3)
        and left.dtype is right.dtype is (dtype or left.dtype)
        and left.dtype in routing.KERNEL_DTYPES
        and is_aligned(left)
        and is_aligned(right)
        and right.shape[-1] * right.itemsize % _STOCK_ALIGNMENT == 0
    )


@declare("internal::stock_grouped_product", label="grouped_mm", cpu_only=True, integers=_INTEGERS)
def _stock_product(
    backend: Backend, left: Tensor, right: Tensor, offs: Any, *others: Any
) -> Tensor:
    if not suits_stock(left, right, offs, *others):
        raise Declined(routing.UNUSUAL)
    check_operands(left, right, offs)
    decline_if(costs.product_loses_to_torch, left.dtype, 1 if right.dim() == 2 else left.shape[1])
    return backend.grouped_product(left, right, offs, None, left.dtype)


@declare("aten::_grouped_mm", cpu_only=True, reads_values=True)
def _in_place_of_stock(left: Tensor, right: Tensor, offs: Any, *others: Any) -> Any:
    args = left, right, offs, *others
    if reason := _stock_product.planned.obstacle(args):
        return reason
    if offs is None or offs.dim() != 1 or left.dim() != 2:
        return routing.UNUSUAL
    if not check.are_running_totals(offs.tolist(), _grouped_size(left, right)):
        return routing.UNUSUAL
    with routing.past_take_overs():  # or the reference's products would come back here
        return _stock_product.planned.call_or_decline(args)


@declare("graph::grouped_product", label="grouped_mm")
def _in_graph(
    backend: Backend, left: Tensor, right: Tensor, ends: Tensor, failed: Tensor
) -> Tensor:
    """Sets `failed` if `ends` are not running totals, since a graph cannot check their values."""
    check_operands(left, right, ends)
    return backend.grouped_product(left, right, ends, None, left.dtype, failed)
