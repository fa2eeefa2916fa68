"""Launches attention for one step of decoding. `opforge.spec.attention` defines the arguments."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....jit import ceil_div, max_threads, target
from ....runtime.recording import empty, only_if, table
from ....spec.attention import UNLIMITED, DecodingStep, KeyValueCache, Operands, Options
from ..arena import ThreadScratch
from ..copies import contiguous, with_adjacent_columns
from ..tuning import least_shared_work
from .cache_rows import NewRows
from .decoding_kernel import (
    GRANULE_KEYS,
    DecodingCache,
    DecodingLaunch,
    DecodingQueries,
    DecodingWorkspace,
    QueryRows,
    decoding_kernel,
)
from .decoding_tiles import DecodingTile
from .plans import work_per_key
from .tasks import HeadTensor, PageTable

__all__ = ["decoding_attention"]


def _query_rows(tensor: Tensor | None, beams: int, group: int, queries: int) -> QueryRows:
    """Lists each batch-head's rows of a tensor that broadcasts to (B R, N, Q, any width)."""
    if tensor is None:
        return QueryRows()
    own = [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    sequence_stride, head_stride, row_stride, column_stride = (0, 0, 0, 0, *own)[-4:]
    offsets = [
        beam * sequence_stride + head * head_stride + row * row_stride
        for beam, head, row in itertools.product(range(beams), range(group), range(queries))
    ]
    return QueryRows(
        tensor, table(offsets), beams * sequence_stride, group * head_stride, column_stride
    )


def _queries(
    tensors: Sequence[Tensor | None], counts: tuple[int, int, int], scale: float, bias_scale: float
) -> DecodingQueries:
    """Takes the tensors of `DecodingQueries` in order, and the counts of `_query_rows`."""
    listed = [_query_rows(tensor, *counts) for tensor in tensors]
    return DecodingQueries._make([*listed, math.prod(counts), scale, bias_scale])


def _launch(queries: DecodingQueries, cache: DecodingCache) -> None:
    """Launches one thread, and then all of them if that one finds enough keys."""
    tile = DecodingTile.of(queries.rows, cache.keys.width, cache.values.width)
    granule_work = GRANULE_KEYS * work_per_key(queries.rows, tile.head_dim, tile.value_dim)
    granules_per_thread = ceil_div(target().tuning.work_per_thread, granule_work)
    most_keys = min(cache.capacity, cache.window)
    most_granules = cache.batches * cache.heads * ceil_div(most_keys, GRANULE_KEYS)
    least_shared = ceil_div(least_shared_work(), granule_work)
    threads = min(max(most_granules // granules_per_thread, 1), max_threads())
    threads = threads if most_granules >= least_shared else 1
    scratch = ThreadScratch.allocate(threads, DecodingWorkspace(tile, queries.rows).size)
    hands_over = empty((), torch.int64)
    launch = DecodingLaunch(scratch, threads, granules_per_thread, least_shared, True, hands_over)
    decoding_kernel(1, launch, queries, cache, tile=tile)
    if threads > 1:
        with only_if(launch.hands_over):
            decoding_kernel(threads, launch._replace(is_first=False), queries, cache, tile=tile)


def decoding_attention(step: DecodingStep, failed: Tensor) -> Tensor:
    sequences, heads, rows, _ = step.query.shape
    batches, key_heads, capacity, value_dim = step.values.shape
    output = empty((sequences, heads, rows, value_dim), step.query.dtype)
    if not output.numel():
        return output
    beams = sequences // batches
    group = heads // key_heads
    tensors = step.query, step.bias, step.hidden, output, None, None
    queries = _queries(tensors, (beams, group, rows), step.scale, 1.0)
    cache = DecodingCache(
        keys=HeadTensor.of(step.keys),
        values=HeadTensor.of(step.values),
        new_key=NewRows.of(step.new_key),
        new_value=NewRows.of(step.new_value),
        lengths=step.length,
        length_stride=0,
        pages=PageTable(),
        failed=failed,
        batches=batches,
        heads=key_heads,
        capacity=capacity,
        window=min(step.window or capacity, capacity),
    )
    _launch(queries, cache)
    return output


def has_single_queries(operands: Operands, options: Options, cache: KeyValueCache | None) -> bool:
    """Says whether `attend_with_single_queries` can compute a forward pass."""
    queries = operands.query.shape[2]
    if cache is None:
        are_single = queries == 1 and not options.query_ends
    else:
        are_single = [*options.query_ends] == [*range(1, queries + 1)]
    reach = min(options.before, options.after)
    sees_last_key = reach >= (0 if options.from_end else UNLIMITED)
    is_plain = all(tensor is None for tensor in (operands.sink, operands.seed, operands.bits))
    is_empty = 0 in (*operands.key.shape, *operands.value.shape)
    return are_single and sees_last_key and is_plain and not is_empty


def attend_with_single_queries(
    operands: Operands,
    options: Options,
    cache: KeyValueCache | None,
    results: tuple[Tensor, Tensor, Tensor | None],
) -> None:
    """Fills the results of `attention_forward`. A peak may lie a little above the highest score."""
    _, key_heads, capacity, _ = operands.key.shape
    query = operands.query
    outputs: Sequence[Tensor | None] = results
    pages = PageTable()
    if cache is not None:
        pages = PageTable(contiguous(cache.pages), cache.pages.shape[1], capacity)
        capacity = options.key_ends[0]
        query = query.transpose(0, 2)
        outputs = [None if result is None else result.transpose(0, 2) for result in results]
    tensors = query, operands.bias, operands.hidden, *outputs
    counts = 1, query.shape[1] // key_heads, 1
    rows = DecodingCache(
        keys=HeadTensor.of(with_adjacent_columns(operands.key)),
        values=HeadTensor.of(with_adjacent_columns(operands.value)),
        new_key=NewRows(),
        new_value=NewRows(),
        lengths=None if cache is None else cache.lengths,
        length_stride=0 if cache is None else cache.lengths.stride(0),
        pages=pages,
        failed=None,
        batches=len(query),
        heads=key_heads,
        capacity=capacity,
        window=min(options.before + 1, capacity),
    )
    _launch(_queries(tensors, counts, options.scale, options.bias_scale), rows)
