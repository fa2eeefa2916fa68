"""A recurrent layer whose weights a loaded program has packed once."""

from collections.abc import Sequence

from torch import Tensor

from ...backends import CpuBackend
from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...spec.recurrent import CELLS, Layer, grouped
from ._rnn_layer import check_sequence


@declare("graph::packed_recurrent_weights", prepares_weights=True)
def _packed_weights(
    backend: CpuBackend, cell: str, has_biases: bool, params: Sequence[Tensor]
) -> Tensor:
    return backend.packed_rnn_weights(CELLS[cell], grouped(params, has_biases))


@declare("graph::packed_recurrence", label=lambda cell, *_: f"packed_{cell}")
def _packed_recurrence(
    backend: CpuBackend, cell: str, x: Tensor, states: Sequence[Tensor], words: Tensor
) -> Sequence[Tensor]:
    """Returns the output and the final states."""
    layer = Layer(CELLS[cell], True, None, x, states, (), packed=words)
    check_sequence(layer)
    directions, _, hidden = states[0].shape
    size = backend.packed_rnn_size(layer.cell, x.shape[-1], hidden)
    check.shape((directions * size,), words=words)
    return backend.rnn_forward(layer, x.dtype, False)[0]
