"""What the back ends of recurrent layers take and return.

A sequence is either (T, B, features), or packed: (tokens, features) beside `batch_sizes`, the
number of rows at each step, which never grows. States are (directions, B, H). The second
direction reads time backwards, and outputs join the directions on their last axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .quantised import WeightFormat


@dataclass(frozen=True, eq=False)
class Cell:
    """The shape of one time step of a recurrent layer. Its arithmetic is each back end's own."""

    name: str
    gates: int  # blocks of H rows in each weight
    states: tuple[str, ...]  # the first is the output, and the one that the weights multiply
    # What the backward pass needs of each step, each shaped like the output. The last is the first
    # state as the step found it. They are float32 at least: in 16 bits, 1 - z would lose its
    # digits just where memory is long.
    saved: tuple[str, ...]
    cpu_only: bool


# Blocks: reset, update, new. `hidden_new` is the hidden half of the new gate, before the reset.
GRU = Cell("gru", 3, ("hx",), ("update", "reset", "new", "hidden_new", "previous"), cpu_only=False)
# Blocks: input (i), forget (f), new (j), output (o). The second state is the *memory*, and `kept`
# is what the forget gate left of it.
LSTM = Cell(
    "lstm",
    4,
    ("hx", "cx"),
    ("input_gate", "forget", "new", "output_gate", "kept", "previous"),
    cpu_only=True,
)
CELLS = {cell.name: cell for cell in (GRU, LSTM)}


class Weights(NamedTuple):
    """The parameters of one direction of one layer, as `torch.nn` stores them."""

    input: Tensor  # (gates * H, I)
    hidden: Tensor  # (gates * H, H)
    input_bias: Tensor | None = None  # (gates * H,); both biases are present, or neither
    hidden_bias: Tensor | None = None


def grouped(params: Sequence[Tensor], has_biases: bool) -> list[Weights]:
    """Cuts a flat list of parameters into the `Weights` of each direction."""
    size = 4 if has_biases else 2
    return [Weights(*params[first : first + size]) for first in range(0, len(params), size)]


class Layer(NamedTuple):
    """One layer, and what it is to run on."""

    cell: Cell
    has_biases: bool
    batch_sizes: Any  # None, or as the back ends take them, a `torch.Size`; operators have a tensor
    x: Tensor
    states: Sequence[Tensor]  # before the first step
    params: Sequence[Tensor]  # each direction's `Weights` in turn
    is_reversed: bool = False  # whether a lone direction reads time backwards; not on a GPU
    # Set if its matrices are the bytes of quantised ones, which only inference on the CPU takes.
    weight_format: WeightFormat | None = None
    packed: Tensor | None = None  # the CPU's packed form of the weights, in place of `params`

    @staticmethod
    def of(cell: Cell, has_biases: bool, batch_sizes: Any, tensors: Sequence[Tensor]) -> "Layer":
        end = 1 + len(cell.states)
        return Layer(cell, has_biases, batch_sizes, tensors[0], tensors[1:end], tensors[end:])

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Returns the tensors that have gradients, in the order of the gradients."""
        return self.x, *self.states, *self.params

    @property
    def weights(self) -> list[Weights]:
        return grouped(self.params, self.has_biases)

    @property
    def output_shape(self) -> tuple[int, ...]:
        directions, _, hidden = self.states[0].shape
        return *self.x.shape[:-1], directions * hidden
