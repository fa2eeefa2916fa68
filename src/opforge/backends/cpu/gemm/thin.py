"""Products that are bound by memory, since they use each element of an operand only a few times."""

import torch

from ....jit import (
    Int,
    Pointer,
    Team,
    Value,
    blocks,
    ceil_div,
    either,
    kernel,
    loop,
    target,
    vectors,
    when,
    where,
    zeros,
)
from ..tuning import LINE_FLOATS
from .dots import dots
from .matrices import Matrix, Strides
from .packing import pack_rows
from .splits import Boxes, own_boxes
from .tiled import fill_addend, right_block, strip_stride
from .tiles import multiply_in_place


@kernel
def thin_kernel(
    team: Team,
    scratch: Pointer,
    left: Pointer,
    right: Pointer,
    bias: Pointer | None,
    out: Pointer,
    boxes: Boxes,
    left_strides: Strides,
    right_strides: Strides,
    block_columns: Int,
    block_depth: Int,
    by_dots: Int,
    is_transposed: Int,
    scratch_stride: Int,
) -> None:
    """`gemm_kernel` for a few rows, which are never split. It reads `right` once, where it lies.

    Its depth is the adjacent axis if `by_dots`, and else its columns are. If `is_transposed`, so is
    each matrix of `out`, and the bias goes by rows: that serves a product with a few columns.
    """
    lanes, rows = target().lanes, boxes.rows
    addend = scratch + team.index * scratch_stride
    sums = Matrix(addend + block_columns, strip_stride(block_columns))
    factors = Matrix(sums.row(rows), strip_stride(block_depth))
    room = factors.row(rows)

    def add_dots(a: Matrix, b: Matrix, width: Value, depth: tuple[Value, Value]) -> None:
        for row in loop(0, rows):
            for at in vectors(0, width):
                sums.row(row)[at.whole] = addend[at.whole]
        for k, size in blocks(*depth, block_depth):
            is_ready = (size % lanes == 0) & (a.column_stride == 1)  # with no tail to pad
            strip = _as_floats(a.corner(0, k), factors, rows, size, is_ready)
            weights = Matrix(b.row(k), b.column_stride)
            dots(strip, weights, sums, (rows, width, size), lanes)

    def add_tiles(
        a: Matrix, b: Matrix, last: Matrix, width: Value, depth: tuple[Value, Value]
    ) -> None:
        count = ceil_div(width, lanes)
        for k, size in blocks(*depth, block_depth):
            strip = _as_floats(a.corner(0, k), factors, rows, size, size > 0)
            before = sums.unless(k == depth[0], Matrix(addend, 0))
            after = sums.unless(k + size == depth[1], last)
            # A row's last vector may run into the rows below it. Those lanes are never stored.
            may_overrun = (boxes.depth - k - size) * b.row_stride >= lanes
            columns = where(may_overrun, count * lanes, width)
            for block in right_block(b.corner(k), room, size, columns, size > 0, False):
                multiply_in_place(strip, block, before, after, (rows, count, size))

    for box in own_boxes(team, boxes, 1, LINE_FLOATS):
        a, b = left_strides.matrix(left, box.batch), right_strides.matrix(right, box.batch)
        result = out + box.slab * rows * boxes.columns
        is_biased = box.depth[0] == 0
        for column, width in blocks(*box.columns, block_columns):
            fill_addend(addend, bias and bias + column, width, is_biased & (is_transposed == 0))
            c = Matrix(result, boxes.columns).corner(0, column)
            is_direct = (by_dots == 0) & (is_transposed == 0) & (width % lanes == 0)
            is_direct &= out.dtype is torch.float32
            for takes_dots in either(by_dots != 0):
                if takes_dots:
                    add_dots(a, b.corner(0, column), width, box.depth)
                else:
                    last = sums.unless(is_direct, c._replace(start=c.start.view(torch.float32)))
                    add_tiles(a, b.corner(0, column), last, width, box.depth)
            with when(~is_direct):
                for row in loop(0, rows):
                    shift = zeros(1)
                    if bias:
                        offset = where(is_transposed != 0, row, 0)
                        shift = where(is_biased & (is_transposed != 0), bias[offset], 0.0)
                    for at in vectors(0, width):
                        total = sums.row(row)[at.whole] + shift
                        for is_spread in either((is_transposed != 0) & (rows > 1)):
                            if is_spread:
                                sums.row(row)[at.whole] = total
                            else:
                                c.row(row)[at] = total
                with when((is_transposed != 0) & (rows > 1)):
                    _store_transposed(sums, result + column * rows, rows, width)


def _as_floats(source: Matrix, room: Matrix, rows: Value, depth: Value, is_ready: Value) -> Matrix:
    """The matrix where it lies if it is float32 and `is_ready`, or else packed into `room`."""
    if source.start.dtype is not torch.float32:
        pack_rows(source, room, rows, depth)
        return room
    with when(~is_ready):
        pack_rows(source, room, rows, depth)
    return room.unless(is_ready, source)


def _store_transposed(sums: Matrix, out: Pointer, rows: Value, columns: Value) -> None:
    for column in loop(0, columns):
        for row in loop(0, rows):
            out[column * rows + row] = sums.row(row)[column]


@kernel
def outer_kernel(
    team: Team,
    _: Pointer,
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
