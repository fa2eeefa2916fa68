"""Recurrent weights in the layouts that the time loops multiply by."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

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
from ....runtime.recording import View, scratch
from ....spec.recurrent import Cell, Weights
from .. import tuning
from ..copies import all_contiguous
from ..gemm.matrices import Matrix, Panels
from ..gemm.packing import pack
from ..gemm.plans import with_unit_stride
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
    def vectors(self) -> Count:
        return ceil_div(self.hidden, target().lanes) * self.gates

    @property
    def columns(self) -> Count:
        return ceil_div(self.vectors, PANEL_VECTORS) * panel_columns()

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


def in_pairs(directions: Sequence[Weights]) -> bool:
    """Whether to multiply these weights as they are, two bfloat16 terms at a time.

    Two adjacent terms fill the place of one float32, so they are packed as if they were one.
    """
    matrices = [each for own in directions for each in own[:2]]
    return all(tuning.in_pairs(it.dtype, it.shape[1]) and it.is_contiguous() for it in matrices)


def pack_forward(directions: Sequence[Weights], layout: ForwardLayout[int], pairs: bool) -> Tensor:
    packed = scratch(len(directions) * layout.size)
    depths = layout.input_depth, layout.hidden_depth
    for direction, own in enumerate(directions):
        matrices, strides = zip(*map(with_unit_stride, own[:2]), strict=True)
        if pairs:
            matrices = tuple(View(each, torch.float32) for each in matrices)
            strides = tuple((0, depth, 1) for depth in depths)
        _pack_forward_kernel(
            threads_for(layout.size * ELEMENT_WORK // 4),
            *(*matrices, *all_contiguous(own[2:])),
            *(packed, direction, layout.hidden, *depths, *strides[0][1:], *strides[1][1:]),
            gates=layout.gates,
        )
    return packed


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


def pack_backward(cell: Cell, directions: Sequence[Weights], is_read: bool) -> Tensor:
    hidden = directions[0].hidden.shape[1]
    threads = threads_for(cell.gates * hidden * hidden * ELEMENT_WORK // 4)
    packed = scratch(len(directions) * backward_size(cell, hidden) * is_read)
    _pack_backward_kernel.build(directions[0].hidden.dtype, torch.float32, cell=cell)
    for direction, own in enumerate(directions if is_read else ()):
        matrix, strides = with_unit_stride(own.hidden)
        _pack_backward_kernel(threads, matrix, packed, direction, hidden, *strides[1:], cell=cell)
    return packed
