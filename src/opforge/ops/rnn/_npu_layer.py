"""What `npu_gru` and `npu_lstm` share: one padded layer that shows its states at every step.

Rows may have lengths. Outside its length a row's states stay as they are, and all else is 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch.operators import Operator
from ...spec.recurrent import Layer

INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


def forward_body(backend: Backend, layer: Layer, dtype: torch.dtype) -> Sequence[Tensor]:
    """Runs a layer that has been checked. Returns the output, and then the saved values."""
    (y, *_), saved = backend.rnn_forward(layer, dtype, True)
    return y, *saved


def backward_body(
    backend: Backend,
    layer: Layer,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    needs: Sequence[bool],
    grad_memories: Tensor | None = None,
) -> Sequence[Tensor | None]:
    return backend.rnn_backward(layer, saved, grads, needs, grad_memories)


def check_steps(input: Tensor, hidden: int, **states: Tensor) -> tuple[int, int, int]:
    """Checks the input and the states, and returns (T, B, H)."""
    check.rank(3, input=input)
    steps, batch, _ = input.shape
    if steps == 0:
        raise check.ArgumentError("input must have at least one step")
    for name, state in states.items():
        check.shape((1, batch, hidden) if state.dim() == 3 else (batch, hidden), **{name: state})
    return steps, batch, hidden


def as_state(state: Tensor) -> Tensor:
    return state if state.dim() == 3 else state[None]


@dataclass(frozen=True)
class Packing:
    """Turns (T, B, features) with lengths into the packed sequence that the back ends take."""

    lengths: Tensor  # (B,)
    rows: Tensor  # those that are not empty, longest first
    times: Tensor  # of each token
    token_rows: Tensor
    batch_sizes: torch.Size

    @staticmethod
    def of(name: str, lengths: Tensor, input: Tensor) -> "Packing | None":
        """Returns the packing for these lengths, or None if no row is cut short."""
        steps = len(input)
        lengths = lengths.to("cpu", torch.int64)
        if ((lengths < 0) | (lengths > steps)).any():
            raise check.ArgumentError(f"{name} must be in [0, {steps}], but got {lengths.tolist()}")
        if (lengths == steps).all():
            return None
        longest_first, order = lengths.sort(descending=True, stable=True)
        running = torch.arange(steps, device="cpu")[:, None] < longest_first
        times, ranks = running.nonzero(as_tuple=True)
        indices = lengths, order[longest_first > 0], times, order[ranks]
        lengths, rows, times, token_rows = (index.to(input.device) for index in indices)
        return Packing(lengths, rows, times, token_rows, torch.Size(running.sum(1).tolist()))

    def pack(self, sequence: Tensor) -> Tensor:
        return sequence[self.times, self.token_rows]

    def pack_layer(self, layer: Layer) -> Layer:
        states = [state[:, self.rows] for state in layer.states]
        return layer._replace(batch_sizes=self.batch_sizes, x=self.pack(layer.x), states=states)

    def unpack(self, tokens: Tensor) -> Tensor:
        """Returns (T, B, features), with zeros past each row's length."""
        shape = len(self.batch_sizes), len(self.lengths), tokens.shape[-1]
        return tokens.new_zeros(shape).index_put_((self.times, self.token_rows), tokens)

    def has_ended(self) -> Tensor:
        """Returns a (T, B, 1) mask of the steps past each row's length."""
        times = torch.arange(len(self.batch_sizes), device=self.lengths.device)
        return (times[:, None] >= self.lengths)[..., None]

    def held(self, steps: Tensor, initial: Tensor, is_reversed: bool) -> Tensor:
        """Fills a state's steps past each row's length with the last, or if reversed, `initial`."""
        resting = initial.to(steps.dtype)
        if not is_reversed:
            last = steps[self.lengths[self.rows] - 1, self.rows]
            resting = resting.index_copy(1, self.rows, last[None])
        return torch.where(self.has_ended(), resting, steps).contiguous()


def before_each_step(states: Tensor, initial: Tensor, is_reversed: bool) -> Tensor:
    """Returns the state that each step starts from, given those that the steps end in."""
    return torch.cat([states[1:], initial] if is_reversed else [initial, states[:-1]])


def gradients(
    backward: Operator,
    layer: Layer,
    packing: Packing | None,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor]:
    """Returns the gradients of `layer.tensors`, given those of y and of each state's steps.

    `needs` is for the parameters. The input and the states always get theirs.
    """
    grad_y, grad_h, *grad_memories = grads
    count = len(layer.states)
    wide = torch.promote_types(layer.x.dtype, torch.float32)
    needs = [*[True] * (1 + count), *needs]
    if grad_y is None or grad_h is None:
        grad = grad_h if grad_y is None else grad_y
    else:
        grad = grad_y.to(wide) + grad_h
    if packing is None:
        return backward(layer, saved, [grad, *[None] * count], needs, *grad_memories)

    # Past its length a row repeats a state, so those gradients all belong to that one.
    resting = [
        torch.zeros_like(state, dtype=wide)
        if steps is None
        else steps.where(packing.has_ended(), 0).sum(0, keepdim=True, dtype=wide)
        for steps, state in zip(grads[1:], layer.states, strict=True)
    ]
    grad_finals = [None if layer.is_reversed else rest[:, packing.rows] for rest in resting]
    grad, *grad_memories = (
        None if steps is None else packing.pack(steps) for steps in (grad, *grad_memories)
    )
    # Wide states get wide gradients, which are rounded when all has been added.
    packed = packing.pack_layer(layer._replace(states=[state.to(wide) for state in layer.states]))
    grad_x, *others = backward(
        packed, [*map(packing.pack, saved)], [grad, *grad_finals], needs, *grad_memories
    )
    join = Tensor.index_add if layer.is_reversed else Tensor.index_copy
    grad_states = [
        join(rest, 1, packing.rows, found).to(state.dtype).contiguous()
        for rest, found, state in zip(resting, others, layer.states, strict=False)
    ]
    return [packing.unpack(grad_x), *grad_states, *others[count:]]
