"""One GRU layer: cuBLAS for all that spans the whole sequence, and a kernel for the time loop.

Other cells are `cpu_only`, and never come here.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...spec.recurrent import Layer, Weights
from . import devices
from .devices import dense
from .gru_kernels import gru_backward_kernel, gru_forward_kernel
from .gru_plans import run_steps
from .linear import as_rows, column_sums, matmul, wide_product


def _input_weights(weights: Sequence[Weights]) -> Tensor:
    """Joins the input weights as (directions * 3H, I), so one product serves both directions."""
    return weights[0].input if len(weights) == 1 else torch.cat([side.input for side in weights])


def _running_state(state: Tensor) -> Tensor:
    """Returns a float32 copy of the state, for a kernel to update."""
    return devices.empty(state, state.shape, torch.float32).copy_(state.detach())


def rnn_forward(layer: Layer, dtype: torch.dtype, save: bool) -> tuple[list[Tensor], list[Tensor]]:
    x = layer.x
    batch_sizes = layer.batch_sizes
    weights = layer.weights
    shape = layer.output_shape
    y = devices.empty(x, shape, dtype)
    states = _running_state(*layer.states)
    gates = [devices.empty(x, shape, torch.float32) for _ in layer.cell.saved if save]
    if y.numel():
        projected = wide_product(as_rows(x), _input_weights(weights).t())
        _, matrices, *by_kind = zip(*weights, strict=True)
        biases = [None if kind[0] is None else tuple(dense(*kind)) for kind in by_kind]
        tensors = projected, *biases, y, tuple(gates) or None
        steps = len(x if batch_sizes is None else batch_sizes)
        run_steps(
            gru_forward_kernel, tensors, states, matrices, batch_sizes, steps, is_backward=False
        )
    return [y, states.to(dtype)], gates


def _weight_grads(
    weights: Weights, needs: Sequence[bool], x: Tensor, previous: Tensor, da: Tensor, dcn: Tensor
) -> list[Tensor | None]:
    """Returns the gradients of one direction's weights and biases.

    The tensors have a row for each token. dc is da with `dcn` in place of its last third. `needs`
    and the result leave out absent biases.
    """
    gated = 2 * dcn.shape[1]
    grads: list[Tensor | None] = [None] * 4
    if needs[0]:
        grads[0] = wide_product(da.t(), x)
    if needs[1]:
        previous = previous.to(da.dtype)
        grads[1] = torch.cat([wide_product(part.t(), previous) for part in (da[:, :gated], dcn)])
    if any(needs[2:]):
        grads[2] = sums = column_sums(da)
        grads[3] = torch.cat([sums[:gated], column_sums(dcn)])
    return [
        grad.to(weight.dtype) if needed and grad is not None and weight is not None else None
        for grad, weight, needed in zip(grads, weights, needs, strict=False)
    ]


def rnn_backward(
    layer: Layer,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    needs: Sequence[bool],
    grad_memories: Tensor | None = None,
) -> list[Tensor | None]:
    assert grad_memories is None, "a GRU has no memory"
    x = layer.x
    batch_sizes = layer.batch_sizes
    (initial,) = layer.states
    weights = layer.weights
    grad_y, grad_final = grads
    needs_x, needs_initial, *needs_params = needs
    directions, _, hidden = initial.shape
    tokens = x.shape[:-1].numel()
    da, dcn = (devices.empty(x, (tokens, directions, size)) for size in (3 * hidden, hidden))
    if grad_final is None:
        carries = initial.new_zeros(initial.shape, dtype=torch.float32)
    else:
        carries = _running_state(grad_final)
    if dcn.numel():
        run_steps(
            gru_backward_kernel,
            (tuple(dense(*saved, *([] if grad_y is None else [grad_y]))), da, dcn),
            carries,
            [side.hidden for side in weights],
            batch_sizes,
            len(x if batch_sizes is None else batch_sizes),
            is_backward=True,
            extra_steps=int(needs_initial),
        )
    rows = as_rows(x)
    previous = as_rows(saved[-1]).unflatten(1, (directions, hidden))
    grad_params = []
    size = len(needs_params) // directions
    for direction, side in enumerate(weights):
        side_needs = needs_params[direction * size : (direction + 1) * size]
        per_token = (both[:, direction] for both in (previous, da, dcn))
        grad_params += _weight_grads(side, side_needs, rows, *per_token)
    grad_projected = da.view(*x.shape[:-1], directions * 3 * hidden)
    return [
        matmul(grad_projected, _input_weights(weights), None) if needs_x else None,
        carries.to(initial.dtype) if needs_initial else None,
        *grad_params,
    ]
