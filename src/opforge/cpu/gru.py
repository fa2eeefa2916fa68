"""GRU layers on tensors: finds the plan for their layouts, allocates the results, and runs it."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import memory
from ..recurrent import Gates, Weights
from .gru_plans import (
    Layer,
    delta_stride,
    plan_deltas,
    plan_forward,
    plan_input_grad,
    plan_weight_grads,
)
from .gru_weights import readable
from .plans import addresses, dtypes_of
from .recurrence import Steps, with_adjacent_features


def _describe(
    x: Tensor, batch_sizes: Tensor | None, initial: Tensor, weights: Sequence[Weights]
) -> tuple[Layer, Tensor, Sequence[Weights]]:
    """The layer's description, and the input and the weights in layouts that kernels can read."""
    (x, strides), (_, batch, hidden) = with_adjacent_features(x), initial.shape
    weights, types = zip(*map(readable, weights), strict=True)
    steps = Steps.of(x, batch_sizes, batch)
    return Layer(steps, x.shape[-1], hidden, types, x.dtype, strides, initial.dtype), x, weights


def gru_forward(
    x: Tensor,
    batch_sizes: Tensor | None,
    initial: Tensor,
    weights: Sequence[Weights],
    dtype: torch.dtype,
    save: bool,
) -> tuple[Tensor, Tensor, Gates | None]:
    directions, _, hidden = state_shape = initial.shape
    shape = *x.shape[:-1], directions * hidden
    y, final = memory.empty(shape, dtype), memory.empty(state_shape, dtype)
    gates = Gates(*[memory.empty(shape, torch.float32) for _ in Gates._fields]) if save else None
    if 0 not in shape:
        layer, x, weights = _describe(x, batch_sizes, initial, weights)
        plan = plan_forward(layer, dtype, save, False)
        plan(x, initial.contiguous(), y, final, *itertools.chain(*weights), *(gates or ()))
    return y, final, gates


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
    grad_x = memory.empty(x.shape, x.dtype) if needs_x else None
    grad_initial = memory.empty(initial.shape, initial.dtype) if needs_initial else None
    grad_weights = [
        [
            memory.empty(weight.shape, weight.dtype) if needed and weight is not None else None
            for weight, needed in zip(own, needs, strict=True)
        ]
        for own, needs in zip(weights, needs_weights, strict=True)
    ]
    if not gates.update.numel():
        for grad in grad_x, *itertools.chain(*grad_weights):
            if grad is not None:
                grad.zero_()
        return grad_x, grad_initial, grad_weights

    layer, x, weights = _describe(x, batch_sizes, initial, weights)
    saved = [gate.contiguous() for gate in gates]
    grad_y, strides = (None, (0, 0)) if grad_y is None else with_adjacent_features(grad_y)
    grads = grad_y, None if grad_final is None else grad_final.contiguous()
    deltas = memory.empty(
        (len(weights), layer.steps.tokens, delta_stride(layer.hidden)), torch.float32
    )
    plan = plan_deltas(layer, dtypes_of((grad_initial, *grads, *saved)), strides)
    plan(*[own.hidden for own in weights], deltas, grad_initial, *grads, *saved)

    # The products do not care which step a token is from, so batches of other lengths share plans.
    by_tokens = layer._replace(steps=layer.steps._replace(batch_sizes=None))
    # A view if the tokens are evenly spaced, and else a copy, which only one gradient needs.
    rows = x.flatten(0, -2) if any(own[0] is not None for own in grad_weights) else x
    for direction, own in enumerate(grad_weights):
        needs = tuple(grad is not None for grad in own)
        if any(needs):
            plan_weight_grads(by_tokens, direction, needs, rows.stride(0), saved[-1].dtype)(
                deltas, rows, saved[-1], *own
            )
    if needs_x and layer.inputs:
        plan_input_grad(by_tokens)(deltas, *[own.input for own in weights], grad_x)
    return grad_x, grad_initial, grad_weights


class GruStack:
    """Inference through all layers, on tensors that are not empty and share one dtype.

    `form` says what comes back: (output, final states) with the output "time first" or viewed
    "batch first", or for a "cell" the new state alone.
    """

    def __init__(
        self,
        x: Tensor,
        batch_sizes: Tensor | None,
        initial: Tensor,
        layers: Sequence[Sequence[Weights]],
        packed: Sequence[Tensor],
        form: str,
    ) -> None:
        described = [_describe(x, batch_sizes, initial, weights) for weights in layers]
        given = [x, initial, *(each for weights in layers for own in weights for each in own)]
        used = [
            described[0][1],
            initial.contiguous(),
            *(each for *_, weights in described for own in weights for each in own),
        ]
        self.is_repeatable = all(a is b for a, b in zip(given, used, strict=True))  # nothing copied
        self._first = [*used[:2], *packed] if packed else used

        batch, width = initial.shape[1], len(layers[0]) * initial.shape[2]
        shape = *x.shape[:-1], width
        strides = memory.dense_strides(shape)
        first, *later = (layer for layer, *_ in described)
        later = [layer._replace(inputs=width, x_strides=(strides[0], width)) for layer in later]
        plans = [plan_forward(layer, x.dtype, False, bool(packed)) for layer in (first, *later)]
        self._layers = [plan.run for plan in plans]
        self._scratch_floats = max(plan.scratch_floats for plan in plans)
        self._state_bytes = batch * width * x.dtype.itemsize

        if form == "batch first":
            shape, strides = (batch, shape[0], width), (width, batch * width, 1)
        elif form == "cell":
            shape, strides = shape[1:], strides[1:]
        self._new_output = memory.allocator(shape, x.dtype, strides)
        self._new_final = None if form == "cell" else memory.allocator(initial.shape, x.dtype)

    def run_once(self) -> Tensor | tuple[Tensor, Tensor]:
        """Runs on the tensors that it was planned for, and lets go of them."""
        tensors, self._first = self._first, []
        return self.run(*addresses(tensors))

    def run(self, x: int, initial: int, *weights: int) -> Tensor | tuple[Tensor, Tensor]:
        """Takes the addresses of the input, the states, and the parameters or packed layers."""
        workspace, y = memory.workspace(self._scratch_floats), self._new_output()
        scratch, output = workspace.data_ptr(), y.data_ptr()
        if self._new_final is None:
            self._layers[0](scratch, x, initial, output, output, *weights)
            return y
        finals, count = self._new_final(), len(weights) // len(self._layers)
        final = finals.data_ptr()
        self._layers[0](scratch, x, initial, output, final, *weights[:count])
        for place in range(1, len(self._layers)):
            below, y, offset = y, self._new_output(), place * self._state_bytes
            own = weights[place * count : (place + 1) * count]
            self._layers[place](
                scratch, below.data_ptr(), initial + offset, y.data_ptr(), final + offset, *own
            )
        return y, finals
