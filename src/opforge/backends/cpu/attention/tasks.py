"""How attention is cut into tasks, and where a task's rows lie.

A *batch-head* is one key head of one sequence. Its rows are the queries of all the heads that share
that key head, ordered by position first, so that neighbouring rows see nearly the same keys. The
rows are cut into *chunks*, which are FlashAttention's blocks of queries. A task is one chunk
against all the keys that it sees or, as in Flash-Decoding, against one *split* of those keys.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import INT64, Address, Int, Operand, Pointer, Value, maximum, minimum, unify, where
from ..gemm.matrices import Matrix


class AttentionShape(NamedTuple):
    sequences: Int
    key_heads: Int
    group: Int  # the query heads that share a key head
    queries: Int  # in a batch, and so of all packed sequences together
    keys: Int  # the most in one sequence
    head_dim: Int  # of a query or a key
    value_dim: Int

    @property
    def batch_heads(self) -> Int:
        return self.sequences * self.key_heads


class TaskGrid(NamedTuple):
    """A shape, and the sizes into which a planner has cut it."""

    shape: AttentionShape
    chunks_per_head: Int
    chunk_rows: Int
    strip_rows: Int
    block_keys: Int  # whole panels
    key_splits: Int = 1
    interleaved_heads: Int = 1  # the batch-heads whose tasks alternate

    @property
    def chunks(self) -> Int:
        return self.shape.batch_heads * self.chunks_per_head

    @property
    def tasks(self) -> Int:
        return self.chunks * self.key_splits


class HeadTensor(NamedTuple):
    """A tensor of (batches, heads, rows, `width`) whose columns are adjacent."""

    start: Address
    batch_stride: Int = 0
    head_stride: Int = 0
    row_stride: Int = 0
    width: Int = 0

    @staticmethod
    def of(tensor: Tensor) -> "HeadTensor":
        batch_stride, head_stride, row_stride, _ = tensor.stride()
        return HeadTensor(tensor, batch_stride, head_stride, row_stride, tensor.shape[3])


class PageTable(NamedTuple):
    """With a table, keys and values are pools of (pages, key heads, `page_size`, width)."""

    start: Address = None  # (sequences, `columns`)
    columns: Int = 0
    page_size: Int = 0

    def locate(self, sequence: Value, key: Value) -> tuple[Value, Value]:
        """Returns the page and the row of a key. The last page goes on past the table's end."""
        column = minimum(key // self.page_size, self.columns - 1)
        page = self.start[sequence * self.columns + column].to(INT64)
        return page, key - column * self.page_size


class SequenceTables(NamedTuple):
    """What tells one sequence from another. The first two hold int64, or have the address 0."""

    starts: Address  # the (query, key, score) at which each packed sequence starts
    key_lengths: Address = None  # how many of each sequence's keys are valid
    pages: PageTable = PageTable()


class Task:
    """One task's place in the grid. Its methods take a `row` of the task's batch-head."""

    def __init__(
        self, index: Value, grid: TaskGrid, tables: SequenceTables, spare: Pointer
    ) -> None:
        """Locates a task. `spare` is any six int64, which are read in place of an absent table."""
        shape = self._shape = grid.shape
        self._pages = tables.pages
        self.index = index
        self.key_split = index % grid.key_splits

        chunk = index // grid.key_splits
        interleaved_chunks = grid.interleaved_heads * grid.chunks_per_head
        first_head = chunk // interleaved_chunks * grid.interleaved_heads
        interleaved = minimum(shape.batch_heads - first_head, grid.interleaved_heads)
        rank = chunk - first_head * grid.chunks_per_head
        self.batch_head = first_head + rank % interleaved
        # Under a causal mask the last rows take longest, so they are claimed first.
        self.chunk = grid.chunks_per_head - 1 - rank // interleaved
        self.top = self.chunk * grid.chunk_rows  # past the end, in a shorter packed sequence
        self._key_head = self.batch_head % shape.key_heads
        sequence = self._sequence = self.batch_head // shape.key_heads

        is_packed = tables.starts.exists
        spare = spare.view(torch.int64)
        starts = spare.unless(is_packed, tables.starts + 3 * sequence)
        self._batch = where(is_packed, 0, sequence)
        self._first_query = where(is_packed, starts[0], 0)
        self._first_key = where(is_packed, starts[1], 0)
        self.queries = where(is_packed, starts[3] - starts[0], shape.queries)
        self.keys = where(is_packed, starts[4] - starts[1], shape.keys)
        if lengths := tables.key_lengths:
            length = spare.unless(lengths.exists, lengths + sequence)[0]
            self.keys = where(lengths.exists, length, self.keys)
        self.rows = self.queries * shape.group
        self.height = minimum(maximum(self.rows - self.top, 0), grid.chunk_rows)
        scores = shape.key_heads * self.rows * self.keys
        self._first_score = where(is_packed, starts[2], sequence * scores)

    def position(self, row: Value) -> Value:
        return row // self._shape.group

    def head(self, row: Value) -> Value:
        return self._key_head * self._shape.group + row % self._shape.group

    def _offset(self, tensor: HeadTensor, batch: Value, row: Value) -> Value:
        head = batch * tensor.batch_stride + self.head(row) * tensor.head_stride
        return head + self.position(row) * tensor.row_stride

    def mask_offset(self, mask: HeadTensor, row: Value) -> Value:
        """Returns where the row begins in a mask, which has a batch even for a packed sequence."""
        return self._offset(mask, self._sequence, row)

    def row(self, tensor: HeadTensor, row: Value) -> Pointer:
        """Returns a row of a tensor that has one for each query."""
        sequence = tensor.start + self._first_query * tensor.row_stride
        return sequence + self._offset(tensor, self._batch, row)

    def statistic_index(self, row: Value) -> Value:
        """Returns the row's index in a contiguous (B, N, queries)."""
        shape = self._shape
        head = self._batch * shape.key_heads * shape.group + self.head(row)
        return head * shape.queries + self._first_query + self.position(row)

    def first_score(self, row: Value) -> Value:
        """Returns the index of the row's first score among those of the whole call."""
        return self._first_score + (self.head(row) * self.queries + self.position(row)) * self.keys

    def key_rows(self, tensor: HeadTensor, key: Operand = 0) -> Matrix:
        """Returns the rows from `key` on, of a tensor that has one for each key.

        With pages, they are valid only to the end of that key's page.
        """
        pages = self._pages
        if pages.start:
            batch, row = pages.locate(self._sequence, unify(key)[0])
        else:
            batch = self._batch
            row = self._first_key + key
        head = tensor.start + batch * tensor.batch_stride + self._key_head * tensor.head_stride
        return Matrix(head + row * tensor.row_stride, tensor.row_stride)
