"""A right operand that is packed once and multiplied many times, as a recurrent layer's is."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ....jit import (
    INT64,
    Address,
    Int,
    Team,
    Value,
    ceil_div,
    constant,
    either,
    kernel,
    loop,
    maximum,
    minimum,
)
from ....runtime.recording import Reinterpreted, scratch
from ..arena import Arena, floats_on_stack
from ..tuning import (
    ELEMENT_WORK,
    LINE_FLOATS,
    max_int16_kc,
    padded,
    sweep_floats,
    threads_for,
)
from .driver import Driver, Loops
from .matrices import Extent, Matrix, Panels, Position, Range, panel_columns, whole_panels
from .microkernels.int16 import BlockRounder, Int16Block, StripRounder
from .microkernels.int16_scaling import count_steps
from .microkernels.record import MicroKernel
from .microkernels.table import allowed_int16, select
from .outputs import MatrixOutput
from .packing import word_dtype
from .partitions import Partition
from .prefetching import Region
from .sources import LeftMatrix, RightPanels, Source

_STRIP_ROWS = 64  # that are rounded to int16 at a time


class PackedMatrices(NamedTuple):
    """Matrices of (depth, columns) in contiguous panels, which lie `stride` words apart.

    `int16` has them rounded too. It is None if the precision setting forbids that, and the address
    0 if the product is too small to repay it, so that no size needs a kernel of its own.
    """

    panels: Address
    int16: Address
    stride: Int
    columns: Int
    depth: Int


def _region(panels: Panels, columns: Value) -> Region:
    return Region.of_floats(panels.start, columns // panel_columns() * panels.panel_stride)


class _Int16Layout:
    """Where the int16 form of packed matrices lies: a rounded block for each KC terms of each."""

    def __init__(self, matrices: PackedMatrices) -> None:
        self._start = matrices.int16
        depth = matrices.depth
        granule = 2 * LINE_FLOATS
        fewest_blocks = ceil_div(depth, max_int16_kc())
        self.kc = ceil_div(depth, fewest_blocks * granule) * granule
        self.blocks = ceil_div(depth, self.kc)
        columns = padded(whole_panels(matrices.columns))
        self._most = Extent(0, columns, self.kc)
        BlockRounder(measured := Arena(), self._most)
        self.block_words = measured.size

    def rounder(self, matrix: Value, block: Value) -> BlockRounder:
        start = self._start + (matrix * self.blocks + block) * self.block_words
        return BlockRounder(Arena(start), self._most)


@dataclass(frozen=True, eq=False)
class _Int16Source(Source):
    floats: Panels
    layout: _Int16Layout
    matrix: Value

    def read(self, at: Position, extent: Extent) -> Int16Block:
        rounder = self.layout.rounder(self.matrix, at.k // self.layout.kc)
        return rounder.beside(self.floats.from_step(at.k), extent.depth).from_column(at.column)

    def region(self, at: Position, extent: Extent) -> Region:
        return _region(self.read(at, extent).rounded.words, extent.columns)


def _panels(matrices: PackedMatrices, index: Value, kr: int = 1) -> Panels:
    start = (matrices.panels + index * matrices.stride).view(word_dtype(kr))
    return Panels.packed(start, matrices.depth // kr)


@kernel
def _round_kernel(team: Team, matrices: PackedMatrices, count: Int) -> None:
    layout = _Int16Layout(matrices)

    def no_sample() -> tuple[Matrix, Value]:
        return Matrix(matrices.panels, 0), constant(0, INT64)

    for task in loop(*team.share(count * layout.blocks)):
        matrix = task // layout.blocks
        block = task % layout.blocks
        k = block * layout.kc
        extent = Extent(0, matrices.columns, minimum(matrices.depth - k, layout.kc))
        floats = _panels(matrices, matrix).from_step(k)
        layout.rounder(matrix, block).pack(floats, extent, no_sample)


def with_int16(matrices: PackedMatrices, count: int, repays: bool) -> PackedMatrices:
    """Plans the rounding of `count` float32 matrices, if it is allowed and `repays`."""
    if not allowed_int16():
        return matrices
    _round_kernel.build(torch.float32, torch.float32)
    if not (repays and matrices.depth):
        return matrices._replace(int16=Reinterpreted(None, torch.float32))
    layout = _Int16Layout(matrices)
    matrices = matrices._replace(int16=scratch(count * layout.blocks * layout.block_words))
    threads = min(threads_for(matrices.int16.numel() * ELEMENT_WORK), count * layout.blocks)
    _round_kernel(threads, matrices, count)
    return matrices


def _sweep_columns(steps: Value) -> Value:
    """Returns the width of a sweep, in whole panels."""
    panels = constant(sweep_floats() // panel_columns(), INT64) // maximum(steps, 1)
    return maximum(panels, 1) * panel_columns()


class PackedWeights:
    """Some `columns` of one of the packed matrices, which begin at a panel."""

    def __init__(
        self, micro_kernel: MicroKernel, matrices: PackedMatrices, index: Value, columns: Range
    ) -> None:
        self._kernel = micro_kernel
        self._matrices = matrices
        self._index = index
        self._columns = columns
        self._panels = _panels(matrices, index, micro_kernel.kr)
        self._sweep_columns = _sweep_columns(matrices.depth // micro_kernel.kr)

    def multiply(
        self, left: Matrix, addend: Matrix, product: Matrix, rows: Value, use: Value
    ) -> None:
        """Computes those columns of product = addend + left @ weights. `left` holds words.

        `use` counts the calls. Odd ones go backwards, and so begin with what is still cached.
        """
        zero = constant(0, INT64)
        partition = Partition((zero, rows), self._columns, (zero, self._matrices.depth))
        source = LeftMatrix(left.view(word_dtype(self._kernel.kr)))
        output = MatrixOutput(addend, product)
        loops = Loops(sweep_columns=self._sweep_columns, is_reversed=use % 2 == 1)
        driver = Driver(
            self._kernel, source, RightPanels(self._panels, self._kernel.kr), output, loops
        )
        int16 = self._matrices.int16
        for rounds in either(int16.exists) if int16 else [False]:
            (self._in_int16(driver) if rounds else driver).multiply(partition)

    def _in_int16(self, driver: Driver) -> Driver:
        layout = _Int16Layout(self._matrices)
        most = Extent(_STRIP_ROWS, 0, max_int16_kc())
        StripRounder(measured := Arena(), most)
        room = floats_on_stack(measured.size)
        loops = driver.loops._replace(
            kc=layout.kc,
            strip_rows=_STRIP_ROWS,
            sweep_columns=_sweep_columns(count_steps(layout.kc)),
        )
        return replace(
            driver,
            kernel=select(torch.int16),
            right=_Int16Source(self._panels, layout, self._index),
            loops=loops,
            left_packer=StripRounder(Arena(room), most),
        )
