"""How a call of attention is cut into tasks, and the scratch that they need."""

import math
from typing import Any, NamedTuple

import torch

from ....jit import ceil_div, max_barrier_threads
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
    threads_for,
)
from .backward import BackwardBuffers, running_floats
from .forward import ForwardBuffers, partial_floats
from .tasks import Sizes

_TASKS_PER_THREAD = 4  # or they would not finish together
_FEWEST_SHARED_ROWS = 64  # of a chunk that is cut short for another thread's sake
_FEWEST_SHARED_KEYS = 128  # likewise


class Shape(NamedTuple):
    """The first fields of `Sizes`."""

    sequences: int
    key_heads: int
    group: int
    queries: int
    keys: int
    width: int
    value_width: int


class Split(NamedTuple):
    threads: int
    sizes: Any  # `Sizes`, as numbers
    own_floats: int  # of scratch, for each thread
    shared_floats: int
    micro_kernel: MicroKernel

    @property
    def scratch_floats(self) -> int:
        return self.threads * self.own_floats + self.shared_floats


def _threads(shape: Shape, rows: int, passes: int) -> int:
    """Fetching a key takes as long as several rows of arithmetic on it."""
    keys = shape.sequences * shape.key_heads * shape.keys
    return threads_for(passes * keys * (rows + 4) * (shape.width + shape.value_width))


def _chunk_rows(slabs: int, rows: int, threads: int) -> int:
    wanted = 1 if threads == 1 else ceil_div(_TASKS_PER_THREAD * threads, slabs)
    most = min(ATTENTION_CHUNK_ROWS, max(ceil_div(rows, wanted), _FEWEST_SHARED_ROWS))
    return even_block(rows, most, select(torch.float32).mr)


def _block_keys(keys: int, most: int) -> int:
    return even_block(max(keys, 1), most, panel_columns())


def _rounds(shape: Shape, chunk_rows: int) -> bool:
    widths = shape.width, shape.value_width
    return all(int16_pays_for_scores(chunk_rows, shape.keys, width) for width in widths)


def plan_forward(shape: Shape, longest: int, may_round: bool = False) -> Split:
    """`longest` is the most queries in one sequence."""
    slabs, rows = shape.sequences * shape.key_heads, max(shape.group * longest, 1)
    threads = _threads(shape, rows, 1)
    chunk_rows = _chunk_rows(slabs, rows, threads)
    parts = ceil_div(rows, chunk_rows)
    # In decoding, rows make too few tasks. The keys are then cut until all threads have as many.
    chunks = slabs * parts
    most = min(_TASKS_PER_THREAD * threads // chunks, shape.keys // _FEWEST_SHARED_KEYS)
    key_parts = min(
        range(1, max(min(most, threads // math.gcd(chunks, threads)), 1) + 1),
        key=lambda count: ceil_div(chunks * count, threads) / count,
    )
    block_keys = _block_keys(ceil_div(shape.keys, key_parts), FORWARD_BLOCK_KEYS)
    numbers: Any = *shape, parts, key_parts, 1, chunk_rows, block_keys, FORWARD_STRIP_ROWS
    sizes, tasks = Sizes(*numbers), chunks * key_parts
    micro_kernel = select(
        torch.int16 if may_round and _rounds(shape, chunk_rows) else torch.float32
    )
    partials = tasks * partial_floats(sizes) if key_parts > 1 else 0
    return Split(
        min(threads, tasks), sizes, ForwardBuffers(sizes, micro_kernel).size, partials, micro_kernel
    )


def plan_backward(shape: Shape, longest: int, is_float32: bool, may_round: bool = False) -> Split:
    """Gradients in float32 hold their own running sums. Others need scratch for those."""
    slabs, rows = shape.sequences * shape.key_heads, max(shape.group * longest, 1)
    threads = _threads(shape, rows, 2)
    if rows > _chunk_rows(slabs, rows, threads):  # so tasks will wait for each other
        threads = min(threads, max_barrier_threads())
    chunk_rows = _chunk_rows(slabs, rows, threads)
    parts = ceil_div(rows, chunk_rows)
    # Threads on different slabs never wait for each other, but each slab needs its running sums.
    abreast = min(slabs, threads if is_float32 else ceil_div(threads, parts))
    block_keys = _block_keys(shape.keys, BACKWARD_BLOCK_KEYS)
    numbers: Any = *shape, parts, 1, abreast, chunk_rows, block_keys, BACKWARD_STRIP_ROWS
    sizes = Sizes(*numbers)
    micro_kernel = select(
        torch.int16 if may_round and _rounds(shape, chunk_rows) else torch.float32
    )
    running = 0 if is_float32 or parts == 1 else abreast * running_floats(sizes)
    return Split(
        min(threads, slabs * parts),
        sizes,
        BackwardBuffers(sizes, micro_kernel).size,
        running,
        micro_kernel,
    )
