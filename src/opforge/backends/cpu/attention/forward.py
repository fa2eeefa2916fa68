"""Attention with an online softmax: each row's sums are rescaled whenever its peak has risen."""

import math
from typing import Any, NamedTuple

from ....jit import (
    FLOAT32,
    Float,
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
from ..gemm.dots import add_dots
from ..gemm.matrices import Extent
from ..gemm.microkernels.record import MicroKernel
from ..gemm.packing import panels_or_copy
from ..pointwise.dropout import is_kept
from ..tuning import MOST_UNPACKED_QUERIES, STEP_VECTORS, padded
from .masks import step_floats
from .tasks import Heads, Pages, Sizes, Strides, Task
from .walk import Buffers, Masks, Settings, Strip, Traffic, Walk, clear


class ForwardBuffers(Buffers):
    def __init__(self, sizes: Sizes, micro_kernel: MicroKernel, start: Any = 0) -> None:
        super().__init__(sizes, micro_kernel, start)
        self.totals = self.take(sizes.chunk_rows * target().lanes)  # folded at the very end
        self.risen_peaks = self.take(sizes.strip_rows)
        self.sums = self.matrix(sizes.chunk_rows, sizes.value_width)
        self.values = self.panels(sizes.block_keys, sizes.value_width)


def partial_floats(sizes: Sizes) -> Any:
    """What a task with a part of the keys leaves: each row's peak, its total, then its sums."""
    return padded(sizes.chunk_rows * (2 + sizes.value_width))


def _partial(partials: Pointer, sizes: Sizes, task: Value, row: Value) -> Pointer:
    return partials + task * partial_floats(sizes) + row * (2 + sizes.value_width)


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


class _Results(NamedTuple):
    """Without `totals`, `peaks` receives log-sum-exps."""

    outputs: Heads
    peaks: Pointer
    totals: Pointer
    boost: Value

    def store(self, task: Task, row: Value, peak: Value, total: Value, sums: Pointer) -> None:
        factor = where(total == 0.0, 0.0, self.boost / total).broadcast(target().lanes)
        result, place = task.row(self.outputs, task.top + row), task.statistic(task.top + row)
        for at in vectors(0, self.outputs.width):
            result[at] = sums[at] * factor
        with when(self.totals.exists):
            self.peaks[place], self.totals[place] = peak, total
        with when(~self.totals.exists):
            self.peaks[place] = where(total == 0.0, 0.0, peak + log(total))


@kernel
def attention_forward_kernel(
    team: Team,
    scratch: Pointer,
    partials: Pointer,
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
    page_table: Pointer | None,
    scratch_stride: Int,
    sizes: Sizes,
    settings: Settings,
    query_strides: Strides,
    key_strides: Strides,
    value_strides: Strides,
    bias_strides: Strides,
    hidden_strides: Strides,
    output_strides: Strides,
    page_count: Int,
    page_size: Int,
    *,
    micro_kernel: MicroKernel,
) -> None:
    """`opforge.spec.attention` has the shapes. Tasks that share a chunk leave only `partials`."""
    lanes, buffers = (
        target().lanes,
        ForwardBuffers(sizes, micro_kernel, scratch + team.index * scratch_stride),
    )
    queries, keys = Heads(query, query_strides, sizes.width), Heads(key, key_strides, sizes.width)
    values = Heads(value, value_strides, sizes.value_width)
    outputs = Heads(output, output_strides, sizes.value_width)
    results = _Results(outputs, peaks, totals, settings.boost)
    masks = Heads(bias, bias_strides, sizes.keys), Heads(hidden, hidden_strides, sizes.keys)
    pages = Pages(page_table, page_count, page_size) if page_table else None
    walk, scores = Walk(sizes, settings, Masks(*masks, seed, bits), buffers, pages), buffers.scores
    reads, writes = Traffic([queries], [keys, values]), Traffic([outputs])

    def begin(task: Task, rows: Value) -> None:
        clear(buffers.sums.start, rows * buffers.sums.row_stride)
        clear(buffers.totals, rows * lanes)
        for row in loop(0, rows):
            buffers.peaks[row] = constant(-math.inf, FLOAT32)
            with when(sink.exists & (task.key_part == 0)):
                buffers.peaks[row] = own = sink[task.head(task.top + row)]
                buffers.totals[row * lanes] = exp_nonpositive(own - finite(own))

    def score(task: Task, strip: Strip, is_few: Value) -> None:
        with when(is_few):
            clear(scores.start, strip.height * scores.row_stride)
            own, seen = (
                buffers.queries.corner(strip.row),
                task.matrix(keys, strip.key).corner(strip.key),
            )
            add_dots(own, seen, scores, Extent(strip.height, strip.width, keys.width), lanes)
        with when(~is_few):
            walk.multiply_by_keys(
                strip, buffers.queries, buffers.transposed_keys, keys.width, scores
            )
        walk.mask(strip)

    def weigh(strip: Strip) -> None:
        _weigh(
            *(scores.start, buffers.peaks + strip.row, buffers.risen_peaks),
            *(buffers.totals + strip.row * lanes, buffers.sums.row(strip.row), *walk.kept(strip)),
            *(scores.row_stride, buffers.sums.row_stride, strip.height, strip.width, values.width),
        )

    def finish(task: Task, rows: Value) -> None:
        for row in loop(0, rows):
            peak, total = buffers.peaks[row], fold(buffers.totals[Span(row * lanes, lanes)])
            with when(sizes.key_parts == 1):
                results.store(task, row, peak, total, buffers.sums.row(row))
            with when(sizes.key_parts > 1):
                own = _partial(partials, sizes, task.index, row)
                own[0], own[1] = peak, total
                for at in vectors(0, values.width):
                    (own + 2)[at] = buffers.sums.row(row)[at.whole]

    for task in walk.tasks(team, claimed, spans):
        begin(task, rows := walk.load_chunk(queries))
        # A few rows read the keys and the values where they lie. Their dot products end in a fold,
        # which only long ones make up for.
        is_few = rows <= minimum(1 + keys.width // 8, MOST_UNPACKED_QUERIES)
        low, high = walk.seen_keys(task.part)
        share = Team(task.key_part, sizes.key_parts).share(maximum(high - low, 0), lanes)
        for start, size in walk.key_blocks(low + share[0], low + share[1], reads, writes):
            with when(~is_few):
                walk.pack_transposed(keys, buffers.transposed_keys, buffers.queries)
            source = task.matrix(values, start).corner(start)
            for block in panels_or_copy(source, buffers.values, size, values.width, is_few):
                for strip in walk.strips():
                    score(task, strip, is_few)
                    weigh(strip)
                    walk.accumulate(strip, scores, block, buffers.sums, values.width)
        finish(task, rows)


@kernel
def attention_merge_kernel(
    team: Team,
    partials: Pointer,
    spans: Pointer,
    output: Pointer,
    peaks: Pointer,
    totals: Pointer,
    sizes: Sizes,
    boost: Float,
    output_strides: Strides,
) -> None:
    """Rescales each row's partial results to their highest peak, and adds them up in the first."""
    results = _Results(Heads(output, output_strides, sizes.value_width), peaks, totals, boost)
    for chunk in loop(*team.share(sizes.chunks)):
        task = Task(chunk * sizes.key_parts, sizes, spans, partials)
        for row in loop(0, task.height):
            first = _partial(partials, sizes, task.index, row)
            peak = Variable(first[0])
            for part in loop(1, sizes.key_parts):
                peak.set(maximum(peak, _partial(partials, sizes, task.index + part, row)[0]))
            for part in loop(0, sizes.key_parts):
                own = _partial(partials, sizes, task.index + part, row)
                fading = exp_nonpositive(own[0] - finite(peak)).broadcast(target().lanes)
                for at in vectors(1, 2 + sizes.value_width):
                    first[at] = fma(own[at], fading, where(part == 0, 0.0, first[at]))
            results.store(task, row, peak.get(), first[1], first + 2)
