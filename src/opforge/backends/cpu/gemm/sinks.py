"""What becomes of a product's sums: the bias that they start from, an epilogue, and the cast."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ....jit import (
    Int,
    Operand,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    blocks,
    fma,
    kernel,
    loop,
    vectors,
    zeros,
)
from ....runtime.recording import empty, scratch
from ....spec.epilogues import AFFINE, GATE, RESIDUAL, Epilogue
from ..axes import own_runs
from ..pointwise.activations import activated
from ..tuning import ELEMENT_WORK, STEP_VECTORS, threads_for
from .matrices import Matrix

PART_FLOATS = 1024  # that are summed at a time, and stay in L1


class Spacing(Protocol):
    """Where the rows of a result lie, if not simply one after another."""

    @property
    def even_stride(self) -> Value:
        """0 unless they are evenly spaced."""

    def offset_of(self, row: Value) -> Value: ...


class Sink(NamedTuple):
    """`out` and the residual are (rows of all batches, columns), and lie alike."""

    bias: Pointer | None
    residual: Pointer | None
    out: Pointer
    columns: Value
    epilogue: Epilogue
    spacing: Spacing | None = None

    def moved(self, elements: Value, columns: Operand = 0) -> "Sink":
        """For the part of the result that begins so far in, and so many columns into the bias."""
        bias, residual = (
            self.bias and self.bias + columns,
            self.residual and self.residual + elements,
        )
        return self._replace(bias=bias, residual=residual, out=self.out + elements)

    def first_sums(self, column: Value, at: Span) -> Value:
        if self.bias and AFFINE not in self.epilogue:
            return (self.bias + column)[at]
        return zeros(at.lanes)

    def start(self, addend: Pointer, column: Value, width: Value) -> None:
        """Writes the row that sums start from, padded to whole vectors."""
        for at in vectors(0, width):
            addend[at.whole] = self.first_sums(column, at)

    def holds_sums(self, width: Value, lanes: int) -> Value:
        """Whether tiles, which write whole float32 vectors, may keep their sums in the result."""
        holds = (width % lanes == 0) & (self.out.dtype is torch.float32)
        return holds & (self.spacing.even_stride != 0) if self.spacing else holds

    def sums_at(self, row: Value, column: Value) -> Matrix:
        stride = self.spacing.even_stride if self.spacing else self.columns
        return Matrix(self.out.view(torch.float32), stride).corner(row, column)

    def put(self, sums: Value, row_offset: Value, column: Value, at: Span) -> None:
        """Stores complete sums, which are thereby rounded once."""
        for step in self.epilogue:
            if self.bias and step == AFFINE:
                sums = fma(sums, (self.bias + column)[at], (self.bias + self.columns + column)[at])
            elif self.residual and step == RESIDUAL:
                sums = sums + (self.residual + row_offset + column)[at]
            elif self.residual and step == GATE:
                sums = sums * (self.residual + row_offset + column)[at]
            else:
                sums = activated(sums, step)
        (self.out + row_offset + column)[at] = sums

    def finish(self, sums: Matrix, row: Value, column: Value, height: Value, width: Value) -> None:
        """Stores a block of complete sums, while they are still in cache."""
        for step in loop(0, height):
            own = row + step
            offset = self.spacing.offset_of(own) if self.spacing else own * self.columns
            for at in vectors(0, width, joined=STEP_VECTORS):
                self.put(sums.row(step)[at.whole], offset, column, at)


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


class Result(NamedTuple):
    """The arguments that a kernel makes its `Sink` of."""

    bias: Tensor | None
    residual: Tensor | None
    out: Tensor
    epilogue: Epilogue = ()

    @property
    def dtypes(self) -> list[torch.dtype | None]:
        return [None if each is None else each.dtype for each in self[:3]]

    def in_parts(self, count: int) -> "Result":
        """Room for plain sums over this many parts of the depth."""
        return Result(None, None, empty((count, self.out.numel()), torch.float32))

    def add_up(self, parts: "Result", columns: int) -> None:
        count, size = parts.out.shape
        threads = threads_for(max(count, 1) * size * ELEMENT_WORK // 8)
        tensors = scratch(threads * PART_FLOATS), parts.out, *self[:3]
        parts_kernel(threads, *tensors, count, size // columns, columns, epilogue=self.epilogue)
