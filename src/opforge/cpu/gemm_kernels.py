"""The kernels behind `gemm.py`: cache-blocked tiles, and two for shapes too thin for those."""

from collections.abc import Iterator

import torch

from ..jit import (
    Count,
    Int,
    Pointer,
    Team,
    Value,
    blocks,
    ceil_div,
    either,
    kernel,
    loop,
    minimum,
    target,
    vectors,
    when,
    where,
    zeros,
)
from .dots import dots
from .matrices import Matrix, Panels
from .packing import pack, pack_rows
from .tiles import Region, multiply
from .tuning import LINE_FLOATS, padded, panel_columns, tile_rows

STRIP_ROWS = 32  # of the left operand, packed at a time: whole cache lines if it is transposed
STAGED_ROWS = 16 * STRIP_ROWS
DOT_COLUMNS = 64


def strip_stride(block_depth: Count) -> Count:
    """One more cache line keeps the rows of a strip in different sets of the L1 cache."""
    return padded(block_depth) + LINE_FLOATS


def _left_strip(source: Matrix, room: Matrix, rows: Value, depth: Value, pairs: bool) -> Matrix:
    """The strip as float32 places with adjacent columns: packed into `room` only if need be."""
    if source.start.dtype is not torch.float32 and not pairs:
        pack_rows(source, room, rows, depth)
        return room
    assert isinstance(source.row_stride, Value) and isinstance(source.column_stride, Value)
    terms = 1 + pairs
    moves = (source.column_stride != 1) | (source.row_stride % terms != 0)
    with when(moves):
        pack_rows(source, room, rows, depth, pairs)
    stride = where(moves, room.row_stride, source.row_stride // terms)
    return Matrix(source.start.view(torch.float32).unless(moves, room.start), stride)


def right_block(
    source: Matrix, room: Pointer, depth: Value, columns: Value, in_place: Value, pairs: bool
) -> Iterator[Panels]:
    """Traces the caller's body for both cases, since the block's dtype may differ between them."""
    for stays in [False] if pairs else either(in_place & (columns % target().lanes == 0)):
        if stays:
            yield Panels(source.start, source.row_stride, panel_columns())
        else:
            panels = Panels(room, panel_columns(), depth * panel_columns())
            pack(source, panels, depth, columns, pairs="rows" if pairs else None)
            yield panels


@kernel
def gemm_kernel(
    team: Team,
    scratch: Pointer,
    left: Pointer,
    right: Pointer,
    bias: Pointer | None,
    out: Pointer,
    batches: Int,
    rows: Int,
    columns: Int,
    depth: Int,
    left_batch_stride: Int,
    left_row_stride: Int,
    left_depth_stride: Int,
    right_batch_stride: Int,
    right_depth_stride: Int,
    right_column_stride: Int,
    row_parts: Int,
    column_parts: Int,
    depth_parts: Int,
    block_columns: Int,
    block_depth: Int,
    right_in_place: Int,
    scratch_stride: Int,
    *,
    packed: bool,
    pairs: bool,
) -> None:
    """out = left @ right + bias, for left (batches, rows, depth), right (batches, depth, columns).

    Each task is a box of rows x columns x depth, so that no thread waits for another. `out` is
    (depth_parts, batches, rows, columns), and its first axis is left to be summed. A block of the
    right operand stays in L2 while strips of the left pass by. If the right operand is `packed`,
    it is in panels already, and its strides are ignored. With `pairs`, both are bfloat16, and
    `depth` counts pairs of terms.
    """
    lanes, panel, terms = target().lanes, panel_columns(), 1 + pairs
    first_addend = scratch + team.index * scratch_stride
    strip_room = Matrix(first_addend + block_columns, strip_stride(block_depth))
    block_room = strip_room.row(STRIP_ROWS)
    staging = Matrix(block_room + block_depth * block_columns, block_columns)

    def accumulate(
        a: Matrix, b: Panels, sums: Matrix, sizes: tuple[Value, ...], is_first: Value
    ) -> None:
        extent, width, size = sizes
        for row, height in blocks(0, extent, STRIP_ROWS):
            strip = _left_strip(a.corner(row), strip_room, height, size, pairs)
            partial = sums.corner(row)
            addend = Matrix(
                partial.start.unless(is_first, first_addend), where(is_first, 0, sums.row_stride)
            )
            below = Region.of(
                a.corner(row + height), minimum(extent - row - height, STRIP_ROWS), size * terms
            )
            multiply(
                strip, b, addend, partial, (height, ceil_div(width, lanes), size), below, pairs
            )

    for task in loop(*team.share(depth_parts * batches * column_parts * row_parts)):
        slab, box = task // (column_parts * row_parts), task % (column_parts * row_parts)
        row_range = Team(box % row_parts, row_parts).share(rows, tile_rows())
        granule = panel if packed else LINE_FLOATS
        column_range = Team(box // row_parts, column_parts).share(columns, granule)
        first_k, last_k = Team(slab // batches, depth_parts).share(depth)
        a = Matrix(left + slab % batches * left_batch_stride, left_row_stride, left_depth_stride)
        b = Matrix(
            right + slab % batches * right_batch_stride, right_depth_stride, right_column_stride
        )
        for column, width in blocks(*column_range, block_columns):
            for at in vectors(0, width):
                first_addend[at.whole] = zeros(lanes)
                if bias:
                    with when(first_k == 0):
                        first_addend[at.whole] = (bias + column)[at]
            # Tiles write whole float32 vectors. Any other result waits in `staging` until it is
            # complete, and so is rounded once.
            staged = (width % lanes != 0) | (out.dtype is not torch.float32)
            for top, extent in blocks(*row_range, where(staged, STAGED_ROWS, rows)):
                c = Matrix(out, columns).corner(slab * rows + top, column)
                sums = Matrix(
                    c.start.view(torch.float32).unless(staged, staging.start),
                    where(staged, block_columns, columns),
                )
                for k, size in blocks(first_k, last_k, block_depth):
                    for block in (
                        [Panels(right + column * depth + k * panel, panel, depth * panel)]
                        if packed
                        else right_block(
                            b.corner(k * terms, column),
                            block_room,
                            size,
                            width,
                            right_in_place != 0,
                            pairs,
                        )
                    ):
                        accumulate(
                            a.corner(top, k * terms),
                            block,
                            sums,
                            (extent, width, size),
                            k == first_k,
                        )
                with when(staged):
                    for row in loop(0, extent):
                        for at in vectors(0, width):
                            c.row(row)[at] = staging.row(row)[at.whole]


@kernel
def dots_kernel(
    team: Team,
    scratch: Pointer,
    left: Pointer,
    right: Pointer,
    bias: Pointer | None,
    out: Pointer,
    batches: Int,
    rows: Int,
    columns: Int,
    depth: Int,
    left_batch_stride: Int,
    left_row_stride: Int,
    left_depth_stride: Int,
    right_batch_stride: Int,
    right_column_stride: Int,
    scratch_stride: Int,
) -> None:
    """The same product for a few rows, when the right operand's depth axis is the adjacent one."""
    sums = Matrix(scratch + team.index * scratch_stride, DOT_COLUMNS)
    factors = Matrix(sums.row(rows), padded(depth))
    per_batch = ceil_div(columns, DOT_COLUMNS)
    first, stop = team.share(batches * per_batch)
    for task in loop(first, stop):
        batch, column = task // per_batch, task % per_batch * DOT_COLUMNS
        with when((task == first) | (column == 0)):
            a = Matrix(left + batch * left_batch_stride, left_row_stride, left_depth_stride)
            pack_rows(a, factors, rows, depth)
        width = minimum(columns - column, DOT_COLUMNS)
        for row in loop(0, rows):
            for at in vectors(0, width):
                sums.row(row)[at.whole] = (bias + column)[at] if bias else zeros(1)
        weights = Matrix(right + batch * right_batch_stride, right_column_stride).corner(column)
        dots(factors, weights, sums, (rows, width, depth), target().lanes)
        c = Matrix(out, columns).corner(batch * rows, column)
        for row in loop(0, rows):
            for at in vectors(0, width):
                c.row(row)[at] = sums.row(row)[at.whole]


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


@kernel
def pack_kernel(
    team: Team,
    right: Pointer,
    packed: Pointer,
    depth: Int,
    columns: Int,
    depth_stride: Int,
    column_stride: Int,
    *,
    pairs: bool,
) -> None:
    """Packs (depth, columns) as a whole, for `gemm_kernel` to take as `packed`."""
    panel = panel_columns()
    first, stop = team.share(columns, panel)
    source = Matrix(right, depth_stride, column_stride).corner(0, first)
    panels = Panels(packed + first * depth, panel, depth * panel)
    pack(source, panels, depth, stop - first, pairs="rows" if pairs else None)
