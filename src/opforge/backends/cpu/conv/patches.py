"""The matrix of an image's patches, as an operand of the product. It never exists in memory.

It has a row for each output pixel, which holds all that the pixel reads as (i, j, channel).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ....jit import (
    INT64,
    Address,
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
from ..arena import floats_on_stack, row_stride
from ..gemm.blocked import STRIP_ROWS
from ..gemm.blocking import WIDEST_BLOCK
from ..gemm.matrices import Extent, Matrix, Panels, Position, panel_columns
from ..gemm.packing import pack_panels
from ..gemm.prefetching import Region
from ..gemm.sources import Source
from .grids import Geometry, Grid, is_within

_PACKED_ROWS = 8  # so many are gathered at a time on their way to panels, and stay in L1


class Patches(NamedTuple):
    """The matrix of (pixels, terms) for one group of channels."""

    input: Address  # at the first channel of the group
    geometry: Geometry
    channels: Int

    def of_group(self, group: Value) -> "Patches":
        return self._replace(input=self.input + group * self.channels)

    def region(self, pixel: Value, term: Value, pixels: Value, terms: Value) -> Region:
        """Returns the memory under a strip's last tap. Earlier pixels read most of the rest."""
        geometry = self.geometry
        grid, out_grid, _, across = geometry
        itemsize = self.input.dtype.itemsize
        last = term + terms - 1
        tap = last // self.channels
        length = minimum(last % self.channels + 1, terms)
        image, y, x = out_grid.coordinates_of(pixel)
        row = geometry.input_y(y, tap // across.taps)
        offset = grid.offset(image, row, geometry.input_x(x, tap % across.taps))
        start = self.input + (offset + last % self.channels + 1 - length)
        step = across.stride * grid.column_stride
        is_one_run = step <= 2 * length
        runs = where(is_one_run, minimum(pixels, 1), pixels)
        run_length = where(is_one_run, pixels * step, length)
        return Region(start, runs, run_length * itemsize, step * itemsize)


@routine
def _gather(
    patches: Patches, buffer: Matrix, first_pixel: Int, first_term: Int, pixels: Int, terms: Int
) -> None:
    """Copies a strip of the patches. It writes whole vectors, and so up to one past each row.

    A *run* is the terms that are adjacent in the image: those of a tap, or of a row of taps.
    """
    input, geometry, channels = patches
    grid, out_grid, down, across = geometry
    lanes = target().lanes

    # Each pixel gets four words about its first tap: the offset, whether the pixel is inner, the
    # row, and the position among that row's terms.
    corners = on_stack(4 * STRIP_ROWS)
    last_i, last_j = down.taps - 1, across.taps - 1
    farthest = maximum(grid.offset(0, last_i * down.dilation, last_j * across.dilation), 0)
    for step, image, y, x in out_grid.walk(first_pixel, pixels):
        top, left = geometry.input_y(y), geometry.input_x(x)
        offset = grid.offset(image, top, left)
        # An inner pixel reads no padding, and may read up to a vector more than it needs.
        is_inner = grid.contains(top, left)
        is_inner &= grid.contains(geometry.input_y(y, last_i), geometry.input_x(x, last_j))
        is_inner &= offset + farthest + lanes <= grid.offset(image, grid.height - 1, grid.width - 1)
        for field, word in enumerate((offset, is_inner.to(INT64), top, left * channels)):
            corners[4 * step + field] = word

    joins_taps = (grid.column_stride == channels) & (across.dilation == 1)
    run_terms = where(joins_taps, across.taps, 1) * channels
    runs_across = where(joins_taps, 1, across.taps)
    run = Variable(first_term // run_terms)
    skipped = Variable(first_term % run_terms)  # the terms of the run that lie before the strip
    filled = Variable(0)
    for done in repeat_while(filled, terms):
        length = minimum(run_terms - skipped, terms - done)
        dy = run // runs_across * down.dilation
        dx = run % runs_across * across.dilation
        first = input + (grid.offset(0, dy, dx) + skipped)
        copy_offset = Variable(done)
        for corner in loop(0, 4 * pixels, 4):
            source = first + corners[corner]
            copy = buffer.start + copy_offset
            for skips_checks in either(corners[corner + 1] != 0):
                if skips_checks:
                    for term in loop(0, length - lanes, 2 * lanes):
                        copy[Span(term, 2 * lanes)] = source[Span(term, 2 * lanes)]
                    last = Span((length - 1) & -lanes, lanes)
                    copy[last] = source[last]
                    continue
                position = corners[corner + 3] + dx * channels + skipped
                is_inside = is_within(corners[corner + 2] + dy, grid.height)
                stop = where(is_inside, minimum(grid.width * channels - position, length), 0)
                for term in loop(0, length, lanes):
                    copy[Span(term, lanes)] = zeros(lanes)
                for at in vectors(maximum(-position, 0), stop):
                    copy[at.whole] = source[at]
            copy_offset += buffer.row_stride
        filled += length
        run += 1
        skipped.set(0)


class PixelRows(NamedTuple):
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


@dataclass(frozen=True, eq=False)
class LeftPatches(Source):
    """The left operand of a correlation. It gathers strips straight into the packer's `buffer`."""

    patches: Patches
    rows: PixelRows
    buffer: Matrix

    def read(self, at: Position, extent: Extent) -> Matrix:
        for step, count in blocks(0, extent.rows, where(self.rows.indices.exists, 1, extent.rows)):
            pixel = self.rows.pixel(at.row + step)
            _gather(self.patches, self.buffer.corner(step), pixel, at.k, count, extent.depth)
        return self.buffer

    def region(self, at: Position, extent: Extent) -> Region:
        return self.patches.region(at.row, at.k, extent.rows, extent.depth)


@dataclass(frozen=True, eq=False)
class RightPatches(Source):
    """The operand of the filters' gradient, whose depth is the pixels.

    It packs each block itself, into the right packer's `panels` of a given depth.
    """

    patches: Patches
    panels: Callable[[Value], Panels]

    def read(self, at: Position, extent: Extent) -> Panels:
        panels = self.panels(extent.depth)
        stride = row_stride(WIDEST_BLOCK + panel_columns())
        rows = Matrix(floats_on_stack(_PACKED_ROWS * stride), stride)
        for first, count in blocks(0, extent.depth, _PACKED_ROWS):
            _gather(self.patches, rows, at.k + first, at.column, count, extent.columns)
            pack_panels(rows, panels.from_step(first), count, extent.columns)
        return panels

    def region(self, at: Position, extent: Extent) -> Region:
        return self.patches.region(at.k, at.column, extent.depth, maximum(extent.columns, 1))
