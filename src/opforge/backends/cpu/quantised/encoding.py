"""Rotates and rounds a matrix into panels. `reference/codecs.py` has the same in plain PyTorch."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ....jit import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    Int,
    Operand,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    blocks,
    combine_all,
    constant,
    fold,
    kernel,
    loop,
    magnitude,
    maximum,
    minimum,
    nearest,
    routine,
    shuffle,
    target,
    vectors,
    when,
    where,
    zeros,
)
from ....spec.quantised import (
    BLOCK,
    GROUP,
    HALF_BLOCK,
    INT4_WEIGHTS,
    INT8_WEIGHTS,
    LARGEST,
    LEAST_SCALE,
    LEVELS,
    PANEL_ROWS,
    SCALE_MASK,
    SHIFTS,
    TRIED_PEAKS,
    WORD_TERMS,
    ZERO_CODE,
    QuantisedForm,
    WeightFormat,
    count_blocks,
)
from ..arena import Arena, ThreadScratch, clear, floats_on_stack
from ..copies import zeroed
from ..gemm.microkernels.int8_weights import QuantisedPanels, block_spans, rotated
from ..tuning import ELEMENT_WORK, threads_for
from .statistics import FloatRows

__all__ = ["encode_panels"]

_CODES = 256
_INFINITY_BITS = 0x7F800000
_CHAINS = 4


def _fill_misses(misses: Pointer) -> None:
    """Tabulates, for each code and each shift, the squared distance to the nearest level.

    One load then scores a term under all shifts at once. The entries are multiples of `SHIFTS`,
    which leaves their low bits free for a shift's number.
    """
    offsets = constant([2 * shift for shift in range(SHIFTS)], INT32)
    for code in loop(0, _CODES):
        distances = [code.to(INT32) - offsets - level for level in LEVELS]
        least = combine_all([distance * distance for distance in distances], minimum)
        misses[Span(code * SHIFTS, SHIFTS)] = least * SHIFTS


def _scale(peak: Value, peak_code: Operand) -> Value:
    return where(peak == 0.0, 0.0, maximum(peak / peak_code, LEAST_SCALE))


def _store_words(words: Value, line: Pointer) -> None:
    """Writes one row's words to this line of its panel, and to those that follow."""
    for index in range(words.lanes):
        line[index * PANEL_ROWS] = shuffle([words], [index])


def _encode_int8(terms: Pointer, count: Value, peak: Value, out: Pointer, misses: Pointer) -> None:
    lanes = target().lanes
    scale = _scale(peak, LARGEST)
    out[0] = scale.view(INT32)
    inverse = 1.0 / maximum(scale, LEAST_SCALE)
    for at in loop(0, count, 4 * lanes):
        codes = (nearest(terms[Span(at, 4 * lanes)] * inverse) + ZERO_CODE).to(INT8)
        _store_words(codes.view(INT32, lanes), out + (1 + at // WORD_TERMS) * PANEL_ROWS)


def _best_shift(entries: Pointer, misses: Pointer) -> Value:
    """Returns `SHIFTS` times the least error of half a block, plus the shift that has it."""
    scores = [misses[Span(entries[term].to(INT64), SHIFTS)] for term in range(HALF_BLOCK)]
    chains = [sum(scores[chain + _CHAINS :: _CHAINS], scores[chain]) for chain in range(_CHAINS)]
    return fold(combine_all(chains) + constant(range(SHIFTS), INT32), minimum)


def _nibble_words(codes: Value) -> Value:
    """Returns the words that hold the nearest levels to half a block of codes."""
    nibbles = zeros(HALF_BLOCK, INT16)
    for low, high in pairwise(LEVELS):
        nibbles = nibbles + (codes.to(INT16) > (low + high) // 2).to(INT16)
    pairs = nibbles.to(INT8).view(INT64, HALF_BLOCK // 8)
    return (pairs | pairs >> 28).to(INT32)


def _encode_int4(terms: Pointer, count: Value, peak: Value, out: Pointer, misses: Pointer) -> None:
    """Tries each shift with a few scales, and keeps what has the least squared error."""
    lanes = target().lanes
    # The place of each term in `misses`, under each scale.
    entries = floats_on_stack(len(TRIED_PEAKS) * GROUP).view(torch.int32)
    scales = [_scale(peak, code).view(INT32) & SCALE_MASK for code in TRIED_PEAKS]
    inverses = [1.0 / maximum(scale.view(FLOAT32), LEAST_SCALE) for scale in scales]
    for first in loop(0, count, lanes):
        for tried, inverse in enumerate(inverses):
            codes = nearest(terms[Span(first, lanes)] * inverse) + ZERO_CODE
            # The mask keeps NaN inside the table.
            entries[Span(tried * GROUP + first, lanes)] = (codes & _CODES - 1) * SHIFTS

    headers = [Variable(scale) for scale in scales]
    errors = [Variable(constant(0, INT32)) for _ in scales]
    for first in loop(0, count, HALF_BLOCK):
        for tried, (header, error) in enumerate(zip(headers, errors, strict=True)):
            best = _best_shift(entries + tried * GROUP + first, misses)
            header.set(header | best % SHIFTS << (first // HALF_BLOCK * 4).to(INT32))
            error.set(error + best // SHIFTS)

    least = Variable(math.inf)
    winner = Variable(0)
    header = Variable(headers[0])
    for tried, scale in enumerate(scales):
        ratio = scale.view(FLOAT32) * inverses[0]
        total = errors[tried].to(FLOAT32) * ratio * ratio
        is_better = total < least
        for kept, candidate in (least, total), (winner, tried), (header, headers[tried]):
            kept.set(where(is_better, candidate, kept))

    out[0] = header.get()
    for first in loop(0, count, HALF_BLOCK):
        shift = (header >> (first // HALF_BLOCK * 4).to(INT32)) % SHIFTS
        codes = entries[Span(winner * GROUP + first, HALF_BLOCK)] // SHIFTS - 2 * shift
        _store_words(_nibble_words(codes), out + (1 + first // (2 * WORD_TERMS)) * PANEL_ROWS)


_ENCODERS = {INT8_WEIGHTS: _encode_int8, INT4_WEIGHTS: _encode_int4}


@routine
def _encode_row(
    row: Pointer,
    inverses: Pointer,
    terms: Pointer,
    misses: Pointer,
    out: Pointer,
    failed: Pointer,
    depth: Int,
    *,
    format: WeightFormat,
) -> None:
    """Writes the words of one row, whose first is at `out`. `terms` is scratch for whole blocks."""
    lanes = target().lanes
    stop = count_blocks(depth) * BLOCK
    for at in vectors(depth - depth % lanes, stop):
        terms[at.whole] = zeros(lanes)
    for at in vectors(0, depth):
        terms[at.whole] = row[at] * inverses[at]
    for block in loop(0, stop, BLOCK):
        spans = block_spans(block)
        for at, term in zip(spans, rotated([terms[at] for at in spans]), strict=True):
            terms[at] = term
    for first, count in blocks(0, stop, GROUP):
        # Magnitudes are compared as integers, so that NaN is the largest.
        highest = Variable(zeros(lanes, INT32))
        for block in loop(first, first + count, BLOCK):
            sizes = [magnitude(terms[at]).view(INT32) for at in block_spans(block)]
            highest.set(maximum(highest, combine_all(sizes, maximum)))
        peak = fold(highest, maximum)
        with when(peak >= _INFINITY_BITS):
            failed[0] = constant(1, INT64)
        words = out + first // GROUP * (format.group_lines * PANEL_ROWS)
        _ENCODERS[format](terms + first, count, peak.view(FLOAT32), words, misses)


class _Buffers:
    """One thread's scratch. A planner asks for the `size` alone."""

    def __init__(self, matrix: FloatRows, start: Any = 0) -> None:
        arena = Arena(start)
        self.misses = arena.take(_CODES * SHIFTS)
        self.terms = arena.take(count_blocks(matrix.depth) * BLOCK)
        self.staged = arena.take(matrix.scratch_floats)
        self.size = arena.size


@kernel
def _encode_kernel(
    team: Team,
    scratch: ThreadScratch,
    matrix: FloatRows,
    inverses: Pointer,
    packed: Pointer,
    failed: Pointer,
    *,
    format: WeightFormat,
) -> None:
    own = _Buffers(matrix, scratch.of_thread(team.thread))
    misses = own.misses.view(torch.int32)
    if format == INT4_WEIGHTS:
        _fill_misses(misses)
    panels = QuantisedPanels.of(packed, matrix.depth, format)
    first, stop = team.share(matrix.rows, PANEL_ROWS)
    with when((first < stop) & (stop % PANEL_ROWS != 0)):  # the last panel has rows to spare
        clear(panels.from_column(stop).start.view(torch.float32), panels.panel_bytes // 4)
    for index, row in matrix.read(first, stop, own.staged):
        out = panels.from_column(index).start.view(torch.int32) + index % PANEL_ROWS
        _encode_row(row, inverses, own.terms, misses, out, failed, matrix.depth, format=format)


def encode_panels(matrix: Tensor, inverses: Tensor, packed: Tensor, form: QuantisedForm) -> Tensor:
    source = FloatRows.of(matrix)
    threads = min(threads_for(matrix.numel() * 4 * ELEMENT_WORK), form.panels)
    scratch = ThreadScratch.allocate(threads, _Buffers(source).size)
    failed = zeroed((), torch.int64)
    _encode_kernel(threads, scratch, source, inverses, packed, failed, format=form.format)
    return failed
