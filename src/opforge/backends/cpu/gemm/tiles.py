"""The register-tiled product that linear layers and the GRU share."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ....jit import (
    CACHE_LINE,
    FLOAT32,
    INT32,
    INT64,
    Count,
    Int,
    Operand,
    Pointer,
    Span,
    Value,
    Variable,
    blocks,
    ceil_div,
    combine_all,
    constant,
    either,
    fma,
    fma_int16,
    fma_pairs,
    largest_fit,
    loop,
    maximum,
    minimum,
    repeat_while,
    routine,
    target,
    when,
    where,
    zeros,
)
from ..tuning import LINE_FLOATS, PANEL_VECTORS, panel_columns, tile_rows
from .matrices import Matrix, Panels

# A full tile pauses after this many terms to ask for a few lines of what comes next. That is a
# line every 24 cycles, which is about what one core gets from memory.
_TERMS_BETWEEN_PREFETCHES = 32
_PREFETCH_BYTES = 8 * CACHE_LINE
_LONG_ROW_VECTORS = 32  # from here on, one row is quicker without tiles


class Region(NamedTuple):
    """Memory that will be needed soon: `runs` runs of `length` bytes, `stride` bytes apart."""

    start: Pointer
    runs: Operand
    length: Operand
    stride: Operand
    bursts: Operand = 1  # of lines, that a tile asks for in each of its pauses

    @staticmethod
    def of(matrix: Matrix, rows: Value, columns: Value) -> "Region":
        by_rows, size = constant(1, INT64) == matrix.column_stride, matrix.start.dtype.itemsize
        runs, length = where(by_rows, rows, columns), where(by_rows, columns, rows)
        stride = where(by_rows, matrix.row_stride, matrix.column_stride)
        return Region(matrix.start, runs, length * size, stride * size)

    def part(self, start: Value, stop: Value, whole: Value) -> "Region":
        """Its runs from start / whole to stop / whole."""
        first, last = (self.runs * each // whole for each in (start, stop))
        bytes_from = self.start.view(torch.uint8) + first * self.stride
        return self._replace(start=bytes_from, runs=last - first)

    def unless(self, condition: Value, other: "Region") -> "Region":
        start = self.start.view(torch.uint8).unless(condition, other.start.view(torch.uint8))
        sizes = (where(condition, *pair) for pair in zip(other[1:], self[1:], strict=True))
        return Region(start, *sizes)


def bursts_for(rows: Count, itemsize: int) -> Count:
    """With which a product of so many rows fetches as large a right operand as its own."""
    used = _TERMS_BETWEEN_PREFETCHES * panel_columns() * itemsize
    tiles = rows // tile_rows()
    asked = (maximum(tiles, 1) if isinstance(tiles, Value) else max(tiles, 1)) * _PREFETCH_BYTES
    return (asked + (used - 1)) // asked


class Lookahead:
    """Shares several regions among the products that run before they are needed."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions, self._current, self._done = regions, Variable(0), Variable(0)

    def take(self, runs: Value) -> Region:
        """At most this many of the runs that are left."""
        start, sizes = self._regions[0].start.view(torch.uint8), [constant(0, INT64)] * 3
        for index, region in enumerate(self._regions):
            is_current = self._current == index
            start = start.unless(is_current, region.start.view(torch.uint8))
            sizes = [where(is_current, *pair) for pair in zip(region[1:4], sizes, strict=True)]
        (total, length, stride), done = sizes, self._done.get()
        is_last = done + runs >= total
        self._current += is_last.to(INT64)
        self._done.set(where(is_last, 0, done + runs))
        return Region(start + done * stride, minimum(total - done, runs), length, stride)


def _prefetcher(
    start: Pointer, runs: Value, length: Value, stride: Value, bursts: Value
) -> Callable[[], None]:
    run, offset = Variable(0), Variable(0)

    def advance() -> None:
        burst = Variable(where(run < runs, 0, bursts))
        for done in repeat_while(burst, bursts):
            for line in range(0, _PREFETCH_BYTES, CACHE_LINE):
                (start + run * stride + minimum(offset + line, length - 1)).prefetch(level=2)
            is_done = offset + _PREFETCH_BYTES >= length
            run.set(run + is_done.to(INT64))
            offset.set(where(is_done, 0, offset + _PREFETCH_BYTES))
            burst.set(where(run < runs, done + 1, bursts))

    return advance


def _tile(
    left: Matrix,
    right: Matrix,
    height: int,
    width: int,
    depth: Value,
    prefetch: Callable[[], None] | None,
    multiply_add: Callable[[Value, Value, Value], Value],
    is_strided: bool = False,
) -> list[list[Value]]:
    """Multiplies `height` rows of `left` by `width` vectors of `right`, in registers."""
    lanes, rows = target().lanes, [left.row(row) for row in range(height)]
    # A small tile has too few sums to hide an FMA's latency, so alternate terms get their own.
    # A converting load takes a register, and so may a product of integers.
    capacity = 12 if right.start.dtype is torch.float32 and multiply_add is not fma_int16 else 8
    chains = max(n for n in (1, 2, 4) if n == 1 or n * height * width <= capacity)
    zero = zeros(lanes, INT32 if multiply_add is fma_int16 else FLOAT32)
    sums = [[[Variable(zero) for _ in range(chains)] for _ in range(width)] for _ in rows]

    def accumulate(k: Value, chain: int) -> None:
        columns = [right.row(k)[Span(at * lanes, lanes)] for at in range(width)]
        for row, row_sums in zip(rows, sums, strict=True):
            factor = row[k * left.column_stride]
            for column, partials in zip(columns, row_sums, strict=True):
                partials[chain].set(multiply_add(factor, column, partials[chain]))

    def accumulate_all(first: Operand, stop: Value) -> None:
        for k in loop(first, stop, unroll):
            for step in range(unroll):
                accumulate(k + step, step % chains)

    # A large tile needs no unrolling, and with it LLVM hoists loads until registers spill. It does
    # so sooner where the terms lie a run-time stride apart.
    unroll = 4 if height * width <= capacity and not is_strided else chains
    unrolled = depth - depth % unroll
    if prefetch and (height, width) == (tile_rows(multiply_add is fma_int16), PANEL_VECTORS):
        for first, count in blocks(0, unrolled, _TERMS_BETWEEN_PREFETCHES):
            prefetch()
            accumulate_all(first, first + count)
    else:
        accumulate_all(0, unrolled)
    for k in loop(unrolled, depth):
        accumulate(k, 0)
    return [[combine_all(partials) for partials in row_sums] for row_sums in sums]


def _heights(rows: Value, tallest: int) -> Iterator[tuple[Value, int]]:
    """Covers the rows with the tallest tiles that fit. Yields (first row, height)."""
    next_row = Variable(0)
    for row in repeat_while(next_row, rows):
        for height in largest_fit(rows - row, [tallest, *range(min(tallest - 1, 4), 0, -1)]):
            yield row, height
            next_row.set(row + height)


def _widths(vectors: Value) -> Iterator[tuple[Value, int]]:
    """Yields each panel, and its number of vectors."""
    for panel in loop(0, ceil_div(vectors, PANEL_VECTORS)):
        for width in largest_fit(vectors - panel * PANEL_VECTORS, range(PANEL_VECTORS, 0, -1)):
            yield panel, width


def _store(tile: list[list[Value]], before: Matrix, after: Matrix) -> None:
    for step, sums in enumerate(tile):
        for place, total in enumerate(sums):
            at = Span(place * total.lanes, total.lanes)
            after.row(step)[at] = before.row(step)[at] + total


def _store_scaled(
    tile: list[list[Value]], rows: Pointer, columns: Pointer, before: Matrix, after: Matrix
) -> None:
    """One scale after the other, since their product may underflow where the result does not."""
    for step, sums in enumerate(tile):
        for place, total in enumerate(sums):
            at = Span(place * total.lanes, total.lanes)
            scaled = total.to(FLOAT32) * columns[at]
            after.row(step)[at] = fma(scaled, rows[step], before.row(step)[at])


@routine
def _multiply(
    left: Pointer,
    right: Pointer,
    addend: Pointer,
    product: Pointer,
    row_scales: Pointer | None,
    column_scales: Pointer | None,
    upcoming: Pointer,
    rows: Int,
    vectors: Int,
    depth: Int,
    left_stride: Int,
    right_stride: Int,
    panel_stride: Int,
    addend_stride: Int,
    product_stride: Int,
    upcoming_runs: Int,
    upcoming_length: Int,
    upcoming_stride: Int,
    bursts: Int,
    *,
    pairs: bool,
    transposed: bool = False,
) -> None:
    prefetch = _prefetcher(upcoming, upcoming_runs, upcoming_length, upcoming_stride, bursts)
    in_integers = row_scales or product.dtype is torch.int32
    multiply_add = fma_int16 if in_integers else fma_pairs if pairs else fma
    for row, height in _heights(rows, tile_rows(multiply_add is fma_int16)):
        strip = Matrix(left, *((1, left_stride) if transposed else (left_stride, 1))).corner(row)
        for panel, width in _widths(vectors):
            columns = Matrix(right + panel * panel_stride, right_stride)
            before = Matrix(addend, addend_stride).corner(row, panel * panel_columns())
            after = Matrix(product, product_stride).corner(row, panel * panel_columns())
            with when(depth >= _TERMS_BETWEEN_PREFETCHES):  # or the lines could not arrive
                for step, column in itertools.product(
                    range(height), range(0, width * target().lanes, LINE_FLOATS)
                ):
                    (after.row(step) + column).prefetch()
            tile = _tile(strip, columns, height, width, depth, prefetch, multiply_add)
            if row_scales and column_scales:
                _store_scaled(
                    tile, row_scales + row, column_scales + panel * panel_columns(), before, after
                )
            else:
                _store(tile, before, after)


def multiply(
    left: Matrix,
    right: Panels,
    addend: Matrix,
    product: Matrix,
    sizes: tuple[Value, Value, Value],
    upcoming: Region,
    pairs: bool = False,
    transposed: bool = False,
    scales: tuple[Pointer, Pointer] | None = None,
) -> None:
    """product = addend + left @ right. `sizes` are (rows, vectors of columns, depth).

    Every matrix has adjacent columns, and all but `right` are float32. The addend is typically
    the product itself, or a bias with a row stride of 0. Meanwhile `upcoming` is fetched into L2.
    With `pairs`, each float32 place in `left` and `right` holds two bfloat16 terms of the sum.
    If `transposed`, it is the transpose of `left` that is multiplied.
    With `scales`, for the rows and for the columns, each place holds two int16 terms. So it does
    if the addend and the product are int32, and the sums are then exact.
    """
    _multiply(
        *(left.start, right.start, addend.start, product.start, *(scales or (None, None))),
        upcoming.start.view(torch.uint8),
        *(
            *sizes,
            left.row_stride,
            *right[1:],
            addend.row_stride,
            product.row_stride,
            *upcoming[1:],
        ),
        pairs=pairs,
        transposed=transposed,
    )


def _sweep(
    left: Matrix, right: Matrix, addend: Pointer, product: Pointer, vectors: Value, depth: Value
) -> None:
    """One row, given as a column. Its factors stay in registers while rows of `right` pass by."""
    lanes, done = target().lanes, Variable(0)
    for k in repeat_while(done, depth):
        before = product.unless(k == 0, addend)
        for count in largest_fit(depth - k, (8, 4, 2, 1)):
            factors = [left.row(k + step)[0].broadcast(lanes) for step in range(count)]
            rows = [right.row(k + step) for step in range(count)]
            for column in loop(0, vectors * lanes, lanes):
                total = before[at := Span(column, lanes)]
                for factor, row in zip(factors, rows, strict=True):
                    total = fma(factor, row[at], total)
                product[at] = total
            done.set(k + count)


@routine
def _multiply_in_place(
    left: Pointer,
    right: Pointer,
    addend: Pointer,
    product: Pointer,
    rows: Int,
    vectors: Int,
    depth: Int,
    left_row_stride: Int,
    left_depth_stride: Int,
    right_stride: Int,
    panel_stride: Int,
    addend_stride: Int,
    product_stride: Int,
) -> None:
    is_long_row = (rows == 1) & (panel_stride == panel_columns()) & (vectors >= _LONG_ROW_VECTORS)
    for sweeps in either(is_long_row):
        if sweeps:
            factors = Matrix(left, left_depth_stride)
            _sweep(factors, Matrix(right, right_stride), addend, product, vectors, depth)
            continue
        for panel, width in _widths(vectors):
            columns = Matrix(right + panel * panel_stride, right_stride)
            for row, height in _heights(rows, tile_rows()):
                strip = Matrix(left, left_row_stride, left_depth_stride).corner(row)
                before = Matrix(addend, addend_stride).corner(row, panel * panel_columns())
                after = Matrix(product, product_stride).corner(row, panel * panel_columns())
                tile = _tile(strip, columns, height, width, depth, None, fma, is_strided=True)
                _store(tile, before, after)


def multiply_in_place(
    left: Matrix, right: Panels, addend: Matrix, product: Matrix, sizes: tuple[Value, Value, Value]
) -> None:
    """`multiply` for a few rows with any strides, and a `right` that streams in from memory.

    All the rows use a panel while it is in L1. Asking for lines ahead only hinders the CPU's own
    prefetcher here.
    """
    strides = *left[1:], *right[1:], addend.row_stride, product.row_stride
    _multiply_in_place(left.start, right.start, addend.start, product.start, *sizes, *strides)
