"""The products of a recurrent layer's forward pass, for each form that its weights may have.

Each computes a thread's own hidden units of left @ W.T + b, as rows of gate groups.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ....jit import (
    INT64,
    Int,
    Pointer,
    Span,
    Value,
    constant,
    either,
    loop,
    target,
    vectors,
)
from ....spec.quantised import PANEL_ROWS
from ..arena import Arena, clear
from ..gemm.dots import add_dots
from ..gemm.driver import Driver, Loops
from ..gemm.matrices import Extent, Matrix
from ..gemm.microkernels.record import MicroKernel
from ..gemm.outputs import MatrixOutput
from ..gemm.packed_weights import PackedMatrices, PackedWeights
from ..gemm.partitions import Partition
from ..gemm.sources import PackedStrip
from ..quantised.product import SWEEP_COLUMNS, QuantisedWeights
from ..tuning import padded
from .weights import copy_bias, gate_columns

# Takes the left operand, the result, their number of rows, and the count of earlier calls.
Projection = Callable[[Matrix, Matrix, Value, Value], None]


class OwnUnits(NamedTuple):
    """The hidden units that one thread computes, of `hidden` for each of the `gates`."""

    first: Value
    stop: Value
    hidden: Value
    gates: int


def from_packed(
    micro_kernel: MicroKernel,
    matrices: PackedMatrices,
    direction: Value,
    bias: Pointer,
    units: OwnUnits,
) -> Projection:
    """Returns the projection by a packed matrix, whose `bias` is a row of gate groups."""
    first = units.first * units.gates
    columns = first, first + gate_columns(units.stop - units.first, units.gates)
    weights = PackedWeights(micro_kernel, matrices, direction, columns)

    def project(left: Matrix, result: Matrix, rows: Value, use: Value) -> None:
        weights.multiply(left, Matrix(bias, 0), result.corner(0, -first), rows, use)

    return project


def from_unpacked(
    matrix: Pointer, bias: Pointer | None, depth: Value, units: OwnUnits
) -> Projection:
    """Returns the projection by a contiguous matrix of (gates * H, depth), by dot products."""
    first, stop, hidden, gates = units
    lanes = target().lanes

    def project(left: Matrix, result: Matrix, rows: Value, _: Value) -> None:
        for row in loop(0, rows):
            copy_bias(bias, result.row(row), (first, stop), hidden, gates)
        for gate in loop(0, gates):
            weights = Matrix(matrix, depth).corner(gate * hidden + first)
            sums = result.corner(0, gate * lanes)
            add_dots(left, weights, sums, Extent(rows, stop - first, depth), gates * lanes)

    return project


class QuantisedBuffers:
    """One thread's buffers for `from_quantised`, with room for this extent of one gate."""

    def __init__(self, micro_kernel: MicroKernel, arena: Arena, most: Extent) -> None:
        swept = most._replace(columns=SWEEP_COLUMNS)
        self.kernel = micro_kernel
        self.left_packer: Any = micro_kernel.left_packer(micro_kernel, arena, swept)
        self.right_packer: Any = micro_kernel.right_packer(micro_kernel, arena, swept)
        self.zeros = arena.take(SWEEP_COLUMNS)
        # A gate may begin and end anywhere in a panel, and tiles write whole ones.
        self.sums = arena.matrix(most.rows, padded(most.columns) + PANEL_ROWS)


def from_quantised(
    stored: Pointer, bias: Pointer | None, depth: Int, units: OwnUnits, buffers: QuantisedBuffers
) -> Projection:
    """Returns the projection by a quantised matrix, which rounds the rows once for all gates."""
    first, stop, hidden, gates = units
    zero = constant(0, INT64)
    clear(buffers.zeros, constant(SWEEP_COLUMNS, INT64))
    output = MatrixOutput(Matrix(buffers.zeros, 0, 0), buffers.sums)
    loops = Loops(sweep_columns=SWEEP_COLUMNS)

    def project(left: Matrix, result: Matrix, rows: Value, _: Value) -> None:
        extent = Extent(rows, SWEEP_COLUMNS, depth)
        panels = QuantisedWeights.of(buffers.kernel, stored, depth).panels
        block = buffers.right_packer.pack(panels, extent, None)
        strip = PackedStrip(buffers.left_packer.pack(left, extent, block))
        for gate in loop(0, gates):
            first_row = gate * hidden + first
            skipped = first_row % PANEL_ROWS  # the product begins where that row's panel does
            weights = QuantisedWeights.of(buffers.kernel, stored, depth, first_row)
            driver = Driver(
                buffers.kernel, strip, weights, output, loops, right_packer=buffers.right_packer
            )
            driver.multiply(Partition((zero, rows), (zero, skipped + stop - first), (zero, depth)))
            for row in loop(0, rows):
                for at in vectors(0, stop - first):
                    sums = (buffers.sums.row(row) + skipped)[at]
                    own = Span(at.offset * gates + gate * at.lanes, at.lanes)
                    result.row(row)[own] = sums + (bias + first_row)[at] if bias else sums

    return project


def one_of(condition: Value, if_true: Projection, if_false: Projection) -> Projection:
    def project(left: Matrix, result: Matrix, rows: Value, use: Value) -> None:
        for holds in either(condition):
            (if_true if holds else if_false)(left, result, rows, use)

    return project
