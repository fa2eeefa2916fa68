"""Reads the arguments of PyTorch's recurrent operators, which come in three forms.

    "input"   (input, hx, params, *flags, batch_first)       `gru.input` and `lstm.input`
    "data"    (data, batch_sizes, hx, params, *flags)        the same for packed sequences
    "cell"    (input, hx, w_ih, w_hh, b_ih=None, b_hh=None)  `gru_cell` and `lstm_cell`

A GRU's `hx` is a tensor, and an LSTM's is a list of two.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ...dispatch import routing
from ...dispatch.planning import Declined
from ...spec.recurrent import GRU, Cell

Form = Literal["input", "data", "cell"]
FORMS: tuple[Form, ...] = "input", "data", "cell"
ONE_BIAS = "only one bias is given"


class RecurrentCall(NamedTuple):
    """A call in any of the forms, as the arguments of `_rnn.run`."""

    cell: Cell
    batch_sizes: Tensor | None
    tensors: Sequence[Tensor]  # the input, the states and the parameters
    flags: Any  # None for a single step

    @property
    def params(self) -> Sequence[Tensor]:
        return self.tensors[1 + len(self.cell.states) :]


def aten_name(cell: Cell, form: Form) -> str:
    return f"aten::{cell.name}_cell" if form == "cell" else f"aten::{cell.name}.{form}"


def layer_form(args: Sequence[Any]) -> Form:
    """Returns which overload of `torch.gru` or `torch.lstm` takes these arguments."""
    return "data" if isinstance(args[3], list | tuple) else "input"


def parse(cell: Cell, form: Form, x: Tensor, *others: Any) -> RecurrentCall:
    """Sorts the arguments, and checks no tensor. Raises `Declined` if no kernel has their form."""
    given: tuple[Any, ...] = others if form == "data" else (None, *others)
    batch_sizes, hx, *rest = given
    states = [hx] if cell is GRU else hx
    if len(states) != len(cell.states):
        raise Declined(routing.UNUSUAL)
    if form != "cell":
        params, *flags = rest
        return RecurrentCall(cell, batch_sizes, (x, *states, *params), tuple(flags))
    biases = [bias for bias in rest[2:] if bias is not None]
    if len(biases) == 1:
        raise Declined(ONE_BIAS)
    return RecurrentCall(cell, None, (x, *states, *rest[:2], *biases), None)
