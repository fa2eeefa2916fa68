"""Products that are bound by memory, since they use each element of an operand only a few times."""

from typing import NamedTuple

from ....jit import (
    INT64,
    Int,
    Pointer,
    Team,
    Value,
    blocks,
    ceil_div,
    constant,
    either,
    kernel,
    loop,
    target,
    vectors,
    when,
    where,
)
from ....spec.epilogues import Epilogue
from ..tuning import LINE_FLOATS
from .dots import dots
from .matrices import Matrix, Strides
from .sinks import Sink
from .sources import Left, Right, strip_stride
from .splits import Boxes, own_boxes
from .tiles import multiply_in_place


class ThinBlocking(NamedTuple):
    columns: Int
    depth: Int
    by_dots: Int  # whether the right operand's depth is its adjacent axis, and not its columns
    scratch_stride: Int


class Thin:
    """(rows, depth) times (depth, columns). Sums start from the scratch's first row."""

    def __init__(
        self,
        scratch: Pointer,
        blocking: ThinBlocking,
        left: Matrix,
        right: Matrix,
        rows: Value,
        depth: Value,
    ) -> None:
        self._addend, self._blocking, self._rows, self._depth = scratch, blocking, rows, depth
        self.sums = Matrix(scratch + blocking.columns, strip_stride(blocking.columns))
        factors = Matrix(self.sums.row(rows), strip_stride(blocking.depth))
        self._left, self._right = Left(left, factors), Right(right, factors.row(rows))

    def add(self, column: Value, width: Value, depth: tuple[Value, Value], last: Matrix) -> None:
        """Multiplies a block of columns into `last`, which for dot products has to be `sums`."""
        for takes_dots in either(self._blocking.by_dots != 0):
            if takes_dots:
                self._add_dots(self._right.matrix.corner(0, column), width, depth)
            else:
                self._add_tiles(last, column, width, depth)

    def _add_dots(self, right: Matrix, width: Value, depth: tuple[Value, Value]) -> None:
        lanes, rows, top = target().lanes, self._rows, constant(0, INT64)
        for row in loop(0, rows):
            for at in vectors(0, width):
                self.sums.row(row)[at.whole] = self._addend[at.whole]
        for k, size in blocks(*depth, self._blocking.depth):
            # A tail has to be padded.
            moves = (size % lanes != 0) | (constant(1, INT64) != self._left.matrix.column_stride)
            strip, weights = (
                self._left.strip(top, k, rows, size, moves),
                Matrix(right.row(k), right.column_stride),
            )
            dots(strip, weights, self.sums, (rows, width, size), lanes)

    def _add_tiles(
        self, last: Matrix, column: Value, width: Value, depth: tuple[Value, Value]
    ) -> None:
        lanes, rows, top = target().lanes, self._rows, constant(0, INT64)
        count = ceil_div(width, lanes)
        for k, size in blocks(*depth, self._blocking.depth):
            strip = self._left.strip(top, k, rows, size, top != 0)
            before = self.sums.unless(k == depth[0], Matrix(self._addend, 0))
            after = self.sums.unless(k + size == depth[1], last)
            # A row's last vector may run into the rows below it. Those lanes are never stored.
            may_overrun = (self._depth - k - size) * self._right.matrix.row_stride >= lanes
            columns = where(may_overrun, count * lanes, width)
            for block in self._right.block(k, column, size, columns, size > 0):
                multiply_in_place(strip, block, before, after, (rows, count, size))


@kernel
def thin_kernel(
    team: Team,
    scratch: Pointer,
    left: Pointer,
    right: Pointer,
    bias: Pointer | None,
    residual: Pointer | None,
    out: Pointer,
    boxes: Boxes,
    left_strides: Strides,
    right_strides: Strides,
    blocking: ThinBlocking,
    is_transposed: Int,
    *,
    epilogue: Epilogue,
) -> None:
    """`gemm_kernel` for a few rows, which are never split. It reads `right` once, where it lies.

    If `is_transposed`, so is each matrix of `out`, the bias goes by rows, and there is no epilogue:
    that serves a product with a few columns.
    """
    rows, sink = boxes.rows, Sink(bias, residual, out, boxes.columns, epilogue)
    for box in own_boxes(team, boxes, 1, LINE_FLOATS):
        operands = left_strides.matrix(left, box.batch), right_strides.matrix(right, box.batch)
        own = scratch + team.index * blocking.scratch_stride
        product, above = Thin(own, blocking, *operands, rows, boxes.depth), box.slab * rows
        for column, width in blocks(*box.columns, blocking.columns):
            for is_plain in either(is_transposed == 0):
                (sink if is_plain else sink._replace(bias=None)).start(own, column, width)
            is_direct = (blocking.by_dots == 0) & (is_transposed == 0)
            is_direct &= sink.holds_sums(width, target().lanes) & (not epilogue)
            last = product.sums.unless(is_direct, sink.sums_at(above, column))
            product.add(column, width, box.depth, last)
            with when(~is_direct & (is_transposed == 0)):
                sink.finish(product.sums, above, column, rows, width)
            with when(is_transposed != 0):
                result = out + above * boxes.columns + column * rows
                _store_transposed(product.sums, bias, result, rows, width)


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
    team: Team,
    left: Pointer,
    right: Pointer,
    out: Pointer,
    rows: Int,
    columns: Int,
    left_stride: Int,
) -> None:
    """One column times one row. That is all stores, which tiles would make out of order."""
    for row in loop(*team.share(rows)):
        factor, product = left[row * left_stride], out + row * columns
        for at in vectors(0, columns, unroll=4):
            product[at] = factor * right[at]
