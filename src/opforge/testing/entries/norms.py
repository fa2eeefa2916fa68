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


def _wide(trial: Trial) -> torch.dtype:
    return torch.promote_types(trial.dtype, torch.float32)


def _norm_inputs(trial: Trial, shape: Shape, axes: int, which: str) -> dict[str, Tensor]:
    dtype = _wide(trial) if "f" in which else trial.dtype
    names = [name for name in ("weight", "bias") if name[0] in which]
    return {name: trial.tensor(*shape[-axes:], dtype=dtype) for name in names}


@entry(*_NORMS, triton=_LONG_NORMS, covers=["npu_layer_norm_eval"])
def layer_norm(trial: Trial, shape: Shape, axes: int, which: str) -> None:
    parameters = _norm_inputs(trial, shape, axes, which)

    def given(values: tuple[Tensor, ...]) -> tuple[Tensor | None, Tensor | None]:
        named = dict(zip(parameters, values, strict=True))
        return named.get("weight"), named.get("bias")

    x = trial.layout(trial.tensor(*shape) + 4)
    trial.both_ways(
        lambda x, *values: functional.layer_norm(x, shape[-axes:], *given(values), 1e-3),
        lambda x, *values: oracle.layer_norm(x, axes, 1e-3, *given(values)),
        x,
        *parameters.values(),
    )
    affine = given(tuple(parameters.values()))
    output = ops.npu_layer_norm_eval(x, shape[-axes:], *affine, 1e-3)
    trial.compare("eval", output, oracle.layer_norm(x.double(), axes, 1e-3, *affine))


def _norm_backward(
    op: Callable[..., Any], trial: Trial, shape: Shape, axes: int, which: str
) -> None:
    x, grad = trial.tensor(*shape), trial.tensor(*shape)
    parameters = _norm_inputs(trial, shape, axes, which)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    ones = x.new_ones(shape[-axes:])
    inputs = x, ones if weight is None else weight, ones if bias is None else bias
    _, exact = trial.exact_grads(
        lambda x, *affine: oracle.layer_norm(x, axes, 1e-3, *affine), inputs, [grad]
    )
    wide = _wide(trial)
    statistics = (trial.layout(stat.to(wide)) for stat in oracle.statistics(x.double(), axes, 1e-3))
    grads = op(grad, x, shape[-axes:], *statistics, weight, bias)
    for name, found, expected, owner in zip(("dx", "dw", "db"), grads, exact, inputs, strict=True):
        trial.compare(name, found, expected, owner.dtype)


@entry(*_NORMS, triton=_LONG_NORMS)
def native_layer_norm_backward(trial: Trial, *case: Any) -> None:
    _norm_backward(lambda *args: ops.native_layer_norm_backward(*args, [True] * 3), trial, *case)


@entry(*_NORMS, triton=_LONG_NORMS)
def npu_layernorm_grad(trial: Trial, *case: Any) -> None:
    _norm_backward(ops.npu_layernorm_grad, trial, *case)


# (shape, normalised axes). Few, since the walk over the rows is layer norm's own.
_FUSED_NORMS = Large(((3, 100, 77), 1)), ((7, 5, 6), 2), ((0, 5), 1), ((3, 531), 1), ((5, 0), 1)


def _rms_norm(x: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    rstd = (x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + 1e-3).rsqrt()
    return x * rstd * gamma, rstd


@entry(*_FUSED_NORMS, covers=["npu_rms_norm_backward", "npu_gemma_rms_norm"])
def npu_rms_norm(trial: Trial, shape: Shape, axes: int) -> None:
    x = trial.tensor(*shape)
    gamma = trial.tensor(*shape[-axes:])
    grad = trial.tensor(*shape)
    trial.both_ways(
        lambda *args: ops.npu_rms_norm(*args, 1e-3)[0], lambda *args: _rms_norm(*args)[0], x, gamma
    )
    (_, exact_rstd), exact = trial.exact_grads(_rms_norm, (x, gamma), [grad])
    rstd = ops.npu_rms_norm(x, gamma, 1e-3)[1]
    trial.compare("rstd", rstd, exact_rstd, _wide(trial))
    dx, dgamma = ops.npu_rms_norm_backward(grad, x, gamma, trial.layout(rstd))
    trial.compare("dx", dx, exact[0])
    trial.compare("dgamma", dgamma, exact[1], _wide(trial))
    gemma = ops.npu_gemma_rms_norm(x, gamma, 1e-3)[0]
    trial.compare("gemma", gemma, _rms_norm(x.double(), 1 + gamma.double())[0])


@entry(*_FUSED_NORMS, covers=["npu_add_rms_norm"])
def npu_add_layer_norm(trial: Trial, shape: Shape, axes: int) -> None:
    """Tests gradients that arrive through the sum as well as through its norm."""

    def run(x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
        y, _, _, x = ops.npu_add_layer_norm(x1, x2, gamma, beta, 1e-3, True)
        return y, x, *ops.npu_add_rms_norm(x1, x2, gamma, 1e-3)[::2]

    def formula(x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
        x = x1 + x2
        return oracle.layer_norm(x, axes, 1e-3, gamma, beta), x, _rms_norm(x, gamma)[0], x

    inputs = (trial.tensor(*sizes) for sizes in (shape, shape, shape[-axes:], shape[-axes:]))
    trial.both_ways(run, formula, *inputs, differentiable=4)
