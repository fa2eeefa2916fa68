"""The gradients of attention, with each strip's scores and dropout mask made again.

With weights E = exp(scores - peak), and G = grad boost / total for each row:

    grad_value  = (E kept)^T G
    grad_scores = E (kept (G value^T) - mean), where mean = sum(grad output) / total
    grad_query  = scale grad_scores key
    grad_key    = grad_scores^T (scale query)

All the chunks of a slab add to the same gradients of the keys and the values. They do so a block of
keys at a time and in a fixed order, last chunk first, so the result does not depend on timing and
no chunk needs a copy of its own. A chunk waits only if it catches up with the one before.
"""

from typing import Any

import torch

from ....jit import (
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
    maximum,
    minimum,
    publish,
    routine,
    target,
    vectors,
    wait_until,
    when,
    where,
    zeros,
)
from ..gemm.matrices import Matrix, Panels
from ..gemm.microkernels.record import MicroKernel
from ..gemm.packing import pack_panels
from ..pointwise.dropout import is_kept
from ..tuning import padded
from .forward import finite
from .masks import step_floats
from .tasks import Heads, Sizes, Strides, Task
from .walk import Buffers, Masks, Settings, Strip, Traffic, Walk, clear


class BackwardBuffers(Buffers):
    def __init__(self, sizes: Sizes, micro_kernel: MicroKernel, start: Any = 0) -> None:
        super().__init__(sizes, micro_kernel, start)
        self.means = self.take(sizes.chunk_rows)
        self.grads = self.matrix(sizes.chunk_rows, sizes.value_width)
        self.grad_queries = self.matrix(sizes.chunk_rows, sizes.width)
        self.keys = self.panels(sizes.block_keys, sizes.width)
        self.transposed_values = self.transposed(sizes.value_width)
        self.grad_scores = self.matrix(sizes.strip_rows, sizes.block_keys)
        self.grad_keys = self.matrix(sizes.block_keys, sizes.width)
        self.grad_values = self.matrix(sizes.block_keys, sizes.value_width)


def running_floats(sizes: Sizes) -> Any:
    """The float32 sums of one slab's gradients of the keys and the values."""
    return padded(sizes.keys * (sizes.width + sizes.value_width))


class _Turn:
    """A task's turn at the gradients of its slab's keys.

    It covers the keys from `low` to `high`: those that its rows see, and any after them that no row
    does. `progress` has an int64 for each chunk, the key before which that has done all its adding.
    """

    def __init__(
        self, task: Task, sizes: Sizes, walk: Walk, progress: Pointer, reuses_sums: bool
    ) -> None:
        self._task, self._sizes, self._progress = task, sizes, progress
        self._reuses_sums = reuses_sums
        self._own = progress + task.slab * sizes.parts + task.part
        low, high = walk.seen_keys(task.part)
        self.low = where(task.part == 0, 0, low)
        self._first_inherited = walk.seen_keys(task.part + 1)[0]  # from the chunk that went before
        self.high = maximum(high, self._first_inherited)
        reach = maximum(walk.seen_keys(task.part - 1)[1], self.low)
        self._first_final = where(task.part == 0, 0, reach)  # which no later chunk adds to

    def wait(self, stop: Value) -> None:
        """Until the keys before `stop` are this task's."""
        with when(self._first_inherited < stop):
            wait_until(self._own + 1, stop)
        self._wait_for_sums(stop)

    def _wait_for_sums(self, stop: Value) -> None:
        """Running sums in scratch pass from slab to slab."""
        sizes, earlier_slab = self._sizes, self._task.slab - self._sizes.abreast
        if self._reuses_sums:
            with when(self._progress.exists & (earlier_slab >= 0)):
                for part in loop(0, sizes.parts):
                    wait_until(self._progress + earlier_slab * sizes.parts + part, stop)

    def add(self, start: Value, size: Value, own: Matrix, running: Matrix, whole: Heads) -> None:
        """`own` has this task's sums for a block of keys, and `running` those of all before it."""
        inherited, final = (
            minimum(maximum(key - start, 0), size)
            for key in (self._first_inherited, self._first_final)
        )
        for row in loop(inherited, size):
            for at in vectors(0, whole.width):
                own.row(row)[at.whole] += running.row(start + row)[at]
        for sums, rows in (running, (0, final)), (self._task.matrix(whole), (final, size)):
            for row in loop(*rows):
                for at in vectors(0, whole.width):
                    sums.row(start + row)[at] = own.row(row)[at.whole]

    def pass_on(self, stop: Value) -> None:
        with when(self._progress.exists):
            publish(self._own, stop)

    def finish(self) -> None:
        """A short packed sequence must not pass on sums that a longer one before it still uses."""
        with when((self._task.part == 0) & (self._task.keys < self._sizes.keys)):
            self._wait_for_sums(self._sizes.keys)
        self.pass_on(self._sizes.keys)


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
    running: Pointer,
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
    progress: Pointer,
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
    *,
    micro_kernel: MicroKernel,
) -> None:
    """Without `totals`, `peaks` holds log-sum-exps. `grad_scores`, if it exists, starts as zeros.

    If a slab has several chunks, `progress` exists and starts as zeros. Unless the gradients are
    float32, `running` then has sums for each of the slabs that are abreast.
    """
    lanes, buffers = (
        target().lanes,
        BackwardBuffers(sizes, micro_kernel, scratch + team.index * scratch_stride),
    )
    width, value_width = sizes.width, sizes.value_width
    queries, keys = Heads(query, query_strides, width), Heads(key, key_strides, width)
    values, grads = Heads(value, value_strides, value_width), Heads(grad, grad_strides, value_width)
    outputs = Heads(output, output_strides, value_width)
    grad_queries = Heads(grad_query, grad_query_strides, width)
    grad_keys = Heads(grad_key, grad_key_strides, width)
    grad_values = Heads(grad_value, grad_value_strides, value_width)
    masks = Heads(bias, bias_strides, sizes.keys), Heads(hidden, hidden_strides, sizes.keys)
    walk = Walk(sizes, settings, Masks(*masks, seed, bits), buffers)
    reads = Traffic([queries, grads, outputs], [keys, values])
    writes = Traffic([grad_queries], [grad_keys, grad_values])
    weights, slopes = buffers.scores, buffers.grad_scores
    block_sums, is_float32 = (
        (buffers.grad_keys, buffers.grad_values),
        grad_key.dtype is torch.float32,
    )

    def begin(task: Task, rows: Value) -> None:
        top = task.top
        clear(buffers.grad_queries.start, rows * buffers.grad_queries.row_stride)
        for row in loop(0, rows):
            place, share = task.statistic(top + row), Variable(1.0)
            with when(totals.exists):
                share.set(where(totals[place] == 0.0, 0.0, 1.0 / totals[place]))
            own, result = task.row(grads, top + row), task.row(outputs, top + row)
            factor, mean = (share * settings.boost).broadcast(lanes), Variable(zeros(lanes))
            for at in vectors(0, value_width):
                mean.set(fma(own[at], result[at], mean))
                buffers.grads.row(row)[at.whole] = own[at] * factor
            buffers.peaks[row], buffers.means[row] = finite(peaks[place]), fold(mean) * share

    def step(strip: Strip, block: Panels) -> None:
        walk.multiply_by_keys(strip, buffers.queries, buffers.transposed_keys, width, weights)
        walk.mask(strip)
        walk.multiply_by_keys(strip, buffers.grads, buffers.transposed_values, value_width, slopes)
        _differentiate(
            *(weights.start, slopes.start, buffers.peaks + strip.row, buffers.means + strip.row),
            *(*walk.kept(strip), weights.row_stride, strip.height, strip.width),
        )
        walk.accumulate(strip, slopes, block, buffers.grad_queries, width)
        walk.accumulate_by_keys(strip, slopes, buffers.queries, buffers.grad_keys, width)
        walk.accumulate_by_keys(strip, weights, buffers.grads, buffers.grad_values, value_width)

    def store_scores(task: Task, strip: Strip) -> None:
        for row in loop(0, strip.height):
            result = grad_scores + task.first_score(task.top + strip.row + row) + strip.key
            for at in vectors(0, strip.width):
                result[at] = slopes.row(row)[at.whole]

    def running_sums(task: Task) -> tuple[Matrix, Matrix]:
        if is_float32:
            return task.matrix(grad_keys), task.matrix(grad_values)
        own = running + task.slab % sizes.abreast * running_floats(sizes)
        return Matrix(own, width + value_width), Matrix(own + width, width + value_width)

    for task in walk.tasks(team, claimed, spans, is_early=~progress.exists):
        begin(task, rows := walk.load_chunk(queries))
        turn = _Turn(task, sizes, walk, progress, reuses_sums=not is_float32)
        for start, size in walk.key_blocks(turn.low, turn.high, reads, writes):
            block = Panels.packed(buffers.keys, size)
            pack_panels(task.matrix(keys).corner(start), block, size, width)
            walk.pack_transposed(keys, buffers.transposed_keys, buffers.queries)
            walk.pack_transposed(values, buffers.transposed_values, buffers.grads)
            for sums in block_sums:
                clear(sums.start, size * sums.row_stride)
            for strip in walk.strips():
                step(strip, block)
                with when(grad_scores.exists):
                    store_scores(task, strip)
            turn.wait(start + size)
            for each in zip(block_sums, running_sums(task), writes.by_keys, strict=True):
                turn.add(start, size, *each)
            turn.pass_on(start + size)
        turn.finish()
        for row in loop(0, rows):
            result = task.row(grad_queries, task.top + row)
            for at in vectors(0, width):
                result[at] = buffers.grad_queries.row(row)[at.whole] * settings.scale
