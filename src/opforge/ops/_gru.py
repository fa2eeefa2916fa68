"""`gru`, with `aten::gru`'s two schemas, and the forms of it that a graph holds as one node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import checks as check
from ..dispatch.operators import composite
from ..runtime import internals
from ..spec.recurrent import GRU
from ._rnn import cell_options, run


def as_one_node(
    input: Tensor, batch_sizes: Tensor | None, hx: Tensor, params: Any, flags: Any
) -> Any:
    """`run` for a graph, where sizes may be symbolic and tensors have no addresses."""
    if batch_sizes is None:
        return gru_padded(input, hx, params, *flags)
    return gru_packed(input, batch_sizes, hx, params, *flags[:-1])


def gru_cell(tensors: Sequence[Tensor]) -> Tensor:
    """A single step, in a graph too."""
    if not torch.compiler.is_compiling():
        return run(GRU, None, tensors, None)
    input, hx, *params = tensors
    check.rank(2, input=input, hx=hx)
    return gru_padded(input[None], hx[None], params, *cell_options(params))[1][0]


_OPTIONS = (
    "Tensor hx, Tensor[] params, bool has_biases, int num_layers, float dropout, bool train,"
    " bool bidirectional"
)


@composite(
    f"gru.input(Tensor input, {_OPTIONS}, bool batch_first) -> (Tensor, Tensor)",
    torch.Tag.nondeterministic_seeded,
    is_public=True,
)
def gru_padded(input: Tensor, hx: Tensor, params: Any, *flags: Any) -> tuple[Tensor, Tensor]:
    if internals.is_exporting_onnx():  # which has a node for stock's, of any length
        return torch.gru(input, hx, params, *flags)
    return run(GRU, None, (input, hx, *params), flags)


@composite(
    f"gru.data(Tensor data, Tensor batch_sizes, {_OPTIONS}) -> (Tensor, Tensor)",
    torch.Tag.nondeterministic_seeded,
)
def gru_packed(
    data: Tensor, batch_sizes: Tensor, hx: Tensor, params: Any, *flags: Any
) -> tuple[Tensor, Tensor]:
    check.dense("batch_sizes", batch_sizes)
    return run(GRU, batch_sizes, (data, hx, *params), flags)
