"""`mm`, `bmm` and `addmm`, and their `out=` forms, which are what Inductor's code calls."""

from functools import partial
from typing import Any

from torch import Tensor

from .. import reference, routing
from ..ops import _checks as check
from ..ops import _linear
from ._records import CPU_LEAF, Override

_AWKWARD_OUT = "out has to be resized, is strided, or shares memory with an operand"
# A shorter product that is PyTorch's goes the quickest way there, although that keeps the GIL.
_LEAST_DETOUR_WORK = 1 << 27  # multiply-adds


def _is_small(*operands: Tensor) -> bool:
    shape, right = operands[-2].shape, operands[-1]
    if len(shape) < 2 or _linear.is_small(shape[-2], right):
        return True
    is_brief = _linear.work(shape[-2], right) < _LEAST_DETOUR_WORK and not routing.watchers
    return is_brief and _linear.leave_to_torch(right) is not None


def _takes_result(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> bool:
    fits = out.shape == (*left.shape[:-1], *right.shape[-1:]) and out.dtype is left.dtype
    return fits and check.takes_raw_writes(out, left, right, bias)


def _product(
    name: str, left: Tensor, right: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Any:
    if not left.dim() == right.dim() == (3 if name == "bmm" else 2):
        return "an operand has the wrong rank"
    if reason := _linear.leave_to_torch(right):
        return routing.leave_to_torch(left, right, bias, out) or reason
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
    """The same product by `addmm_` or `baddbmm_`, which we leave alone."""
    (left, right), addend = operands[-2:], operands[0] if len(operands) == 3 else None
    # Checked beforehand, so that a mistake leaves `out` as it was.
    check.rank(rank, left=left, right=right)
    _linear.check_product(left, right, addend)
    if out is None:
        out = left.new_empty((*left.shape[:-1], right.shape[-1]))
    elif not _takes_result(out, left, right, addend):
        raise check.ArgumentError(_AWKWARD_OUT)
    if addend is not None:
        return out.copy_(addend.expand(out.shape)).addmm_(left, right, **factors)
    return (out.addmm_ if rank == 2 else out.baddbmm_)(left, right, beta=0)


PRODUCTS = [
    Override(name + form, run, _is_small, CPU_LEAF, partial(_detour, rank))
    for name, run, rank in (
        ("mm", partial(_product, "mm"), 2),
        ("bmm", partial(_product, "bmm"), 3),
        ("addmm", _addmm, 2),
    )
    for form in ("", ".out")
]
