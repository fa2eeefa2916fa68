"""The matrix of an image's patches, as an operand of the product. It never exists in memory.

It has a row for each output pixel, which holds all that the pixel reads as (i, j, channel).
"""

from typing import NamedTuple

import torch

from ....jit import (
    CACHE_LINE,
    INT64,
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    blocks,
    either,
    loop,
    maximum,
    minimum,
    repeat_while,
    routine,
    target,
    vectors,
    when,
    where,
    zeros,
)
from ....jit.foreign import on_stack
from ..gemm.matrices import Matrix, Panels
from ..gemm.packing import pack
from ..gemm.sources import strip_stride
from ..gemm.tiled import STRIP_ROWS
from ..gemm.tiles import Region
from ..gemm.tiling import WIDEST_BLOCK
from ..tuning import panel_columns
from .grids import Grid, Slide, is_within

_PACKED_ROWS = 8  # that are gathered at a time on their way to panels, and stay in L1


@routine
def _gather(
    input: Pointer,
    buffer: Pointer,
    grid: Grid,
    out_grid: Grid,
    down: Slide,
    across: Slide,
    channels: Int,
    first_pixel: Int,
    pixels: Int,
    first_term: Int,
    terms: Int,
    buffer_stride: Int,
) -> None:
    """Copies a strip of the patches. It writes whole vectors, and so up to one past each row.

    A *run* is the terms that are adjacent in the image: those of a tap, or of a row of taps.
    """
    lanes, corners = target().lanes, on_stack(4 * STRIP_ROWS)
    last_i, last_j = down.taps - 1, across.taps - 1
    farthest = maximum(grid.offset(0, last_i * down.dilation, last_j * across.dilation), 0)
    for step, image, y, x in out_grid.walk(first_pixel, pixels):
        top, left = down.reads(y), across.reads(x)
        offset = grid.offset(image, top, left)
        # An inner pixel reads no padding, and may read up to a vector more than it needs.
        is_inner = is_within(top, grid.height) & is_within(down.reads(y, last_i), grid.height)
        is_inner &= is_within(left, grid.width) & is_within(across.reads(x, last_j), grid.width)
        is_inner &= offset + farthest + lanes <= grid.offset(image, grid.height - 1, grid.width - 1)
        for field, each in enumerate((offset, is_inner.to(INT64), top, left * channels)):
            corners[4 * step + field] = each
    joins_taps = (across.dilation == 1) & (grid.column_stride == channels)
    run_terms = where(joins_taps, across.taps, 1) * channels
    runs_across = where(joins_taps, 1, across.taps)
    run, skipped = Variable(first_term // run_terms), Variable(first_term % run_terms)
    for done in repeat_while(filled := Variable(0), terms):
        length = minimum(run_terms - skipped, terms - done)
        dy, dx = run // runs_across * down.dilation, run % runs_across * across.dilation
        first, row = input + (grid.offset(0, dy, dx) + skipped), Variable(done)
        for corner in loop(0, 4 * pixels, 4):
            source, copy = first + corners[corner], buffer + row
            for is_quick in either(corners[corner + 1] != 0):
                if is_quick:
                    for term in loop(0, length - lanes, 2 * lanes):
                        copy[Span(term, 2 * lanes)] = source[Span(term, 2 * lanes)]
                    last = Span((length - 1) & -lanes, lanes)
                    copy[last] = source[last]
                    continue
                place = corners[corner + 3] + dx * channels + skipped  # among a row's terms
                is_inside = is_within(corners[corner + 2] + dy, grid.height)
                stop = where(is_inside, minimum(grid.width * channels - place, length), 0)
                for term in loop(0, length, lanes):
                    copy[Span(term, lanes)] = zeros(lanes)
                for at in vectors(maximum(-place, 0), stop):
                    copy[at.whole] = source[at]
            row += buffer_stride
        filled += length
        run += 1
        skipped.set(0)


class Patches(NamedTuple):
    input: Pointer  # at the first channel of a group
    grid: Grid
    out_grid: Grid
    down: Slide
    across: Slide
    channels: Value

    def gather(
        self, buffer: Matrix, pixel: Value, term: Value, pixels: Value, terms: Value
    ) -> None:
        geometry = *self.grid, *self.out_grid, *self.down, *self.across, self.channels
        _gather(self.input, buffer.start, *geometry, pixel, pixels, term, terms, buffer.row_stride)

    def region(self, pixel: Value, term: Value, pixels: Value, terms: Value) -> Region:
        """What these read under their last tap. Most of the rest was read by earlier pixels."""
        last, size = term + terms - 1, self.input.dtype.itemsize
        tap, length = last // self.channels, minimum(last % self.channels + 1, terms)
        image, y, x = self.out_grid.place_of(pixel)
        row = self.down.reads(y, tap // self.across.taps)
        offset = self.grid.offset(image, row, self.across.reads(x, tap % self.across.taps))
        start = self.input + (offset + last % self.channels + 1 - length)
        step = self.across.stride * self.grid.column_stride
        is_one_run = step <= 2 * length
        runs = where(is_one_run, minimum(pixels, 1), pixels)
        return Region(start, runs, where(is_one_run, pixels * step, length) * size, step * size)


class Rows(NamedTuple):
    """The pixel of each row of a product: the next in the grid, or in `indices` if that exists.

    It is the `Spacing` of the result.
    """

    grid: Grid
    indices: Pointer

    def pixel(self, row: Value) -> Value:
        pixel = Variable(row)
        with when(self.indices.exists):
            pixel.set(self.indices[row].to(INT64))
        return pixel.get()

    @property
    def even_stride(self) -> Value:
        return where(self.indices.exists, 0, self.grid.even_stride)

    def offset_of(self, row: Value) -> Value:
        return self.grid.offset_of(self.pixel(row))


class LeftPatches(NamedTuple):
    patches: Patches
    rows: Rows
    buffer: Matrix

    def strip(self, row: Value, k: Value, rows: Value, depth: Value) -> Matrix:
        for step, count in blocks(0, rows, where(self.rows.indices.exists, 1, rows)):
            pixel = self.rows.pixel(row + step)
            self.patches.gather(self.buffer.corner(step), pixel, k, count, depth)
        return self.buffer

    def region(self, row: Value, k: Value, rows: Value, depth: Value) -> Region:
        return self.patches.region(row, k, rows, depth)


class RightPatches(NamedTuple):
    """For the gradient of the weights, whose depth is the pixels."""

    patches: Patches
    buffer: Pointer

    def packed(self, k: Value, column: Value, depth: Value, columns: Value) -> Panels:
        panels = Panels(self.buffer, panel_columns(), depth * panel_columns())
        stride = strip_stride(WIDEST_BLOCK + panel_columns())
        rows = Matrix(on_stack(_PACKED_ROWS * stride // 2, CACHE_LINE).view(torch.float32), stride)
        for first, count in blocks(0, depth, _PACKED_ROWS):
            self.patches.gather(rows, k + first, column, count, columns)
            pack(rows, panels._replace(start=self.buffer + first * panel_columns()), count, columns)
        return panels

    def region(self, k: Value, column: Value, depth: Value, columns: Value) -> Region:
        return self.patches.region(k, column, depth, maximum(columns, 1))
