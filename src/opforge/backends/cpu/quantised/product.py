"""Quantised weights as a source of the driver, and the buffers of a product with them."""

from dataclasses import dataclass
from typing import Any

from ....jit import Int, Pointer, Split, ceil_div, target
from ....spec.quantised import PANEL_ROWS
from ..arena import Arena
from ..gemm.driver import Driver, Loops
from ..gemm.matrices import Extent, Matrix, Position
from ..gemm.microkernels.int8_inputs import row_words
from ..gemm.microkernels.int8_weights import QuantisedPanels
from ..gemm.microkernels.record import MicroKernel
from ..gemm.outputs import SinkOutput
from ..gemm.partitions import Partitioning, ProductShape, partitioned
from ..gemm.prefetching import Region
from ..gemm.sinks import Sink
from ..gemm.sources import Source
from ..tuning import split_for

SWEEP_COLUMNS = 4 * PANEL_ROWS  # the widest tile
_MOST_STRIP_ROWS = 144


@dataclass(frozen=True, eq=False)
class QuantisedWeights(Source):
    panels: QuantisedPanels

    @staticmethod
    def of(
        micro_kernel: MicroKernel, stored: Pointer, depth: Int, first_row: Int = 0
    ) -> "QuantisedWeights":
        assert micro_kernel.weights
        panels = QuantisedPanels.of(stored, depth, micro_kernel.weights)
        return QuantisedWeights(panels.from_column(first_row))

    def read(self, at: Position, extent: Extent) -> QuantisedPanels:
        return self.panels.from_column(at.column)

    def region(self, at: Position, extent: Extent) -> Region:
        length = extent.columns // PANEL_ROWS * self.panels.panel_bytes
        return Region(self.read(at, extent).start, 1, length, 0)


class QuantisedWorkspace:
    """One thread's buffers, for strips of so many rows. A planner asks for the `size` alone."""

    def __init__(
        self,
        micro_kernel: MicroKernel,
        strip_rows: Int,
        depth: Int,
        start: Any = 0,
        packs_input: bool = True,
        taps: Int = 1,
    ) -> None:
        arena = Arena(start)
        most = Extent(strip_rows, SWEEP_COLUMNS, depth)
        self._kernel = micro_kernel
        self._loops = Loops(strip_rows=strip_rows, sweep_columns=SWEEP_COLUMNS)
        self._bias_row = arena.take(SWEEP_COLUMNS)
        self._staging = Matrix(arena.take(strip_rows * SWEEP_COLUMNS), SWEEP_COLUMNS)
        self._left = micro_kernel.left_packer(micro_kernel, arena, most) if packs_input else None
        of_all_taps = most._replace(columns=taps * SWEEP_COLUMNS)
        self._right = micro_kernel.right_packer(micro_kernel, arena, of_all_taps)
        self.size = arena.size

    def driver(self, input: Source, weights: QuantisedWeights, sink: Sink) -> Driver:
        """Returns a driver whose strip stays in L2 while the weights stream past it."""
        # A sweep's sums are so few that an epilogue gains by reading them from L1.
        output = SinkOutput(sink, self._bias_row, self._staging, PANEL_ROWS, bool(sink.epilogue))
        return Driver(self._kernel, input, weights, output, self._loops, self._left, self._right)


def granules(micro_kernel: MicroKernel) -> Extent:
    return Extent(micro_kernel.mr, PANEL_ROWS, 1)


def strip_rows_limit(micro_kernel: MicroKernel, depth: int) -> int:
    """Returns the most rows that a strip may have, and still stay in L2."""
    cached_rows = target().l2_bytes // 16 // row_words(depth)
    return min(max(cached_rows, 4 * micro_kernel.mr), _MOST_STRIP_ROWS)


def quantised_split(rows: int, weights: int) -> Split:
    """Returns how to share a product. Fetching the weights counts as twelve rows."""
    return split_for((rows + 12) * weights // 4)


def partition_quantised(
    split: Split, shape: ProductShape, micro_kernel: MicroKernel
) -> Partitioning:
    mr, nr = micro_kernel.mr, micro_kernel.nr
    row_tiles = ceil_div(shape.rows, mr)
    panels = ceil_div(shape.columns, PANEL_ROWS)

    def cost(row_parts: int, column_parts: int, depth_parts: int) -> float:
        # Rounding a row takes as long as 48 columns, and fetching the weights as 16 rows. Panels
        # that do not fill a tile take twice as long.
        m = min(ceil_div(row_tiles, row_parts) * mr, shape.rows)
        n = ceil_div(panels, column_parts) * PANEL_ROWS
        return shape.depth * (m * (n + n % nr + 48) + 16 * n) * depth_parts

    return partitioned(split, shape, cost)
