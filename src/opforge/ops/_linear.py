"""Linear layers."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import internals, routing
from . import _checks as check
from . import _native as native
from ._registry import composite, primitive
from ._router import Router

_FEWEST_MULTIPLY_ADDS = 1 << 18
_MOST_SKINNY_ROWS = 16


@cache
def _break_even(dtype: torch.dtype, is_skinny: bool) -> int:
    """The multiply-adds below which PyTorch is done first, as a launch costs us 15 us more."""
    if dtype not in routing.KERNEL_DTYPES or routing.cpu().loses_to_torch(dtype, 0):
        return 1 << 27  # never ours, and up to here too short for keeping the GIL to matter
    if dtype is not torch.float32:
        return _FEWEST_MULTIPLY_ADDS  # stock takes seven times as long as in float32
    return 1 << 21 if is_skinny or routing.cpu().mkl_holds_back() else 1 << 25


def is_small(rows: int, right: Tensor) -> bool:
    """Fetching the right operand takes as long as four rows' arithmetic on it."""
    work = (rows + 4) * right.numel()
    return work < _FEWEST_MULTIPLY_ADDS or work < _break_even(
        right.dtype, rows <= _MOST_SKINNY_ROWS
    )


def _check(**tensors: Tensor) -> None:
    check.alike(**tensors)
    for name, tensor in tensors.items():
        if name != "bias" and tensor.dim() < 2:
            raise check.ArgumentError(f"{name} must be at least two-dimensional")
    input, weight = tensors["input"], tensors["weight"]
    check.rank(2, weight=weight)
    if input.shape[-1] != weight.shape[1]:
        raise check.ArgumentError(
            f"input and weight must have the same last size, "
            f"but got shapes {tuple(input.shape)} and {tuple(weight.shape)}"
        )


def _check_forward(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, None]:
    given = check.present(bias=bias)
    _check(input=input, weight=weight, **given)
    check.shape(weight.shape[:1], **given)
    return [input, weight, bias], None


_route_forward = Router(_check_forward, lambda _, *args: routing.cpu().prepare_linear(*args))


@Router
def _route_backward(grad: Tensor, input: Tensor, weight: Tensor) -> tuple[Any, None]:
    _check(input=input, weight=weight, grad=grad)
    check.shape((*input.shape[:-1], weight.shape[0]), grad=grad)
    return [grad, input, weight], None


def is_for_torch(op: str, route: Callable[..., Any], *tensors: Any) -> bool:
    """Whether the CPU has a matrix unit that only PyTorch drives. If so, checks the call."""
    first = tensors[0]
    if (
        first is None
        or first.dtype not in check.HALVES
        or not routing.prefers_torch(first, first.shape[-1:].numel())
    ):
        return False
    with routing.reference_only(""):
        route(op, *tensors)
    if not routing.may_bypass_dispatcher(*tensors):
        return False
    routing.record(op, "torch", routing.NATIVE)
    return True


@primitive("npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (output := _route_forward.repeat("npu_linear", input, weight, bias)) is not None:
        return output
    if is_for_torch("npu_linear", _route_forward, input, weight, bias):
        return native.linear_forward(input, weight, bias)
    backend, _ = _route_forward("npu_linear", input, weight, bias)
    return backend.linear_forward(input, weight, bias)


@primitive(
    "_linear_backward(Tensor grad, Tensor input, Tensor weight, bool needs_input,"
    " bool needs_weight, bool needs_bias) -> (Tensor, Tensor, Tensor)"
)
def _backward(grad: Tensor, input: Tensor, weight: Tensor, *needs: bool) -> Sequence[Tensor | None]:
    if is_for_torch("npu_linear_backward", _route_backward, grad, input, weight):
        return native.linear_backward(grad, input, weight, needs)
    backend, _ = _route_backward("npu_linear_backward", grad, input, weight)
    return backend.linear_backward(grad, input, weight, needs)


def check_product(left: Tensor, right: Tensor, bias: Tensor | None) -> tuple[Any, None]:
    """For two matrices or two batches of them. Checks neither rank nor the bias's shape."""
    check.alike(left=left, right=right, **check.present(bias=bias))
    check.shape((*left.shape[:-2], left.shape[-1], right.shape[-1]), right=right)
    return [left, right, bias], None


route_product = Router(check_product, lambda _, *args: routing.cpu().prepare_matmul(*args))


@composite("npu_linear_backward(Tensor grad, Tensor input, Tensor weight) -> (Tensor, Tensor)")
def npu_linear_backward(grad: Tensor, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _backward(grad, input, weight, True, True, False)[:2]


def pack(weight: Tensor) -> list[Tensor]:
    """The weight as `run_packed` takes it, or nothing if PyTorch's own product is the faster."""
    if weight.dim() != 2 or not weight.numel() or routing.prefers_torch(weight, weight.shape[1]):
        return []
    return [routing.cpu().pack_linear(weight)]


def run_packed(input: Tensor, params: Sequence[Tensor], packed: Sequence[Tensor]) -> Tensor | None:
    """A frozen layer's output, or None if the call is one for PyTorch."""
    weight, bias = params[0], params[1] if len(params) > 1 else None
    if (
        not packed
        or not isinstance(input, Tensor)
        or input.is_nested
        or input.shape[-1:] != weight.shape[1:]
        or torch.is_autocast_enabled("cpu")
        or internals.needs_grad(input, *params)
        or not routing.may_bypass_dispatcher(input, *params)
        or any(each.dtype != input.dtype for each in params)
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        return None
    return routing.chosen("npu_linear").linear_packed(input, packed[0], weight.shape[0], bias)


def _kept_if(needed: bool, tensor: Tensor) -> Tensor:
    """The tensor, or a stand-in of its shape that holds no memory and minds no in-place write."""
    return tensor if needed else tensor.new_zeros(()).expand(tensor.shape)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = linear(input, weight, bias)
        needs_input, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(_kept_if(needs_weight, input), _kept_if(needs_input, weight))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _backward(grad, *ctx.saved_tensors, *ctx.needs_input_grad)


linear.with_grad = lambda input, weight, bias=None: _Linear.apply(input, weight, bias)
