"""Attention with an online softmax: each row's sums are rescaled whenever its peak has risen."""

import math
from typing import Any

from ..jit import (
    FLOAT32,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    combine_all,
    concatenate,
    constant,
    either,
    exp_nonpositive,
    fma,
    fold,
    kernel,
    log,
    loop,
    maximum,
    minimum,
    routine,
    split,
    target,
    vectors,
    when,
    where,
    zeros,
)
from .attention_masks import step_floats
from .attention_tasks import Heads, Sizes, Strides, Task
from .attention_walk import Masks, Rooms, Settings, Strip, Traffic, Walk, clear
from .dots import dots
from .dropout import is_kept
from .gemm_kernels import right_block
from .tuning import MOST_UNPACKED_QUERIES, STEP_VECTORS


class ForwardRooms(Rooms):
    def __init__(self, sizes: Sizes, start: Any = 0) -> None:
        super().__init__(sizes, start)
        self.totals = self.floats(sizes.chunk_rows * target().lanes)  # folded at the very end
        self.risen_peaks = self.floats(sizes.strip_rows)
        self.sums = self.rows(sizes.chunk_rows, sizes.value_width)
        self.values = self.panels(sizes.block_keys, sizes.value_width)


def finite(peak: Value) -> Value:
    """What to subtract from scores. If all are -inf, that must not make them NaN."""
    return where(peak == -math.inf, 0.0, peak)


@routine
def _weigh(
    scores: Pointer,
    peaks: Pointer,
    risen_peaks: Pointer,
    totals: Pointer,
    sums: Pointer,
    bits: Pointer,
    bit_starts: Pointer,
    scores_stride: Int,
    sums_stride: Int,
    height: Int,
    width: Int,
    value_width: Int,
) -> None:
    """Turns scores into exp(score - peak), or 0 if dropped, and updates their rows' state."""
    lanes, step = target().lanes, step_floats()
    # All peaks come first, so that no exponential has to wait for a fold.
    for row in loop(0, height):
        own, peak = scores + row * scores_stride, Variable(peaks[row].broadcast(step))
        for column in loop(0, width, step):
            peak.set(maximum(peak, own[Span(column, step)]))
        risen_peaks[row] = fold(peak, maximum)
    for drops in either(bits.exists):
        for row in loop(0, height):
            own, total = scores + row * scores_stride, Variable(zeros(step))
            risen, first_bit = finite(risen_peaks[row].broadcast(lanes)), bit_starts[row]
            shift = concatenate([risen] * STEP_VECTORS)
            for column in loop(0, width, step):
                at = Span(column, step)
                weight = exp_nonpositive(own[at] - shift)
                total += weight
                own[at] = (
                    where(is_kept(bits, first_bit, at, True), weight, 0.0) if drops else weight
                )
            fading, at = exp_nonpositive(peaks[row] - risen), Span(row * lanes, lanes)
            totals[at] = fma(totals[at], fading, combine_all(split(total, STEP_VECTORS)))
            peaks[row] = risen_peaks[row]
            for column in loop(row * sums_stride, row * sums_stride + value_width, lanes):
                sums[Span(column, lanes)] *= fading


@kernel
def attention_forward_kernel(
    team: Team,
    scratch: Pointer,
    claimed: Pointer,
    spans: Pointer,
    query: Pointer,
    key: Pointer,
    value: Pointer,
    bias: Pointer,
    hidden: Pointer,
    seed: Pointer,
    bits: Pointer,
    sink: Pointer,
    output: Pointer,
    peaks: Pointer,
    totals: Pointer,
    scratch_stride: Int,
    sizes: Sizes,
    settings: Settings,
    query_strides: Strides,
    key_strides: Strides,
    value_strides: Strides,
    bias_strides: Strides,
    hidden_strides: Strides,
    output_strides: Strides,
) -> None:
    """`opforge.attending` has the shapes. Without `totals`, `peaks` receives log-sum-exps."""
    lanes, rooms = target().lanes, ForwardRooms(sizes, scratch + team.index * scratch_stride)
    queries, keys = Heads(query, query_strides, sizes.width), Heads(key, key_strides, sizes.width)
    values = Heads(value, value_strides, sizes.value_width)
    outputs = Heads(output, output_strides, sizes.value_width)
    masks = Heads(bias, bias_strides, sizes.keys), Heads(hidden, hidden_strides, sizes.keys)
    walk, scores = Walk(sizes, settings, Masks(*masks, seed, bits), rooms), rooms.scores
    reads, writes = Traffic([queries], [keys, values]), Traffic([outputs])

    def begin(task: Task, top: Value, rows: Value) -> None:
        clear(rooms.sums.start, rows * rooms.sums.row_stride)
        clear(rooms.totals, rows * lanes)
        for row in loop(0, rows):
            rooms.peaks[row] = constant(-math.inf, FLOAT32)
            with when(sink.exists):
                rooms.peaks[row] = own = sink[task.head(top + row)]
                rooms.totals[row * lanes] = exp_nonpositive(own - finite(own))

    def score(task: Task, strip: Strip, is_few: Value) -> None:
        with when(is_few):
            clear(scores.start, strip.height * scores.row_stride)
            own, seen = rooms.queries.corner(strip.row), task.matrix(keys).corner(strip.key)
            dots(own, seen, scores, (strip.height, strip.width, keys.width), lanes)
        with when(~is_few):
            walk.multiply_by_keys(strip, rooms.queries, rooms.transposed_keys, keys.width, scores)
        walk.mask(strip)

    def weigh(strip: Strip) -> None:
        _weigh(
            *(scores.start, rooms.peaks + strip.row, rooms.risen_peaks),
            *(rooms.totals + strip.row * lanes, rooms.sums.row(strip.row), *walk.kept(strip)),
            *(scores.row_stride, rooms.sums.row_stride, strip.height, strip.width, values.width),
        )

    def finish(task: Task, top: Value, rows: Value) -> None:
        for row in loop(0, rows):
            peak, total = rooms.peaks[row], fold(rooms.totals[Span(row * lanes, lanes)])
            factor = where(total == 0.0, 0.0, settings.boost / total).broadcast(lanes)
            result, place = task.row(outputs, top + row), task.statistic(top + row)
            for at in vectors(0, values.width):
                result[at] = rooms.sums.row(row)[at.whole] * factor
            with when(totals.exists):
                peaks[place], totals[place] = peak, total
            with when(~totals.exists):
                peaks[place] = where(total == 0.0, 0.0, peak + log(total))

    for task in walk.tasks(team, claimed, spans):
        for top, rows in walk.chunks(queries):
            begin(task, top, rows)
            # A few rows read the keys and the values where they lie. Their dot products end in a
            # fold, which only long ones make up for.
            is_few = rows <= minimum(1 + keys.width // 8, MOST_UNPACKED_QUERIES)
            for start, size in walk.key_blocks(reads, writes):
                with when(~is_few):
                    walk.pack_transposed(keys, rooms.transposed_keys)
                source = task.matrix(values).corner(start)
                for block in right_block(source, rooms.values, size, values.width, is_few, False):
                    for strip in walk.strips():
                        score(task, strip, is_few)
                        weigh(strip)
                        walk.accumulate(strip, scores, block, rooms.sums, values.width)
            finish(task, top, rows)
