"""What becomes of a product's sums: the bias that they start from, an epilogue, and the cast."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ....jit import (
    Address,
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
from ....runtime.recording import empty
from ....spec.epilogues import AFFINE, GATE, RESIDUAL, Epilogue
from ..arena import ThreadScratch
from ..axes import own_runs
from ..pointwise.activations import activated
from ..tuning import ELEMENT_WORK, STEP_VECTORS, threads_for
from .matrices import Matrix

_SUMMED_FLOATS = 1024  # that are added up at a time, and stay in L1


class SinkTensors(NamedTuple):
    """The tensors of a `Sink`, as a planner passes them. The first two may be None."""

    bias: Address
    residual: Address
    out: Address


class Spacing(Protocol):
    """Where the rows of a result lie, if not simply one after another."""

    @property
    def even_stride(self) -> Value:
        """The stride of the rows, or 0 if they are not evenly spaced."""

    def offset_of(self, row: Value) -> Value: ...


class Sink(NamedTuple):
    """A result in a kernel. `out` and the residual are (rows of all batches, columns)."""

    bias: Pointer | None
    residual: Pointer | None
    out: Pointer
    columns: Value
    epilogue: Epilogue
    spacing: Spacing | None = None

    def moved(self, elements: Value, columns: Operand = 0) -> "Sink":
        """Returns the sink from so many elements into the result, and columns into the bias."""
        return self._replace(
            bias=self.bias and self.bias + columns,
            residual=self.residual and self.residual + elements,
            out=self.out + elements,
        )

    def first_sums(self, column: Value, at: Span) -> Value:
        if self.bias and AFFINE not in self.epilogue:
            return (self.bias + column)[at]
        return zeros(at.lanes)

    def start(self, addend: Pointer, column: Value, width: Value) -> None:
        """Writes the row that sums start from, padded to whole vectors."""
        for at in vectors(0, width):
            addend[at.whole] = self.first_sums(column, at)

    def holds_sums(self, width: Value, granule: int) -> Value:
        """Says whether tiles, which write whole granules of float32, may sum in the result."""
        holds = (width % granule == 0) & (self.out.dtype is torch.float32)
        return holds & (self.spacing.even_stride != 0) if self.spacing else holds

    def sums_at(self, row: Value, column: Value) -> Matrix:
        stride = self.spacing.even_stride if self.spacing else self.columns
        return Matrix(self.out.view(torch.float32), stride).corner(row, column)

    def put(self, sums: Value, row_offset: Value, column: Value, at: Span) -> None:
        """Applies the epilogue to complete sums and stores them, which rounds them once."""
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
def add_parts_kernel(
    team: Team,
    scratch: ThreadScratch,
    parts: Pointer,
    result: SinkTensors,
    count: Int,
    rows: Int,
    columns: Int,
    *,
    epilogue: Epilogue,
) -> None:
    """Finishes a product whose depth was split among threads. `parts` is (count, rows, columns)."""
    sink = Sink(*result, columns, epilogue)
    sums = scratch.of_thread(team.thread)
    for row, start, stop in own_runs(team, rows, columns):
        for column, width in blocks(start, stop, _SUMMED_FLOATS):
            sink.start(sums, column, width)
            for part in loop(0, count):
                for at in vectors(0, width):
                    sums[at.whole] += (parts + (part * rows + row) * columns + column)[at]
            sink.finish(Matrix(sums, 0), row, column, Variable(1), width)


class Result(NamedTuple):
    """A result in a planner, from which a kernel makes its `Sink`."""

    bias: Tensor | None
    residual: Tensor | None
    out: Tensor
    epilogue: Epilogue = ()

    @property
    def tensors(self) -> SinkTensors:
        return SinkTensors(self.bias, self.residual, self.out)

    @property
    def dtypes(self) -> tuple[torch.dtype | None, ...]:
        return tuple(None if tensor is None else tensor.dtype for tensor in self[:3])

    def in_parts(self, count: int) -> "Result":
        """Returns room for plain sums over this many parts of the depth."""
        return Result(None, None, empty((count, self.out.numel()), torch.float32))

    def add_up(self, parts: "Result", columns: int) -> None:
        count, size = parts.out.shape
        threads = threads_for(max(count, 1) * size * ELEMENT_WORK // 8)
        scratch = ThreadScratch.allocate(threads, _SUMMED_FLOATS)
        rows = size // columns
        add_parts_kernel(
            threads, scratch, parts.out, self.tensors, count, rows, columns, epilogue=self.epilogue
        )
