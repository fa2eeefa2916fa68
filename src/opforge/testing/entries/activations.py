"""The GELUs and the gated activations."""

import math
from functools import partial

from torch import Tensor

from ... import ops
from ..trials import Trial
from .table import Shape, entry


def _gelu(x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return x * (1 + (x / math.sqrt(2)).erf()) / 2
    return x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2


def _fast_gelu(x: Tensor) -> Tensor:
    return x / (1 + (-1.702 * x).exp())


def _swiglu(x: Tensor, dim: int) -> Tensor:
    a, b = x.tensor_split(2, dim)
    return a / (1 + (-a).exp()) * b


# (shape, approximation): threads that part inside a row, tails after each kind of step, and empty.
@entry(
    *(((3, 7001), "none"), ((5, 95), "tanh"), ((2, 3, 21), "fast")),
    *(((7,), "none"), ((), "tanh"), ((0, 4), "fast")),
    triton=None,
    covers=["npu_gelu_backward", "npu_fast_gelu", "npu_fast_gelu_backward"],
)
def npu_gelu(trial: Trial, shape: Shape, approximate: str) -> None:
    run, backward, formula = ops.npu_fast_gelu, ops.npu_fast_gelu_backward, _fast_gelu
    if approximate != "fast":
        run, backward, formula = (
            partial(function, approximate=approximate)
            for function in (ops.npu_gelu, ops.npu_gelu_backward, _gelu)
        )
    x, grad = trial.tensor(*shape, scale=2), trial.tensor(*shape)
    trial.both_ways(run, formula, x)
    trial.compare("backward", backward(grad, x), trial.exact_grads(formula, [x], [grad])[1][0])


# (shape, dim)
@entry(
    *(((3, 14002), -1), ((5, 6, 19), 1), ((4, 3), 0), ((2, 3, 2), 2), ((0, 4), 1), ((3, 0), 1)),
    triton=None,
    covers=["npu_swiglu_backward"],
)
def npu_swiglu(trial: Trial, shape: Shape, dim: int) -> None:
    x = trial.tensor(*shape, scale=2)
    formula = partial(_swiglu, dim=dim)
    trial.both_ways(lambda x: ops.npu_swiglu(x, dim), formula, x)
    grad = trial.tensor(*formula(x.double()).shape)
    _, (exact,) = trial.exact_grads(formula, [x], [grad])
    trial.compare("backward", ops.npu_swiglu_backward(grad, x, dim), exact)


# (shape, dim, approximate, activate_left)
@entry(((5, 190), -1, 0, False), ((3, 4, 21), -2, 1, True), ((6,), 0, 1, False), triton=None)
def npu_geglu(trial: Trial, shape: Shape, dim: int, approximate: int, left: bool) -> None:
    def formula(x: Tensor) -> tuple[Tensor, Tensor]:
        a, b = x.tensor_split(2, dim)
        gelu = _gelu(a if left else b, "tanh" if approximate else "none")
        return gelu * (b if left else a), gelu

    x = trial.tensor(*shape, scale=2)
    trial.both_ways(lambda x: ops.npu_geglu(x, dim, approximate, left), formula, x)
