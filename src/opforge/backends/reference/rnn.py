"""One recurrent layer. `opforge.spec.recurrent` describes the arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...spec.recurrent import Layer
from .cells import STEP, STEP_BACK
from .linear import affine
from .precision import product, rounded, widened

__all__ = ["rnn_backward", "rnn_forward"]


def _steps(sequence: Tensor, batch_sizes: Sequence[int] | None) -> Sequence[Tensor]:
    return sequence.unbind() if batch_sizes is None else sequence.split(list(batch_sizes))


def _joined(steps: Sequence[Tensor], batch_sizes: Sequence[int] | None) -> Tensor:
    return torch.stack(list(steps)) if batch_sizes is None else torch.cat(list(steps))


def _in_order(count: int, backwards: bool) -> range:
    return range(count)[:: -1 if backwards else 1]


def _updated(states: Sequence[Tensor], first_rows: Sequence[Tensor]) -> list[Tensor]:
    """Replaces the first rows of each state. Those that a packed step leaves out stay the same."""
    pairs = zip(first_rows, states, strict=True)
    return [torch.cat([new, old[new.shape[0] :]]) for new, old in pairs]


def rnn_forward(layer: Layer, dtype: torch.dtype, save: bool) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the output and the final states in `dtype` and, with `save`, the saved values."""
    sequences = []
    finals = []
    for direction, weights in enumerate(layer.weights):
        projected = _steps(
            affine(layer.x, weights.input.t(), weights.input_bias), layer.batch_sizes
        )
        hidden_weights = widened(weights.hidden)
        states = [widened(initial[direction]) for initial in layer.states]
        results: list[tuple[Tensor, ...]] = [()] * len(projected)
        for time in _in_order(len(projected), backwards=direction != layer.is_reversed):
            h, *others = (state[: projected[time].shape[0]] for state in states)
            recurrent = affine(h, hidden_weights.t(), weights.hidden_bias)
            following, saved = STEP[layer.cell](projected[time], recurrent, h, *others)
            results[time] = (following[0], *saved, h) if save else (following[0],)
            states = _updated(states, following)
        sequences.append(
            [_joined(steps, layer.batch_sizes) for steps in zip(*results, strict=True)]
        )
        finals.append(states)
    y, *saved = (torch.cat(sides, -1).contiguous() for sides in zip(*sequences, strict=True))
    stacked = map(torch.stack, zip(*finals, strict=True))
    return [rounded(result, dtype) for result in (y, *stacked)], saved


def rnn_backward(
    layer: Layer,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    needs: Sequence[bool],
    grad_memories: Tensor | None = None,
) -> list[Tensor | None]:
    """Returns the needed gradients of `layer.tensors`, from those of the output and final states.

    `grad_memories`, shaped like the output, is the gradient of the second state after each step.
    """
    hidden = layer.states[0].shape[-1]
    rows_of_x = widened(layer.x).flatten(0, -2)
    grad_y, *grad_finals = (
        torch.zeros_like(result) if grad is None else grad
        for grad, result in zip(grads, (saved[0], *layer.states), strict=True)
    )
    arriving = [grad_y] if grad_memories is None else [grad_y, grad_memories]
    grad_x = torch.zeros_like(rows_of_x)
    grad_initials = []
    grad_params = []
    for direction, weights in enumerate(layer.weights):
        columns = [
            widened(both.narrow(-1, direction * hidden, hidden)) for both in (*arriving, *saved)
        ]
        steps = list(zip(*(_steps(part, layer.batch_sizes) for part in columns), strict=True))
        hidden_weights = widened(weights.hidden)
        carries = [widened(grad[direction]) for grad in grad_finals]
        deltas: list[tuple[Tensor, ...]] = [()] * len(steps)
        for time in _in_order(len(steps), backwards=direction == layer.is_reversed):
            totals = [carry[: steps[time][0].shape[0]] for carry in carries]
            for state, grad in enumerate(steps[time][: len(arriving)]):
                totals[state] = totals[state] + grad
            da, dc, (dh, *others) = STEP_BACK[layer.cell](*totals, *steps[time][len(arriving) :])
            deltas[time] = da, dc
            carries = _updated(carries, [dh + product(dc, hidden_weights), *others])
        da, dc = (torch.cat(per_step) for per_step in zip(*deltas, strict=True))
        grad_x = grad_x + product(da, weights.input)
        grad_initials.append(carries)
        grad_params += [product(da.t(), rows_of_x), product(dc.t(), columns[-1].flatten(0, -2))]
        grad_params += [da.sum(0), dc.sum(0)] if layer.has_biases else []
    stacked = map(torch.stack, zip(*grad_initials, strict=True))
    found = grad_x.view(layer.x.shape), *stacked, *grad_params
    return [
        rounded(grad, tensor.dtype) if needed else None
        for grad, tensor, needed in zip(found, layer.tensors, needs, strict=True)
    ]
