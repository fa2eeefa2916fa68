"""The buffers that a thread has in both passes, and the products that pack keys into them."""

from typing import Any, NamedTuple, Protocol, cast

from ....jit import Int, Operand, Pointer, Value, minimum
from ..arena import Arena
from ..gemm.matrices import Extent, Matrix, Panels, whole_panels
from ..gemm.microkernels.int16 import Int16Block
from ..gemm.microkernels.record import MicroKernel, RightPacker
from ..gemm.prefetching import Region
from .masks import MASK_ROW_BYTES
from .tasks import TaskGrid


class QueryStrip(NamedTuple):
    """A few rows of a chunk, and the keys of the current block that any of them sees."""

    row: Value  # the first, in the chunk
    height: Value
    key: Value  # the first, in the sequence
    column: Value  # of that key in the block, which begins a panel
    width: Value


class RowTable(NamedTuple):
    """An int64 for each row of a chunk, since finding its head and position takes a division."""

    diagonals: Pointer  # the key that the row stands at
    bias_offsets: Pointer
    hidden_offsets: Pointer
    first_scores: Pointer


class _KeyPacker(RightPacker, Protocol):
    def block(self, depth: Operand) -> Panels | Int16Block:
        """Returns the block that was packed last, for code outside the branch that packed it."""


class TransposedProduct:
    """A chunk's `left` rows times a transposed block of keys or values: Q K^T, or dO V^T."""

    def __init__(
        self, micro_kernel: MicroKernel, arena: Arena, grid: TaskGrid, depth: Int, zeros: Matrix
    ) -> None:
        self._micro_kernel = micro_kernel
        self._strip_rows = grid.strip_rows
        self._depth = depth
        self._zeros = zeros
        self.left = arena.matrix(grid.chunk_rows, depth)
        most = Extent(grid.strip_rows, grid.block_keys, depth)
        self._left_packer = micro_kernel.left_packer(micro_kernel, arena, most)
        self._right_packer = cast(_KeyPacker, micro_kernel.right_packer(micro_kernel, arena, most))

    def pack(self, block: Matrix, rows: Value, keys: Value) -> None:
        """Packs a block that has a row for each of `keys`, for a chunk of `rows`."""
        sample = self.left, minimum(rows, self._strip_rows)
        self._right_packer.pack(block.transposed(), Extent(rows, keys, self._depth), lambda: sample)

    def multiply(self, strip: QueryStrip, product: Matrix, upcoming: Region) -> None:
        extent = Extent(strip.height, strip.width, self._depth)
        block = self._right_packer.block(self._depth).from_column(strip.column)
        rows = self._left_packer.pack(self.left.corner(strip.row), extent, block)
        self._micro_kernel.multiply(rows, block, self._zeros, product, extent, upcoming)


class AttentionWorkspace(Arena):
    """One thread's buffers. A planner asks for the `size` alone."""

    def __init__(self, grid: TaskGrid, micro_kernel: MicroKernel, start: Any = 0) -> None:
        super().__init__(start)
        self.zeros = self.matrix(1, grid.block_keys)._replace(row_stride=0)
        self.row_table = self.take(2 * len(RowTable._fields) * grid.chunk_rows)
        self.bit_starts = self.take(2 * grid.strip_rows)
        self.bits = self.take(grid.strip_rows * MASK_ROW_BYTES // 4)
        self.peaks = self.take(grid.chunk_rows)
        self.by_keys = TransposedProduct(micro_kernel, self, grid, grid.shape.head_dim, self.zeros)
        self.queries = self.by_keys.left  # times the scale
        self.scores = self.matrix(grid.strip_rows, grid.block_keys)

    def panels(self, depth: Int, columns: Int) -> Any:
        return self.take(depth * whole_panels(columns))
