"""Attention over sequences of their own lengths, in the terms that all serving operators share."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...dispatch import checks as check
from ...ops.attention import _cached_attention
from ...spec.attention import SEQUENCE_FIRST, Operands, Options
from .declaring import require


class Lengths(NamedTuple):
    queries: Sequence[int]
    keys: Sequence[int]


def from_totals(name: str, totals: Sequence[int] | None, most: int) -> list[int]:
    """Returns the lengths. The totals may be left out only if there are no tokens."""
    is_valid = check.are_running_totals(totals, most) if totals else most == 0
    require(is_valid, name, f"be running totals up to {most}", totals)
    return [stop - start for start, stop in itertools.pairwise([0, *(totals or ())])]


def for_each(name: str, lengths: Sequence[int] | None, count: int, most: int) -> list[int]:
    """Returns the first `count` lengths. One may stand for all, and the default is the `most`."""
    given = list(lengths or [most])
    found = given * count if len(given) == 1 else given[:count]
    is_valid = len(found) == count and all(0 <= length <= most for length in found)
    require(is_valid, name, f"be 1 or at least {count} lengths from 0 to {most}", lengths)
    return found


def attend(
    name: str, operands: Operands, options: Options, lengths: Lengths, pages: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp, as (B, N, S, width). Rows past a length are zeros.

    The query has a batch for each sequence, or one that holds them all. Without `pages`, so do the
    key and the value.
    """
    query, key, value = operands[:3]
    batch, heads, size, _ = query.shape
    count = len(lengths.queries)
    device = query.device
    wide = torch.promote_types(query.dtype, torch.float32)
    results = [
        query.new_zeros(batch * size, heads, width, dtype=dtype)
        for width, dtype in ((value.shape[3], query.dtype), (1, wide))
    ]
    rows: Tensor | slice = slice(sum(lengths.queries))
    if check.has_values(query) and batch > 1 and sum(lengths.queries) < batch * size:
        limits = torch.tensor(lengths.queries, device=device)[:, None]
        rows = (torch.arange(size, device=device) < limits).flatten()
    if not any(lengths.keys):
        results[1][rows] = -torch.inf
    elif check.has_values(query) and any(lengths.queries):
        query_ends, key_ends = (tuple(itertools.accumulate(counts)) for counts in lengths)
        if pages is None and len(key) > 1:  # each batch is then one page
            pages = torch.arange(count, device=device)[:, None]
        elif pages is None:
            key, value = key[:, :, : key_ends[-1]], value[:, :, : key_ends[-1]]
        packed = query.transpose(1, 2).flatten(0, 1)[rows].transpose(0, 1)[None]
        operands = operands._replace(query=packed, key=key, value=value)
        options = options._replace(query_ends=query_ends, key_ends=key_ends, order=SEQUENCE_FIRST)
        for result, found in zip(
            results, _cached_attention.attend(name, operands, options, pages), strict=True
        ):
            result[rows] = found[0].transpose(0, 1)
    output, log_sums = (
        result.view(batch, size, *result.shape[1:]).transpose(1, 2) for result in results
    )
    return output, log_sums
