"""The register tile of a product in 8 bits: a few rounded rows by one or more panels of weights."""

import itertools
from collections.abc import Callable

import torch

from ....jit import (
    CACHE_LINE,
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
    fma_int8,
    largest_fit,
    loop,
    repeat_while,
    routine,
    target,
    zeros,
)
from ....jit.foreign import on_stack
from ....spec.quantised import PANEL_ROWS, Format
from ..gemm.matrices import Matrix
from ..tuning import int8_tile, most_streamed_rows
from .inputs import group_facts, row_words
from .weights import GROUP_WORDS, Group, groups, panel_vectors, widen

_SIGN_BITS = -0x7F7F7F80
_CHAINS = 4  # sums that hide the latency of a dot product


def _add_group(
    group: Group,
    rows: list[Pointer],
    form: Format,
    totals: Matrix,
    prefetch: Callable[[], None] | None,
) -> None:
    lanes, facts = group.lanes, [group_facts(row, form, group.number) for row in rows]
    chains = 2 if len(rows) * len(group.starts) < _CHAINS else 1
    firsts = [[first[0].broadcast(lanes), zeros(lanes, first[0].element)] for _, first in facts]
    sums = [[list(map(Variable, own[:chains])) for _ in group.starts] for own in firsts]
    for word, codes, chain in group.codes(chains, streams=prefetch is None):
        if prefetch:
            prefetch()
        if target().has("dotprod"):
            codes = [each ^ _SIGN_BITS for each in codes]
        for row, row_sums in zip(rows, sums, strict=True):
            terms = row[group.number * GROUP_WORDS + word]
            for each, partials in zip(codes, row_sums, strict=True):
                partials[chain].set(fma_int8(each, terms, partials[chain]))
    for place, scales in enumerate(group.scales()):
        at = Span(place * lanes, lanes)
        for step, ((scale, _), row_sums) in enumerate(zip(facts, sums, strict=True)):
            # One scale after the other, since their product may underflow.
            scaled = combine_all(row_sums[place]).to(FLOAT32) * scales
            totals.row(step)[at] = fma(scaled, scale[0], totals.row(step)[at])


@routine
def _multiply(
    words: Pointer,
    weights: Pointer,
    addend: Pointer,
    product: Pointer,
    upcoming: Pointer | None,
    starts: Pointer | None,
    taps: Pointer | None,
    rows: Int,
    panels: Int,
    depth: Int,
    product_stride: Int,
    pace: Int,
    *,
    bits: int,
) -> None:
    """Each step of a tile asks for `pace` more bytes of `upcoming`.

    Without that, there are so few rows that memory is the limit. Tiles then take one panel at a
    time, since a single stream arrives a quarter faster than four do (Zen 5).

    In a convolution, `starts` has the first word of each row, and the sums run over `taps`. That
    has their number, and for each how far its words and its weights are from those of the first.
    """
    lanes, form, ahead = target().lanes, Format(0, depth, bits), Variable(0)
    tallest, widest = int8_tile() if upcoming else (most_streamed_rows(), 1)
    heights, stride = [tallest, *range(min(tallest - 1, 4), 0, -1)], widest * PANEL_ROWS
    totals = Matrix(on_stack(tallest * stride // 2, CACHE_LINE).view(torch.float32), stride)

    def prefetch() -> None:
        assert upcoming
        (upcoming + ahead).prefetch(level=2)
        if widest > 1:
            (upcoming + ahead + pace // 2).prefetch(level=2)
        ahead.set(ahead + pace)

    for panel in repeat_while(next_panel := Variable(0), panels):
        for width in largest_fit(panels - panel, sorted({widest, 1}, reverse=True)):
            own = [weights + (panel + at) * form.panel_bytes for at in range(width)]
            spans = [Span(at, lanes) for at in range(0, width * PANEL_ROWS, lanes)]
            for row in repeat_while(next_row := Variable(0), rows):
                for height in largest_fit(rows - row, heights):
                    after = Matrix(product, product_stride).corner(row, panel * PANEL_ROWS)
                    for step, at in itertools.product(range(height), spans):
                        totals.row(step)[at] = (addend + panel * PANEL_ROWS)[at]
                    for step, line in itertools.product(range(height), range(width)):
                        (after.row(step) + line * PANEL_ROWS).prefetch(write=True)
                    indices = [row + step for step in range(height)]
                    strip = [starts[it] if starts else it * row_words(form) for it in indices]
                    for tap in loop(0, taps[0]) if taps else [0]:
                        word, byte = (taps[2 * tap + 1], taps[2 * tap + 2]) if taps else (0, 0)
                        inputs = [words + word + each for each in strip]
                        vectors = [it for each in own for it in panel_vectors(each + byte)]
                        for group in groups(vectors, lanes, form):
                            _add_group(group, inputs, form, totals, prefetch if upcoming else None)
                    for step, at in itertools.product(range(height), spans):
                        after.row(step)[at] = totals.row(step)[at]
                    next_row.set(row + height)
            next_panel.set(panel + width)


def multiply(
    words: Pointer,
    weights: Pointer,
    form: Format,
    addend: Pointer,
    product: Matrix,
    sizes: tuple[Value, Value],
    spare: Pointer,
) -> None:
    """product = addend + input @ weights.T, in whole panels. `sizes` are (rows, panels).

    `words` are from `round_rows`, and `addend` is one row. Meanwhile as many panels again are
    fetched, from where these end. In 4 bits, `spare` has room for the panels in 8.
    """
    (rows, panels), (tallest, widest) = sizes, int8_tile()
    results, scalars = (addend, product.start), (rows, panels, form.depth, product.row_stride)
    for is_streamed in either(rows <= most_streamed_rows()):
        if is_streamed:
            _multiply(words, weights, *results, None, None, None, *scalars, 0, bits=form.bits)
            continue
        upcoming, codes = weights + panels * form.panel_bytes, weights
        if form.bits == 4:
            widen(weights, codes := spare.view(torch.uint8), panels, form.depth)
        step_bytes = ceil_div(widest * form.panel_bytes, ceil_div(form.depth, 4))
        pace = ceil_div(step_bytes, ceil_div(rows, tallest))
        _multiply(words, codes, *results, upcoming, None, None, *scalars, pace, bits=8)


def multiply_taps(
    words: Pointer,
    starts: Pointer,
    taps: Pointer,
    weights: Pointer,
    depth: Value,
    addend: Pointer,
    product: Matrix,
    sizes: tuple[Value, Value],
) -> None:
    """`multiply` for a convolution in 8 bits. Its weights are too scattered to fetch ahead."""
    pointers = words, weights, addend, product.start, weights, starts, taps
    _multiply(*pointers, *sizes, depth, product.row_stride, 0, bits=8)
