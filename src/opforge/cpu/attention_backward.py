"""The gradients of attention, with each strip's scores and dropout mask made again.

With weights E = exp(scores - peak), and G = grad boost / total for each row:

    grad_value  = (E kept)^T G
    grad_scores = E (kept (G value^T) - mean), where mean = sum(grad output) / total
    grad_query  = scale grad_scores key
    grad_key    = grad_scores^T (scale query)
"""

from typing import Any

from ..jit import (
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    either,
    exp_nonpositive,
    fma,
    fold,
    kernel,
    loop,
    routine,
    target,
    vectors,
    when,
    where,
    zeros,
)
from .attention_forward import finite
from .attention_masks import step_floats
from .attention_tasks import Heads, Sizes, Strides, Task
from .attention_walk import Masks, Rooms, Settings, Strip, Traffic, Walk, clear, packed
from .dropout import is_kept
from .matrices import Matrix, Panels
from .packing import pack


class BackwardRooms(Rooms):
    def __init__(self, sizes: Sizes, start: Any = 0) -> None:
        super().__init__(sizes, start)
        self.means = self.floats(sizes.chunk_rows)
        self.grads = self.rows(sizes.chunk_rows, sizes.value_width)
        self.grad_queries = self.rows(sizes.chunk_rows, sizes.width)
        self.keys = self.panels(sizes.block_keys, sizes.width)
        self.transposed_values = self.floats(sizes.block_keys * sizes.value_width)
        self.grad_scores = self.rows(sizes.strip_rows, sizes.block_keys)
        self.grad_keys = self.rows(sizes.keys, sizes.width)
        self.grad_values = self.rows(sizes.keys, sizes.value_width)


@routine
def _differentiate(
    scores: Pointer,
    grads: Pointer,
    peaks: Pointer,
    means: Pointer,
    bits: Pointer,
    bit_starts: Pointer,
    stride: Int,
    height: Int,
    width: Int,
) -> None:
    """Turns the scores into the weights that were kept, and `grads` into the scores' gradients."""
    step = step_floats()
    for drops in either(bits.exists):
        for row in loop(0, height):
            own, grad, first_bit = scores + row * stride, grads + row * stride, bit_starts[row]
            peak, mean = peaks[row].broadcast(step), means[row].broadcast(step)
            for column in loop(0, width, step):
                at = Span(column, step)
                weight, incoming = exp_nonpositive(own[at] - peak), grad[at]
                if drops:
                    kept = is_kept(bits, first_bit, at, True)
                    own[at], incoming = where(kept, weight, 0.0), where(kept, incoming, 0.0)
                else:
                    own[at] = weight
                grad[at] = weight * (incoming - mean)


@kernel
def attention_backward_kernel(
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
    grad: Pointer,
    output: Pointer,
    peaks: Pointer,
    totals: Pointer,
    grad_query: Pointer,
    grad_key: Pointer,
    grad_value: Pointer,
    key_partials: Pointer,
    value_partials: Pointer,
    grad_scores: Pointer,
    scratch_stride: Int,
    sizes: Sizes,
    settings: Settings,
    query_strides: Strides,
    key_strides: Strides,
    value_strides: Strides,
    bias_strides: Strides,
    hidden_strides: Strides,
    grad_strides: Strides,
    output_strides: Strides,
    grad_query_strides: Strides,
    grad_key_strides: Strides,
    grad_value_strides: Strides,
    key_elements: Int,
    value_elements: Int,
) -> None:
    """Without `totals`, `peaks` holds log-sum-exps. `grad_scores`, if it exists, starts as zeros.

    If several parts share a key head, each leaves its share of two gradients in the partials, which
    are float32 and laid out like those gradients, one part after the other.
    """
    lanes, rooms = target().lanes, BackwardRooms(sizes, scratch + team.index * scratch_stride)
    width, value_width = sizes.width, sizes.value_width
    queries, keys = Heads(query, query_strides, width), Heads(key, key_strides, width)
    values, grads = Heads(value, value_strides, value_width), Heads(grad, grad_strides, value_width)
    outputs = Heads(output, output_strides, value_width)
    grad_queries = Heads(grad_query, grad_query_strides, width)
    grad_keys = Heads(grad_key, grad_key_strides, width)
    grad_values = Heads(grad_value, grad_value_strides, value_width)
    masks = Heads(bias, bias_strides, sizes.keys), Heads(hidden, hidden_strides, sizes.keys)
    walk = Walk(sizes, settings, Masks(*masks, seed, bits), rooms)
    reads = Traffic([queries, grads, outputs], [keys, values])
    writes = Traffic([grad_queries], [grad_keys, grad_values])
    weights, slopes = rooms.scores, rooms.grad_scores

    def begin(task: Task, top: Value, rows: Value) -> None:
        clear(rooms.grad_queries.start, rows * rooms.grad_queries.row_stride)
        for row in loop(0, rows):
            place, share = task.statistic(top + row), Variable(1.0)
            with when(totals.exists):
                share.set(where(totals[place] == 0.0, 0.0, 1.0 / totals[place]))
            own, result = task.row(grads, top + row), task.row(outputs, top + row)
            factor, mean = (share * settings.boost).broadcast(lanes), Variable(zeros(lanes))
            for at in vectors(0, value_width):
                mean.set(fma(own[at], result[at], mean))
                rooms.grads.row(row)[at.whole] = own[at] * factor
            rooms.peaks[row], rooms.means[row] = finite(peaks[place]), fold(mean) * share

    def step(strip: Strip, block: Panels) -> None:
        walk.multiply_by_keys(strip, rooms.queries, rooms.transposed_keys, width, weights)
        walk.mask(strip)
        walk.multiply_by_keys(strip, rooms.grads, rooms.transposed_values, value_width, slopes)
        _differentiate(
            *(weights.start, slopes.start, rooms.peaks + strip.row, rooms.means + strip.row),
            *(*walk.kept(strip), weights.row_stride, strip.height, strip.width),
        )
        walk.accumulate(strip, slopes, block, rooms.grad_queries, width)
        walk.accumulate_by_keys(strip, slopes, rooms.queries, rooms.grad_keys, width)
        walk.accumulate_by_keys(strip, weights, rooms.grads, rooms.grad_values, value_width)

    def store_scores(task: Task, top: Value, strip: Strip) -> None:
        for row in loop(0, strip.height):
            result = grad_scores + task.first_score(top + strip.row + row) + strip.key
            for at in vectors(0, strip.width):
                result[at] = slopes.row(row)[at.whole]

    def store_keyed(task: Task, sums: Matrix, whole: Heads, own_partials: Pointer) -> None:
        for is_alone in either(sizes.parts == 1):
            results = task.matrix(whole if is_alone else whole._replace(start=own_partials))
            for row in loop(0, task.keys):
                for at in vectors(0, whole.width):
                    results.row(row)[at] = sums.row(row)[at.whole]

    for task in walk.tasks(team, claimed, spans):
        for sums in rooms.grad_keys, rooms.grad_values:
            clear(sums.start, task.keys * sums.row_stride)
        for top, rows in walk.chunks(queries):
            begin(task, top, rows)
            for start, size in walk.key_blocks(reads, writes):
                block = packed(rooms.keys, size)
                pack(task.matrix(keys).corner(start), block, size, width)
                walk.pack_transposed(keys, rooms.transposed_keys)
                walk.pack_transposed(values, rooms.transposed_values)
                for strip in walk.strips():
                    step(strip, block)
                    with when(grad_scores.exists):
                        store_scores(task, top, strip)
            for row in loop(0, rows):
                result = task.row(grad_queries, top + row)
                for at in vectors(0, width):
                    result[at] = rooms.grad_queries.row(row)[at.whole] * settings.scale
        store_keyed(task, rooms.grad_keys, grad_keys, key_partials + task.part * key_elements)
        store_keyed(
            task, rooms.grad_values, grad_values, value_partials + task.part * value_elements
        )
