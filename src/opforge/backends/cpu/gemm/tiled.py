"""The product that is bound by arithmetic: register tiles, in blocks that fit the caches."""

from collections.abc import Iterator

import torch

from ....jit import (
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
from ..tuning import LINE_FLOATS, padded, panel_columns, tile_rows
from .matrices import Matrix, Panels, Strides
from .packing import pack, pack_rows
from .splits import Boxes, own_boxes
from .tiles import Region, multiply

STRIP_ROWS = 32  # of the left operand, packed at a time: whole cache lines if it is transposed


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


def fill_addend(addend: Pointer, bias: Pointer | None, width: Value, is_biased: Value) -> None:
    """The row that sums start from, padded to whole vectors."""
    for at in vectors(0, width):
        addend[at.whole] = zeros(target().lanes)
        if bias:
            with when(is_biased):
                addend[at.whole] = bias[at]


@kernel
def gemm_kernel(
    team: Team,
    scratch: Pointer,
    left: Pointer,
    right: Pointer,
    bias: Pointer | None,
    out: Pointer,
    boxes: Boxes,
    left_strides: Strides,
    right_strides: Strides,
    block_rows: Int,
    block_columns: Int,
    block_depth: Int,
    scratch_stride: Int,
    *,
    pairs: bool,
) -> None:
    """out = left @ right + bias, for left (batches, rows, depth), right (batches, depth, columns).

    `out` is (depth_parts, batches, rows, columns), and its first axis is left to be summed. A block
    of the right operand is packed and stays in L2 while strips of the left pass by. With `pairs`,
    both are bfloat16, and the depth counts pairs of terms.

    Tiles write whole float32 vectors. Any other result is *staged* in scratch until it is complete,
    and so is rounded once. That takes room for `block_rows` rows, or if one block covers the depth,
    for a strip.
    """
    lanes, terms = target().lanes, 1 + pairs
    addend = scratch + team.index * scratch_stride
    strip_room = Matrix(addend + block_columns, strip_stride(block_depth))
    block = Panels(strip_room.row(STRIP_ROWS), panel_columns(), block_depth * panel_columns())
    staging = Matrix(block.start + block_depth * block_columns, block_columns)

    def accumulate(
        a: Matrix, c: Matrix, sizes: tuple[Value, ...], is_first: Value, is_last: Value
    ) -> None:
        extent, width, size = sizes
        for row, height in blocks(0, extent, STRIP_ROWS):
            strip = _left_strip(a.corner(row), strip_room, height, size, pairs)
            result = c.corner(row)
            sums = result._replace(start=result.start.view(torch.float32)).unless(
                is_staged, staging.corner(where(is_first & is_last, 0, row))
            )
            below = Region.of(
                a.corner(row + height), minimum(extent - row - height, STRIP_ROWS), size * terms
            )
            before = sums.unless(is_first, Matrix(addend, 0))
            shape = height, ceil_div(width, lanes), size
            multiply(strip, block, before, sums, shape, below, pairs)
            with when(is_staged & is_last):
                for step in loop(0, height):
                    for at in vectors(0, width):
                        result.row(step)[at] = sums.row(step)[at.whole]

    for box in own_boxes(team, boxes, tile_rows(), LINE_FLOATS):
        a, b = left_strides.matrix(left, box.batch), right_strides.matrix(right, box.batch)
        first_k, last_k = box.depth
        for column, width in blocks(*box.columns, block_columns):
            fill_addend(addend, bias and bias + column, width, first_k == 0)
            is_staged = (width % lanes != 0) | (out.dtype is not torch.float32)
            for top, extent in blocks(*box.rows, where(is_staged, block_rows, boxes.rows)):
                c = Matrix(out, boxes.columns).corner(box.slab * boxes.rows + top, column)
                for k, size in blocks(first_k, last_k, block_depth):
                    source = b.corner(k * terms, column)
                    pack(source, block, size, width, pairs="rows" if pairs else None)
                    ends = k == first_k, k + size == last_k
                    accumulate(a.corner(top, k * terms), c, (extent, width, size), *ends)
