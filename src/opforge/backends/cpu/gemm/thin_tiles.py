"""Register tiles for a few rows, on a right operand that streams in from memory unpacked."""

import torch

from ....jit import (
    Pointer,
    Span,
    Value,
    Variable,
    ceil_div,
    either,
    fma,
    largest_fit,
    loop,
    repeat_while,
    routine,
    target,
)
from .matrices import Extent, Matrix, Panels, panel_columns
from .microkernels.register_tile import store_tile, sum_tile, tile_heights, tile_widths
from .microkernels.table import select

_LONG_ROW_VECTORS = 32  # from here on, one row is quicker without tiles


def _multiply_row(
    left: Matrix, right: Matrix, addend: Pointer, product: Pointer, columns: Value, depth: Value
) -> None:
    """Multiplies one row, whose factors stay in registers while rows of `right` pass by."""
    lanes = target().lanes
    done = Variable(0)
    for k in repeat_while(done, depth):
        before = product.unless(k == 0, addend)
        for count in largest_fit(depth - k, (8, 4, 2, 1)):
            factors = [left.corner(0, k + step).start[0].broadcast(lanes) for step in range(count)]
            rows = [right.row(k + step) for step in range(count)]
            for column in loop(0, columns, lanes):
                total = before[at := Span(column, lanes)]
                for factor, row in zip(factors, rows, strict=True):
                    total = fma(factor, row[at], total)
                product[at] = total
            done.set(k + count)


@routine
def multiply_in_place(
    left: Matrix, right: Panels, addend: Matrix, product: Matrix, extent: Extent
) -> None:
    """Computes product = addend + left @ right in whole vectors, with any strides in `left`.

    All the rows use a panel while it is in L1. Asking for lines ahead only hinders the CPU's own
    prefetcher here.
    """
    floats = select(torch.float32)
    rows, columns, depth = extent
    is_long = ceil_div(columns, target().lanes) >= _LONG_ROW_VECTORS
    for is_one_row in either((rows == 1) & (right.panel_stride == panel_columns()) & is_long):
        if is_one_row:
            matrix = Matrix(right.start, right.row_stride)
            _multiply_row(left, matrix, addend.start, product.start, columns, depth)
            continue
        for index, width in tile_widths(columns):
            column = index * panel_columns()
            panel = Matrix(right.start + index * right.panel_stride, right.row_stride)
            for row, height in tile_heights(rows, floats.mr):
                strip = left.corner(row)
                before = addend.row_major().corner(row, column)
                after = product.row_major().corner(row, column)
                tile = sum_tile(
                    floats.instruction, strip, panel, height, width, depth, is_strided=True
                )
                store_tile(tile, before, after)
