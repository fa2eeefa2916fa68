"""The cache-blocked product, which packs both of its operands as it goes."""

from typing import Any, NamedTuple

from ....jit import Int, Team, kernel
from ....spec.epilogues import Epilogue
from ..arena import Arena, ThreadScratch
from ..tuning import LINE_FLOATS
from .driver import Driver, Loops
from .matrices import Extent, Matrix, MatrixBatch
from .microkernels.record import MicroKernel
from .outputs import SinkOutput
from .partitions import Partitioning, own_partitions
from .sinks import Sink, SinkTensors
from .sources import LeftMatrix, RightMatrix, Source

STRIP_ROWS = 32  # of the left operand, packed at a time: whole cache lines if it is column-major


class BlockSizes(NamedTuple):
    """The sizes that a planner chooses. `driver.Loops` explains them."""

    mc: Int
    nc: Int
    kc: Int
    staged_rows: Int  # 0 if the result holds the running sums
    bursts: Int


class Workspace:
    """One thread's buffers. A planner asks for the `size` alone."""

    def __init__(self, micro_kernel: MicroKernel, sizes: BlockSizes, start: Any = 0) -> None:
        arena = Arena(start)
        most = Extent(STRIP_ROWS, sizes.nc, sizes.kc)
        self._kernel = micro_kernel
        self._loops = Loops(sizes.nc, sizes.mc, sizes.kc, STRIP_ROWS, bursts=sizes.bursts)
        self._bias_row = arena.take(sizes.nc)
        self.left_packer: Any = micro_kernel.left_packer(micro_kernel, arena, most)
        self.right_packer: Any = micro_kernel.right_packer(micro_kernel, arena, most)
        self._staging = Matrix(arena.take(sizes.staged_rows * sizes.nc), sizes.nc)
        self.size = arena.size

    def driver(self, left: Source, right: Source, sink: Sink) -> Driver:
        output = SinkOutput(sink, self._bias_row, self._staging, self._kernel.column_granule)
        packers = self.left_packer, self.right_packer
        return Driver(self._kernel, left, right, output, self._loops, *packers)


class BlockedLaunch(NamedTuple):
    """The arguments that every kernel of a blocked product takes."""

    scratch: ThreadScratch
    partitioning: Partitioning
    sizes: BlockSizes


def granules(micro_kernel: MicroKernel) -> Extent:
    """Returns the multiples at which threads cut a product. No two write one cache line."""
    return Extent(micro_kernel.row_granule, LINE_FLOATS, micro_kernel.depth_granule)


@kernel
def gemm_kernel(
    team: Team,
    launch: BlockedLaunch,
    left: MatrixBatch,
    right: MatrixBatch,
    result: SinkTensors,
    *,
    micro_kernel: MicroKernel,
    epilogue: Epilogue,
) -> None:
    """Computes out = epilogue(left @ right + bias), for batches of matrices.

    `out` is (depth parts, batches, rows, columns), and its first axis is left to be summed.
    """
    shape = launch.partitioning.shape
    workspace = Workspace(micro_kernel, launch.sizes, launch.scratch.of_thread(team.thread))
    sink = Sink(*result, shape.columns, epilogue)
    for partition in own_partitions(team, launch.partitioning, granules(micro_kernel)):
        driver = workspace.driver(
            LeftMatrix(left.matrix(partition.batch)),
            RightMatrix(right.matrix(partition.batch)),
            sink.moved(partition.result_index * shape.rows * shape.columns),
        )
        driver.multiply(partition)
