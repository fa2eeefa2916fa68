"""Reads a quantised matrix in a kernel. `spec/quantised.py` has the formats."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from .....jit import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    Int,
    Operand,
    Pointer,
    Span,
    Value,
    Variable,
    constant,
    fma,
    look_up_bytes,
    loop,
    minimum,
    routine,
    shuffle,
    split,
    target,
)
from .....spec.quantised import (
    BLOCK,
    GROUP,
    HALF_BLOCK,
    INT4_V1_WEIGHTS,
    INT4_WEIGHTS,
    INT8_WEIGHTS,
    LEVELS,
    LINE_BYTES,
    PANEL_ROWS,
    SHIFTS,
    WORD_TERMS,
    ZERO_CODE,
    WeightFormat,
    balance_bytes,
    count_blocks,
    count_groups,
)

BLOCK_WORDS = BLOCK // WORD_TERMS
GROUP_WORDS = GROUP // WORD_TERMS
_LINES_AHEAD = 64  # half as many read a tenth slower from memory (Zen 5)
_SIGN_BITS = -0x7F7F7F80  # of the four bytes of a word
_LOW_NIBBLES = 0x0F0F0F0F
_LOW_BYTES = 0x00FF00FF

# The index of a word in its group, its 8-bit codes for each vector of rows, and which copy of
# the unrolled loop it is in.
_Codes = Iterator[tuple[Value, list[Value], int]]
_LineReader = Callable[[Operand], list[Value]]


class QuantisedPanels(NamedTuple):
    """A quantised matrix from one of its panels on. Its rows are the columns of a product."""

    balance: Pointer
    start: Pointer
    panel_bytes: Value

    @staticmethod
    def of(stored: Pointer, depth: Value, format: WeightFormat) -> "QuantisedPanels":
        start = stored + balance_bytes(depth)
        return QuantisedPanels(stored.view(torch.float32), start, format.panel_bytes(depth))

    def from_column(self, column: Value) -> "QuantisedPanels":
        """Returns the matrix from the panel that has this column on."""
        return self._replace(start=self.start + column // PANEL_ROWS * self.panel_bytes)


def rotated(block: Sequence[Value]) -> list[Value]:
    """Returns x @ H for the vectors of one block, by a butterfly for each bit of a term's index."""
    lanes = block[0].lanes
    for distance in (1 << bit for bit in range(BLOCK.bit_length() - 1)):
        if distance < lanes:
            signs = constant([-1.0 if at & distance else 1.0 for at in range(lanes)], FLOAT32)
            partners = [at ^ distance for at in range(lanes)]
            block = [fma(vector, signs, shuffle([vector], partners)) for vector in block]
        else:
            apart = distance // lanes
            block = [
                block[at - apart] - vector if at & apart else vector + block[at + apart]
                for at, vector in enumerate(block)
            ]
    return list(block)


def block_spans(start: Operand) -> list[Span]:
    lanes = target().lanes
    return [Span(start + at, lanes) for at in range(0, BLOCK, lanes)]


def _signed(codes: Value) -> Value:
    """Takes the zero code out of words of stored codes, which leaves signed bytes."""
    return codes ^ _SIGN_BITS


def _int8_codes(read: _LineReader, blocks: Value, unroll: int, signs: bool) -> _Codes:
    for word in loop(0, blocks * BLOCK_WORDS, unroll):
        for slot in range(unroll):
            codes = read(1 + word + slot)
            yield word + slot, list(map(_signed, codes)) if signs else codes, slot


def _repeated_byte(words: Value, byte: int) -> Value:
    """Returns words that each have one of their bytes in all four places."""
    order = [at - at % 4 + byte for at in range(4 * words.lanes)]
    return shuffle([words.view(INT8, 4 * words.lanes)], order).view(INT32, words.lanes)


def _levels(words: Value, is_high: int, offsets: Value, signs: bool) -> Value:
    """Returns the level of each byte's low or high nibble, plus its offset."""
    stored, added = (vector.view(INT8, 4 * words.lanes) for vector in (words, offsets))
    levels = [level - signs * ZERO_CODE for level in LEVELS]
    found = look_up_bytes(levels, stored >> 4 if is_high else stored & 15)
    return (found + added).view(INT32, words.lanes)


def _widened(nibbles: Value, step: Value, start: Value) -> Value:
    """Returns start + step * nibble. No code is above 255, so no byte carries into the next."""
    lanes = nibbles.lanes
    low, steps = (words.view(INT16, 2 * lanes) for words in (nibbles & _LOW_NIBBLES, step))
    return (low * steps).view(INT32, lanes) + start


def _int4_codes(read: _LineReader, blocks: Value, unroll: int, signs: bool) -> _Codes:
    half_lines = HALF_BLOCK // WORD_TERMS // 2
    doubled_shifts = [Variable(words << 1) for words in read(0)]
    for first in loop(0, blocks * INT4_WEIGHTS.block_lines, half_lines):
        offsets = [_repeated_byte(shifts & 2 * (SHIFTS - 1), 0) for shifts in doubled_shifts]
        for shifts in doubled_shifts:
            shifts.set(shifts >> 4)
        for line in loop(first, first + half_lines):
            stored = list(zip(read(1 + line), offsets, strict=True))
            for high in range(2):
                codes = [_levels(nibbles, high, offsets, signs) for nibbles, offsets in stored]
                yield 2 * line + high, codes, high % unroll


def _int4_v1_codes(read: _LineReader, blocks: Value, unroll: int, signs: bool) -> _Codes:
    half_lines = HALF_BLOCK // WORD_TERMS // 2
    for block in loop(0, blocks):
        header = 1 + block * INT4_V1_WEIGHTS.block_lines
        for half in range(2):
            steps_and_starts = [
                (_repeated_byte(words, 2 * half) & _LOW_BYTES, _repeated_byte(words, 2 * half + 1))
                for words in read(header)
            ]
            for line in loop(half * half_lines, (half + 1) * half_lines):
                stored = list(zip(read(header + 1 + line), steps_and_starts, strict=True))
                for high in range(2):
                    codes = [_widened(nibbles >> 4 * high, *fit) for nibbles, fit in stored]
                    codes = list(map(_signed, codes)) if signs else codes
                    yield block * BLOCK_WORDS + 2 * line + high, codes, high % unroll


_DECODERS = {INT8_WEIGHTS: _int8_codes, INT4_WEIGHTS: _int4_codes, INT4_V1_WEIGHTS: _int4_v1_codes}


class Group(NamedTuple):
    """One group of some vectors of rows. `starts` are their words in its line of scales."""

    starts: Sequence[Pointer]
    lanes: int
    number: Value
    blocks: Value
    format: WeightFormat

    def _line(self, line: Operand) -> list[Value]:
        return [start[Span(line * PANEL_ROWS, self.lanes)] for start in self.starts]

    def scales(self) -> list[Value]:
        return [(words & self.format.scale_mask).view(FLOAT32) for words in self._line(0)]

    def codes(self, unroll: int = 1, prefetches: bool = False, signs: bool = False) -> _Codes:
        """Decodes the group a word at a time. With `signs`, it takes the zero code out.

        The loop is unrolled once or twice, or for 8 bits also four times.
        """

        def read(line: Operand) -> list[Value]:
            if prefetches:
                (self.starts[0] + (line + _LINES_AHEAD) * PANEL_ROWS).prefetch()
            return self._line(line)

        return _DECODERS[self.format](read, self.blocks, unroll, signs)


def groups(
    starts: Sequence[Pointer],
    lanes: int,
    depth: Value,
    format: WeightFormat,
    only: tuple[Value, Value] | None = None,
) -> Iterator[Group]:
    """Yields the groups of the rows whose int32 words in a panel's first line are `starts`."""
    for index in loop(*only) if only else loop(0, count_groups(depth)):
        blocks = minimum(count_blocks(depth) - index * (GROUP // BLOCK), GROUP // BLOCK)
        offset = index * (format.group_lines * PANEL_ROWS)
        yield Group([start + offset for start in starts], lanes, index, blocks, format)


def line_vectors(line: Pointer) -> list[Pointer]:
    return [line.view(torch.int32) + row for row in range(0, PANEL_ROWS, target().lanes)]


def _paired(first: list[Value], second: list[Value]) -> list[list[Value]]:
    """Rewrites two lines so that each row's words are adjacent. Each then has half of the rows."""
    lanes = first[0].lanes
    order = [word for lane in range(lanes) for word in (lane, lanes + lane)]
    vectors = [
        half for both in zip(first, second, strict=True) for half in split(shuffle(both, order), 2)
    ]
    return [vectors[: len(first)], vectors[len(first) :]]


@routine
def repack(
    stored: Pointer, out: Pointer, panels: Int, depth: Int, *, format: WeightFormat, in_pairs: bool
) -> None:
    """Rewrites panels in 8 bits, for a product that will use each code many times.

    The codes are signed if the dtype of `out` is. `in_pairs` is for a matrix instruction.
    """
    lanes = target().lanes
    for panel in loop(0, panels):
        source = line_vectors(stored + panel * format.panel_bytes(depth))
        for group in groups(source, lanes, depth, format):
            first_line = group.number * INT8_WEIGHTS.group_lines
            lines = out + panel * INT8_WEIGHTS.panel_bytes(depth) + first_line * LINE_BYTES

            def store(line: Operand, vectors: list[Value]) -> None:
                for start, vector in zip(line_vectors(lines), vectors, strict=True):
                    start[Span(line * PANEL_ROWS, lanes)] = vector

            store(0, [scales.view(INT32) for scales in group.scales()])
            for word, codes, is_second in group.codes(1 + in_pairs, True, out.dtype is torch.int8):
                if not in_pairs:
                    store(1 + word, codes)
                elif not is_second:
                    first = codes
                else:
                    for step, line in enumerate(_paired(first, codes)):
                        store(word + step, line)
