"""One GRU layer: cuBLAS for all that spans the whole sequence, and a kernel for the time loop."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..recurrent import Gates, Weights
from . import devices
from .devices import dense
from .gru_kernels import gru_backward_kernel, gru_forward_kernel
from .gru_plans import run_steps
from .linear import as_rows, column_sums, matmul, wide_product


def _input_weights(weights: Sequence[Weights]) -> Tensor:
    """(directions * 3H, I), so that one product serves both directions."""
    return weights[0].input if len(weights) == 1 else torch.cat([own.input for own in weights])


def _running_state(state: Tensor) -> Tensor:
    """A float32 copy, for a kernel to update."""
    return devices.empty(state, state.shape, torch.float32).copy_(state.detach())


def gru_forward(
    x: Tensor,
    batch_sizes: Tensor | None,
    initial: Tensor,
    weights: Sequence[Weights],
    dtype: torch.dtype,
    save: bool,
) -> tuple[Tensor, Tensor, Gates | None]:
    directions, _, hidden = initial.shape
    shape = *x.shape[:-1], directions * hidden
    y, states = devices.empty(x, shape, dtype), _running_state(initial)
    gates = [devices.empty(x, shape, torch.float32) for _ in Gates._fields if save]
    if y.numel():
        projected = wide_product(as_rows(x), _input_weights(weights).t())
        _, matrices, *by_kind = zip(*weights, strict=True)
        biases = [None if each[0] is None else tuple(dense(*each)) for each in by_kind]
        tensors = projected, *biases, y, tuple(gates) or None
        steps = len(x if batch_sizes is None else batch_sizes)
        run_steps(
            gru_forward_kernel, tensors, states, matrices, batch_sizes, steps, is_backward=False
        )
    return y, states.to(dtype), Gates(*gates) if save else None


def _weight_grads(
    own: Weights, needs: Sequence[bool], x: Tensor, previous: Tensor, da: Tensor, dcn: Tensor
) -> list[Tensor | None]:
    """The tensors have a row for each token. dc is da with `dcn` in place of its last third."""
    gated = 2 * dcn.shape[1]
    grads: list[Tensor | None] = [None] * 4
    if needs[0]:
        grads[0] = wide_product(da.t(), x)
    if needs[1]:
        previous = previous.to(da.dtype)
        grads[1] = torch.cat([wide_product(each.t(), previous) for each in (da[:, :gated], dcn)])
    if needs[2] or needs[3]:
        grads[2] = sums = column_sums(da)
        grads[3] = torch.cat([sums[:gated], column_sums(dcn)])
    return [
        grad.to(weight.dtype) if needed and grad is not None and weight is not None else None
        for grad, weight, needed in zip(grads, own, needs, strict=True)
    ]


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
    (directions, _, hidden), tokens = initial.shape, x.shape[:-1].numel()
    da, dcn = (devices.empty(x, (tokens, directions, size)) for size in (3 * hidden, hidden))
    if grad_final is None:
        carries = initial.new_zeros(initial.shape, dtype=torch.float32)
    else:
        carries = _running_state(grad_final)
    if dcn.numel():
        run_steps(
            gru_backward_kernel,
            (tuple(dense(*gates, *([] if grad_y is None else [grad_y]))), da, dcn),
            carries,
            [own.hidden for own in weights],
            batch_sizes,
            len(x if batch_sizes is None else batch_sizes),
            is_backward=True,
            extra_steps=int(needs_initial),
        )
    rows, previous = as_rows(x), as_rows(gates.previous).unflatten(1, (directions, hidden))
    grad_weights = [
        _weight_grads(own, needs, rows, *(each[:, direction] for each in (previous, da, dcn)))
        for direction, (own, needs) in enumerate(zip(weights, needs_weights, strict=True))
    ]
    grad_projected = da.view(*x.shape[:-1], directions * 3 * hidden)
    return (
        matmul(grad_projected, _input_weights(weights), None) if needs_x else None,
        carries.to(initial.dtype) if needs_initial else None,
        grad_weights,
    )
