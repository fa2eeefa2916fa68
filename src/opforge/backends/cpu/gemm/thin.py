"""Products that are bound by memory, since they use each element of an operand only a few times."""

from ....jit import (
    Int,
    Pointer,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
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
    block_columns: Int,
    block_depth: Int,
    by_dots: Int,
    is_transposed: Int,
    scratch_stride: Int,
    *,
    epilogue: Epilogue,
) -> None:
    """`gemm_kernel` for a few rows, which are never split. It reads `right` once, where it lies.

    Its depth is the adjacent axis if `by_dots`, and else its columns are. If `is_transposed`, so is
    each matrix of `out`, the bias goes by rows, and there is no epilogue: that serves a product
    with a few columns.
    """
    lanes, rows, top = target().lanes, boxes.rows, Variable(0).get()
    sink = Sink(bias, residual, out, boxes.columns, epilogue)
    addend = scratch + team.index * scratch_stride
    sums = Matrix(addend + block_columns, strip_stride(block_columns))
    factors = Matrix(sums.row(rows), strip_stride(block_depth))

    def add_dots(a: Left, b: Matrix, width: Value, depth: tuple[Value, Value]) -> None:
        for row in loop(0, rows):
            for at in vectors(0, width):
                sums.row(row)[at.whole] = addend[at.whole]
        for k, size in blocks(*depth, block_depth):
            moves = (size % lanes != 0) | (left_strides.column != 1)  # a tail has to be padded
            weights = Matrix(b.row(k), b.column_stride)
            dots(a.strip(top, k, rows, size, moves), weights, sums, (rows, width, size), lanes)

    def add_tiles(
        a: Left, b: Right, last: Matrix, column: Value, width: Value, depth: tuple[Value, Value]
    ) -> None:
        count = ceil_div(width, lanes)
        for k, size in blocks(*depth, block_depth):
            strip = a.strip(top, k, rows, size, top != 0)
            before = sums.unless(k == depth[0], Matrix(addend, 0))
            after = sums.unless(k + size == depth[1], last)
            # A row's last vector may run into the rows below it. Those lanes are never stored.
            may_overrun = (boxes.depth - k - size) * right_strides.row >= lanes
            columns = where(may_overrun, count * lanes, width)
            for block in b.block(k, column, size, columns, size > 0):
                multiply_in_place(strip, block, before, after, (rows, count, size))

    for box in own_boxes(team, boxes, 1, LINE_FLOATS):
        a = Left(left_strides.matrix(left, box.batch), factors)
        b = Right(right_strides.matrix(right, box.batch), factors.row(rows))
        above = box.slab * rows
        for column, width in blocks(*box.columns, block_columns):
            for is_plain in either(is_transposed == 0):
                (sink if is_plain else sink._replace(bias=None)).start(addend, column, width)
            is_direct = (by_dots == 0) & (is_transposed == 0) & sink.holds_sums(width, lanes)
            is_direct &= not epilogue
            for takes_dots in either(by_dots != 0):
                if takes_dots:
                    add_dots(a, b.matrix.corner(0, column), width, box.depth)
                else:
                    last = sums.unless(is_direct, sink.sums_at(above, column))
                    add_tiles(a, b, last, column, width, box.depth)
            with when(~is_direct & (is_transposed == 0)):
                sink.finish(sums, above, column, rows, width)
            with when(is_transposed != 0):
                result = out + above * boxes.columns + column * rows
                _store_transposed(sums, bias, result, rows, width)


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
