"""Recurrent weights in the layouts that the time loops multiply by."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import torch

from ....jit import (
    Count,
    Int,
    Pointer,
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
from ....spec.recurrent import Cell, Weights
from .. import tuning
from ..gemm.matrices import Matrix, Panels
from ..gemm.packing import pack
from ..gemm.plans import with_unit_stride
from ..plans import dtypes_of
from ..tuning import ELEMENT_WORK, PANEL_VECTORS, panel_columns, threads_for
from .cells import ARITHMETIC, gate_spans


@dataclass(frozen=True, eq=False)
class ForwardLayout(Generic[Count]):
    """Offsets in one direction's packed weights: two rows of biases, then the two matrices.

    The columns are in cells, which panels cut as they fall: a GRU's cell is exactly a panel, and
    three of an LSTM's fill four.
    """

    gates: int
    hidden: Count
    input_depth: Count  # the rows of each matrix: its size, or half that if terms are in pairs
    hidden_depth: Count

    @staticmethod
    def of(cell: Cell, inputs: Count, hidden: Count, pairs: bool) -> "ForwardLayout[Count]":
        return ForwardLayout(cell.gates, hidden, inputs // (1 + pairs), hidden // (1 + pairs))

    @property
    def granule(self) -> int:
        """Threads share the units in multiples of this, where a cell and a panel begin together."""
        return math.lcm(self.gates, PANEL_VECTORS) // self.gates * target().lanes

    @property
    def columns(self) -> Count:
        vectors = ceil_div(self.hidden, target().lanes) * self.gates
        return ceil_div(vectors, PANEL_VECTORS) * panel_columns()

    @property
    def input_weights(self) -> Count:
        return self.columns * 2

    @property
    def hidden_weights(self) -> Count:
        return self.columns * (self.input_depth + 2)

    @property
    def size(self) -> Count:
        return self.columns * (self.input_depth + self.hidden_depth + 2)


def copy_bias(
    bias: Pointer | None, cells: Pointer, first: Value, stop: Value, layout: ForwardLayout[Value]
) -> None:
    """Lays out the biases of the units from `first` to `stop` as a row of cells."""
    for at in vectors(first, stop):
        for gate, place in enumerate(gate_spans((at.offset - first) * layout.gates, layout.gates)):
            cells[place] = (bias + gate * layout.hidden)[at] if bias else zeros(1)


@kernel
def _pack_forward_kernel(
    team: Team,
    input_weights: Pointer,
    hidden_weights: Pointer,
    input_bias: Pointer | None,
    hidden_bias: Pointer | None,
    packed: Pointer,
    direction: Int,
    hidden: Int,
    input_depth: Int,
    hidden_depth: Int,
    input_unit_stride: Int,
    input_depth_stride: Int,
    hidden_unit_stride: Int,
    hidden_depth_stride: Int,
    *,
    gates: int,
) -> None:
    lanes, panel = target().lanes, panel_columns()
    layout = ForwardLayout(gates, hidden, input_depth, hidden_depth)
    packed = packed + direction * layout.size
    first, stop = team.share(hidden, layout.granule)
    copy_bias(input_bias, packed + first * gates, first, stop, layout)
    copy_bias(hidden_bias, packed + layout.columns + first * gates, first, stop, layout)
    from_input = Matrix(input_weights, input_depth_stride, input_unit_stride)
    from_hidden = Matrix(hidden_weights, hidden_depth_stride, hidden_unit_stride)
    for source, offset, depth in (
        (from_input, layout.input_weights, input_depth),
        (from_hidden, layout.hidden_weights, hidden_depth),
    ):
        # Two cells at a time, so that their lines are still cached for the next gate.
        for unit, count in blocks(first, stop, 2 * lanes):
            for gate in loop(0, gates):
                vector = unit // lanes * gates + gate
                place, next_place = (
                    each // PANEL_VECTORS * depth * panel + each % PANEL_VECTORS * lanes
                    for each in (vector, vector + gates)
                )
                units = source.corner(0, gate * hidden + unit)
                cells = Panels(packed + offset + place, panel, 0)
                pack(units, cells, depth, count, vector_stride=next_place - place)


class WeightTypes(NamedTuple):
    """All that a plan needs to know of one direction's `Weights`."""

    dtypes: tuple[torch.dtype | None, ...]
    input_strides: tuple[int, ...]
    hidden_strides: tuple[int, ...]

    def are_contiguous(self, inputs: int, hidden: int) -> bool:
        return self.input_strides == (inputs, 1) and self.hidden_strides == (hidden, 1)


def readable(weights: Weights) -> tuple[Weights, WeightTypes]:
    """The same weights, copied only where the packing kernels could not follow their strides."""
    (input, input_strides), (hidden, hidden_strides) = map(with_unit_stride, weights[:2])
    weights = Weights(
        input, hidden, *[bias.contiguous() for bias in weights[2:] if bias is not None]
    )
    return weights, WeightTypes(dtypes_of(weights), input_strides[1:], hidden_strides[1:])


def in_pairs(directions: Sequence[WeightTypes], inputs: int, hidden: int) -> bool:
    """Whether to multiply these weights as they are, two bfloat16 terms at a time.

    Two adjacent terms fill the place of one float32, so they are packed as if they were one.
    """
    return all(
        tuning.in_pairs(own.dtypes[0], inputs)
        and tuning.in_pairs(own.dtypes[1], hidden)
        and own.are_contiguous(inputs, hidden)
        for own in directions
    )


def plan_forward_packing(
    types: WeightTypes, layout: ForwardLayout[int], direction: int, pairs: bool
) -> Callable[..., None]:
    """Runs on the addresses of one direction's weights, and of the room for all directions."""
    depths = layout.input_depth, layout.hidden_depth
    if pairs:
        types = WeightTypes(
            (torch.float32, torch.float32, *types.dtypes[2:]), (depths[0], 1), (depths[1], 1)
        )
    scalars = direction, layout.hidden, *depths, *types.input_strides, *types.hidden_strides
    threads = threads_for(layout.size * ELEMENT_WORK // 4)
    dtypes = *types.dtypes, torch.float32
    return _pack_forward_kernel.prepare(threads, *dtypes, *scalars, gates=layout.gates)


def backward_size(cell: Cell, hidden: Count) -> Count:
    return ceil_div(hidden, panel_columns()) * panel_columns() * hidden * cell.gates


@kernel
def _pack_backward_kernel(
    team: Team,
    weights: Pointer,
    packed: Pointer,
    direction: Int,
    hidden: Int,
    row_stride: Int,
    column_stride: Int,
    *,
    cell: Cell,
) -> None:
    """Packs the hidden weights as (gates * H, H), with their blocks in the deltas' order."""
    panel, depth = panel_columns(), cell.gates * hidden
    first, stop = team.share(hidden, panel)
    own = packed + direction * backward_size(cell, hidden) + first * depth
    for gate in loop(0, cell.gates):
        source = Matrix(weights, row_stride, column_stride).corner(gate * hidden, first)
        block = (gate + ARITHMETIC[cell].lead) % cell.gates
        pack(
            source, Panels(own + block * hidden * panel, panel, depth * panel), hidden, stop - first
        )


def plan_backward_packing(
    cell: Cell, types: WeightTypes, hidden: int, direction: int
) -> Callable[..., None]:
    """Runs on the addresses of one direction's hidden weights, and of the room for all."""
    threads = threads_for(cell.gates * hidden * hidden * ELEMENT_WORK // 4)
    arguments = types.dtypes[1], torch.float32, direction, hidden, *types.hidden_strides
    return _pack_backward_kernel.prepare(threads, *arguments, cell=cell)
