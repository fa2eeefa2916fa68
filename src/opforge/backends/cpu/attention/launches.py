"""Launches attention. `opforge.spec.attention` defines the arguments."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....jit import kernel
from ....runtime.memory import dense_strides
from ....runtime.recording import Reinterpreted, empty, only_if, scratch, table
from ....spec import philox
from ....spec.attention import UNLIMITED, KeyValueCache, Operands, Options, unexpanded
from ..arena import ThreadScratch
from ..copies import (
    contiguous,
    contiguous_or_none,
    converted,
    copy_into,
    fill,
    with_adjacent_columns,
    zeroed,
)
from .backward import BackwardTensors, attention_backward_kernel
from .decoding import attend_with_single_queries, has_single_queries
from .forward import (
    AttentionResults,
    ForwardTensors,
    attention_forward_kernel,
    attention_merge_kernel,
)
from .lengths import read_lengths
from .mainloop import AttentionInputs, AttentionLaunch, KeyBand, ScoreDropout
from .plans import AttentionPlan, micro_kernels, plan_backward, plan_for_any_length, plan_forward
from .tasks import AttentionShape, HeadTensor, PageTable, SequenceTables

__all__ = ["attention_backward", "attention_forward"]

_FAR = 1 << 60  # beyond any key, with room left to add positions


def _empty(like: Tensor, width: int, order: Sequence[int], dtype: torch.dtype) -> Tensor:
    shape = (*like.shape[:3], width)
    strides = dense_strides([shape[axis] for axis in order])
    return empty(shape, dtype, [strides[order.index(axis)] for axis in range(4)])


def _shape(operands: Operands, options: Options) -> tuple[AttentionShape, int]:
    """Returns the shape, and the most queries in one sequence."""
    sequences, heads, queries, head_dim = operands.query.shape
    _, key_heads, keys, value_dim = operands.value.shape
    longest = queries
    if options.query_ends:
        sequences = len(options.query_ends)
        longest, keys = map(max, zip(*options.lengths(), strict=True))
    group = heads // key_heads
    return AttentionShape(sequences, key_heads, group, queries, keys, head_dim, value_dim), longest


def _heads(tensor: Tensor) -> HeadTensor:
    return HeadTensor.of(with_adjacent_columns(tensor))


def _mask(mask: Tensor | None, keys: int, usual_dtype: torch.dtype) -> HeadTensor:
    """Returns a mask with adjacent columns, and with strides that broadcast it."""
    if mask is None:  # the address 0 needs no specialisation of its own
        return HeadTensor(Reinterpreted(None, usual_dtype))
    if mask.dim() == 0 or mask.shape[-1] == 1 or mask.stride(-1) != 1:
        distinct = unexpanded(torch.atleast_1d(mask))
        mask = with_adjacent_columns(distinct, max(keys, distinct.shape[-1]))
    strides = [stride * (size > 1) for size, stride in zip(mask.shape, mask.stride(), strict=True)]
    batch_stride, head_stride, row_stride = (0, 0, 0, *strides)[-4:-1]
    return HeadTensor(mask, batch_stride, head_stride, row_stride, keys)


def _dropout(operands: Operands, p: float) -> ScoreDropout:
    seed = bits = None
    if operands.bits is None:
        seed = contiguous_or_none(operands.seed)
    else:  # kernels read a little past the last score
        size = operands.bits.numel()
        bits = zeroed((size + philox.MASK_ALIGNMENT,), torch.uint8)
        copy_into(bits[:size], contiguous(operands.bits).view(-1))
    return ScoreDropout(
        seed=Reinterpreted(seed, torch.int64),
        bits=Reinterpreted(bits, torch.uint8),
        threshold=philox.threshold(p),
        boost=philox.boost(p),
    )


def _starts(options: Options, heads: int) -> Tensor:
    """Returns the query, key and score at which each packed sequence starts, and the last ends."""
    scores = itertools.accumulate(heads * rows * columns for rows, columns in options.lengths())
    ends = zip(options.query_ends, options.key_ends, scores, strict=True)
    return table([0, 0, 0, *itertools.chain(*ends)])


def _inputs(
    operands: Operands,
    options: Options,
    keys: int,
    key_lengths: Reinterpreted | None = None,
    pages: Tensor | None = None,
) -> AttentionInputs:
    before, after = (
        max(-_FAR, reach) if reach < UNLIMITED else _FAR
        for reach in (options.before, options.after)
    )
    starts = _starts(options, operands.query.shape[1]) if options.query_ends else None
    page_table = PageTable()
    if pages is not None:
        page_table = PageTable(contiguous(pages), pages.shape[1], operands.key.shape[2])
    return AttentionInputs(
        query=_heads(operands.query),
        key=_heads(operands.key),
        value=_heads(operands.value),
        bias=_mask(operands.bias, keys, operands.query.dtype),
        hidden=_mask(operands.hidden, keys, torch.bool),
        scale=options.scale,
        bias_scale=options.bias_scale,
        band=KeyBand(before, after, options.from_end),
        dropout=_dropout(operands, options.p),
        sequences=SequenceTables(Reinterpreted(starts, torch.int64), key_lengths, page_table),
    )


def _launch(
    function: kernel,
    plan: AttentionPlan,
    inputs: AttentionInputs,
    tensors: ForwardTensors | BackwardTensors,
) -> None:
    workspaces = ThreadScratch.allocate(plan.threads, plan.thread_floats)
    launch = AttentionLaunch(workspaces, plan.grid)
    for other in micro_kernels():
        if other is not plan.micro_kernel:  # so that no later size has to wait for the compiler
            function.build_for(launch, inputs, tensors, micro_kernel=other)
    function(plan.split, launch, inputs, tensors, micro_kernel=plan.micro_kernel)


def _launch_forward(
    plan: AttentionPlan, inputs: AttentionInputs, sink: Tensor | None, results: AttentionResults
) -> None:
    grid = plan.grid
    starts = inputs.sequences.starts
    boost = inputs.dropout.boost
    partials = scratch(plan.shared_floats)
    tensors = ForwardTensors(Reinterpreted(sink, torch.float32), results, partials)
    _launch(attention_forward_kernel, plan, inputs, tensors)
    if grid.key_splits > 1:
        attention_merge_kernel(min(plan.threads, grid.chunks), grid, starts, tensors, boost)
    else:  # so that no later size has to wait for the compiler
        attention_merge_kernel.build_for(grid, starts, tensors, boost)


def attention_forward(
    operands: Operands,
    options: Options,
    as_logarithm: bool = False,
    cache: KeyValueCache | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    query = operands.query
    output = _empty(query, operands.value.shape[3], options.order, options.output_dtype(query))
    peak = empty((*query.shape[:3], 1), torch.float32)
    total = None if as_logarithm else empty(peak.shape, torch.float32)
    if not peak.numel():
        return output, peak, total

    # The decoding kernel is faster on pages and on 16 bits. Its peaks serve only for log-sum-exps,
    # which is all that the callers with a cache take from them.
    prefers_decoding = cache is not None or (as_logarithm and query.itemsize == 2)
    if prefers_decoding and has_single_queries(operands, options, cache):
        attend_with_single_queries(operands, options, cache, (output, peak, total))
        return output, peak, total

    results = AttentionResults(HeadTensor.of(output), peak, Reinterpreted(total, torch.float32))
    sink = None if operands.sink is None else converted(operands.sink, torch.float32)
    shape, longest = _shape(operands, options)
    if cache is None:
        inputs = _inputs(operands, options, shape.keys, Reinterpreted(None, torch.int64))
        _launch_forward(plan_forward(shape, longest), inputs, sink, results)
        return output, peak, total

    plans = plan_for_any_length(shape, longest)
    limits = [plan.grid.shape.keys for plan in plans]
    lengths, is_chosen = read_lengths(cache, shape.sequences, limits)
    key_lengths = Reinterpreted(lengths, torch.int64)
    inputs = _inputs(operands, options, shape.keys, key_lengths, cache.pages)
    for index, plan in enumerate(plans):
        with only_if(is_chosen[index]):
            _launch_forward(plan, inputs, sink, results)
    return output, peak, total


def attention_backward(
    grad: Tensor,
    results: tuple[Tensor, Tensor, Tensor | None],
    operands: Operands,
    options: Options,
    needs_scores: bool,
    is_part: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Ignores `is_part`, since the kernel always goes by the `results`."""
    grad_query, grad_key, grad_value = (
        _empty(operand, operand.shape[3], options.order, grad.dtype) for operand in operands[:3]
    )
    scores = (*grad.shape[:3], operands.key.shape[2])
    grad_scores = zeroed(scores, torch.float32) if needs_scores else None
    if not math.prod(scores):
        return fill(grad_query), fill(grad_key), fill(grad_value), grad_scores

    shape, longest = _shape(operands, options)
    plan = plan_backward(shape, longest, grad.dtype is torch.float32)
    progress = zeroed((plan.grid.chunks,), torch.int64) if plan.grid.chunks_per_head > 1 else None
    output, peak, total = results
    totals = Reinterpreted(contiguous_or_none(total), torch.float32)
    tensors = BackwardTensors(
        results=AttentionResults(_heads(output), contiguous(peak), totals),
        grad_output=_heads(grad),
        grad_query=HeadTensor.of(grad_query),
        grad_key=HeadTensor.of(grad_key),
        grad_value=HeadTensor.of(grad_value),
        grad_scores=Reinterpreted(grad_scores, torch.float32),
        progress=Reinterpreted(progress, torch.int64),
        running=scratch(plan.shared_floats),
    )
    _launch(attention_backward_kernel, plan, _inputs(operands, options, shape.keys), tensors)
    return grad_query, grad_key, grad_value, grad_scores
