"""One step of AdamW, in place."""

import math
from typing import Any

import torch
from torch import Tensor

from ...backends.reference.precision import widened
from ...dispatch import checks as check
from ...dispatch import routing
from ...dispatch.declaring import declare
from ...runtime import internals

_NUMBERS = "beta1_power", "beta2_power", "lr", "weight_decay", "beta1", "beta2", "epsilon"
_ARGUMENTS = (
    "".join(f"Scalar {name}, " for name in _NUMBERS)
    + "Tensor grad, Tensor? max_grad_norm, bool? amsgrad, bool? maximize"
)


def _share_memory(one: Tensor, other: Tensor) -> bool:
    """Returns whether they overlap. Of strided ones, as in torch, only a common start counts."""
    if not all(map(_has_address, (one, other))):
        return one is other
    first, second = sorted((one, other), key=Tensor.data_ptr)
    reach = first.nbytes if first.is_contiguous() else 1
    return second.data_ptr() < first.data_ptr() + reach


def _has_address(tensor: Tensor) -> bool:
    is_plain = type(tensor) in routing.PLAIN_TYPES and internals.has_storage(tensor)
    return is_plain and tensor.data_ptr() != 0


def check_state(state: dict[str, Tensor], inputs: dict[str, Tensor]) -> None:
    """Checks for all that could stop a step half way, or spoil it."""
    var = state["var"]
    tensors = state | inputs
    check.floats_in_memory(**tensors)
    check.dtype_of("var", var, or_float32=True, **tensors)
    check.shape(var.shape, **tensors)
    for name, tensor in tensors.items():
        if internals.needs_grad(tensor):
            raise check.ArgumentError(f"out= does not support autograd, but {name} requires grad")
    for name, tensor in state.items():
        check.writable(name, tensor)
        for other in tensors:
            if other != name and var.numel() and _share_memory(tensor, tensors[other]):
                raise check.ArgumentError(f"{name} must not share memory with {other}")


@declare(f"opforge::npu_apply_adam_w({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", is_composite=True)
def apply_adam_w(*_: Any) -> Any:
    raise check.ArgumentError("npu_apply_adam_w works in place, and needs out=(var, m, v)")


@declare(
    f"opforge::npu_apply_adam_w.out({_ARGUMENTS}, *, Tensor(a!) var, Tensor(b!) m, Tensor(c!) v)"
    " -> (Tensor(a!), Tensor(b!), Tensor(c!))",
    is_composite=True,
)
def apply_adam_w_out(*args: Any) -> tuple[Tensor, ...]:
    *numbers, grad, max_grad_norm, amsgrad, maximize, var, m, v = args
    beta1_power, beta2_power, lr, weight_decay, beta1, beta2, epsilon = map(
        check.real, _NUMBERS, numbers
    )
    # The powers are those of the step before.
    corrections = 1 - beta1_power * beta1, 1 - beta2_power * beta2
    for order, correction in enumerate(corrections, 1):
        if not correction > 0:
            raise check.ArgumentError(
                f"beta{order}_power * beta{order} must be below 1, but got {1 - correction}"
            )
    if amsgrad and max_grad_norm is None:
        raise check.ArgumentError("amsgrad needs max_grad_norm")
    inputs = check.present(max_grad_norm=max_grad_norm if amsgrad else None)
    check_state({"var": var, "m": m, "v": v}, {"grad": grad, **inputs})

    # These are the tensors themselves, unless they have 16 bits.
    weights, mean, square, grad = map(widened, (var, m, v, grad))
    mean.lerp_(-grad if maximize else grad, 1 - beta1)
    square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    peak = torch.maximum(square, max_grad_norm) if amsgrad else square
    scale = peak.sqrt().div_(math.sqrt(corrections[1])).add_(epsilon)
    weights.mul_(1 - lr * weight_decay).addcdiv_(mean, scale, value=-lr / corrections[0])
    for tensor, result in (var, weights), (m, mean), (v, square):
        if tensor.dtype != result.dtype:
            tensor.copy_(result)
    return var, m, v
