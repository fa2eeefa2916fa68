"""What the back ends of recurrent layers take and return.

A sequence is either (T, B, features), or packed: (tokens, features) beside `batch_sizes`, the
number of rows at each step, which never grows. States are (directions, B, H). The second
direction reads time backwards, and outputs join the directions on their last axis.
"""

from typing import NamedTuple

from torch import Tensor


class Weights(NamedTuple):
    """One direction of one layer, as `nn.GRU` stores it. Row blocks: reset, update, new."""

    input: Tensor  # (3H, I)
    hidden: Tensor  # (3H, H)
    input_bias: Tensor | None = None  # (3H,); both biases are present, or neither
    hidden_bias: Tensor | None = None


class Gates(NamedTuple):
    """What the backward pass needs of each step, each shaped like the output.

    They are float32 at least: in 16 bits, 1 - z would lose its digits just where memory is long.
    """

    update: Tensor
    reset: Tensor
    new: Tensor
    hidden_new: Tensor  # the hidden half of the candidate, before the reset gate
    previous: Tensor  # the state that the step began with
