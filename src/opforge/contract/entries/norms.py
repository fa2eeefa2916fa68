"""The norms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import functional, ops
from .. import oracle
from ..trials import Large, Trial
from .table import WIDTHS, Shape, entry

# (shape, normalised axes, parameters: w for a weight, b for a bias, and f for float32 ones)
_NORMS = (
    ((3, 100, 77), 1, "wb"),
    ((7, 5, 6), 2, "wbf"),
    *(((5, width), 1, "wb") for width in WIDTHS[2:]),
    *(((9, 21), 1, parameters) for parameters in ("", "w", "b")),
    ((1031, 7), 1, "wb"),
    ((3, 8300), 1, "wb"),
    ((4, 1, 8), 2, "wb"),
    ((24,), 1, "wb"),
    ((0, 5), 1, "wb"),
    ((5, 0), 1, "wb"),
)
_LONG_NORMS = (
    ((3, 1000), 1, "wb"),
    *(Large(((3, width), 1, "wb")) for width in (8192, 16384, 16392)),
    Large(((4500, 768), 1, "wbf")),  # several tiles for each program of a large GPU
)


def _norm_inputs(trial: Trial, shape: Shape, axes: int, which: str) -> dict[str, Tensor]:
    dtype = torch.promote_types(trial.dtype, torch.float32) if "f" in which else trial.dtype
    names = [name for name in ("weight", "bias") if name[0] in which]
    return {name: trial.tensor(*shape[-axes:], dtype=dtype) for name in names}


@entry(*_NORMS, triton=_LONG_NORMS)
def layer_norm(trial: Trial, shape: Shape, axes: int, which: str) -> None:
    parameters = _norm_inputs(trial, shape, axes, which)

    def given(values: tuple[Tensor, ...]) -> tuple[Tensor | None, Tensor | None]:
        named = dict(zip(parameters, values, strict=True))
        return named.get("weight"), named.get("bias")

    trial.both_ways(
        lambda x, *values: functional.layer_norm(x, shape[-axes:], *given(values), 1e-3),
        lambda x, *values: oracle.layer_norm(x, axes, 1e-3, *given(values)),
        trial.layout(trial.tensor(*shape) + 4),
        *parameters.values(),
    )


def _norm_backward(
    op: Callable[..., Any], trial: Trial, shape: Shape, axes: int, which: str
) -> None:
    x, grad = trial.tensor(*shape), trial.tensor(*shape)
    parameters = _norm_inputs(trial, shape, axes, which)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    ones = x.new_ones(shape[-axes:])
    inputs = x, ones if weight is None else weight, ones if bias is None else bias
    _, exact = trial.exact_grads(
        lambda x, *each: oracle.layer_norm(x, axes, 1e-3, *each), inputs, [grad]
    )
    wide = torch.promote_types(trial.dtype, torch.float32)
    statistics = (trial.layout(each.to(wide)) for each in oracle.statistics(x.double(), axes, 1e-3))
    grads = op(grad, x, shape[-axes:], *statistics, weight, bias)
    for name, found, expected, owner in zip(("dx", "dw", "db"), grads, exact, inputs, strict=True):
        trial.compare(name, found, expected, owner.dtype)


@entry(*_NORMS, triton=_LONG_NORMS)
def native_layer_norm_backward(trial: Trial, *case: Any) -> None:
    _norm_backward(lambda *args: ops.native_layer_norm_backward(*args, [True] * 3), trial, *case)


@entry(*_NORMS, triton=_LONG_NORMS)
def npu_layernorm_grad(trial: Trial, *case: Any) -> None:
    _norm_backward(ops.npu_layernorm_grad, trial, *case)
