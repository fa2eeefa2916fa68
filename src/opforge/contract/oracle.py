"""The formulas, as plainly as they can be written. Run in float64; gradients come from autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor


def softmax(x: Tensor, dim: int) -> Tensor:
    return log_softmax(x, dim).exp()


def log_softmax(x: Tensor, dim: int) -> Tensor:
    return x - x.logsumexp(dim, keepdim=True)


def statistics(x: Tensor, axes: int, eps: float) -> tuple[Tensor, Tensor]:
    """The mean, and the reciprocal of the deviation."""
    trailing = tuple(range(-axes, 0))
    mean = x.mean(trailing, keepdim=True)
    return mean, ((x - mean).square().mean(trailing, keepdim=True) + eps).rsqrt()


def layer_norm(
    x: Tensor, axes: int, eps: float, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    mean, rstd = statistics(x, axes, eps)
    return (x - mean) * rstd * (1 if weight is None else weight) + (0 if bias is None else bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.T + (0 if bias is None else bias)


def gru_steps(
    x: Tensor, h: Tensor, params: Sequence[Tensor], running: Tensor, backwards: bool = False
) -> list[Tensor]:
    """Returns (y, states, update, reset, new, hidden_new). `running` is boolean (T, B, 1)."""
    w_ih, w_hh, *biases = params
    steps = {}
    for t in reversed(range(len(x))) if backwards else range(len(x)):
        ar, az, an = linear(x[t], w_ih, *biases[:1]).tensor_split(3, dim=1)
        cr, cz, cn = linear(h, w_hh, *biases[1:]).tensor_split(3, dim=1)
        r, z = (ar + cr).sigmoid(), (az + cz).sigmoid()
        n = (an + r * cn).tanh()
        h = ((1 - z) * n + z * h).where(running[t], h)
        y, *gates = (each.where(running[t], 0) for each in (h, z, r, n, cn))
        steps[t] = y, h, *gates
    return [torch.stack(each) for each in zip(*(steps[t] for t in sorted(steps)), strict=True)]


def gru(
    x: Tensor, hx: Tensor, params: Sequence[Tensor], layers: int, running: Tensor
) -> tuple[Tensor, Tensor]:
    directions, size, finals = len(hx) // layers, len(params) // len(hx), []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            place = layer * directions + direction
            own = params[place * size : (place + 1) * size]
            y, states, *_ = gru_steps(x, hx[place], own, running, backwards=direction == 1)
            outputs.append(y)
            finals.append(states[0 if direction else -1])
        x = torch.cat(outputs, dim=-1)
    return x, torch.stack(finals)
