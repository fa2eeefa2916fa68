"""The micro-kernel for quantised weights, which it reads as they are stored where it can.

Its tile sums each group of terms in int32, and then scales those sums into float32 totals. It
always takes the whole depth, and reads only the first row of its addend.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .....jit import (
    FLOAT32,
    INT32,
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    ceil_div,
    combine_all,
    either,
    fma,
    largest_fit,
    loop,
    repeat_while,
    routine,
    shuffle,
    split,
    target,
    zeros,
)
from .....spec.quantised import INT8_WEIGHTS, PANEL_ROWS, WORD_TERMS
from ...arena import Arena, floats_on_stack
from ..matrices import Extent, Matrix
from ..prefetching import Region
from .int8_inputs import round_rows, row_words, scale_and_first_sum, scratch_floats
from .int8_weights import GROUP_WORDS, Group, QuantisedPanels, groups, line_vectors, repack
from .record import Instruction, LeftPacker, MicroKernel, Sample
from .register_tile import Tile, multiplies_by_lanes, tile_heights

_CHAINS = 4  # sums that hide the latency of a dot product


class Int8Strip(NamedTuple):
    """Rows that `round_rows` has packed.

    A convolution reads them indirectly. `starts` then has the first word of each row, and the sums
    also run over `taps`. That has their number, and for each tap how far its words and its weights
    are from those of the first.
    """

    words: Pointer
    starts: Pointer | None = None
    taps: Pointer | None = None


class Int8Block(NamedTuple):
    panels: QuantisedPanels
    repacked: Pointer  # room for the panels of one call, if `_needs_repacking`

    def from_column(self, column: Value) -> "Int8Block":
        return self._replace(panels=self.panels.from_column(column))


class _Int8StripPacker(LeftPacker):
    def __init__(self, kernel: MicroKernel, arena: Arena, most: Extent) -> None:
        self._instruction = kernel.instruction
        self._words = arena.take(most.rows * row_words(most.depth))
        self._scratch = arena.take(scratch_floats(most.depth))

    def pack(self, source: Matrix, extent: Extent, block: Int8Block) -> Int8Strip:
        words = self._words.view(torch.int32)
        round_rows(
            source,
            block.panels.balance,
            self._scratch,
            words,
            extent.rows,
            extent.depth,
            instruction=self._instruction,
        )
        return Int8Strip(words)


def _needs_repacking(kernel: MicroKernel) -> bool:
    """Says whether the stored codes differ from the bytes that the instruction takes."""
    return kernel.weights != INT8_WEIGHTS or kernel.instruction.right_dtype is torch.int8


class _Int8BlockPacker:
    """Copies nothing, since only the tile knows whether it has rows enough to repay that."""

    def __init__(self, kernel: MicroKernel, arena: Arena, most: Extent) -> None:
        panels = most.columns // PANEL_ROWS if _needs_repacking(kernel) else 0
        self._repacked = arena.take(panels * INT8_WEIGHTS.panel_bytes(most.depth) // 4)
        self._dtype = kernel.instruction.right_dtype

    def pack(self, source: QuantisedPanels, extent: Extent, sample: Sample) -> Int8Block:
        return Int8Block(source, self._repacked.view(self._dtype))


# Takes how often to unroll a loop. Yields a word's index in a packed row, its codes and its slot.
_Steps = Callable[[int], Iterator[tuple[Value, list[Value], int]]]


def _sum_by_dots(
    instruction: Instruction, steps: _Steps, rows: list[Pointer], firsts: list[Value], group: Group
) -> Tile:
    """Returns a group's sums, which in each row start from one of the `firsts`."""
    chains = 2 if len(rows) * len(group.starts) < _CHAINS else 1
    at_once = 1  # the words of a row that one load fetches
    if multiplies_by_lanes() and instruction.is_native:
        at_once = 4 if group.format == INT8_WEIGHTS else 2
    starts = [[first.broadcast(group.lanes), zeros(group.lanes, INT32)] for first in firsts]
    sums = [[list(map(Variable, own[:chains])) for _ in group.starts] for own in starts]
    loaded: dict[int, list[Value]] = {}
    for word, codes, slot in steps(max(chains, at_once)):
        for index, (row, row_sums) in enumerate(zip(rows, sums, strict=True)):
            if not slot % at_once:
                loaded[index] = split(row[Span(word, at_once)], at_once)
            for vector, partials in zip(codes, row_sums, strict=True):
                total = partials[slot % chains]
                total.set(instruction.emit(loaded[index][slot % at_once], vector, total))
    return [[combine_all(partials) for partials in row_sums] for row_sums in sums]


def _halves(first: Value, second: Value) -> list[Value]:
    """Returns the low halves of two vectors of four lanes, and their high halves."""
    return [shuffle([first, second], picked) for picked in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _sum_by_matrices(instruction: Instruction, steps: _Steps, rows: list[Pointer]) -> Tile:
    """Does the same for one panel that is repacked in pairs. An odd last row is its own partner."""
    pairs = [(rows[at], rows[min(at + 1, len(rows) - 1)]) for at in range(0, len(rows), 2)]
    sums = [[Variable(zeros(4, INT32)) for _ in range(PANEL_ROWS // 2)] for _ in pairs]
    for word, codes, slot in steps(4):
        if not slot:
            terms = [_halves(*(row[Span(word, 4)] for row in pair)) for pair in pairs]
        for column, vector in enumerate(codes, slot % 2 * len(codes)):
            for own, pair_sums in zip(terms, sums, strict=True):
                pair_sums[column].set(instruction.emit(own[slot // 2], vector, pair_sums[column]))
    tile: Tile = []
    for pair_sums in sums:
        vectors = [_halves(*pair_sums[at : at + 2]) for at in range(0, len(pair_sums), 2)]
        tile += map(list, zip(*vectors, strict=True))
    return tile[: len(rows)]


def _add_group(
    instruction: Instruction,
    group: Group,
    is_signed: bool,
    rows: list[Pointer],
    depth: Value,
    totals: Matrix,
    prefetch: Callable[[int], None] | None,
) -> None:
    """Adds one group's products to the totals. Without `prefetch`, it fetches its own panel."""
    signs = instruction.right_dtype is torch.int8 and not is_signed

    def steps(unroll: int) -> Iterator[tuple[Value, list[Value], int]]:
        words = 2 if unroll == 4 else 1  # between prefetches
        for word, codes, slot in group.codes(unroll, prefetch is None, signs):
            if prefetch and not slot % words:
                prefetch(words)
            yield group.number * GROUP_WORDS + word, codes, slot

    facts = [scale_and_first_sum(row, depth, group.number) for row in rows]
    if instruction.dot:
        tile = _sum_by_matrices(instruction, steps, rows)
    else:
        firsts = [first[0] for _, first in facts]
        tile = _sum_by_dots(instruction, steps, rows, firsts, group)
    for index, scales in enumerate(group.scales()):
        at = Span(index * group.lanes, group.lanes)
        for step, ((scale, _), sums) in enumerate(zip(facts, tile, strict=True)):
            # The scales apply one after the other, since their product may underflow.
            scaled = sums[index].to(FLOAT32) * scales
            totals.row(step)[at] = fma(scaled, scale[0], totals.row(step)[at])


@routine
def multiply_int8_tiles(
    strip: Int8Strip,
    weights: Pointer,
    addend: Pointer,
    product: Matrix,
    extent: Extent,
    upcoming: Pointer | None,
    pace: Int,
    *,
    kernel: MicroKernel,
) -> None:
    """Computes product = addend + strip @ weights.T, in whole panels.

    Each step of a tile asks for `pace` more bytes of `upcoming`. Without that, there are so few
    rows that memory is the limit. Tiles then take one panel at a time, since a single stream
    arrives a quarter faster than four do (Zen 5).
    """
    assert kernel.weights
    lanes = target().lanes
    words, starts, taps = strip
    depth = extent.depth
    panels = ceil_div(extent.columns, PANEL_ROWS)
    mr, nr = (kernel.mr, kernel.nr) if upcoming else (kernel.streaming_mr, PANEL_ROWS)
    totals = Matrix(floats_on_stack(mr * nr), nr)
    is_signed = weights.dtype is torch.int8
    ahead = Variable(0)

    def prefetch(steps: int) -> None:
        assert upcoming
        (upcoming + ahead).prefetch(level=2)
        if nr > PANEL_ROWS:
            (upcoming + ahead + pace // 2).prefetch(level=2)
        ahead.set(ahead + steps * pace)

    for panel in repeat_while(next_panel := Variable(0), panels):
        for width in largest_fit(panels - panel, sorted({nr // PANEL_ROWS, 1}, reverse=True)):
            own = [
                weights + (panel + at) * kernel.weights.panel_bytes(depth) for at in range(width)
            ]
            spans = [Span(at, lanes) for at in range(0, width * PANEL_ROWS, lanes)]
            for row, height in tile_heights(extent.rows, mr):
                after = product.row_major().corner(row, panel * PANEL_ROWS)
                for step, at in itertools.product(range(height), spans):
                    totals.row(step)[at] = (addend + panel * PANEL_ROWS)[at]
                for step, line in itertools.product(range(height), range(width)):
                    (after.row(step) + line * PANEL_ROWS).prefetch(write=True)
                rows = [row + step for step in range(height)]
                offsets = [starts[index] if starts else index * row_words(depth) for index in rows]
                for tap in loop(0, taps[0]) if taps else [0]:
                    word, byte = (taps[2 * tap + 1], taps[2 * tap + 2]) if taps else (0, 0)
                    if is_signed:  # so the panels of all taps are repacked, one tap after another
                        byte = tap * panels * kernel.weights.panel_bytes(depth)
                    inputs = [words + word + offset for offset in offsets]
                    vectors = [vector for start in own for vector in line_vectors(start + byte)]
                    for group in groups(vectors, lanes, depth, kernel.weights):
                        pause = prefetch if upcoming else None
                        _add_group(
                            kernel.instruction, group, is_signed, inputs, depth, totals, pause
                        )
                for step, at in itertools.product(range(height), spans):
                    after.row(step)[at] = totals.row(step)[at]
            next_panel.set(panel + width)


def _tile(
    kernel: MicroKernel,
    strip: Int8Strip,
    block: Int8Block,
    addend: Matrix,
    product: Matrix,
    extent: Extent,
    upcoming: Region,
) -> None:
    """Streams the stored panels past a few rows, or repacks them for many."""
    stored = block.panels

    def multiply(weights: Pointer, ahead: Pointer | None, pace: Int, chosen: MicroKernel) -> None:
        multiply_int8_tiles(
            strip, weights, addend.start, product, extent, ahead, pace, kernel=chosen
        )

    def repacked() -> Pointer:
        if not _needs_repacking(kernel):
            return stored.start
        panels = ceil_div(extent.columns, PANEL_ROWS)
        constants = {"format": kernel.weights, "in_pairs": kernel.instruction.dot is not None}
        for tap in loop(0, strip.taps[0]) if strip.taps else [0]:
            source = stored.start + (strip.taps[2 * tap + 2] if strip.taps else 0)
            out = block.repacked + tap * panels * INT8_WEIGHTS.panel_bytes(extent.depth)
            repack(source, out, panels, extent.depth, **constants)
        return block.repacked

    if strip.taps:  # whose weights are too scattered to fetch ahead
        return multiply(repacked(), stored.start, 0, kernel)
    for is_streamed in either(extent.rows <= kernel.streaming_mr):
        if is_streamed:
            instruction = kernel.instruction.dot or kernel.instruction
            multiply(stored.start, None, 0, kernel._replace(instruction=instruction))
            continue
        tile_bytes = kernel.nr // PANEL_ROWS * stored.panel_bytes
        step_bytes = ceil_div(tile_bytes, ceil_div(extent.depth, WORD_TERMS))
        pace = ceil_div(step_bytes, ceil_div(extent.rows, kernel.mr))
        multiply(repacked(), upcoming.start, pace, kernel._replace(weights=INT8_WEIGHTS))


def micro_kernel(instruction: Instruction, mr: int, nr: int, streaming_mr: int) -> MicroKernel:
    return MicroKernel(
        "int8",
        instruction,
        mr,
        nr,
        column_granule=PANEL_ROWS,
        left_packer=_Int8StripPacker,
        right_packer=_Int8BlockPacker,
        tile=_tile,
        weights=INT8_WEIGHTS,
        streaming_mr=streaming_mr,
    )
