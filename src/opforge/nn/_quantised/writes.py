"""The writes that replace a whole quantised weight, and how a module converts one."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ...dispatch.checks import FLOATS
from ...runtime import internals
from . import refusals
from .requantising import requantised
from .tensors import FUNCTIONS, OPERATORS, Quantised, of_weight


def become(weight: Tensor, quantised: Quantised) -> None:
    """Changes the very object, so that whoever holds it, such as an optimizer, sees the change."""
    with torch.inference_mode(False):
        twin = quantised.detach()
        twin = Parameter(twin, requires_grad=False) if isinstance(weight, Parameter) else twin
    internals.swap(weight, twin)
    if twin.requires_grad and not twin.is_inference():  # an earlier graph may still lead to it
        twin.register_hook(_refuse_gradient)


def _refuse_gradient(_: Tensor) -> None:
    raise RuntimeError(refusals.NO_GRADIENT)


def _set_requires_grad(weight: Tensor, mode: bool) -> None:
    if mode:
        raise RuntimeError(refusals.NO_GRADIENT)


@internals.hidden_from_dynamo
def _set_data(weight: Tensor, values: Tensor) -> None:
    if type(weight) is not Quantised:
        raise RuntimeError(refusals.NO_WRITE.format("assigning to .data"))
    if values.dim() != weight.dim() or not values.numel() or values.dtype not in FLOATS:
        given = f"assigning data of shape {tuple(values.shape)} and {values.dtype}"
        raise RuntimeError(refusals.NO_WRITE.format(given))
    become(weight, requantised(weight, values.detach()))


@of_weight
def _copy(weight: Quantised, values: Tensor, non_blocking: bool = False) -> Any:
    if not weight.is_whole():
        return NotImplemented
    if internals.needs_grad(values):
        raise RuntimeError(refusals.NO_GRADIENT)
    if values.dtype not in FLOATS:
        values = values.to(weight.dtype)
    if values.shape != weight.shape:
        values = values.expand(weight.shape)
    packed = requantised(weight, values).packed
    if packed is not weight.packed:
        weight.packed.copy_(packed)
        # A backward pass that has saved the bytes then raises, as it would for floats.
        torch.autograd.graph.increment_version(weight.packed)
    return weight


@of_weight
@internals.hidden_from_dynamo
def _before_conversion(weight: Quantised, converted: Tensor) -> bool:
    """Prepares for `Module._apply`, which is about to put `converted` in the weight's place.

    It assigns floats to `.data`, which quantises them. It swaps a quantised tensor in, which fails
    while a graph or a view refers to the weight, so those are left with a twin of it.
    """
    if type(converted) is Quantised:
        become(weight, weight)
    elif (
        torch.__future__.get_swap_module_params_on_conversion()
        or torch.__future__.get_overwrite_module_params_on_conversion()
    ):
        raise RuntimeError(refusals.NO_WRITE.format("under torch.__future__, this conversion"))
    return True


FUNCTIONS.update(
    {
        Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
        Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
        internals.CAN_ASSIGN_DATA: _before_conversion,
    }
)
OPERATORS[torch.ops.aten.copy_.default] = _copy
