"""Reads a quantised matrix. `spec.quantised` has the format."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
    constant,
    fma,
    kernel,
    loop,
    maximum,
    minimum,
    routine,
    shuffle,
    target,
    vectors,
    when,
    where,
)
from ....runtime.recording import View, empty, scratch
from ....spec.quantised import (
    BLOCK,
    GROUP,
    HALF_BLOCK,
    LINE_BYTES,
    PANEL_ROWS,
    WORD_TERMS,
    ZERO_CODE,
    Format,
    block_lines,
)
from ..copies import contiguous
from ..tuning import ELEMENT_WORK, threads_for

__all__ = ["quantised_rows"]

BLOCK_WORDS, GROUP_WORDS = BLOCK // WORD_TERMS, GROUP // WORD_TERMS
_LINES_AHEAD = 64  # half as many read a tenth slower from memory (Zen 5)
_LOW_NIBBLES, _LOW_BYTES = 0x0F0F0F0F, 0x00FF00FF


def rotated(block: Sequence[Value]) -> list[Value]:
    """x @ H for the vectors of one block: a butterfly for each bit of a term's index."""
    lanes, block = block[0].lanes, list(block)
    for distance in (1 << bit for bit in range(BLOCK.bit_length() - 1)):
        if distance < lanes:
            signs = constant([-1.0 if at & distance else 1.0 for at in range(lanes)], FLOAT32)
            partners = [at ^ distance for at in range(lanes)]
            block = [fma(each, signs, shuffle([each], partners)) for each in block]
        else:
            apart = distance // lanes
            block = [
                block[at - apart] - each if at & apart else each + block[at + apart]
                for at, each in enumerate(block)
            ]
    return block


def block_spans(start: Operand) -> list[Span]:
    lanes = target().lanes
    return [Span(start + at, lanes) for at in range(0, BLOCK, lanes)]


class Group(NamedTuple):
    """One group of some vectors of rows. `starts` are their words in its line of scales."""

    starts: Sequence[Pointer]
    lanes: int
    number: Value
    blocks: Value
    bits: int

    def _line(self, line: Operand) -> list[Value]:
        return [each[Span(line * PANEL_ROWS, self.lanes)] for each in self.starts]

    def scales(self) -> list[Value]:
        return [each.view(FLOAT32) for each in self._line(0)]

    def _repeated(self, words: Value, byte: int) -> Value:
        """One byte of each word, in all four places."""
        order = [at - at % 4 + byte for at in range(4 * self.lanes)]
        return shuffle([words.view(INT8, 4 * self.lanes)], order).view(INT32, self.lanes)

    def _widened(self, nibbles: Value, step: Value, start: Value) -> Value:
        """No code is above 255, so wider arithmetic carries nothing from one byte to the next."""
        halves = [each.view(INT16, 2 * self.lanes) for each in (nibbles & _LOW_NIBBLES, step)]
        return (halves[0] * halves[1]).view(INT32, self.lanes) + start

    def codes(
        self, unroll: int = 1, streams: bool = False
    ) -> Iterator[tuple[Value, list[Value], int]]:
        """Yields the index of each word, its 8-bit codes, and its place in `unroll` (1 or 2).

        If it `streams`, it asks for the lines that come later.
        """

        def read(line: Value) -> list[Value]:
            if streams:
                (self.starts[0] + (line + _LINES_AHEAD) * PANEL_ROWS).prefetch()
            return self._line(line)

        if self.bits == 8:
            for word in loop(0, self.blocks * BLOCK_WORDS, unroll):
                for step in range(unroll):
                    yield word + step, read(1 + word + step), step
            return
        lines = HALF_BLOCK // WORD_TERMS // 2
        for block in loop(0, self.blocks):
            first = 1 + block * block_lines(self.bits)
            for half in range(2):
                fits = [
                    (
                        self._repeated(each, 2 * half) & _LOW_BYTES,
                        self._repeated(each, 2 * half + 1),
                    )
                    for each in read(first)
                ]
                for line in loop(half * lines, (half + 1) * lines):
                    pairs = list(zip(read(first + 1 + line), fits, strict=True))
                    for high in range(2):
                        codes = [self._widened(each >> 4 * high, *fit) for each, fit in pairs]
                        yield block * BLOCK_WORDS + 2 * line + high, codes, high % unroll


def groups(starts: Sequence[Pointer], lanes: int, form: Format) -> Iterator[Group]:
    """`starts` are int32 words in the first line of a panel."""
    for index in loop(0, form.groups):
        blocks = minimum(form.blocks - index * (GROUP // BLOCK), GROUP // BLOCK)
        offset = index * (form.group_lines * PANEL_ROWS)
        yield Group([each + offset for each in starts], lanes, index, blocks, form.bits)


def panel_of(packed: Pointer, form: Format, row: Value) -> Pointer:
    return packed + form.balance_bytes + row // PANEL_ROWS * form.panel_bytes


def panel_vectors(panel: Pointer) -> list[Pointer]:
    return [panel.view(torch.int32) + row for row in range(0, PANEL_ROWS, target().lanes)]


@routine
def widen(narrow: Pointer, wide: Pointer, panels: Int, depth: Int) -> None:
    """Rewrites panels of 4 bits in 8, for a product that will use each code many times."""
    lanes, source, result = target().lanes, Format(0, depth, 4), Format(0, depth, 8)
    for panel in loop(0, panels):
        for group in groups(panel_vectors(narrow + panel * source.panel_bytes), lanes, source):
            lines = (
                wide + panel * result.panel_bytes + group.number * result.group_lines * LINE_BYTES
            )
            for place, scales in zip(panel_vectors(lines), group.scales(), strict=True):
                place[Span(0, lanes)] = scales.view(INT32)
            for word, codes, _ in group.codes(streams=True):
                for place, each in zip(panel_vectors(lines), codes, strict=True):
                    place[Span((1 + word) * PANEL_ROWS, lanes)] = each


def _row_floats(form: Format) -> Any:
    return form.groups * (GROUP + GROUP_WORDS)


@kernel
def _rows_kernel(
    team: Team,
    scratch: Pointer,
    packed: Pointer,
    indices: Pointer,
    failed: Pointer,
    out: Pointer,
    count: Int,
    rows: Int,
    depth: Int,
    *,
    bits: int,
) -> None:
    """`out` is (count, depth). Without `indices`, it receives the first rows.

    An index that is out of range reads the nearest row, and sets the int64 `failed` if that exists.
    """
    form, balance = Format(rows, depth, bits), packed.view(torch.float32)
    values = scratch + team.index * _row_floats(form)
    words = (values + form.groups * GROUP).view(torch.int32)
    for place in loop(*team.share(count)):
        chosen = words.view(torch.int64).unless(indices.exists, indices + place)[0]
        row = where(indices.exists, minimum(maximum(chosen, 0), rows - 1), place)
        with when(failed.exists & indices.exists & (row != chosen)):
            failed[0] = constant(1, INT64)
        start = [panel_of(packed, form, row).view(torch.int32) + row % PANEL_ROWS]
        for group in groups(start, 1, form):
            for word, (codes,), _ in group.codes():
                words[group.number * GROUP_WORDS + word] = codes
        for group in groups(start, 1, form):
            for block in loop(0, group.blocks):
                spans = block_spans(group.number * GROUP + block * BLOCK)
                codes_at = words.view(torch.uint8)
                terms = [(codes_at[at].to(INT32) - ZERO_CODE).to(FLOAT32) for at in spans]
                for at, term in zip(spans, rotated(terms), strict=True):
                    values[at] = term * balance[at] * group.scales()[0]
        for at in vectors(0, depth):
            (out + place * depth)[at] = values[at.whole]


def quantised_rows(
    packed: Tensor,
    form: Format,
    indices: Tensor | None,
    dtype: torch.dtype,
    failed: Tensor | None = None,
) -> Tensor:
    leading = (form.rows,) if indices is None else indices.shape
    out = empty((*leading, form.depth), dtype)
    threads = threads_for(out.numel() * ELEMENT_WORK)
    _rows_kernel(
        *(threads, scratch(threads * _row_floats(form)), packed),
        *(
            View(None if indices is None else contiguous(indices), torch.int64),
            View(failed, torch.int64),
            out,
        ),
        *(out.numel() // form.depth, form.rows, form.depth),
        bits=form.bits,
    )
    return out
