"""Chooses the threads, the grid of tasks and the micro-kernel for a call of attention.

Each planner takes `longest`, the most queries in one sequence.
"""

import math
from typing import NamedTuple

import torch

from ....jit import Split, ceil_div, max_barrier_threads
from ..gemm.blocking import float_kernels
from ..gemm.matrices import panel_columns
from ..gemm.microkernels.record import MicroKernel
from ..gemm.microkernels.table import select
from ..tuning import (
    ATTENTION_CHUNK_ROWS,
    BACKWARD_BLOCK_KEYS,
    BACKWARD_STRIP_ROWS,
    FORWARD_BLOCK_KEYS,
    FORWARD_STRIP_ROWS,
    even_block,
    int16_pays_for_scores,
    int16_pays_in_attention,
    threads_for,
)
from .backward import BackwardWorkspace, running_floats
from .forward import ForwardWorkspace, partial_floats
from .tasks import AttentionShape, TaskGrid

_TASKS_PER_THREAD = 4  # or they would not finish together
_MOST_CLAIMS_PER_THREAD = 16  # within a claim of several tasks, each prefetches for the next
_FEWEST_SHARED_ROWS = 64  # of a chunk that is cut short for another thread's sake
_FEWEST_ROWS = 32  # of a chunk that is cut short for an idle thread
_FEWEST_SHARED_KEYS = 128  # of a split


class AttentionPlan(NamedTuple):
    threads: int
    grid: TaskGrid
    micro_kernel: MicroKernel
    thread_floats: int  # of scratch, for each thread
    shared_floats: int  # for the partial results, or for the running sums
    has_waits: bool = False  # whether tasks wait for earlier ones, and so must start in order

    @property
    def split(self) -> Split:
        """Masks and lengths make tasks unequal, so threads claim them however small they are.

        They do so in the grid's order, which has the longest first.
        """
        tasks = self.grid.tasks
        claims = tasks if self.has_waits else _MOST_CLAIMS_PER_THREAD * self.threads
        return Split(self.threads, claims, in_order=True).within(tasks)


def micro_kernels() -> list[MicroKernel]:
    """Returns float32's micro-kernel, and after it int16's if attention of some size may use it."""
    return float_kernels("matmul") if int16_pays_in_attention() else [select(torch.float32)]


def _micro_kernel(shape: AttentionShape, chunk_rows: int) -> MicroKernel:
    depths = shape.head_dim, shape.value_dim
    pays = all(int16_pays_for_scores(chunk_rows, shape.keys, depth) for depth in depths)
    return micro_kernels()[-1] if pays else select(torch.float32)


def work_per_key(rows: int, head_dim: int, value_dim: int) -> int:
    """Returns a key's cost in multiply-adds. Fetching it takes as long as several rows do."""
    return (rows + 4) * (head_dim + value_dim)


def _threads(shape: AttentionShape, rows: int, passes: int) -> int:
    keys = shape.batch_heads * shape.keys
    return threads_for(passes * keys * work_per_key(rows, shape.head_dim, shape.value_dim))


def _chunk_rows(shape: AttentionShape, rows: int, threads: int) -> int:
    chunks = 1 if threads == 1 else ceil_div(_TASKS_PER_THREAD * threads, shape.batch_heads)
    # Shorter chunks pack the keys more often, which is free while threads would otherwise idle.
    for_each_thread = ceil_div(rows, max(threads // max(shape.batch_heads, 1), 1))
    fewest = max(min(_FEWEST_SHARED_ROWS, for_each_thread), _FEWEST_ROWS)
    most = min(ATTENTION_CHUNK_ROWS, max(ceil_div(rows, chunks), fewest))
    return even_block(rows, most, select(torch.float32).mr)


def _block_keys(keys: int, most: int) -> int:
    return even_block(max(keys, 1), most, panel_columns())


def _key_splits(chunks: int, keys: int, threads: int) -> int:
    """Returns the splits that give all threads as many tasks, since decoding has too few chunks."""
    evenly = threads // math.gcd(chunks, threads)
    most = min(_TASKS_PER_THREAD * threads // chunks, keys // _FEWEST_SHARED_KEYS, evenly)
    counts = range(1, max(most, 1) + 1)
    return min(counts, key=lambda count: ceil_div(chunks * count, threads) / count)


def plan_forward(shape: AttentionShape, longest: int) -> AttentionPlan:
    rows = max(shape.group * longest, 1)
    threads = _threads(shape, rows, passes=1)
    chunk_rows = _chunk_rows(shape, rows, threads)
    chunks_per_head = ceil_div(rows, chunk_rows)
    key_splits = _key_splits(shape.batch_heads * chunks_per_head, shape.keys, threads)
    block_keys = _block_keys(ceil_div(shape.keys, key_splits), FORWARD_BLOCK_KEYS)
    grid = TaskGrid(shape, chunks_per_head, chunk_rows, FORWARD_STRIP_ROWS, block_keys, key_splits)
    micro_kernel = _micro_kernel(shape, chunk_rows)
    own = ForwardWorkspace(grid, micro_kernel).size
    partials = grid.tasks * partial_floats(grid) if key_splits > 1 else 0
    return AttentionPlan(min(threads, grid.tasks), grid, micro_kernel, own, partials)


def plan_for_any_length(shape: AttentionShape, longest: int) -> list[AttentionPlan]:
    """Returns forward plans for ever fewer keys, from the capacity `shape.keys` down.

    Each serves the lengths up to its own keys and above those of the next. So a call wakes the
    threads, and splits the keys, as a plan for less than twice its length would.
    """

    def choices(plan: AttentionPlan) -> tuple[int, int, int, str]:
        return plan.threads, plan.grid.key_splits, plan.grid.chunk_rows, plan.micro_kernel.kind

    plans = [plan_forward(shape, longest)]
    while shape.keys and (plans[-1].threads > 1 or plans[-1].micro_kernel.kind != "f32"):
        shape = shape._replace(keys=shape.keys // 2)
        plan = plan_forward(shape, longest)
        if choices(plan) != choices(plans[-1]):
            plans.append(plan)
    return plans


def plan_backward(shape: AttentionShape, longest: int, is_float32: bool) -> AttentionPlan:
    """Plans scratch for the running sums too, unless the gradients are float32 and hold them."""
    rows = max(shape.group * longest, 1)
    threads = _threads(shape, rows, passes=2)
    if rows > _chunk_rows(shape, rows, threads):  # so tasks will wait for each other
        threads = min(threads, max_barrier_threads())
    chunk_rows = _chunk_rows(shape, rows, threads)
    chunks_per_head = ceil_div(rows, chunk_rows)
    # Threads on different batch-heads never wait for each other, but each needs its running sums.
    wanted = threads if is_float32 else ceil_div(threads, chunks_per_head)
    interleaved = min(shape.batch_heads, wanted)
    block_keys = _block_keys(shape.keys, BACKWARD_BLOCK_KEYS)
    grid = TaskGrid(
        shape,
        chunks_per_head,
        chunk_rows,
        BACKWARD_STRIP_ROWS,
        block_keys,
        interleaved_heads=interleaved,
    )
    micro_kernel = _micro_kernel(shape, chunk_rows)
    own = BackwardWorkspace(grid, micro_kernel).size
    running = 0 if is_float32 or chunks_per_head == 1 else interleaved * running_floats(shape)
    return AttentionPlan(
        min(threads, grid.tasks), grid, micro_kernel, own, running, chunks_per_head > 1
    )
