"""Softmax, log-softmax, and add + softmax + dropout."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ... import functional, ops
from .. import oracle
from ..trials import Large, Trial
from .table import WIDTHS, Shape, entry

# (shape, dim): rows and strips, threaded and not, past a block of sums, and empty.
_LINES = (
    Large(((6, 50, 77), -1)),
    ((5, 19, 237), 1),
    *(((5, width), 1) for width in WIDTHS),
    *(((2, 9, inner), -2) for inner in (2, 7, 31, 32, 33, 64)),
    ((3, 8300), -1),
    ((300, 3), 0),
    ((4, 1), 1),
    ((), 0),
    ((0, 5), 1),
    ((5, 0), 1),
    ((2, 3, 0), 1),
)
# The longest rows that are held in registers and the shortest that are not, then long strips.
_LONG_LINES = (
    *(((2, width), 1) for width in (1000, 16384, 16392, 32768, 32776)),
    ((2, 300, 40), 1),
    ((2, 5000, 3), 1),
)


@entry(*_LINES, triton=_LONG_LINES)
def softmax(trial: Trial, shape: Shape, dim: int) -> None:
    x = trial.tensor(*shape)
    trial.both_ways(lambda x: functional.softmax(x, dim), lambda x: oracle.softmax(x, dim), x)


@entry(*_LINES, triton=_LONG_LINES)
def log_softmax(trial: Trial, shape: Shape, dim: int) -> None:
    x = trial.tensor(*shape)
    trial.both_ways(
        lambda x: functional.log_softmax(x, dim), lambda x: oracle.log_softmax(x, dim), x
    )


@entry(*_LINES, triton=_LONG_LINES)
def _log_softmax_backward_data(trial: Trial, shape: Shape, dim: int) -> None:
    grad, output = trial.tensor(*shape), trial.tensor(*shape)  # positive outputs too
    exact = grad.double() - output.double().exp() * grad.double().sum(dim, keepdim=True)
    arguments = grad, output, dim, trial.dtype
    trial.compare("result", ops._log_softmax_backward_data(*arguments), exact)
    out = trial.layout(torch.full(shape, math.nan, dtype=trial.dtype, device=trial.device))
    out = out.clone() if 0 in out.stride() else out
    ops._log_softmax_backward_data(*arguments, out=out)
    trial.compare("out", out, exact)


# (scores, bias, dim, p)
_FUSED = (
    Large(((2, 3, 50, 77), (2, 1, 1, 77), -1, 0.25)),
    ((5, 19, 237), (19, 1), 1, 0.25),
    *((shape, shape, dim, 0.25) for shape, dim in _LINES),
    ((3, 4, 20), (3, 4, 20), 2, 0.0),
    ((4, 1, 9), (5, 9), -1, 0.5),
    ((9,), (3, 9), 1, 0.5),
)
_LONG_FUSED = (
    *((shape, shape[1:], dim, 0.25) for shape, dim in _LONG_LINES),
    ((2, 3, 2, 5, 24), (3, 1, 5, 24), -1, 0.25),
)


def _fused_formula(kept: Tensor, dim: int, p: float) -> Callable[..., tuple[Tensor, Tensor]]:
    def formula(scores: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = oracle.softmax(0.5 * scores + bias, dim)
        return probabilities * kept / (1 - p), probabilities

    return formula


@entry(*_FUSED, triton=_LONG_FUSED)
def npu_dropout_with_add_softmax(
    trial: Trial, scores: Shape, bias: Shape, dim: int, p: float
) -> None:
    kept = torch.empty(torch.broadcast_shapes(scores, bias), device=trial.device)

    def run(scores: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        mask, probabilities, out = ops.npu_dropout_with_add_softmax(scores, bias, 0.5, p, dim)
        kept.copy_(mask[: kept.numel()].view(kept.shape))
        return out, probabilities

    trial.both_ways(run, _fused_formula(kept, dim, p), trial.tensor(*scores), trial.tensor(*bias))


@entry(*_FUSED, triton=_LONG_FUSED)
def add_softmax_dropout(trial: Trial, scores: Shape, bias: Shape, dim: int, p: float) -> None:
    kept = torch.empty(torch.broadcast_shapes(scores, bias), device=trial.device)
    formula = _fused_formula(kept, dim, p)

    def run(scores: Tensor, bias: Tensor) -> Tensor:
        out = functional.add_softmax_dropout(scores, bias, scale=0.5, p=p, dim=dim)
        kept.copy_(out.detach() != 0)
        return out

    trial.both_ways(
        run, lambda *inputs: formula(*inputs)[0], trial.tensor(*scores), trial.tensor(*bias)
    )


@entry(*_LINES, triton=_LONG_LINES)
def npu_dropout_with_add_softmax_backward(trial: Trial, shape: Shape, dim: int) -> None:
    scores, grad = trial.tensor(*shape), trial.tensor(*shape)
    kept = trial.tensor(*shape) > -0.7
    inputs = scores, scores.new_zeros(shape)
    (_, probabilities), exact = trial.exact_grads(_fused_formula(kept, dim, 0.25), inputs, [grad])
    mask = torch.cat([kept.flatten().to(torch.uint8), kept.new_ones(3, dtype=torch.uint8)])
    saved = trial.layout(probabilities.detach().to(trial.dtype))
    grads = ops.npu_dropout_with_add_softmax_backward(grad, mask, saved, 0.5, 0.25, dim)
    for name, found, expected in zip(("self", "x1"), grads, exact, strict=True):
        trial.compare(name, found, expected)


# (scores, mask or None for the fixed one)
_MASKED = (
    Large(((2, 3, 50, 77), (2, 1, 50, 77))),
    ((2, 2, 5, 19), None),
    ((0, 5), (5,)),
    ((2, 3, 291), (2, 1, 291)),
    ((40, 3), (40, 3)),  # some rows are wholly masked
    ((5, 0), (5, 0)),
)


@entry(*_MASKED)
def npu_scaled_masked_softmax(trial: Trial, shape: Shape, mask_shape: Shape | None) -> None:
    mask = hidden = trial.tensor(*mask_shape or shape) > 0
    if mask_shape is None:
        hidden = mask.new_ones(shape[-2:]).triu(1)
    trial.both_ways(
        lambda x: ops.npu_scaled_masked_softmax(x, mask, 0.5, mask_shape is None),
        lambda x: (0.5 * x).masked_fill(hidden, -10000).softmax(-1),
        trial.tensor(*shape),
    )
