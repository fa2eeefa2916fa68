"""Packs recurrent weights into the layouts that the time loops multiply by."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....jit import (
    Address,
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
from ....runtime.recording import Reinterpreted, scratch
from ....spec.recurrent import Cell, Weights
from ..copies import all_contiguous
from ..gemm.matrices import PANEL_VECTORS, MatrixBatch, Panels, Range, panel_columns, whole_panels
from ..gemm.packed_weights import PackedMatrices
from ..gemm.packing import pack_panels
from ..gemm.plans import as_batch
from ..tuning import ELEMENT_WORK, threads_for
from .cells import ARITHMETIC, gate_spans


class DirectionWeights(NamedTuple):
    """One direction's `Weights`, as a kernel takes them."""

    input: Address = None
    hidden: Address = None
    input_bias: Address = None
    hidden_bias: Address = None

    def unless(self, condition: Value, other: "DirectionWeights") -> "DirectionWeights":
        pairs = zip(self, other, strict=True)
        return DirectionWeights(*(own and own.unless(condition, theirs) for own, theirs in pairs))


def gate_columns(units: Any, gates: int) -> Any:
    """Returns the width of a row of gate groups for this many hidden units."""
    return ceil_div(units, target().lanes) * (gates * target().lanes)


def unit_granule(gates: int) -> int:
    """Returns the multiple of hidden units at which a gate group and a panel begin together."""
    return math.lcm(gates, PANEL_VECTORS) // gates * target().lanes


class PackedLayer(NamedTuple):
    """A layer's weights for the forward pass. Each direction has two biases and two matrices.

    The columns are gate groups, which panels cut as they fall: a GRU's group is exactly a panel,
    and three of an LSTM's fill four.
    """

    input_bias: Address
    hidden_bias: Address
    input: PackedMatrices
    hidden: PackedMatrices

    @staticmethod
    def count_words(gates: int, inputs: int, hidden: int, kr: int = 1) -> int:
        """Returns the size of one direction."""
        return whole_panels(gate_columns(hidden, gates)) * (2 + (inputs + hidden) // kr)

    @staticmethod
    def within(words: Tensor, gates: int, inputs: int, hidden: int, kr: int = 1) -> "PackedLayer":
        columns = gate_columns(hidden, gates)
        row = whole_panels(columns)
        stride = PackedLayer.count_words(gates, inputs, hidden, kr)
        return PackedLayer(
            words,
            words[row:],
            PackedMatrices(words[2 * row :], None, stride, columns, inputs),
            PackedMatrices(words[(2 + inputs // kr) * row :], None, stride, columns, hidden),
        )


def copy_bias(bias: Pointer | None, row: Pointer, units: Range, hidden: Value, gates: int) -> None:
    """Lays out the biases of some units as a row of gate groups."""
    for at in vectors(*units):
        for gate, span in enumerate(gate_spans((at.offset - units[0]) * gates, gates)):
            row[span] = (bias + gate * hidden)[at] if bias else zeros(1)


@kernel
def _pack_forward_kernel(
    team: Team,
    input_weights: MatrixBatch,
    hidden_weights: MatrixBatch,
    biases: Sequence[Address],
    packed: PackedLayer,
    direction: Int,
    *,
    gates: int,
    kr: int,
) -> None:
    """Packs one direction, given the transposes of its matrices, whose elements are words."""
    lanes = target().lanes
    nr = panel_columns()
    hidden = packed.hidden.depth
    own = direction * packed.input.stride
    first, stop = team.share(hidden, unit_granule(gates))
    for bias, row in zip(biases, (packed.input_bias, packed.hidden_bias), strict=True):
        copy_bias(bias, row + own + first * gates, (first, stop), hidden, gates)
    for source, matrices in (input_weights, packed.input), (hidden_weights, packed.hidden):
        steps = matrices.depth // kr

        def offset_of(vector: Value) -> Value:
            return vector // PANEL_VECTORS * steps * nr + vector % PANEL_VECTORS * lanes

        # Two gate groups at a time, so that their lines are still cached for the next gate.
        for unit, count in blocks(first, stop, 2 * lanes):
            for gate in loop(0, gates):
                vector = unit // lanes * gates + gate
                pack_panels(
                    source.matrix(0).corner(0, gate * hidden + unit),
                    Panels(matrices.panels + own + offset_of(vector), nr, 0),
                    steps,
                    count,
                    vector_stride=offset_of(vector + gates) - offset_of(vector),
                )


def _transposed_words(matrix: Tensor, kr: int) -> MatrixBatch:
    """Describes a matrix's transpose. With KR = 2 it is contiguous, and two terms move as one."""
    if kr == 1:
        return as_batch(matrix).transposed()
    return MatrixBatch(Reinterpreted(matrix, torch.float32), 0, 1, matrix.shape[1] // kr)


def pack_forward(packed: PackedLayer, directions: Sequence[Weights], gates: int, kr: int) -> None:
    threads = threads_for(packed.input.stride * ELEMENT_WORK // 4)
    for direction, own in enumerate(directions):
        _pack_forward_kernel(
            threads,
            _transposed_words(own.input, kr),
            _transposed_words(own.hidden, kr),
            all_contiguous((own.input_bias, own.hidden_bias)),
            packed,
            direction,
            gates=gates,
            kr=kr,
        )


@kernel
def _pack_backward_kernel(
    team: Team, weights: MatrixBatch, packed: PackedMatrices, direction: Int, *, cell: Cell
) -> None:
    """Packs the hidden weights as (gates * H, H), with their blocks in the deltas' order."""
    hidden = packed.columns
    first, stop = team.share(hidden, panel_columns())
    own = Panels.packed(packed.panels + direction * packed.stride, packed.depth).from_column(first)
    for gate in loop(0, cell.gates):
        source = weights.matrix(0).corner(gate * hidden, first)
        block = (gate + ARITHMETIC[cell].extra_blocks) % cell.gates
        pack_panels(source, own.from_step(block * hidden), hidden, stop - first)


def pack_backward(cell: Cell, directions: Sequence[Weights], is_read: bool) -> PackedMatrices:
    """Plans the packing of each direction's hidden weights, if the kernel will read them."""
    hidden = directions[0].hidden.shape[1]
    depth = cell.gates * hidden
    stride = whole_panels(hidden) * depth
    packed = PackedMatrices(
        scratch(len(directions) * stride * is_read), None, stride, hidden, depth
    )
    _pack_backward_kernel.build(directions[0].hidden.dtype, torch.float32, None, cell=cell)
    threads = threads_for(depth * hidden * ELEMENT_WORK // 4)
    for direction, own in enumerate(directions if is_read else ()):
        _pack_backward_kernel(threads, as_batch(own.hidden), packed, direction, cell=cell)
    return packed
