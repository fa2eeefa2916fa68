"""Stock's matrix products, and their `out=` forms, which are what Inductor's code calls."""

from functools import partial
from typing import Any

from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import costs, explaining, routing
from ...dispatch.declaring import declare
from ...dispatch.planning import Declined, Unplanned, decline_if
from ...runtime import memory, recording
from ...spec.epilogues import RESIDUAL, Epilogue

_AWKWARD_OUT = "out has to be resized, is strided, or shares memory with an operand"
_SCALED = "the addend is scaled, or is neither a bias nor a matrix like the result"
# A shorter product that is PyTorch's goes the quickest way there, although that keeps the GIL.
_LEAST_FALLBACK_WORK = 1 << 27  # multiply-adds


def check_product(rank: int, left: Tensor, right: Tensor, addend: Tensor | None) -> None:
    check.alike(left=left, right=right, **check.present(bias=addend))
    check.rank(rank, left=left, right=right)
    check.shape((*left.shape[:-2], left.shape[-1], right.shape[-1]), right=right)


def _result_shape(left: Tensor, right: Tensor) -> tuple[int, ...]:
    return *left.shape[:-1], *right.shape[-1:]


def _is_small(*operands: Tensor, in_python: bool = False) -> bool:
    left, right = operands[-2:]
    if left.dim() < 2:
        return True
    # Batches of one row are attention in decoding, whose sizes change with every token.
    rows = left.shape[-2]
    return costs.is_small_product(rows, right, in_python or (rows == 1 and left.dim() == 3))


def _multiply(
    backend: Backend,
    rank: int,
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    factors: tuple[Any, Any] = (1, 1),
    out: Tensor | None = None,
) -> Tensor:
    """Returns addend + left @ right. `factors` are stock's beta and alpha, and must be 1."""
    check_product(rank, left, right, addend)
    is_bias = addend is None or addend.shape == right.shape[1:]
    # Only the CPU's product has an epilogue.
    is_residual = not is_bias and recording.is_recording()
    is_residual &= addend is not None and addend.shape == _result_shape(left, right)
    if factors != (1, 1) or not (is_bias or is_residual):
        raise Declined(_SCALED)
    try:
        decline_if(costs.stock_product_loses, left, right, addend is not None)
    except Declined as declined:
        is_large = out is None and memory.is_pooled(_result_shape(left, right), left.dtype)
        if is_large and not _is_brief(left, right):
            raise Unplanned(declined.reason) from None
        raise
    if is_residual:
        return backend.matmul(left, right, None, out, (RESIDUAL,), addend)
    return backend.matmul(left, right, addend, out)


def _is_brief(left: Tensor, right: Tensor) -> bool:
    """Returns whether the product is so short that it may as well keep the GIL."""
    return costs.product_work(left.shape[-2], right) < _LEAST_FALLBACK_WORK


def _by_torch(out: Tensor, left: Tensor, right: Tensor, addend: Any, **factors: Any) -> Tensor:
    """Multiplies into `out` by `addmm_` or `baddbmm_`, which we do not take over."""
    if addend is not None:
        return out.copy_(addend.expand(out.shape)).addmm_(left, right, **factors)
    return (out.addmm_ if left.dim() == 2 else out.baddbmm_)(left, right, beta=0)


def _takes_result(out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None) -> bool:
    """Returns whether a kernel may write the product straight into `out`."""
    fits = out.shape == _result_shape(left, right) and out.dtype is left.dtype
    return fits and out.is_cpu and check.takes_raw_writes(out, left, right, addend)


def _operands(args: Any) -> tuple[Any, Any, Any, Any]:
    """Returns (left, right, addend, factors) from the arguments of `mm`, `bmm` or `addmm`."""
    if len(args) == 2:
        return args[0], args[1], None, (1, 1)
    return args[1], args[2], args[0], args[3:]


def _fallback(rank: int, *operands: Tensor, out: Tensor | None = None, **factors: Any) -> Any:
    """Runs a long product on PyTorch without the GIL. Returns None for any other."""
    left, right, addend, _ = _operands(operands)
    if left.dim() != rank or _is_brief(left, right):
        return None
    check_product(rank, left, right, addend)  # beforehand, so that a mistake leaves `out` as it was
    if out is None:
        out = left.new_empty(_result_shape(left, right))
    elif not _takes_result(out, left, right, addend):
        return None
    return _by_torch(out, left, right, addend, **factors)


def _take_over(name: str, rank: int) -> None:
    """Declares a product of matrices that have `rank` axes, and its `out=` form."""
    shared: Any = {"keys": ("CPU",), "fallback": partial(_fallback, rank)}

    def in_the_pool(*args: Any) -> Tensor:
        """Runs PyTorch's product in our memory, as fresh pages can cost more than arithmetic."""
        left, right, addend, _ = _operands(args)
        reason = costs.stock_product_loses(left, right, addend is not None)
        with explaining.running(name, "torch", reason or ""):
            out = memory.empty(_result_shape(left, right), left.dtype)
            return _by_torch(out, left, right, addend)

    @declare(f"aten::{name}", unplanned=in_the_pool, is_small=_is_small, **shared)
    def _stock(backend: Backend, *args: Any) -> Tensor:
        return _multiply(backend, rank, *_operands(args))

    @declare(f"internal::{name}.out")
    def _stock_into(backend: Backend, *args: Any) -> tuple[()]:
        _multiply(backend, rank, *_operands(args[:-1]), out=args[-1])
        return ()

    @declare(
        f"aten::{name}.out",
        reads_values=True,
        is_small=partial(_is_small, in_python=True),
        **shared,
    )
    def into(*args: Any) -> Any:
        if reason := _stock_into.planned.obstacle(args):
            return reason
        out = args[-1]
        left, right, addend, _ = _operands(args[:-1])
        if not _takes_result(out, left, right, addend):
            return _AWKWARD_OUT
        with routing.past_take_overs():  # or the reference's product would come back here
            _stock_into.planned.call_or_decline(args)
        return out


_take_over("mm", 2)
_take_over("bmm", 3)
_take_over("addmm", 2)


@declare("aten::_addmm_activation", is_small=_is_small, cpu_only=True)
def _addmm_activation(
    backend: Backend,
    bias: Tensor,
    left: Tensor,
    right: Tensor,
    beta: Any,
    alpha: Any,
    use_gelu: bool,
) -> Tensor:
    """Runs the first half of the feed-forward block in `nn.TransformerEncoderLayer`'s fast path."""
    check_product(2, left, right, bias)
    if (beta, alpha) != (1, 1) or bias.shape != right.shape[1:]:
        raise Declined(_SCALED)
    decline_if(costs.stock_product_loses, left, right, True)
    return backend.matmul(left, right, bias, None, ("gelu" if use_gelu else "relu",))


@declare("graph::linear", label=lambda *args: "+".join(["linear", *args[-2]]))
def _in_graph(
    backend: Backend,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    epilogue: Epilogue,
    operand: Tensor | None,
) -> Tensor:
    """Returns epilogue(left @ right + bias). `operand` is the epilogue's residual or gate."""
    return backend.matmul(left, right, bias, None, epilogue, operand)
