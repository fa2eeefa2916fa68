"""Brings rows of a product's input into the form of its quantised weights.

Each row is balanced, rotated and rounded by itself, so its result never depends on its batch. It
becomes the int8 terms of every group, then their scales, and then the first values of their sums.
"""

from typing import Any

import torch

from ....jit import (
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
from ....spec.quantised import BLOCK, GROUP, LARGEST, ZERO_CODE, Format
from ..tuning import LINE_FLOATS, padded
from .weights import GROUP_WORDS, block_spans, rotated

_LEAST_PEAK = 2.0**-120  # whose inverse still fits when it is multiplied by `LARGEST`


def row_words(form: Format) -> Any:
    """An odd number of lines, so that rows fall in different sets of the L1 cache."""
    return padded(form.groups * (GROUP_WORDS + 2)) | LINE_FLOATS


def spare_floats(form: Format) -> Any:
    return form.groups * (GROUP + LINE_FLOATS)


def group_facts(row: Pointer, form: Format, group: Operand) -> tuple[Pointer, Pointer]:
    """Where a rounded row has a group's scale, and what its int32 sums start from."""
    place = row + form.groups * GROUP_WORDS + group
    return place.view(torch.float32), place + form.groups


def _peak(terms: list[Value]) -> Value:
    """What has to fit in a byte. Magnitudes are compared as integers, so NaN is the largest."""
    if target().int8_pairs_saturate:
        neighbours = [at ^ 1 for at in range(target().lanes)]
        terms = terms + [each + shuffle([each], neighbours) for each in terms]
    return combine_all([magnitude(each).view(INT32) for each in terms], maximum)


@routine
def round_rows(
    input: Pointer,
    balance: Pointer,
    spare: Pointer,
    words: Pointer,
    rows: Int,
    depth: Int,
    stride: Int,
) -> None:
    """The input's columns are adjacent. A row with NaN or infinity gets a scale of NaN."""
    lanes, form = target().lanes, Format(0, depth, 8)
    inverses = spare + form.groups * GROUP  # which begin as the peaks
    for row in loop(0, rows):
        x, out = input + row * stride, words + row * row_words(form)
        for at in vectors(depth - depth % lanes, form.groups * GROUP):
            spare[at.whole] = zeros(lanes)
        for at in vectors(0, depth, unroll=4):
            spare[at.whole] = x[at] * balance[at.whole]
            if at.slot * lanes % LINE_FLOATS == 0:
                (x + 2 * stride + at.offset).prefetch()
        # Apart, these loops have chains that are short enough for groups to overlap.
        for group in loop(0, form.groups):
            highest = Variable(zeros(lanes, INT32))
            for block in loop(group * GROUP, minimum((group + 1) * GROUP, depth), BLOCK):
                terms = rotated([spare[at] for at in block_spans(block)])
                for at, term in zip(block_spans(block), terms, strict=True):
                    spare[at] = term
                highest.set(maximum(highest, _peak(terms)))
            inverses[group] = fold(highest, maximum).view(FLOAT32)
        scales, firsts = group_facts(out, form, 0)
        for at in vectors(0, form.groups):
            peak = maximum(inverses[at.whole], _LEAST_PEAK)
            inverses[at.whole], scales[at] = LARGEST / peak, peak * (1 / LARGEST) + (peak - peak)
        for group in loop(0, form.groups):
            inverse, totals = inverses[group], []
            for first in range(0, GROUP, 4 * lanes):
                starts = [group * GROUP + first + at * lanes for at in range(4)]
                integers = [nearest(spare[Span(at, lanes)] * inverse) for at in starts]
                out.view(torch.uint8)[Span(starts[0], 4 * lanes)] = concatenate(integers).to(INT8)
                totals.append(combine_all(integers))
            # The codes are read as they are stored, so their zero is taken out of the sums here.
            firsts[group] = fold(combine_all(totals)) * (
                0 if target().has("dotprod") else -ZERO_CODE
            )
