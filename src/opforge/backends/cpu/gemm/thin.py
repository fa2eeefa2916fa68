"""Products that are bound by memory, since they use each element of an operand only a few times."""

from typing import Any, NamedTuple

from ....jit import (
    BOOL,
    Int,
    Pointer,
    Team,
    Value,
    blocks,
    ceil_div,
    constant,
    either,
    fma,
    kernel,
    largest_fit,
    loop,
    target,
    vectors,
    when,
    where,
)
from ....spec.epilogues import Epilogue
from ..arena import Arena, ThreadScratch
from ..tuning import LINE_FLOATS, STEP_VECTORS
from .dots import add_dots
from .matrices import Extent, Matrix, MatrixBatch, Range
from .packing import panels_or_copy, strip_or_copy
from .partitions import Partitioning, own_partitions
from .sinks import Sink, SinkTensors
from .thin_tiles import multiply_in_place

MOST_OUTER_TERMS = 4


class ThinBlocks(NamedTuple):
    most_rows: Int  # that the workspace has room for
    nc: Int
    kc: Int
    takes_dots: Int  # whether the right operand is column-major, so that a sum is a dot product


class ThinWorkspace:
    """One thread's buffers. A planner asks for the `size` alone."""

    def __init__(self, sizes: ThinBlocks, start: Any = 0) -> None:
        arena = Arena(start)
        self.sizes = sizes
        self.bias_row = arena.take(sizes.nc)
        self.sums = arena.matrix(sizes.most_rows, sizes.nc)
        self.strip = arena.matrix(sizes.most_rows, sizes.kc)
        self.block = arena.take((1 - sizes.takes_dots) * sizes.kc * sizes.nc)
        self.size = arena.size


class ThinProduct(NamedTuple):
    """A product of (rows, depth) by (depth, columns), whose sums start from the bias row."""

    workspace: ThinWorkspace
    left: Matrix
    right: Matrix
    rows: Value
    depth: Value

    def multiply(self, column: Value, width: Value, terms: Range, product: Matrix) -> None:
        """Multiplies a block of columns. For dot products, `product` must be `workspace.sums`."""
        for takes_dots in either(self.workspace.sizes.takes_dots != 0):
            if takes_dots:
                self._by_dots(self.right.corner(0, column), width, terms)
            else:
                self._by_tiles(self.right.corner(0, column), width, terms, product)

    def _strip(self, k: Value, depth: Value, must_copy: Value) -> Matrix:
        return strip_or_copy(
            self.left.corner(0, k), self.workspace.strip, self.rows, depth, must_copy
        )

    def _by_dots(self, right: Matrix, width: Value, terms: Range) -> None:
        lanes = target().lanes
        own = self.workspace
        for row in loop(0, self.rows):
            for at in vectors(0, width):
                own.sums.row(row)[at.whole] = own.bias_row[at.whole]
        for k, depth in blocks(*terms, own.sizes.kc):
            needs_padding = depth % lanes != 0
            strip = self._strip(k, depth, needs_padding | (self.left.column_stride != 1))
            weights = right.corner(k).transposed()
            add_dots(strip, weights, own.sums, Extent(self.rows, width, depth), lanes)

    def _by_tiles(self, right: Matrix, width: Value, terms: Range, product: Matrix) -> None:
        lanes = target().lanes
        own = self.workspace
        for k, depth in blocks(*terms, own.sizes.kc):
            strip = self._strip(k, depth, must_copy=constant(0, BOOL))
            before = own.sums.unless(k == terms[0], Matrix(own.bias_row, 0))
            after = own.sums.unless(k + depth == terms[1], product)
            # A row's last vector may run into the rows below it. Those lanes are never stored.
            may_overrun = (self.depth - k - depth) * right.row_stride >= lanes
            columns = where(may_overrun, ceil_div(width, lanes) * lanes, width)
            for block in panels_or_copy(right.corner(k), own.block, depth, columns, depth > 0):
                multiply_in_place(strip, block, before, after, Extent(self.rows, width, depth))


@kernel
def thin_kernel(
    team: Team,
    scratch: ThreadScratch,
    left: MatrixBatch,
    right: MatrixBatch,
    result: SinkTensors,
    partitioning: Partitioning,
    sizes: ThinBlocks,
    is_transposed: Int,
    *,
    epilogue: Epilogue,
) -> None:
    """Does what `gemm_kernel` does, for a few rows. It reads `right` once, in place.

    If `is_transposed`, so is each matrix of `out`, the bias goes by rows, and there is no epilogue:
    that serves a product with a few columns.
    """
    _, rows, columns, depth = partitioning.shape
    sink = Sink(*result, columns, epilogue)
    own = ThinWorkspace(sizes, scratch.of_thread(team.thread))
    for partition in own_partitions(team, partitioning, Extent(1, LINE_FLOATS, 1)):
        operands = left.matrix(partition.batch), right.matrix(partition.batch)
        product = ThinProduct(own, *operands, rows, depth)
        top = partition.result_index * rows
        for column, width in blocks(*partition.columns, sizes.nc):
            for is_plain in either(is_transposed == 0):
                (sink if is_plain else sink._replace(bias=None)).start(own.bias_row, column, width)
            is_direct = (sizes.takes_dots == 0) & (is_transposed == 0)
            is_direct &= sink.holds_sums(width, target().lanes) & (not epilogue)
            sums = own.sums.unless(is_direct, sink.sums_at(top, column))
            product.multiply(column, width, partition.depth, sums)
            with when(~is_direct & (is_transposed == 0)):
                sink.finish(own.sums, top, column, rows, width)
            with when(is_transposed != 0):
                out = result.out + top * columns + column * rows
                _store_transposed(own.sums, result.bias, out, rows, width)


def _store_transposed(
    sums: Matrix, bias: Pointer | None, out: Pointer, rows: Value, columns: Value
) -> None:
    if bias:
        for row in loop(0, rows):
            for at in vectors(0, columns):
                sums.row(row)[at.whole] += bias[row]
    for is_vector in either(rows == 1):
        if is_vector:
            for at in vectors(0, columns):
                out[at] = sums.start[at.whole]
            continue
        for column in loop(0, columns):
            for row in loop(0, rows):
                out[column * rows + row] = sums.row(row)[column]


@kernel
def outer_kernel(
    team: Team, left: Matrix, right: Matrix, bias: Pointer | None, out: Pointer, extent: Extent
) -> None:
    """Adds up a few outer products. That is all stores, which tiles would make out of order.

    The columns of `right` are adjacent.
    """
    rows, columns, depth = extent
    for terms in largest_fit(depth, range(MOST_OUTER_TERMS, 0, -1)):
        for row in loop(*team.share(rows)):
            factors = [left.corner(row, k).start[0] for k in range(terms)]
            product = out + row * columns
            for at in vectors(0, columns, joined=STEP_VECTORS):
                total = factors[0] * right.start[at]
                for k in range(1, terms):
                    total = fma(factors[k], right.row(k)[at], total)
                product[at] = total + bias[at] if bias else total
