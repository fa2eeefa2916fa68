"""One GRU layer. `opforge.recurrent` describes the arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..recurrent import Gates, Weights
from .linear import affine
from .precision import product, rounded, widened


def _steps(sequence: Tensor, batch_sizes: Tensor | None) -> Sequence[Tensor]:
    return sequence.unbind() if batch_sizes is None else sequence.split(batch_sizes.tolist())


def _joined(steps: Sequence[Tensor], batch_sizes: Tensor | None) -> Tensor:
    return torch.stack(list(steps)) if batch_sizes is None else torch.cat(list(steps))


def _in_order(count: int, backwards: bool) -> range:
    return range(count)[:: -1 if backwards else 1]


def gru_forward(
    x: Tensor,
    batch_sizes: Tensor | None,
    initial: Tensor,
    weights: Sequence[Weights],
    dtype: torch.dtype,
    save: bool,
) -> tuple[Tensor, Tensor, Gates | None]:
    """Returns the output and the final state in `dtype` and, with `save`, the gates."""
    sequences, finals = [], []
    for direction, own in enumerate(weights):
        projected = _steps(affine(x, own.input.t(), own.input_bias), batch_sizes)
        hidden_weights, state = widened(own.hidden), widened(initial[direction])
        results: list[tuple[Tensor, ...]] = [()] * len(projected)
        for time in _in_order(len(projected), backwards=direction == 1):
            rows = projected[time].shape[0]
            h = state[:rows]
            ar, az, an = projected[time].tensor_split(3, dim=1)
            cr, cz, cn = affine(h, hidden_weights.t(), own.hidden_bias).tensor_split(3, dim=1)
            r, z = torch.sigmoid(ar + cr), torch.sigmoid(az + cz)
            n = torch.tanh(an + r * cn)
            following = n + z * (h - n)
            results[time] = (following, z, r, n, cn, h) if save else (following,)
            state = torch.cat([following, state[rows:]])
        sequences.append([_joined(steps, batch_sizes) for steps in zip(*results, strict=True)])
        finals.append(state)
    y, *gates = (torch.cat(each, -1).contiguous() for each in zip(*sequences, strict=True))
    return rounded(y, dtype), rounded(torch.stack(finals), dtype), Gates(*gates) if save else None


def gru_backward(
    grad_y: Tensor | None,
    grad_final: Tensor | None,
    x: Tensor,
    batch_sizes: Tensor | None,
    initial: Tensor,
    weights: Sequence[Weights],
    gates: Gates,
    needs_x: bool,
    needs_initial: bool,
    needs_weights: Sequence[Sequence[bool]],
) -> tuple[Tensor | None, Tensor | None, list[list[Tensor | None]]]:
    """Returns the gradients of x, the initial state and each direction's weights, as needed."""
    hidden, rows_of_x = initial.shape[-1], widened(x).flatten(0, -2)
    grad_y = torch.zeros_like(gates.update) if grad_y is None else grad_y
    grad_final = torch.zeros_like(initial) if grad_final is None else grad_final
    grad_x, grad_initial, grad_weights = torch.zeros_like(rows_of_x), [], []
    for direction, (own, needs) in enumerate(zip(weights, needs_weights, strict=True)):
        columns = [
            widened(each.narrow(-1, direction * hidden, hidden)) for each in (grad_y, *gates)
        ]
        steps = list(zip(*(_steps(each, batch_sizes) for each in columns), strict=True))
        hidden_weights, carry = widened(own.hidden), widened(grad_final[direction])
        deltas: list[tuple[Tensor, ...]] = [()] * len(steps)
        for time in _in_order(len(steps), backwards=direction == 0):
            dy, z, r, n, cn, h = steps[time]
            d = carry[: dy.shape[0]] + dy
            dn = d * (1 - z) * (1 - n * n)
            dz, dr = d * (h - n) * z * (1 - z), dn * cn * r * (1 - r)
            deltas[time] = torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1)
            carry = torch.cat(
                [d * z + product(deltas[time][1], hidden_weights), carry[dy.shape[0] :]]
            )
        da, dc = (torch.cat(each) for each in zip(*deltas, strict=True))
        states = columns[-1].flatten(0, -2)
        grads = product(da.t(), rows_of_x), product(dc.t(), states), da.sum(0), dc.sum(0)
        grad_x = grad_x + product(da, own.input)
        grad_initial.append(carry)
        grad_weights.append(
            [
                rounded(grad, weight.dtype) if needed and weight is not None else None
                for grad, weight, needed in zip(grads, own, needs, strict=True)
            ]
        )
    return (
        rounded(grad_x.view(x.shape), x.dtype) if needs_x else None,
        rounded(torch.stack(grad_initial), initial.dtype) if needs_initial else None,
        grad_weights,
    )
