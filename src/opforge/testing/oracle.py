"""The formulas, as plainly as they can be written. They run in float64, under autograd."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def softmax(x: Tensor, dim: int) -> Tensor:
    return log_softmax(x, dim).exp()


def log_softmax(x: Tensor, dim: int) -> Tensor:
    return x - x.logsumexp(dim, keepdim=True)


def statistics(x: Tensor, axes: int, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the mean, and the reciprocal of the standard deviation."""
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


def _gru_step(a: Tensor, c: Tensor, h: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Returns ([h], [update, reset, new, hidden_new])."""
    ar, az, an = a.tensor_split(3, dim=1)
    cr, cz, cn = c.tensor_split(3, dim=1)
    r, z = (ar + cr).sigmoid(), (az + cz).sigmoid()
    n = (an + r * cn).tanh()
    return [(1 - z) * n + z * h], [z, r, n, cn]


def _lstm_step(
    from_x: Tensor, from_h: Tensor, _: Tensor, c: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns ([h, c], [i, j, f, o, tanh(c)])."""
    i, f, j, o = (from_x + from_h).tensor_split(4, dim=1)
    c = f.sigmoid() * c + i.sigmoid() * j.tanh()
    return [o.sigmoid() * c.tanh(), c], [i.sigmoid(), j.tanh(), f.sigmoid(), o.sigmoid(), c.tanh()]


_STEPS: dict[str, Callable[..., tuple[list[Tensor], list[Tensor]]]] = {
    "gru": _gru_step,
    "lstm": _lstm_step,
}


def rnn_steps(
    cell: str,
    x: Tensor,
    states: Sequence[Tensor],
    params: Sequence[Tensor],
    running: Tensor,
    backwards: bool = False,
) -> list[Tensor]:
    """Returns y, the states and the gates, at every step. `running` is boolean (T, B, 1)."""
    w_ih, w_hh, *biases = params
    steps = {}
    for t in reversed(range(len(x))) if backwards else range(len(x)):
        products = linear(x[t], w_ih, *biases[:1]), linear(states[0], w_hh, *biases[1:])
        following, gates = _STEPS[cell](*products, *states)
        states = [new.where(running[t], old) for new, old in zip(following, states, strict=True)]
        y, *gates = (value.where(running[t], 0) for value in (states[0], *gates))
        steps[t] = y, *states, *gates
    return [torch.stack(series) for series in zip(*(steps[t] for t in sorted(steps)), strict=True)]


def rnn(
    cell: str,
    x: Tensor,
    states: Sequence[Tensor],
    params: Sequence[Tensor],
    layers: int,
    running: Tensor,
) -> list[Tensor]:
    """Returns the output and the final states."""
    directions = len(states[0]) // layers
    size = len(params) // len(states[0])
    finals = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            weights = params[index * size : (index + 1) * size]
            initial = [state[index] for state in states]
            y, *steps = rnn_steps(cell, x, initial, weights, running, backwards=direction == 1)
            outputs.append(y)
            finals.append([series[0 if direction else -1] for series in steps[: len(states)]])
        x = torch.cat(outputs, dim=-1)
    return [x, *map(torch.stack, zip(*finals, strict=True))]
