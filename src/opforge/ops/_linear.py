"""Linear layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import checks as check
from ..dispatch import routing
from ..dispatch.operators import composite, primitive
from ..dispatch.router import Router
from . import _native as native

# Below these many multiply-adds PyTorch is done first, as a launch costs us 15 us more (Zen 3).
_LEAST_HALF_WORK = 1 << 18  # stock takes seven times as long as in float32
_LEAST_SKINNY_WORK, _LEAST_WORK = 1 << 21, 1 << 25
_MOST_SKINNY_ROWS = 8
# Our own operators take longer to reach PyTorch's product than to multiply fewer elements.
_FEWEST_HANDED_OVER = 1 << 14


def work(rows: int, right: Tensor) -> int:
    """In multiply-adds. Fetching the right operand takes as long as four rows' arithmetic on it."""
    return (rows + 4) * right.numel()


def is_small(rows: int, right: Tensor) -> bool:
    if (size := (rows + 4) * right.numel()) < _LEAST_HALF_WORK:
        return True
    least = _LEAST_SKINNY_WORK if rows <= _MOST_SKINNY_ROWS else _LEAST_WORK
    return size < least and right.dtype is torch.float32


def leave_to_torch(operand: Tensor) -> str | None:
    """Why PyTorch's product of tensors like this one is the faster on this machine, if it is."""
    if operand.is_cpu and operand.dtype in routing.KERNEL_DTYPES and routing.is_automatic():
        return routing.cpu().product_loses_to_torch(operand.dtype)
    return None


def leave_stock_to_torch(
    operand: Tensor, batches: int, rows: int, columns: int, depth: int, is_turned: bool
) -> str | None:
    """`leave_to_torch` for a call that was made to PyTorch, where its shape counts too."""
    if reason := leave_to_torch(operand):
        return reason
    if operand.dtype is torch.float32 and routing.is_automatic():
        return routing.cpu().shape_loses_to_torch(batches, rows, columns, depth, is_turned)
    return None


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
    """Whether PyTorch should multiply these tensors. If so, checks the call."""
    if not routing.is_automatic():  # as when sizes are symbolic, and comparing would leave a guard
        return False
    elements = 0
    for tensor in tensors:
        elements += 0 if tensor is None else tensor.numel()
    if elements < _FEWEST_HANDED_OVER or tensors[0] is None:
        return False
    if not (reason := leave_to_torch(tensors[0])):
        return False
    with routing.reference_only(""):
        route(op, *tensors)
    if not routing.may_bypass_dispatcher(*tensors):
        return False
    routing.record(op, "torch", reason)
    return True


@primitive("npu_linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_for_torch("npu_linear", _route_forward, input, weight, bias):
        return native.linear_forward(input, weight, bias)
    if (output := _route_forward.repeat("npu_linear", input, weight, bias)) is not None:
        return output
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
