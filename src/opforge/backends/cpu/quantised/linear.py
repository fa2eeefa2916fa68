"""A linear layer with quantised weights."""

from typing import Any

import torch
from torch import Tensor

from ....jit import Int, Pointer, Team, blocks, ceil_div, kernel, when
from ....runtime.recording import empty, scratch
from ....spec.epilogues import Epilogue
from ....spec.quantised import PANEL_ROWS, Format
from ..copies import all_contiguous, as_rows, with_adjacent_columns
from ..gemm.matrices import Matrix
from ..gemm.sinks import Result, Sink
from ..gemm.splits import Boxes, Sizes, own_boxes, split
from ..tuning import L2_BYTES, even_block, int8_tile, threads_for
from .inputs import round_rows, row_words, spare_floats
from .tiles import multiply
from .weights import panel_of

__all__ = ["quantised_linear"]

BLOCK_COLUMNS = 4 * PANEL_ROWS  # the widest tile
_MOST_BLOCK_ROWS = 144


class Buffers:
    """One thread's scratch, for so many rows at a time. A planner asks for the `size` alone."""

    def __init__(self, form: Format, rows: Any, start: Any = 0) -> None:
        self.addend = start
        self.staging = self.addend + BLOCK_COLUMNS
        self.words = self.staging + rows * BLOCK_COLUMNS
        self.spare = self.words + rows * row_words(form)
        self.widened = self.spare + spare_floats(form)
        wide = Format(0, form.depth, 8).panel_bytes * (BLOCK_COLUMNS // PANEL_ROWS) // 4
        self.size = self.widened + wide if form.bits == 4 else self.widened


@kernel
def _linear_kernel(
    team: Team,
    scratch: Pointer,
    input: Pointer,
    packed: Pointer,
    bias: Pointer | None,
    residual: Pointer | None,
    out: Pointer,
    boxes: Boxes,
    first: Int,
    input_stride: Int,
    block_rows: Int,
    scratch_stride: Int,
    *,
    bits: int,
    epilogue: Epilogue,
) -> None:
    """A block of rows is rounded once, and stays in L2 while the weights stream past it."""
    form, sink = Format(0, boxes.depth, bits), Sink(bias, residual, out, boxes.columns, epilogue)
    own = Buffers(form, block_rows, scratch + team.index * scratch_stride)
    balance, words = packed.view(torch.float32), own.words.view(torch.int32)
    for box in own_boxes(team, boxes, int8_tile()[0], int8_tile()[1] * PANEL_ROWS):
        for row, height in blocks(*box.rows, block_rows):
            rows = input + row * input_stride
            round_rows(rows, balance, own.spare, words, height, form.depth, input_stride)
            for column, width in blocks(*box.columns, BLOCK_COLUMNS):
                sink.start(own.addend, column, width)
                is_staged = ~sink.holds_sums(width, PANEL_ROWS) | bool(epilogue)
                sums = sink.sums_at(row, column).unless(
                    is_staged, Matrix(own.staging, BLOCK_COLUMNS)
                )
                weights = panel_of(packed, form, first + column)
                sizes = height, ceil_div(width, PANEL_ROWS)
                multiply(words, weights, form, own.addend, sums, sizes, own.widened)
                with when(is_staged):
                    sink.finish(sums, row, column, height, width)


def split_rows(threads: int, sizes: Sizes) -> tuple[int, int, int]:
    height, panels = int8_tile()
    tiles = ceil_div(sizes.rows, height), ceil_div(sizes.columns, panels * PANEL_ROWS)

    def cost(row_parts: int, column_parts: int, depth_parts: int) -> float:
        """Rounding a row takes as long as 48 columns, and fetching the weights as 16 rows."""
        m = min(ceil_div(tiles[0], row_parts) * height, sizes.rows)
        n = ceil_div(tiles[1], column_parts) * panels * PANEL_ROWS
        return sizes.depth * (m * (n + 48) + 16 * n) * depth_parts

    return split(threads, sizes, cost)


def multiply_quantised(
    input: Tensor, packed: Tensor, form: Format, first: int, result: Result
) -> None:
    """The result is contiguous, and so are its bias and its residual."""
    x, columns = with_adjacent_columns(as_rows(input)), form.rows - first
    sizes = Sizes(1, len(x), columns, form.depth)
    threads = threads_for((len(x) + 12) * columns * form.depth // 4)
    parts, height = split_rows(threads, sizes), int8_tile()[0]
    most_rows = min(max(L2_BYTES // 16 // row_words(form), 4 * height), _MOST_BLOCK_ROWS)
    block_rows = even_block(ceil_div(len(x), parts[0]), most_rows, height)
    stride = Buffers(form, block_rows).size
    _linear_kernel(
        threads,
        *(scratch(threads * stride), x, packed, *result[:3]),
        *(*sizes, *parts, first, x.stride(0), block_rows, stride),
        bits=form.bits,
        epilogue=result.epilogue,
    )


def quantised_linear(
    input: Tensor,
    packed: Tensor,
    form: Format,
    first: int,
    bias: Tensor | None,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    out = empty((*input.shape[:-1], form.rows - first), input.dtype)
    if out.numel():
        bias, residual = all_contiguous((bias, residual))
        multiply_quantised(input, packed, form, first, Result(bias, residual, out, epilogue))
    return out
