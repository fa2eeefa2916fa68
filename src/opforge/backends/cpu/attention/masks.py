"""What hides, shifts or drops the scores of a strip, which is `height` rows of `width` floats."""

import math
from typing import NamedTuple

import torch

from ....jit import (
    INT32,
    INT64,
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


class RowTable(NamedTuple):
    """An int64 for each row of a chunk, since finding its head and position takes a division."""

    diagonal: Pointer  # the key that the row stands at
    bias: Pointer  # where its part of the bias begins
    hidden: Pointer
    score: Pointer  # the number of its first score

    @staticmethod
    def at(buffer: Pointer, rows: Value) -> "RowTable":
        return RowTable(*(buffer + field * rows for field in range(len(RowTable._fields))))

    def from_row(self, row: Value) -> "RowTable":
        return RowTable(*(field + row for field in self))


def step_floats() -> int:
    return STEP_VECTORS * target().lanes


def _columns(at: Span) -> Value:
    return (at.offset + zeros(1, INT64)).to(INT32) + constant(range(at.lanes), INT32)


def _hide_where(is_hidden: Value, scores: Pointer, at: Span) -> None:
    """Without the sum, LLVM would make this a masked store, which AMD takes 20 cycles for."""
    scores[at] = where(is_hidden, -math.inf, scores[at] + 0.0)


@routine
def _scan(mask: Pointer, offsets: Pointer, found: Pointer, height: Int, width: Int) -> None:
    lanes, bottom = target().lanes, offsets[height - 1]
    last = Variable(constant([-1] * lanes, INT32))

    def read(row: Pointer, start: Operand) -> None:
        for at in vectors(start, width):
            is_seen = row[at].to(INT32) == 0 if mask.dtype is torch.bool else row[at] != -math.inf
            last.set(maximum(last, at.fill(where(is_seen, _columns(at), -1), -1)))

    # A causal mask hides least of the bottom row. The others are read only past what that sees, in
    # whole vectors, and not at all if they are the same row.
    read(mask + bottom, 0)
    unseen = width - (fold(last, maximum) + 1).to(INT64)
    with when(unseen > 0):
        start = maximum(width - ceil_div(unseen, lanes) * lanes, 0)
        for row in loop(0, height - 1):
            with when(offsets[row] != bottom):
                read(mask + offsets[row], start)
    found[0] = (fold(last, maximum) + 1).to(INT64)


def seen_width(
    mask: Pointer, offsets: Pointer, key: Value, height: Value, width: Value, spare: Pointer
) -> Value:
    """`width`, less the last columns if a mask or a bias, should it exist, hides all their rows."""
    found = spare.view(torch.int64)
    found[0] = width
    with when(mask.exists):
        _scan(mask + key, offsets, found, height, width)
    return found[0]


@routine
def add_bias(
    scores: Pointer,
    bias: Pointer,
    offsets: Pointer,
    stride: Int,
    height: Int,
    width: Int,
    scale: Float,
) -> None:
    scale = scale.broadcast(target().lanes)
    for row in loop(0, height):
        own, terms = scores + row * stride, bias + offsets[row]
        for at in vectors(0, width, unroll=2):
            own[at.whole] = fma(terms[at], scale, own[at.whole])


@routine
def hide(
    scores: Pointer, hidden: Pointer, offsets: Pointer, stride: Int, height: Int, width: Int
) -> None:
    for row in loop(0, height):
        own, flags = scores + row * stride, hidden + offsets[row]
        for at in vectors(0, width, unroll=2):
            _hide_where(flags[at].to(INT32) != 0, own, at.whole)


@routine
def hide_outside(
    scores: Pointer, diagonals: Pointer, stride: Int, height: Int, width: Int, low: Int, high: Int
) -> None:
    """A row keeps the columns from its diagonal + `low` up to its diagonal + `high`."""
    lanes, end = target().lanes, ceil_div(width, step_floats()) * step_floats()
    # Every row is cut from the same vector on, so that the branches can be predicted.
    first_cut = maximum(minimum(diagonals[0] + high, width), 0) & -lanes
    with when(first_cut < end):
        for row in loop(0, height):
            own, stop = scores + row * stride, maximum(minimum(diagonals[row] + high, width), 0)
            for column in loop(first_cut, end, lanes):
                at = Span(column, lanes)
                _hide_where(_columns(at) >= stop.to(INT32), own, at)
    last_cut = minimum(diagonals[height - 1] + low, width)
    with when(last_cut > 0):
        for row in loop(0, height):
            own, start = scores + row * stride, maximum(minimum(diagonals[row] + low, width), 0)
            for column in loop(0, last_cut, lanes):
                at = Span(column, lanes)
                _hide_where(_columns(at) < start.to(INT32), own, at)


@routine
def draw_rows(
    seed: Pointer,
    firsts: Pointer,
    bits: Pointer,
    starts: Pointer,
    key: Int,
    height: Int,
    width: Int,
    threshold: Int,
) -> None:
    """Draws each row's part of the dropout mask into `bits`, and notes the bit where it starts."""
    draw = mask_drawer(seed, threshold)
    for row in loop(0, height):
        first = firsts[row] + key
        draw(bits + row * MASK_ROW_BYTES, first >> 3, (first + width + 7) >> 3)
        starts[row] = 8 * row * MASK_ROW_BYTES + (first & 7)
