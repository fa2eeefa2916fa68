"""The routines that hide, shift or drop the scores of a strip."""

import math
from typing import NamedTuple

import torch

from ....jit import (
    INT32,
    INT64,
    Address,
    Float,
    Int,
    Operand,
    Pointer,
    Span,
    Value,
    Variable,
    ceil_div,
    constant,
    fma,
    fold,
    loop,
    maximum,
    minimum,
    routine,
    target,
    vectors,
    when,
    where,
    zeros,
)
from ....spec import philox
from ..pointwise.masks import mask_drawer
from ..tuning import BACKWARD_BLOCK_KEYS, FORWARD_BLOCK_KEYS, STEP_VECTORS

# A row may begin inside a byte, is drawn in aligned groups, and is read eight bytes at a time.
MASK_ROW_BYTES = max(FORWARD_BLOCK_KEYS, BACKWARD_BLOCK_KEYS) // 8 + 2 * philox.MASK_ALIGNMENT


class StripScores(NamedTuple):
    """A strip's scores in scratch, where each row has room for whole steps of `step_floats()`."""

    start: Address
    row_stride: Int
    height: Int
    width: Int

    def row(self, index: Value) -> Pointer:
        return self.start + index * self.row_stride


class MaskRows(NamedTuple):
    """A strip's part of a boolean mask or of a bias."""

    start: Address
    offsets: Address  # an int64 for each row

    def row(self, index: Value) -> Pointer:
        return self.start + self.offsets[index]


class KeptBits(NamedTuple):
    """A strip's part of the dropout mask."""

    bits: Address  # the address 0 if there is no dropout
    starts: Address  # an int64 for each row: its first bit


def step_floats() -> int:
    return STEP_VECTORS * target().lanes


def _columns(at: Span) -> Value:
    return (at.offset + zeros(1, INT64)).to(INT32) + constant(range(at.lanes), INT32)


def hide_where(is_hidden: Value, scores: Pointer, at: Span) -> None:
    # Without the sum, LLVM would make this a masked store, which AMD takes 20 cycles for.
    scores[at] = where(is_hidden, -math.inf, scores[at] + 0.0)


@routine
def visible_width(mask: MaskRows, height: Int, width: Int) -> Value:
    """Returns `width`, less the last columns that a mask or a bias hides from every row."""
    lanes = target().lanes
    bottom = mask.offsets[height - 1]
    last_visible = Variable(constant([-1] * lanes, INT32))

    def scan(row: Pointer, start: Operand) -> None:
        for at in vectors(start, width):
            is_visible = row[at].to(INT32) == 0 if row.dtype is torch.bool else row[at] != -math.inf
            columns = at.fill(where(is_visible, _columns(at), -1), -1)
            last_visible.set(maximum(last_visible, columns))

    # A causal mask hides least of the bottom row. The others are read only past what that sees, in
    # whole vectors, and not at all if they are the same row.
    scan(mask.start + bottom, 0)
    hidden = width - (fold(last_visible, maximum) + 1).to(INT64)
    with when(hidden > 0):
        start = maximum(width - ceil_div(hidden, lanes) * lanes, 0)
        for row in loop(0, height - 1):
            with when(mask.offsets[row] != bottom):
                scan(mask.row(row), start)
    return (fold(last_visible, maximum) + 1).to(INT64)


@routine
def add_bias(scores: StripScores, bias: MaskRows, scale: Float) -> None:
    scale = scale.broadcast(target().lanes)
    for row in loop(0, scores.height):
        own, terms = scores.row(row), bias.row(row)
        for at in vectors(0, scores.width, unroll=2):
            own[at.whole] = fma(terms[at], scale, own[at.whole])


@routine
def hide(scores: StripScores, hidden: MaskRows) -> None:
    for row in loop(0, scores.height):
        own, flags = scores.row(row), hidden.row(row)
        for at in vectors(0, scores.width, unroll=2):
            hide_where(flags[at].to(INT32) != 0, own, at.whole)


@routine
def hide_outside_band(scores: StripScores, diagonals: Pointer, low: Int, high: Int) -> None:
    """Keeps each row's columns from its diagonal + `low` up to its diagonal + `high`.

    It also pads the rows with -inf to whole steps.
    """
    lanes = target().lanes
    padded_width = ceil_div(scores.width, step_floats()) * step_floats()

    def edge(row: Operand, reach: Value) -> Value:
        return maximum(minimum(diagonals[row] + reach, scores.width), 0)

    # Every row is cut from the same vector on, so that the branches can be predicted.
    first_cut = edge(0, high) & -lanes
    with when(first_cut < padded_width):
        for row in loop(0, scores.height):
            own = scores.row(row)
            stop = edge(row, high)
            for column in loop(first_cut, padded_width, lanes):
                at = Span(column, lanes)
                hide_where(_columns(at) >= stop.to(INT32), own, at)
    last_cut = edge(scores.height - 1, low)
    with when(last_cut > 0):
        for row in loop(0, scores.height):
            own = scores.row(row)
            start = edge(row, low)
            for column in loop(0, last_cut, lanes):
                at = Span(column, lanes)
                hide_where(_columns(at) < start.to(INT32), own, at)


@routine
def draw_rows(kept: KeptBits, seed: Pointer, threshold: Int, height: Int, width: Int) -> None:
    """Draws each row's part of the dropout mask into `kept.bits`.

    `kept.starts` comes with each row's first bit in the whole mask, and leaves with that in `bits`.
    """
    draw = mask_drawer(seed, threshold)
    for row in loop(0, height):
        first = kept.starts[row]
        draw(kept.bits + row * MASK_ROW_BYTES, first >> 3, (first + width + 7) >> 3)
        kept.starts[row] = 8 * row * MASK_ROW_BYTES + (first & 7)
