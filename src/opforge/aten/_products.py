"""`mm`, `bmm` and `addmm`, and their `out=` forms, which are what Inductor's code calls."""

from functools import partial
from typing import Any

from torch import Tensor

from ..backends import reference
from ..dispatch import checks as check
from ..dispatch import routing
from ..ops import _linear
from ..runtime import memory
from ._records import CPU_LEAF, Override

_AWKWARD_OUT = "out has to be resized, is strided, or shares memory with an operand"
# A shorter product that is PyTorch's goes the quickest way there, although that keeps the GIL.
_LEAST_DETOUR_WORK = 1 << 27  # multiply-adds


def _verdict(left: Tensor, right: Tensor) -> str | None:
    *batch, depth, columns = right.shape
    batches, is_turned = batch[0] if batch else 1, left.stride(-1) != 1
    return _linear.leave_stock_to_torch(right, batches, left.shape[-2], columns, depth, is_turned)


def _is_brief(left: Tensor, right: Tensor) -> bool:
    """Whether `_is_small` gives the verdict too, which it cannot explain."""
    return _linear.work(left.shape[-2], right) < _LEAST_DETOUR_WORK and not routing.watchers


def _is_small(*operands: Tensor) -> bool:
    left, right = operands[-2], operands[-1]
    if len(shape := left.shape) < 2 or _linear.is_small(shape[-2], right):
        return True
    return right.dim() > 1 and _is_brief(left, right) and _verdict(left, right) is not None


def _takes_result(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> bool:
    fits = out.shape == (*left.shape[:-1], *right.shape[-1:]) and out.dtype is left.dtype
    return fits and check.takes_raw_writes(out, left, right, bias)


def _into(
    out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None, **factors: Any
) -> Tensor:
    """PyTorch's product by `addmm_` or `baddbmm_`, which we leave alone."""
    if addend is not None:
        return out.copy_(addend.expand(out.shape)).addmm_(left, right, **factors)
    return (out.addmm_ if left.dim() == 2 else out.baddbmm_)(left, right, beta=0)


def _in_the_pool(
    name: str, reason: str, left: Tensor, right: Tensor, bias: Tensor | None
) -> Tensor:
    """PyTorch's product, in memory of ours: fresh pages can cost more than the arithmetic."""
    _linear.check_product(left, right, bias)
    routing.record(name, "torch", reason)
    return _into(memory.empty((*left.shape[:-1], right.shape[-1]), left.dtype), left, right, bias)


def _product(
    name: str, left: Tensor, right: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Any:
    if not left.dim() == right.dim() == (3 if name == "bmm" else 2):
        return "an operand has the wrong rank"
    if not _is_brief(left, right) and (reason := _verdict(left, right)):
        if obstacle := routing.leave_to_torch(left, right, bias, out):
            return obstacle
        return reason if out is not None else _in_the_pool(name, reason, left, right, bias)
    if (
        out is None
        and (result := _linear.route_product.repeat(name, left, right, bias)) is not None
    ):
        return result
    if reason := routing.leave_to_torch(left, right, bias, out):
        return reason
    if out is not None and not _takes_result(out, left, right, bias):
        return _AWKWARD_OUT
    backend, _ = _linear.route_product(name, left, right, bias)
    if backend is not reference:
        return backend.matmul(left, right, bias, out)
    with routing.reference_only(""):  # or its own product would come back here
        return backend.matmul(left, right, bias, out)


def _addmm(
    bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1, **out: Tensor
) -> Any:
    if beta != 1 or alpha != 1 or bias.shape != right.shape[1:]:
        return "the addend is scaled, or is not a bias"
    return _product("addmm", left, right, bias, **out)


def _detour(rank: int, *operands: Tensor, out: Tensor | None = None, **factors: Any) -> Tensor:
    (left, right), addend = operands[-2:], operands[0] if len(operands) == 3 else None
    # Checked beforehand, so that a mistake leaves `out` as it was.
    check.rank(rank, left=left, right=right)
    _linear.check_product(left, right, addend)
    if out is None:
        out = left.new_empty((*left.shape[:-1], right.shape[-1]))
    elif not _takes_result(out, left, right, addend):
        raise check.ArgumentError(_AWKWARD_OUT)
    return _into(out, left, right, addend, **factors)


PRODUCTS = [
    Override(name + form, run, _is_small, CPU_LEAF, partial(_detour, rank))
    for name, run, rank in (
        ("mm", partial(_product, "mm"), 2),
        ("bmm", partial(_product, "bmm"), 3),
        ("addmm", _addmm, 2),
    )
    for form in ("", ".out")
]
