"""Decodes rows of a quantised matrix, as an embedding's lookup does."""

from typing import Any

import torch
from torch import Tensor

from ....jit import (
    FLOAT32,
    INT32,
    INT64,
    Int,
    Pointer,
    Team,
    constant,
    kernel,
    loop,
    maximum,
    minimum,
    vectors,
    when,
    where,
)
from ....runtime.recording import Reinterpreted, empty
from ....spec.quantised import (
    BLOCK,
    GROUP,
    PANEL_ROWS,
    ZERO_CODE,
    QuantisedForm,
    WeightFormat,
    count_groups,
)
from ..arena import Arena, ThreadScratch
from ..copies import contiguous
from ..gemm.microkernels.int8_weights import (
    GROUP_WORDS,
    QuantisedPanels,
    block_spans,
    groups,
    rotated,
)
from ..tuning import ELEMENT_WORK, threads_for

__all__ = ["quantised_rows"]


class _RowBuffers:
    """One row's values and its codes. A planner asks for the `size` alone."""

    def __init__(self, depth: Int, start: Any = 0) -> None:
        arena = Arena(start)
        self.values = arena.take(count_groups(depth) * GROUP)
        self.codes = arena.take(count_groups(depth) * GROUP_WORDS)
        self.size = arena.size


@kernel
def _rows_kernel(
    team: Team,
    scratch: ThreadScratch,
    packed: Pointer,
    indices: Pointer,
    failed: Pointer,
    out: Pointer,
    count: Int,
    rows: Int,
    depth: Int,
    *,
    format: WeightFormat,
) -> None:
    """Fills `out`, which is (count, depth). Without `indices`, it receives the first rows.

    An index that is out of range reads the nearest row, and sets the int64 `failed` if that exists.
    """
    matrix = QuantisedPanels.of(packed, depth, format)
    own = _RowBuffers(depth, scratch.of_thread(team.thread))
    words = own.codes.view(torch.int32)
    for position in loop(*team.share(count)):
        chosen = words.view(torch.int64).unless(indices.exists, indices + position)[0]
        row = where(indices.exists, minimum(maximum(chosen, 0), rows - 1), position)
        with when(failed.exists & indices.exists & (row != chosen)):
            failed[0] = constant(1, INT64)
        start = [matrix.from_column(row).start.view(torch.int32) + row % PANEL_ROWS]
        for group in groups(start, 1, depth, format):
            for word, (codes,), _ in group.codes():
                words[group.number * GROUP_WORDS + word] = codes
        for group in groups(start, 1, depth, format):
            for block in loop(0, group.blocks):
                spans = block_spans(group.number * GROUP + block * BLOCK)
                unsigned = [words.view(torch.uint8)[at].to(INT32) for at in spans]
                terms = [(vector - ZERO_CODE).to(FLOAT32) for vector in unsigned]
                for at, term in zip(spans, rotated(terms), strict=True):
                    own.values[at] = term * matrix.balance[at] * group.scales()[0]
        for at in vectors(0, depth):
            (out + position * depth)[at] = own.values[at.whole]


def quantised_rows(
    packed: Tensor,
    form: QuantisedForm,
    indices: Tensor | None,
    dtype: torch.dtype,
    failed: Tensor | None = None,
) -> Tensor:
    leading = (form.rows,) if indices is None else indices.shape
    out = empty((*leading, form.depth), dtype)
    threads = threads_for(out.numel() * ELEMENT_WORK)
    _rows_kernel(
        threads,
        ThreadScratch.allocate(threads, _RowBuffers(form.depth).size),
        packed,
        Reinterpreted(None if indices is None else contiguous(indices), torch.int64),
        Reinterpreted(failed, torch.int64),
        out,
        out.numel() // form.depth,
        form.rows,
        form.depth,
        format=form.format,
    )
    return out
