"""One launch for a product in which each row chooses its matrix from a quantised stack.

Each thread sorts the rows by expert for itself, which is quicker than waiting for the others. It
gathers its rows as it rounds them, and scatters their sums, so no sorted copy is ever made.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....jit import (
    CACHE_LINE,
    FLOAT32,
    INT64,
    Address,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    Variable,
    ceil_div,
    constant,
    kernel,
    loop,
    minimum,
    vectors,
    when,
    where,
)
from ....runtime.recording import Reinterpreted, empty
from ....spec.quantised import PANEL_ROWS, QuantisedForm
from ..arena import Arena, ThreadScratch
from ..copies import all_contiguous, as_rows, with_adjacent_columns
from ..gemm.groups import GroupCosts, Groups, own_partitions, split_groups
from ..gemm.matrices import Extent, Matrix, Position
from ..gemm.microkernels.int8 import Int8Strip
from ..gemm.microkernels.int8_inputs import round_rows, row_words, scratch_floats
from ..gemm.microkernels.record import MicroKernel
from ..gemm.microkernels.table import for_weights
from ..gemm.sinks import Sink, SinkTensors
from ..gemm.sources import Source
from ..tuning import even_block
from .product import (
    SWEEP_COLUMNS,
    QuantisedWeights,
    QuantisedWorkspace,
    quantised_split,
    strip_rows_limit,
)

__all__ = ["quantised_experts"]

# Threads that share an expert's columns each round its rows, which costs as much as 48 columns.
_COSTS = GroupCosts(matrix_rows=16, row_weight=3)


class _Stack(NamedTuple):
    packed: Address
    count: Int
    matrix_bytes: Int


class _Buffers:
    """One thread's scratch. A planner asks for the `size` alone."""

    def __init__(self, extent: Extent, count: Int, strip_rows: Int, start: Any = 0) -> None:
        arena = Arena(start)
        self.ends = arena.take(2 * (count + 2))
        self.order = arena.take(2 * extent.rows)
        self.words = arena.take(strip_rows * row_words(extent.depth))
        self.rounding = arena.take(scratch_floats(extent.depth))
        self.size = arena.size


def _sort(indices: Pointer, rows: Value, count: Value, ends: Pointer, order: Pointer) -> None:
    """Lists the rows by expert in `order`, and the end of each expert's rows in `ends`.

    Two more groups follow: the rows without an expert, and those whose index is out of range.
    """

    def group_of(row: Value) -> Value:
        index = indices[row]
        return where((index >= 0) & (index <= count), index, count + 1)

    for group in loop(0, count + 2):
        ends[group] = constant(0, INT64)
    for row in loop(0, rows):
        ends[group_of(row)] += 1
    start = Variable(0)
    for group in loop(0, count + 2):
        size = ends[group]
        ends[group] = start.get()
        start += size
    for row in loop(0, rows):
        group = group_of(row)
        place = ends[group]
        order[place] = row
        ends[group] = place + 1


@dataclass(frozen=True, eq=False)
class _GatheredRows(Source):
    """The input's rows in sorted order, which are rounded as they are read."""

    input: Matrix
    sharers: Value  # the rows of the result that one row of the input serves
    balance: Pointer
    buffers: _Buffers
    micro_kernel: MicroKernel

    def read(self, at: Position, extent: Extent) -> Int8Strip:
        order = self.buffers.order.view(torch.int64)
        words = self.buffers.words.view(torch.int32)
        for row in loop(0, extent.rows):
            own, following = (
                order[at.row + step] // self.sharers
                for step in (row, minimum(row + 1, extent.rows - 1))
            )
            # `round_rows` prefetches two strides ahead, which this makes the following row.
            stride = (following - own) * self.input.row_stride // 2
            round_rows(
                Matrix(self.input.row(own), stride),
                self.balance,
                self.buffers.rounding,
                words + row * row_words(extent.depth),
                1,
                extent.depth,
                instruction=self.micro_kernel.instruction,
            )
        return Int8Strip(words)


class _ScatteredRows(NamedTuple):
    """The `Spacing` that takes sorted rows back to their places."""

    order: Pointer
    columns: Value

    @property
    def even_stride(self) -> Value:
        return constant(0, INT64)

    def offset_of(self, row: Value) -> Value:
        return self.order[row] * self.columns


class _PrefetchingSink(Sink):
    """Asks for the lines that the next sweep will write, as no hardware follows so many rows."""

    def put(self, sums: Value, row_offset: Value, column: Value, at: Span) -> None:
        super().put(sums, row_offset, column, at)
        ahead = self.out + row_offset + column + at.offset + SWEEP_COLUMNS
        for line in range(0, at.lanes, CACHE_LINE // self.out.dtype.itemsize):
            (ahead + line).prefetch(level=2)


@kernel
def _experts_kernel(
    team: Team,
    scratch: ThreadScratch,
    input: Matrix,
    sharers: Int,
    indices: Pointer,
    stack: _Stack,
    result: SinkTensors,
    extent: Extent,
    most_strip_rows: Int,
    *,
    micro_kernel: MicroKernel,
) -> None:
    rows, columns, depth = extent
    own = scratch.of_thread(team.thread)
    buffers = _Buffers(extent, stack.count, most_strip_rows, own)
    ends = buffers.ends.view(torch.int64)
    order = buffers.order.view(torch.int64)
    _sort(indices, rows, stack.count, ends, order)
    sink = _PrefetchingSink(*result, columns, (), _ScatteredRows(order, columns))

    served = ends[stack.count - 1]
    for unserved in loop(*team.share(rows - served)):
        row = served + unserved
        filling = where(row < ends[stack.count], constant(0.0, FLOAT32), torch.nan)
        for at in vectors(0, columns):
            (sink.out + order[row] * columns)[at] = filling.broadcast(at.lanes)

    groups = Groups(ends, stack.count, constant(0, INT64))
    granules = Extent(micro_kernel.mr, PANEL_ROWS, 1)
    for partition in own_partitions(team, groups, extent, granules, _COSTS):
        top, bottom = partition.rows
        with when((top < bottom) & (partition.columns[0] < partition.columns[1])):
            matrix = stack.packed + partition.batch * stack.matrix_bytes
            weights = QuantisedWeights.of(micro_kernel, matrix, depth)
            gathered = _GatheredRows(
                input.row_major(), sharers, weights.panels.balance, buffers, micro_kernel
            )
            strip_rows = even_block(bottom - top, most_strip_rows, micro_kernel.mr)
            workspace = QuantisedWorkspace(
                micro_kernel, strip_rows, depth, own + buffers.size, packs_input=False
            )
            own_sink = sink.moved(constant(0, INT64), partition.batch * columns)
            workspace.driver(gathered, weights, own_sink).multiply(partition)


def quantised_experts(
    input: Tensor,
    packed: Tensor,
    form: QuantisedForm,
    count: int,
    indices: Tensor,
    bias: Tensor | None,
) -> Tensor:
    out = empty((*indices.shape, form.rows), input.dtype)
    if not out.numel():
        return out
    x = with_adjacent_columns(as_rows(input))
    extent = Extent(indices.numel(), form.rows, form.depth)
    micro_kernel = for_weights(form.format)
    used = min(count, extent.rows)
    split = quantised_split(ceil_div(extent.rows, used), used * form.rows * form.depth)
    split = split_groups(split, used)
    threads = split.threads
    # In whole tiles, so that no expert's strips come out longer.
    most_rows = min(strip_rows_limit(micro_kernel, form.depth), extent.rows)
    strip_rows = ceil_div(most_rows, micro_kernel.mr) * micro_kernel.mr
    workspace = QuantisedWorkspace(micro_kernel, strip_rows, form.depth, packs_input=False)
    own_indices, own_bias = all_contiguous((indices, bias))
    _experts_kernel(
        split,
        ThreadScratch.allocate(threads, _Buffers(extent, count, strip_rows).size + workspace.size),
        Matrix(x, x.stride(0)),
        extent.rows // len(x),
        Reinterpreted(own_indices, torch.int64),
        _Stack(packed, count, form.nbytes),
        SinkTensors(own_bias, None, out),
        extent,
        strip_rows,
        micro_kernel=micro_kernel,
    )
    return out
