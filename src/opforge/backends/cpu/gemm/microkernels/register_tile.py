"""The register tile for float32, bfloat16 and int16.

In each K step it loads a row of a panel, broadcasts one word of each left row, and adds their
products to MR x NR sums. That takes 3 registers a row, 3 for the panel and 1 for the broadcast.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .....jit import (
    FLOAT32,
    INT32,
    Operand,
    Pointer,
    Span,
    Value,
    Variable,
    blocks,
    ceil_div,
    combine_all,
    fma,
    largest_fit,
    loop,
    opaque,
    repeat_while,
    routine,
    split,
    target,
    when,
    zeros,
)
from ...tuning import LINE_FLOATS
from ..matrices import PANEL_VECTORS, Extent, Matrix, Panels, panel_columns
from ..prefetching import STEPS_BETWEEN_PREFETCHES, Region, prefetcher
from .record import Instruction

Tile = list[list[Value]]  # a vector of sums for each row and each vector of columns


class Scales(NamedTuple):
    """The factors that turn int32 sums into floats. Both are None if the sums need none."""

    rows: Pointer | None = None
    columns: Pointer | None = None


def multiplies_by_lanes() -> bool:
    """Says whether a multiply-add can take one lane of a register as a factor, as Arm's can.

    One load then serves several K steps. There a broadcast would also occupy a multiplier's pipe.
    """
    return target().name == "neon"


def sum_tile(
    instruction: Instruction,
    left: Matrix,
    right: Matrix,
    height: int,
    width: int,
    steps: Value,
    prefetch: Callable[[], None] | None = None,
    is_strided: bool = False,
) -> Tile:
    """Multiplies `height` rows of `left` by `width` vectors of `right`, in registers.

    The left operand `is_strided` if its K steps lie a run-time stride apart.
    """
    lanes = target().lanes
    rows = [left.row(row) for row in range(height)]
    has_int32_sums = instruction.sum_dtype is torch.int32
    # A small tile has too few sums to hide an FMA's latency, so alternate steps get their own.
    # A converting load takes a register, and so may a product of integers.
    capacity = 8 if has_int32_sums or right.start.dtype.itemsize < 4 else 12
    chains = max(n for n in (1, 2, 4) if n == 1 or n * height * width <= capacity)
    zero = zeros(lanes, INT32 if has_int32_sums else FLOAT32)
    sums = [[[Variable(zero) for _ in range(chains)] for _ in range(width)] for _ in rows]
    # A large tile needs no unrolling, and with it LLVM hoists loads until registers spill. It does
    # so sooner with a run-time stride.
    unroll = 4 if height * width <= capacity and not is_strided else chains

    has_adjacent_steps = not isinstance(left.column_stride, Value) and left.column_stride == 1
    at_once = 1  # the steps whose factors one load fetches
    if multiplies_by_lanes() and has_adjacent_steps:
        at_once = 4 if height * width <= capacity else 2
        unroll = at_once
        # Or LLVM would add up each row's address from the one before, in every step.
        rows = [left.start + opaque(row * left.row_stride) for row in range(height)]

    def factors_of(row: int, k: Value, count: int) -> list[Value]:
        if multiplies_by_lanes() and not isinstance(left.row_stride, Value):  # so rows are adjacent
            first = row - row % lanes
            if first + lanes <= height:
                return [split(rows[first][Span(k * left.column_stride, lanes)], lanes)[row - first]]
        return split(rows[row][Span(k * left.column_stride, count)], count)

    def add_step(k: Value, first_chain: int, count: int = 1) -> None:
        spans = [Span(at * lanes, lanes) for at in range(width)]
        columns = [[right.row(k + step)[at] for at in spans] for step in range(count)]
        for row, row_sums in enumerate(sums):
            for step, factor in enumerate(factors_of(row, k, count)):
                chain = (first_chain + step) % chains
                for column, partials in zip(columns[step], row_sums, strict=True):
                    partials[chain].set(instruction.emit(factor, column, partials[chain]))

    def add_steps(first: Operand, stop: Value) -> None:
        for k in loop(first, stop, unroll):
            for step in range(0, unroll, at_once):
                add_step(k + step, step, at_once)

    unrolled = steps - steps % unroll
    if prefetch:
        for first, count in blocks(0, unrolled, STEPS_BETWEEN_PREFETCHES):
            prefetch()
            add_steps(first, first + count)
    else:
        add_steps(0, unrolled)
    for k in loop(unrolled, steps):
        add_step(k, 0)
    return [[combine_all(partials) for partials in row_sums] for row_sums in sums]


def store_tile(tile: Tile, addend: Matrix, product: Matrix, scales: Scales | None = None) -> None:
    for row, sums in enumerate(tile):
        for vector, total in enumerate(sums):
            at = Span(vector * total.lanes, total.lanes)
            if scales and scales.rows and scales.columns:
                # The scales apply one after the other, since their product may underflow where the
                # result does not.
                scaled = total.to(FLOAT32) * scales.columns[at]
                product.row(row)[at] = fma(scaled, scales.rows[row], addend.row(row)[at])
            else:
                product.row(row)[at] = addend.row(row)[at] + total


def tile_heights(rows: Value, mr: int) -> Iterator[tuple[Value, int]]:
    """Covers the rows with the tallest tiles that fit. Yields each first row and height."""
    next_row = Variable(0)
    for row in repeat_while(next_row, rows):
        for height in largest_fit(rows - row, [mr, *range(min(mr - 1, 4), 0, -1)]):
            yield row, height
            next_row.set(row + height)


def tile_widths(columns: Value) -> Iterator[tuple[Value, int]]:
    """Yields the index of each panel, and its number of vectors."""
    vectors = ceil_div(columns, target().lanes)
    for panel in loop(0, ceil_div(vectors, PANEL_VECTORS)):
        for width in largest_fit(vectors - panel * PANEL_VECTORS, range(PANEL_VECTORS, 0, -1)):
            yield panel, width


@routine
def multiply_tiles(
    left: Matrix,
    right: Panels,
    addend: Matrix,
    product: Matrix,
    scales: Scales,
    extent: Extent,
    upcoming: Region,
    *,
    instruction: Instruction,
    mr: int,
    is_column_major: bool,
) -> None:
    """Computes product = addend + left @ right. Only `left` may be column-major."""
    left = left.transposed().row_major().transposed() if is_column_major else left.row_major()
    steps = extent.depth // instruction.kr
    prefetch = prefetcher(upcoming)
    for row, height in tile_heights(extent.rows, mr):
        strip = left.corner(row)
        for index, width in tile_widths(extent.columns):
            column = index * panel_columns()
            panel = Matrix(right.start + index * right.panel_stride, right.row_stride)
            before = addend.row_major().corner(row, column)
            after = product.row_major().corner(row, column)
            with when(steps >= STEPS_BETWEEN_PREFETCHES):  # or the lines could not arrive in time
                lines = range(0, width * target().lanes, LINE_FLOATS)
                for step, line in itertools.product(range(height), lines):
                    (after.row(step) + line).prefetch()
            is_full = (height, width) == (mr, PANEL_VECTORS)
            pause = prefetch if is_full else None
            tile = sum_tile(instruction, strip, panel, height, width, steps, pause)
            own_scales = Scales(
                scales.rows and scales.rows + row, scales.columns and scales.columns + column
            )
            store_tile(tile, before, after, own_scales)
