"""The backward pass, which computes each strip's scores and dropout mask again.

With weights E = exp(scores - peak), and G = grad boost / total for each row:

    grad_value  = (E kept)^T G
    grad_scores = E (kept (G value^T) - mean), where mean = sum(grad output) / total
    grad_query  = scale grad_scores key
    grad_key    = grad_scores^T (scale query)

All the chunks of a batch-head add to the same gradients of the keys and the values. They do so a
block of keys at a time and in a fixed order, last chunk first, so the result does not depend on
timing and no chunk needs a copy of its own. A chunk waits only if it catches up with the one ahead.
"""

from typing import Any, NamedTuple

import torch

from ....jit import (
    Address,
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
from ..gemm.matrices import Extent, Matrix, Panels
from ..gemm.microkernels.record import MicroKernel
from ..gemm.microkernels.table import select
from ..gemm.packing import pack_panels
from ..pointwise.dropout import is_kept
from ..tuning import padded
from .forward import AttentionResults, finite
from .mainloop import AttentionInputs, AttentionLaunch, Mainloop, Prefetched, clear_lines
from .masks import KeptBits, StripScores, step_floats
from .tasks import AttentionShape, HeadTensor, Task, TaskGrid
from .workspace import AttentionWorkspace, QueryStrip, TransposedProduct


class BackwardTensors(NamedTuple):
    results: AttentionResults
    grad_output: HeadTensor
    grad_query: HeadTensor
    grad_key: HeadTensor
    grad_value: HeadTensor
    grad_scores: Address  # zeros at first, or the address 0
    # The last two serve batch-heads of several chunks. `progress` has an int64 for each chunk, 0 at
    # first: the key before which it has done all its adding. Otherwise its address is 0.
    progress: Address
    running: Address  # float32 sums for each interleaved batch-head, if the gradients are narrower


class BackwardWorkspace(AttentionWorkspace):
    def __init__(self, grid: TaskGrid, micro_kernel: MicroKernel, start: Any = 0) -> None:
        super().__init__(grid, micro_kernel, start)
        head_dim, value_dim = grid.shape.head_dim, grid.shape.value_dim
        self.means = self.take(grid.chunk_rows)
        self.grad_queries = self.matrix(grid.chunk_rows, head_dim)
        self.keys = self.panels(grid.block_keys, head_dim)
        self.by_values = TransposedProduct(micro_kernel, self, grid, value_dim, self.zeros)
        self.grads = self.by_values.left  # G
        self.grad_scores = self.matrix(grid.strip_rows, grid.block_keys)
        self.grad_keys = self.matrix(grid.block_keys, head_dim)
        self.grad_values = self.matrix(grid.block_keys, value_dim)


def running_floats(shape: AttentionShape) -> Int:
    """Returns the size of one batch-head's running sums, for both the keys and the values."""
    return padded(shape.keys * (shape.head_dim + shape.value_dim))


class _OrderedReduction:
    """Adds a task's part to the gradients of its batch-head's keys and values, in the fixed order.

    It covers the keys from `start` to `stop`: those that the task's rows see, and any after them
    that no row does.
    """

    def __init__(
        self, task: Task, grid: TaskGrid, mainloop: Mainloop, tensors: BackwardTensors
    ) -> None:
        self._task = task
        self._grid = grid
        self._tensors = tensors
        self._sums_in_scratch = tensors.grad_key.start.dtype is not torch.float32
        self._progress = tensors.progress + task.batch_head * grid.chunks_per_head + task.chunk
        start, stop = mainloop.visible_keys(task.chunk)
        self.start = where(task.chunk == 0, 0, start)
        # The chunk ahead has left sums from this key on.
        self._first_inherited = mainloop.visible_keys(task.chunk + 1)[0]
        self.stop = maximum(stop, self._first_inherited)
        # No chunk that follows adds to the keys from this one on.
        reach = maximum(mainloop.visible_keys(task.chunk - 1)[1], self.start)
        self._first_final = where(task.chunk == 0, 0, reach)

    def add_block(self, first: Value, count: Value, grad_keys: Matrix, grad_values: Matrix) -> None:
        """Adds the task's sums for one block, once the chunks ahead have added theirs."""
        stop = first + count
        with when(self._first_inherited < stop):
            wait_until(self._progress + 1, stop)
        self._wait_for_scratch(stop)
        running_keys, running_values = self._running_sums(first)
        self._add(first, count, grad_keys, running_keys, self._tensors.grad_key)
        self._add(first, count, grad_values, running_values, self._tensors.grad_value)
        self._publish(stop)

    def finish(self) -> None:
        keys = self._grid.shape.keys
        # A short packed sequence must not pass on scratch that a longer one before it still uses.
        with when((self._task.chunk == 0) & (self._task.keys < keys)):
            self._wait_for_scratch(keys)
        self._publish(keys)

    def _running_sums(self, key: Value) -> tuple[Matrix, Matrix]:
        """Returns the sums so far of the keys' and of the values' gradients, from this key on."""
        task = self._task
        tensors = self._tensors
        if not self._sums_in_scratch:
            return task.key_rows(tensors.grad_key, key), task.key_rows(tensors.grad_value, key)
        shape = self._grid.shape
        slot = task.batch_head % self._grid.interleaved_heads
        start = tensors.running + slot * running_floats(shape)
        both = Matrix(start, shape.head_dim + shape.value_dim)
        return both.corner(key), both.corner(key, shape.head_dim)

    def _wait_for_scratch(self, stop: Value) -> None:
        """Waits for the batch-head that had the same scratch for its running sums."""
        if not self._sums_in_scratch:
            return
        progress = self._tensors.progress
        chunks = self._grid.chunks_per_head
        earlier_head = self._task.batch_head - self._grid.interleaved_heads
        with when(progress.exists & (earlier_head >= 0)):
            for chunk in loop(0, chunks):
                wait_until(progress + earlier_head * chunks + chunk, stop)

    def _add(
        self, first: Value, count: Value, own: Matrix, running: Matrix, result: HeadTensor
    ) -> None:
        inherited, final = (
            minimum(maximum(key - first, 0), count)
            for key in (self._first_inherited, self._first_final)
        )
        for row in loop(inherited, count):
            for at in vectors(0, result.width):
                own.row(row)[at.whole] += running.row(row)[at]
        finished = self._task.key_rows(result, first)
        for destination, start, stop in (running, 0, final), (finished, final, count):
            for row in loop(start, stop):
                for at in vectors(0, result.width):
                    destination.row(row)[at] = own.row(row)[at.whole]

    def _publish(self, stop: Value) -> None:
        with when(self._tensors.progress.exists):
            publish(self._progress, stop)


@routine
def _softmax_backward(
    scores: StripScores, grads: Pointer, peaks: Pointer, means: Pointer, kept: KeptBits
) -> None:
    """Turns the scores into the weights that were kept, and `grads` into the scores' gradients.

    `grads` is laid out as the scores are, and comes with G value^T.
    """
    step = step_floats()
    for drops in either(kept.bits.exists):
        for row in loop(0, scores.height):
            own = scores.row(row)
            grad = grads + row * scores.row_stride
            first_bit = kept.starts[row]
            peak = peaks[row].broadcast(step)
            mean = means[row].broadcast(step)
            for column in loop(0, scores.width, step):
                at = Span(column, step)
                weight = exp_nonpositive(own[at] - peak)
                incoming = grad[at]
                if drops:
                    keeps = is_kept(kept.bits, first_bit, at, True)
                    # In this order, AVX2 needs fewer moves between registers.
                    incoming = where(keeps, incoming, 0.0)
                    own[at] = where(keeps, weight, 0.0)
                else:
                    own[at] = weight
                grad[at] = weight * (incoming - mean)


@kernel
def attention_backward_kernel(
    team: Team,
    launch: AttentionLaunch,
    inputs: AttentionInputs,
    tensors: BackwardTensors,
    *,
    micro_kernel: MicroKernel,
) -> None:
    lanes = target().lanes
    grid = launch.grid
    head_dim, value_dim = grid.shape.head_dim, grid.shape.value_dim
    results = tensors.results
    workspace = BackwardWorkspace(grid, micro_kernel, launch.scratch.of_thread(team.thread))
    weights, grad_scores = workspace.scores, workspace.grad_scores
    prefetched = Prefetched(
        read_per_query=[inputs.query, tensors.grad_output, results.output],
        read_per_key=[inputs.key, inputs.value],
        written_per_query=[tensors.grad_query],
        written_per_key=[tensors.grad_key, tensors.grad_value],
    )
    mainloop = Mainloop(launch, inputs, workspace, prefetched)

    def begin(task: Task) -> None:
        clear_lines(workspace.grad_queries.start, task.height * workspace.grad_queries.row_stride)
        for row in loop(0, task.height):
            index = task.statistic_index(task.top + row)
            reciprocal = Variable(1.0)
            with when(results.totals.exists):
                total = results.totals[index]
                reciprocal.set(where(total == 0.0, 0.0, 1.0 / total))
            grad = task.row(tensors.grad_output, task.top + row)
            output = task.row(results.output, task.top + row)
            factor = (reciprocal * inputs.dropout.boost).broadcast(lanes)
            dot = Variable(zeros(lanes))
            for at in vectors(0, value_dim):
                dot.set(fma(grad[at], output[at], dot))
                workspace.grads.row(row)[at.whole] = grad[at] * factor
            workspace.peaks[row] = finite(results.peaks[index])
            workspace.means[row] = fold(dot) * reciprocal

    def accumulate_transposed(
        strip: QueryStrip, scores: Matrix, chunk: Matrix, sums: Matrix, width: Value
    ) -> None:
        """Adds scores^T @ the strip's rows of `chunk` to its keys' rows of the block's `sums`."""
        own = sums.corner(strip.column)
        right = Panels.in_place(chunk.corner(strip.row))
        extent = Extent(strip.width, width, strip.height)
        upcoming = mainloop.upcoming(strip)
        select(torch.float32).multiply(
            scores.transposed(), right, own, own, extent, upcoming, is_column_major=True
        )

    def differentiate(strip: QueryStrip, keys: Panels) -> None:
        workspace.by_keys.multiply(strip, weights, mainloop.upcoming(strip))
        masked = mainloop.mask(strip)
        workspace.by_values.multiply(strip, grad_scores, mainloop.upcoming(strip))
        peaks, means = workspace.peaks + strip.row, workspace.means + strip.row
        _softmax_backward(masked, grad_scores.start, peaks, means, mainloop.kept(strip))
        mainloop.accumulate(strip, grad_scores, keys, workspace.grad_queries, head_dim)
        accumulate_transposed(strip, grad_scores, workspace.queries, workspace.grad_keys, head_dim)
        accumulate_transposed(strip, weights, workspace.grads, workspace.grad_values, value_dim)

    def store_grad_scores(task: Task, strip: QueryStrip) -> None:
        for row in loop(0, strip.height):
            result = tensors.grad_scores + task.first_score(task.top + strip.row + row) + strip.key
            for at in vectors(0, strip.width):
                result[at] = grad_scores.row(row)[at.whole]

    for task in mainloop.tasks(team):
        begin(task)
        reduction = _OrderedReduction(task, grid, mainloop, tensors)
        for first, count in mainloop.key_blocks(reduction.start, reduction.stop):
            keys = task.key_rows(inputs.key, first)
            packed_keys = Panels.packed(workspace.keys, count)
            pack_panels(keys, packed_keys, count, head_dim)
            workspace.by_keys.pack(keys, task.height, count)
            workspace.by_values.pack(task.key_rows(inputs.value, first), task.height, count)
            for sums in workspace.grad_keys, workspace.grad_values:
                clear_lines(sums.start, count * sums.row_stride)
            for strip in mainloop.strips():
                differentiate(strip, packed_keys)
                with when(tensors.grad_scores.exists):
                    store_grad_scores(task, strip)
            reduction.add_block(first, count, workspace.grad_keys, workspace.grad_values)
        reduction.finish()
        for row in loop(0, task.height):
            result = task.row(tensors.grad_query, task.top + row)
            for at in vectors(0, head_dim):
                result[at] = workspace.grad_queries.row(row)[at.whole] * inputs.scale
