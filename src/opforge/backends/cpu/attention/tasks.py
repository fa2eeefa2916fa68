"""How attention is cut into tasks, and where a task's rows lie.

A slab is one key head of one sequence. Its rows are the queries of all the heads that share the key
head, by position first, so that neighbours see nearly the same keys. A task is one chunk of a
slab's rows, against all the keys that they see or against a part of those.
"""

from typing import NamedTuple

import torch

from ....jit import INT64, Int, Operand, Pointer, Value, maximum, minimum, unify, where
from ..gemm.matrices import Matrix


class Strides(NamedTuple):
    """Of a (B, N, rows, columns) tensor whose columns are adjacent."""

    batch: Int
    head: Int
    row: Int


class Sizes(NamedTuple):
    sequences: Int
    key_heads: Int
    group: Int
    queries: Int  # in a batch, and so of all packed sequences together
    keys: Int  # the most in one sequence
    width: Int  # of a query or a key
    value_width: Int
    parts: Int  # the chunks of a slab
    key_parts: Int  # the tasks that share a chunk
    abreast: Int  # the slabs whose tasks alternate
    chunk_rows: Int
    block_keys: Int  # whole panels
    strip_rows: Int

    @property
    def chunks(self) -> Value:
        return self.sequences * self.key_heads * self.parts


class Heads(NamedTuple):
    start: Pointer
    strides: Strides
    width: Value


class Pages(NamedTuple):
    """Keys and values are then pools of (pages, key heads, `size`, width)."""

    table: Pointer  # (sequences, `length`)
    length: Value
    size: Value


class Task:
    """`spans`, if it exists, has the (query, key, score) at which each packed sequence starts."""

    def __init__(
        self, index: Value, sizes: Sizes, spans: Pointer, spare: Pointer, pages: Pages | None = None
    ) -> None:
        """`spare` is any memory of six int64 that may be read."""
        self._sizes, self._pages, is_packed = sizes, pages, spans.exists
        self.index, self.key_part, chunk = index, index % sizes.key_parts, index // sizes.key_parts
        first = chunk // (sizes.abreast * sizes.parts) * sizes.abreast
        abreast = minimum(sizes.sequences * sizes.key_heads - first, sizes.abreast)
        turn = chunk - first * sizes.parts
        # Under a causal mask the last rows take longest, so they are claimed first.
        self.slab, self.part = first + turn % abreast, sizes.parts - 1 - turn // abreast
        self.top = self.part * sizes.chunk_rows  # past the end, in a shorter packed sequence
        sequence, self.key_head = self.slab // sizes.key_heads, self.slab % sizes.key_heads
        span = spare.view(torch.int64).unless(is_packed, spans + 3 * sequence)
        self._sequence, self._batch = sequence, where(is_packed, 0, sequence)
        self._first_query, self._first_key = (where(is_packed, span[at], 0) for at in (0, 1))
        self.queries = where(is_packed, span[3] - span[0], sizes.queries)
        self.keys = where(is_packed, span[4] - span[1], sizes.keys)
        self.rows = self.queries * sizes.group
        self.height = minimum(maximum(self.rows - self.top, 0), sizes.chunk_rows)
        scores = sizes.key_heads * self.rows * self.keys
        self._first_score = where(is_packed, span[2], sequence * scores)

    def position(self, row: Value) -> Value:
        return row // self._sizes.group

    def head(self, row: Value) -> Value:
        return self.key_head * self._sizes.group + row % self._sizes.group

    def _offset(self, strides: Strides, batch: Value, row: Value) -> Value:
        return (
            batch * strides.batch + self.head(row) * strides.head + self.position(row) * strides.row
        )

    def mask_offset(self, strides: Strides, row: Value) -> Value:
        """A mask has a batch for each sequence, even if those are packed."""
        return self._offset(strides, self._sequence, row)

    def row(self, tensor: Heads, row: Value) -> Pointer:
        """Of a tensor that has one for each query."""
        sequence = tensor.start + self._first_query * tensor.strides.row
        return sequence + self._offset(tensor.strides, self._batch, row)

    def statistic(self, row: Value) -> Value:
        """The row's place in a contiguous (B, N, queries)."""
        sizes = self._sizes
        head = self._batch * sizes.key_heads * sizes.group + self.head(row)
        return head * sizes.queries + self._first_query + self.position(row)

    def first_score(self, row: Value) -> Value:
        return self._first_score + (self.head(row) * self.queries + self.position(row)) * self.keys

    def matrix(self, tensor: Heads, key: Operand = 0) -> Matrix:
        """Of a tensor that has a row for each key. With pages, only the page of `key` is there."""
        (batch, head, row), number, first = tensor.strides, self._batch, self._first_key
        if pages := self._pages:
            page = minimum(unify(key)[0] // pages.size, pages.length - 1)
            number = pages.table[self._sequence * pages.length + page].to(INT64)
            first = -page * pages.size
        return Matrix(tensor.start + number * batch + self.key_head * head + first * row, row)
