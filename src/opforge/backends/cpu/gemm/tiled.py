"""The product that is bound by arithmetic: register tiles, in blocks that fit the caches."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ....jit import (
    Int,
    Pointer,
    Team,
    blocks,
    ceil_div,
    either,
    kernel,
    maximum,
    minimum,
    target,
    when,
    where,
)
from ....spec.epilogues import Epilogue
from ..tuning import LINE_FLOATS, tile_rows
from .matrices import Matrix, Strides
from .quantising import Quantised
from .sinks import Sink
from .sources import Left, LeftSource, Right, RightSource, strip_stride
from .splits import Box, Boxes, own_boxes
from .tiles import multiply

STRIP_ROWS = 32  # of the left operand, packed at a time: whole cache lines if it is transposed


class Blocking(NamedTuple):
    rows: Int
    columns: Int
    depth: Int
    bursts: Int
    scratch_stride: Int


# From a box, and the buffers for a strip and for a block.
Parts = Callable[[Box, Matrix, Pointer], tuple[LeftSource, RightSource, Sink]]


def multiply_box(
    scratch: Pointer,
    box: Box,
    blocking: Blocking,
    parts: Parts,
    pairs: bool,
    integers: bool,
    kind: torch.dtype = torch.float32,
) -> None:
    """A block of the right operand is packed and stays in L2, while strips of the left pass by.

    Sums that the result cannot hold are *staged* in scratch until they are complete. That takes
    room for `blocking.rows` rows, or if one block covers the depth, for a strip.

    While a strip is multiplied, the next is fetched. With so few rows that waiting for the right
    operand would count for more, `bursts` is not 0, and its next block is fetched at that pace.

    With `integers`, blocks and strips are rounded to int16, except those that are unfit for it.
    `kind` is that of the sums. Pairs of int8 have int32 ones, which the sink moves as they are.
    """
    block_rows, block_columns, block_depth, bursts, _ = blocking
    lanes, addend = target().lanes, scratch
    rest = addend + block_columns
    if integers:
        quantised, rest = Quantised.at(rest, STRIP_ROWS, block_depth, block_columns)
    strip_buffer = Matrix(rest, strip_stride(block_depth))
    block_buffer = strip_buffer.row(STRIP_ROWS)
    staging = Matrix(block_buffer + block_depth * block_columns, block_columns)

    a, b, sink = parts(box, strip_buffer, block_buffer)
    for column, width in blocks(*box.columns, block_columns):
        sink.start(addend, column, width)
        is_staged, vectors = ~sink.holds_sums(width, lanes), ceil_div(width, lanes)
        for top, extent in blocks(*box.rows, where(is_staged, block_rows, box.rows[1])):
            for k, depth in blocks(*box.depth, block_depth):
                block = b.packed(k, column, depth, width)
                if integers:
                    sampled = minimum(extent, STRIP_ROWS)
                    sample = a.strip(top, k, sampled, depth)
                    is_fit = quantised.take_right(block, sample, sampled, depth, vectors)
                is_first, is_last = k == box.depth[0], k + depth == box.depth[1]
                next_k = where(is_last, box.depth[0], k + depth)
                next_column = where(is_last, column + width, column)
                next_width = minimum(box.columns[1] - next_column, block_columns)
                next_depth = minimum(box.depth[1] - next_k, block_depth)
                ahead = b.region(next_k, next_column, next_depth, next_width)
                ahead = ahead._replace(runs=where(next_width > 0, ahead.runs, 0), bursts=bursts)
                paced = maximum(extent - extent % tile_rows(), 1)  # the rows of full tiles
                for row, height in blocks(top, top + extent, STRIP_ROWS):
                    staged = staging.corner(where(is_first & is_last, 0, row - top))
                    sums = sink.sums_at(row, column).unless(is_staged, staged)
                    before = sums.unless(is_first, Matrix(addend, 0))
                    strip = a.strip(row, k, height, depth)
                    rows_below = minimum(top + extent - row - height, STRIP_ROWS)
                    below = a.region(row + height, k, rows_below, depth)
                    start, stop = (minimum(each - top, paced) for each in (row, row + height))
                    below = below.unless(bursts > 0, ahead.part(start, stop, paced))
                    sizes = height, vectors, depth
                    if integers:
                        is_rounded = quantised.take_left(strip, height, depth, is_fit)
                    for rounds in either(is_rounded) if integers else [False]:
                        if rounds:
                            quantised.multiply(before, sums, sizes, below)
                        else:
                            multiply(
                                strip,
                                block,
                                before.view(kind),
                                sums.view(kind),
                                sizes,
                                below,
                                pairs,
                            )
                    with when(is_last & (is_staged | bool(sink.epilogue))):
                        sink.finish(sums, row, column, height, width)


def multiply_boxes(
    team: Team,
    scratch: Pointer,
    boxes: Boxes,
    blocking: Blocking,
    parts: Parts,
    pairs: bool,
    integers: bool,
) -> None:
    own = scratch + team.index * blocking.scratch_stride
    for box in own_boxes(team, boxes, tile_rows(), LINE_FLOATS):
        multiply_box(own, box, blocking, parts, pairs, integers)


@kernel
def gemm_kernel(
    team: Team,
    scratch: Pointer,
    left: Pointer,
    right: Pointer,
    bias: Pointer | None,
    residual: Pointer | None,
    out: Pointer,
    boxes: Boxes,
    blocking: Blocking,
    left_strides: Strides,
    right_strides: Strides,
    *,
    pairs: bool,
    integers: bool,
    epilogue: Epilogue,
) -> None:
    """out = epilogue(left @ right + bias), for batches of (rows, depth) and (depth, columns).

    `out` is (depth_parts, batches, rows, columns), and its first axis is left to be summed.
    """
    sink = Sink(bias, residual, out, boxes.columns, epilogue)

    def parts(box: Box, strip: Matrix, block: Pointer) -> tuple[Left, Right, Sink]:
        return (
            Left(left_strides.matrix(left, box.batch), strip, pairs),
            Right(right_strides.matrix(right, box.batch), block, pairs),
            sink.moved(box.slab * boxes.rows * boxes.columns),
        )

    multiply_boxes(team, scratch, boxes, blocking, parts, pairs, integers)
