"""What becomes of a product's sums: the bias that they start from, an epilogue, and the cast."""

from typing import NamedTuple

import torch

from ....jit import Int, Pointer, Team, Value, Variable, blocks, kernel, loop, vectors, zeros
from ....spec.epilogues import GATE, RESIDUAL, Epilogue
from ..axes import own_runs
from ..pointwise.activations import activated
from ..tuning import STEP_VECTORS
from .matrices import Matrix

PART_FLOATS = 1024  # that are summed at a time, and stay in L1


class Sink(NamedTuple):
    """`out` and the residual are contiguous (rows of all batches, columns). The bias is one row."""

    bias: Pointer | None
    residual: Pointer | None
    out: Pointer
    columns: Value
    epilogue: Epilogue

    def start(self, addend: Pointer, column: Value, width: Value) -> None:
        """Writes the row that sums start from, padded to whole vectors."""
        for at in vectors(0, width):
            addend[at.whole] = (self.bias + column)[at] if self.bias else zeros(at.lanes)

    def holds_sums(self, width: Value, lanes: int) -> Value:
        """Whether tiles, which write whole float32 vectors, may keep their sums in the result."""
        return (width % lanes == 0) & (self.out.dtype is torch.float32)

    def sums_at(self, row: Value, column: Value) -> Matrix:
        return Matrix(self.out.view(torch.float32), self.columns).corner(row, column)

    def finish(self, sums: Matrix, row: Value, column: Value, height: Value, width: Value) -> None:
        """Stores a block of complete sums, while they are still in cache. Each is rounded once."""
        for step in loop(0, height):
            first = (row + step) * self.columns + column
            for at in vectors(0, width, joined=STEP_VECTORS):
                value = sums.row(step)[at.whole]
                for each in self.epilogue:
                    if self.residual and each == RESIDUAL:
                        value += (self.residual + first)[at]
                    elif self.residual and each == GATE:
                        value *= (self.residual + first)[at]
                    else:
                        value = activated(value, each)
                (self.out + first)[at] = value


@kernel
def parts_kernel(
    team: Team,
    scratch: Pointer,
    parts: Pointer,
    bias: Pointer | None,
    residual: Pointer | None,
    out: Pointer,
    count: Int,
    rows: Int,
    columns: Int,
    *,
    epilogue: Epilogue,
) -> None:
    """Finishes a product whose depth was split among threads. `parts` is (count, rows, columns)."""
    sink, sums = Sink(bias, residual, out, columns, epilogue), scratch + team.index * PART_FLOATS
    for row, start, stop in own_runs(team, rows, columns):
        for column, width in blocks(start, stop, PART_FLOATS):
            sink.start(sums, column, width)
            for part in loop(0, count):
                for at in vectors(0, width):
                    sums[at.whole] += (parts + (part * rows + row) * columns + column)[at]
            sink.finish(Matrix(sums, 0), row, column, Variable(1), width)
