"""GRU weights in the layouts that the time loops multiply by."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from .. import memory
from ..jit import (
    Count,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    blocks,
    ceil_div,
    kernel,
    loop,
    target,
    vectors,
    zeros,
)
from ..recurrent import Weights
from .gemm import with_unit_stride
from .packing import pack, pack_panels
from .tuning import ELEMENT_WORK, PANEL_VECTORS, panel_columns, threads_for

GATES = 3
assert GATES == PANEL_VECTORS


@dataclass(frozen=True, eq=False)
class ForwardLayout(Generic[Count]):
    """Offsets in one direction's packed weights: two rows of biases, then the two matrices.

    A panel is a *cell*: the reset, update and new columns of one vector of hidden units. A
    product's row is then a sequence of cells, which threads can share at any cell's edge.
    """

    inputs: Count
    hidden: Count

    @property
    def columns(self) -> Count:
        return ceil_div(self.hidden, target().lanes) * panel_columns()

    @property
    def input_weights(self) -> Count:
        return self.columns * 2

    @property
    def hidden_weights(self) -> Count:
        return self.columns * (self.inputs + 2)

    @property
    def size(self) -> Count:
        return self.columns * (self.inputs + self.hidden + 2)


def copy_bias(
    bias: Pointer | None, cells: Pointer, first: Value, stop: Value, hidden: Value
) -> None:
    """Lays out the biases of the units from `first` to `stop` as a row of cells."""
    for at in vectors(first, stop):
        for gate in range(GATES):
            place = Span((at.offset - first) * GATES + gate * at.lanes, at.lanes)
            cells[place] = (bias + gate * hidden)[at] if bias else zeros(1)


@kernel
def _pack_forward_kernel(
    team: Team,
    input_weights: Pointer,
    hidden_weights: Pointer,
    input_bias: Pointer | None,
    hidden_bias: Pointer | None,
    packed: Pointer,
    direction: Int,
    inputs: Int,
    hidden: Int,
    input_unit_stride: Int,
    input_depth_stride: Int,
    hidden_unit_stride: Int,
    hidden_depth_stride: Int,
) -> None:
    lanes, panel, layout = target().lanes, panel_columns(), ForwardLayout(inputs, hidden)
    packed = packed + direction * layout.size
    first, stop = team.share(hidden, lanes)
    copy_bias(input_bias, packed + first * GATES, first, stop, hidden)
    copy_bias(hidden_bias, packed + layout.columns + first * GATES, first, stop, hidden)
    for source, offset, depth, unit_stride, depth_stride in (
        (input_weights, layout.input_weights, inputs, input_unit_stride, input_depth_stride),
        (hidden_weights, layout.hidden_weights, hidden, hidden_unit_stride, hidden_depth_stride),
    ):
        # A few cells at a time, so that their lines are still cached for the next gate.
        for unit, count in blocks(first, stop, 2 * lanes):
            for gate in loop(0, GATES):
                pack(
                    source + (gate * hidden + unit) * unit_stride,
                    packed + offset + unit * GATES * depth + gate * lanes,
                    *(depth, count, depth_stride, unit_stride),
                    *(panel, depth * panel, PANEL_VECTORS * depth * panel),
                )


def readable(weights: Weights) -> Weights:
    """The same weights, copied only where the packing kernel could not follow their strides."""
    biases = (None if bias is None else bias.contiguous() for bias in weights[2:])
    return Weights(with_unit_stride(weights.input)[0], with_unit_stride(weights.hidden)[0], *biases)


def prepare_packing(weights: Weights, direction: int) -> Callable[..., None]:
    """Launches on the addresses of `readable` weights like these, then of all directions' room."""
    inputs, hidden = weights.input.shape[1], weights.hidden.shape[1]
    return _pack_forward_kernel.prepare(
        threads_for(GATES * hidden * (inputs + hidden) * ELEMENT_WORK // 4),
        *(None if each is None else each.dtype for each in weights),
        torch.float32,
        *(direction, inputs, hidden),
        *(*with_unit_stride(weights.input)[2:], *with_unit_stride(weights.hidden)[2:]),
    )


def pack_gru(directions: Sequence[Weights]) -> Tensor:
    """A layer's weights, packed to be kept: float32 (directions, `ForwardLayout.size`)."""
    size = ForwardLayout(directions[0].input.shape[1], directions[0].hidden.shape[1]).size
    packed = torch.empty(len(directions), size, dtype=torch.float32, device="cpu")
    for direction, weights in enumerate(map(readable, directions)):
        prepare_packing(weights, direction)(*addresses(weights), packed.data_ptr())
    return packed


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors if tensor is not None]


def backward_size(hidden: Count) -> Count:
    return ceil_div(hidden, panel_columns()) * panel_columns() * hidden * GATES


@kernel
def _pack_backward_kernel(
    team: Team,
    weights: Pointer,
    packed: Pointer,
    direction: Int,
    hidden: Int,
    row_stride: Int,
    column_stride: Int,
) -> None:
    panel, depth = panel_columns(), GATES * hidden
    first, stop = team.share(hidden, panel)
    for gate in loop(0, GATES):
        source = weights + gate * hidden * row_stride + first * column_stride
        panels = packed + direction * backward_size(hidden) + first * depth
        rows = panels + (gate + 1) % GATES * hidden * panel
        pack_panels(source, rows, hidden, stop - first, (row_stride, column_stride), depth * panel)


def pack_for_backward(directions: Sequence[Weights]) -> Tensor:
    """Each direction's hidden weights as (3H, H) in panels, with rows ordered new, reset, update."""
    hidden = directions[0].hidden.shape[1]
    packed = memory.empty((len(directions), backward_size(hidden)), torch.float32)
    for direction, weights in enumerate(directions):
        matrix, _, *strides = with_unit_stride(weights.hidden)
        threads = threads_for(matrix.numel() * ELEMENT_WORK // 4)
        _pack_backward_kernel(threads, matrix, packed, direction, hidden, *strides)
    return packed
