"""Packs rows of a product's input to int8, in the basis of its quantised weights.

Each row is balanced, rotated and rounded by itself, so its result never depends on its batch. A
packed row has the int8 terms of every group, then the groups' scales, and then the values that
their int32 sums start from.
"""

from typing import Any

import torch

from .....jit import (
    FLOAT32,
    INT8,
    INT32,
    Int,
    Operand,
    Pointer,
    Span,
    Value,
    Variable,
    combine_all,
    concatenate,
    fold,
    loop,
    magnitude,
    maximum,
    minimum,
    nearest,
    routine,
    shuffle,
    target,
    vectors,
    zeros,
)
from .....spec.quantised import BLOCK, GROUP, LARGEST, ZERO_CODE, count_groups
from ...arena import odd_lines
from ...tuning import LINE_FLOATS
from ..matrices import Matrix
from .int8_weights import GROUP_WORDS, block_spans, rotated
from .record import Instruction

_LEAST_PEAK = 2.0**-120  # whose inverse still fits when it is multiplied by `LARGEST`


def row_words(depth: Any) -> Any:
    """Returns the stride of packed rows."""
    return odd_lines(count_groups(depth) * (GROUP_WORDS + 2))


def scratch_floats(depth: Any) -> Any:
    """Returns the scratch that `round_rows` needs: a padded row, and a peak for each group."""
    return count_groups(depth) * (GROUP + LINE_FLOATS)


def scale_and_first_sum(row: Pointer, depth: Value, group: Operand) -> tuple[Pointer, Pointer]:
    """Returns where a packed row has a group's scale, and the start of its int32 sums."""
    scale = row + count_groups(depth) * GROUP_WORDS + group
    return scale.view(torch.float32), scale + count_groups(depth)


def _peak(terms: list[Value], instruction: Instruction) -> Value:
    """Returns the magnitude that has to fit in a byte, as an integer so that NaN is the largest."""
    if instruction.saturates:
        neighbours = [at ^ 1 for at in range(target().lanes)]
        terms = terms + [vector + shuffle([vector], neighbours) for vector in terms]
    return combine_all([magnitude(vector).view(INT32) for vector in terms], maximum)


@routine
def round_rows(
    input: Matrix,
    balance: Pointer,
    scratch: Pointer,
    words: Pointer,
    rows: Int,
    depth: Int,
    *,
    instruction: Instruction,
) -> None:
    """Packs rows whose columns are adjacent. A row with NaN or infinity gets a scale of NaN."""
    lanes = target().lanes
    groups = count_groups(depth)
    inverses = scratch + groups * GROUP  # which begin as the peaks
    # Unsigned codes are read as they are stored, so their zero is taken out of the sums here.
    zero_code = ZERO_CODE if instruction.right_dtype is torch.uint8 else 0
    for row in loop(0, rows):
        x = input.row(row)
        out = words + row * row_words(depth)
        for at in vectors(depth - depth % lanes, groups * GROUP):
            scratch[at.whole] = zeros(lanes)
        for at in vectors(0, depth, unroll=4):
            scratch[at.whole] = x[at] * balance[at.whole]
            if at.slot * lanes % LINE_FLOATS == 0:
                (x + 2 * input.row_stride + at.offset).prefetch()
        # Apart, these loops have chains that are short enough for groups to overlap.
        for group in loop(0, groups):
            highest = Variable(zeros(lanes, INT32))
            for block in loop(group * GROUP, minimum((group + 1) * GROUP, depth), BLOCK):
                terms = rotated([scratch[at] for at in block_spans(block)])
                for at, term in zip(block_spans(block), terms, strict=True):
                    scratch[at] = term
                highest.set(maximum(highest, _peak(terms, instruction)))
            inverses[group] = fold(highest, maximum).view(FLOAT32)
        scales, first_sums = scale_and_first_sum(out, depth, 0)
        for at in vectors(0, groups):
            peak = maximum(inverses[at.whole], _LEAST_PEAK)
            inverses[at.whole] = LARGEST / peak
            scales[at] = peak * (1 / LARGEST) + (peak - peak)
        for group in loop(0, groups):
            inverse = inverses[group]
            totals = []
            for first in range(0, GROUP, 4 * lanes):
                starts = [group * GROUP + first + at * lanes for at in range(4)]
                integers = [nearest(scratch[Span(at, lanes)] * inverse) for at in starts]
                out.view(torch.uint8)[Span(starts[0], 4 * lanes)] = concatenate(integers).to(INT8)
                totals.append(combine_all(integers))
            first_sums[group] = fold(combine_all(totals)) * -zero_code
