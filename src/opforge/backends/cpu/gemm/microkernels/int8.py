"""The micro-kernel for quantised weights, which it reads as they are stored.

Its tile sums each group of terms in int32, and then scales those sums into float32 totals. It
always takes the whole depth, and reads only the first row of its addend.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from .....jit import (
    FLOAT32,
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
    target,
    zeros,
)
from .....spec.quantised import INT8_WEIGHTS, PANEL_ROWS
from ...arena import Arena, floats_on_stack
from ..matrices import Extent, Matrix
from ..prefetching import Region
from .int8_inputs import round_rows, row_words, scale_and_first_sum, scratch_floats
from .int8_weights import GROUP_WORDS, Group, QuantisedPanels, groups, line_vectors, widen
from .record import Instruction, LeftPacker, MicroKernel, Sample
from .register_tile import tile_heights

_SIGN_BITS = -0x7F7F7F80  # of the four bytes of a word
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
    widened: Pointer  # room for the panels of one call in 8 bits, if they are stored in fewer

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


class _Int8BlockPacker:
    """Copies nothing, since only the tile knows whether it has rows enough to repay widening."""

    def __init__(self, kernel: MicroKernel, arena: Arena, most: Extent) -> None:
        panels = 0 if kernel.weights == INT8_WEIGHTS else most.columns // PANEL_ROWS
        self._widened = arena.take(panels * INT8_WEIGHTS.panel_bytes(most.depth) // 4)

    def pack(self, source: QuantisedPanels, extent: Extent, sample: Sample) -> Int8Block:
        return Int8Block(source, self._widened.view(torch.uint8))


def _add_group(
    instruction: Instruction,
    group: Group,
    rows: list[Pointer],
    depth: Value,
    totals: Matrix,
    prefetch: Callable[[], None] | None,
) -> None:
    """Adds one group's products to the totals. Without `prefetch`, it fetches its own panel."""
    lanes = group.lanes
    facts = [scale_and_first_sum(row, depth, group.number) for row in rows]
    chains = 2 if len(rows) * len(group.starts) < _CHAINS else 1
    firsts = [[first[0].broadcast(lanes), zeros(lanes, first[0].element)] for _, first in facts]
    sums = [[list(map(Variable, own[:chains])) for _ in group.starts] for own in firsts]
    for word, codes, chain in group.codes(chains, prefetches=prefetch is None):
        if prefetch:
            prefetch()
        if instruction.right_dtype is torch.int8:
            codes = [vector ^ _SIGN_BITS for vector in codes]
        for row, row_sums in zip(rows, sums, strict=True):
            terms = row[group.number * GROUP_WORDS + word]
            for vector, partials in zip(codes, row_sums, strict=True):
                partials[chain].set(instruction.emit(terms, vector, partials[chain]))
    for index, scales in enumerate(group.scales()):
        at = Span(index * lanes, lanes)
        for step, ((scale, _), row_sums) in enumerate(zip(facts, sums, strict=True)):
            # The scales apply one after the other, since their product may underflow.
            scaled = combine_all(row_sums[index]).to(FLOAT32) * scales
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
    ahead = Variable(0)

    def prefetch() -> None:
        assert upcoming
        (upcoming + ahead).prefetch(level=2)
        if nr > PANEL_ROWS:
            (upcoming + ahead + pace // 2).prefetch(level=2)
        ahead.set(ahead + pace)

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
                    inputs = [words + word + offset for offset in offsets]
                    vectors = [vector for start in own for vector in line_vectors(start + byte)]
                    for group in groups(vectors, lanes, depth, kernel.weights):
                        pause = prefetch if upcoming else None
                        _add_group(kernel.instruction, group, inputs, depth, totals, pause)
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
    """Streams the stored panels past a few rows, or widens them to 8 bits for many."""
    stored = block.panels

    def multiply(weights: Pointer, ahead: Pointer | None, pace: Int, chosen: MicroKernel) -> None:
        multiply_int8_tiles(
            strip, weights, addend.start, product, extent, ahead, pace, kernel=chosen
        )

    if strip.taps:  # whose weights are too scattered to fetch ahead
        return multiply(stored.start, stored.start, 0, kernel)
    for is_streamed in either(extent.rows <= kernel.streaming_mr):
        if is_streamed:
            multiply(stored.start, None, 0, kernel)
            continue
        weights = stored.start
        if kernel.weights != INT8_WEIGHTS:
            weights = block.widened
            panels = ceil_div(extent.columns, PANEL_ROWS)
            widen(stored.start, weights, panels, extent.depth, format=kernel.weights)
        tile_bytes = kernel.nr // PANEL_ROWS * stored.panel_bytes
        step_bytes = ceil_div(tile_bytes, ceil_div(extent.depth, kernel.kr))
        pace = ceil_div(step_bytes, ceil_div(extent.rows, kernel.mr))
        multiply(weights, upcoming.start, pace, kernel._replace(weights=INT8_WEIGHTS))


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
