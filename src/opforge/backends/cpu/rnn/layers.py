"""Recurrent layers on tensors: finds the plan for their layouts, allocates results, and runs it."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....runtime import memory
from ....spec.recurrent import Layer, Weights
from ..plans import addresses, contiguous, dtypes_of
from .plans import LayerTypes, plan_deltas, plan_forward, plan_input_grad, plan_weight_grads
from .recurrence import Steps, with_adjacent_features
from .weights import readable


def _describe(layer: Layer) -> tuple[LayerTypes, Tensor, Sequence[Weights]]:
    """The layer's description, and the input and the weights in layouts that kernels can read."""
    (x, strides), (_, batch, hidden) = with_adjacent_features(layer.x), layer.states[0].shape
    weights, types = zip(*map(readable, layer.weights), strict=True)
    steps = Steps.of(x, layer.batch_sizes, batch, layer.is_reversed)
    others = x.shape[-1], hidden, types, x.dtype, strides, dtypes_of(layer.states)
    return LayerTypes(layer.cell, steps, *others), x, weights


def rnn_forward(layer: Layer, dtype: torch.dtype, save: bool) -> tuple[list[Tensor], list[Tensor]]:
    shape = layer.output_shape
    finals = [memory.empty(state.shape, dtype) for state in layer.states]
    results = [memory.empty(shape, dtype), *finals]
    saved = [memory.empty(shape, torch.float32) for _ in layer.cell.saved] if save else []
    if 0 not in shape:
        types, x, weights = _describe(layer)
        plan = plan_forward(types, dtype, save)
        plan(*results, x, *contiguous(layer.states), *itertools.chain(*weights), *saved)
    return results, saved


def rnn_backward(
    layer: Layer,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    needs: Sequence[bool],
    grad_memories: Tensor | None = None,
) -> list[Tensor | None]:
    found = [
        memory.empty(tensor.shape, tensor.dtype) if needed else None
        for tensor, needed in zip(layer.tensors, needs, strict=True)
    ]
    if not saved[0].numel():
        return [None if grad is None else grad.zero_() for grad in found]
    end = 1 + len(layer.states)
    grad_x, grad_initials, grad_params = found[0], found[1:end], found[end:]

    types, x, weights = _describe(layer)
    saved = [each.contiguous() for each in saved]
    grad_y, strides = (None, (0, 0)) if grads[0] is None else with_adjacent_features(grads[0])
    *grads, grad_memories = grad_y, *contiguous((*grads[1:], grad_memories))
    deltas = memory.empty((len(weights), types.steps.tokens, types.delta_stride), torch.float32)
    groups = grad_initials, (*grads, grad_memories), saved
    plan = plan_deltas(types, strides, *map(dtypes_of, groups))
    plan(*[own.hidden for own in weights], deltas, *itertools.chain(*groups))

    # The products do not care which step a token is from, so batches of other lengths share plans.
    by_tokens = types._replace(steps=types.steps._replace(batch_sizes=None))
    size = len(grad_params) // len(weights)
    # A view if the tokens are evenly spaced, and else a copy, which only one gradient needs.
    rows = x.flatten(0, -2) if any(needs[end::size]) else x
    for direction in range(len(weights)):
        own = grad_params[direction * size : (direction + 1) * size]
        if any(dtypes := dtypes_of(own)):
            plan = plan_weight_grads(by_tokens, direction, dtypes, rows.stride(0), saved[-1].dtype)
            plan(deltas, rows, saved[-1], *own)
    if grad_x is not None and types.inputs:
        plan_input_grad(by_tokens)(deltas, *[own.input for own in weights], grad_x)
    return found


class _Stack:
    """The launches of all layers, given each one's description as if it were the first."""

    def __init__(self, layers: Sequence[LayerTypes], shape: tuple[int, ...], form: str) -> None:
        first, strides = layers[0], memory.dense_strides(shape)
        batch, width, dtype = first.steps.batch, shape[-1], first.x_dtype
        later = [each._replace(inputs=width, x_strides=(strides[0], width)) for each in layers[1:]]
        plans = [plan_forward(layer, dtype, False) for layer in (first, *later)]
        self._scratch_floats = max(plan.scratch_floats for plan in plans)
        self._first, self._states = plans[0].run, len(first.cell.states)
        count = sum(bool(each) for own in first.weights for each in own.dtypes)
        ends = [1 + self._states + count * (place + 1) for place in range(len(layers))]
        self._first_tensors = ends[0]
        # For each later layer: its launch, its offset in the states, and which weights are its own.
        self._later = [
            (plan.run, place * batch * width * dtype.itemsize, slice(*ends[place - 1 : place + 1]))
            for place, plan in enumerate(plans[1:], 1)
        ]

        state_shape = len(layers) * len(first.weights), batch, first.hidden
        if form == "batch first":
            shape, strides = (batch, shape[0], width), (width, batch * width, 1)
        self._is_cell, self._new_output = form == "cell", memory.allocator(shape, dtype, strides)
        self._new_final = memory.allocator(state_shape[1:] if self._is_cell else state_shape, dtype)

    def run(self, *tensors: int) -> Any:
        """Takes the addresses of the input, the states, and the parameters.

        A streaming step takes microseconds, so this does as little as it can.
        """
        workspace, h = memory.workspace(self._scratch_floats), self._new_final()
        finals: tuple[Tensor, ...] = (h,)
        places: tuple[int, ...] = (h.data_ptr(),)
        if self._states > 1:
            c = self._new_final()
            finals, places = (h, c), (*places, c.data_ptr())
        if self._is_cell:  # whose output is its first state
            self._first(workspace.data_ptr(), places[0], *places, *tensors)
            return finals if self._states > 1 else h
        scratch, y, end = workspace.data_ptr(), self._new_output(), self._first_tensors
        self._first(scratch, y.data_ptr(), *places, *tensors[:end])
        for launch, offset, weights in self._later:
            below, y = y, self._new_output()
            own = [each + offset for each in (*places, *tensors[1 : 1 + self._states])]
            own.insert(self._states, below.data_ptr())  # between the final and the initial states
            launch(scratch, y.data_ptr(), *own, *tensors[weights])
        return y, *finals


def rnn_inference(layers: Sequence[Layer], form: str) -> tuple[Any, Callable[..., Any] | None]:
    """Runs a stack, in which every layer is given the first one's input and the states of all.

    The tensors are not empty and share one dtype. `form` says what the result is: the output,
    "time first" or viewed "batch first", and the final states; or for a "cell" the new states
    alone. With it comes `_Stack.run` for other tensors like these, unless some had to be copied.
    """
    types, inputs, weights = zip(*map(_describe, layers), strict=True)
    x, states = layers[0].x, layers[0].states
    params = [each for layer in weights for own in layer for each in own if each is not None]
    leading = [inputs[0], *contiguous(states)]
    shape = *x.shape[:-1], len(weights[0]) * types[0].hidden
    run = _Stack(types, shape, form).run
    given = x, *states, *(each for layer in layers for each in layer.params)
    is_repeatable = all(map(operator.is_, given, (*leading, *params)))
    return run(*addresses((*leading, *params))), run if is_repeatable else None
