"""Attention for inference, over packed or paged keys, as `opforge.spec.attention` defines it.

The kernel reads the cache's lengths at run time, so one plan serves every token.
"""

from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...spec.attention import KeyValueCache, Operands, Options
from ._attention import check_covers, check_ends, check_heads, score_shapes


@declare(
    "internal::packed_attention",
    label=lambda name, *_: name,
    cpu_only=True,
    integers=(torch.int32,),
)
def _attend(
    backend: Backend, name: str, operands: Operands, options: Options, cache: KeyValueCache | None
) -> Any:
    query, key, value, bias, sink, hidden, seed, bits = operands
    check.rank(4, query=query, key=key, value=value)
    if cache is None:
        check_heads(query, key, value)
        check_ends(key.shape[2], key_ends=options.key_ends)
    else:
        check_heads(query.expand(len(key), -1, -1, -1), key, value)
    check_ends(query.shape[2], query_ends=options.query_ends)
    check.floats(query=query, **check.present(bias=bias))
    if len(query) != 1 or any(tensor is not None for tensor in (sink, seed, bits)):
        raise check.ArgumentError("query must be one batch, with no sink and no dropout")
    if hidden is not None:
        check.buffer("hidden", hidden, torch.bool, 0, query)
    check_covers(score_shapes(query, key, options), True, **check.present(bias=bias, hidden=hidden))
    return backend.attention_forward(operands, options, False, cache)


def used_pages(table: Tensor, lengths: list[int], pool: Tensor) -> Tensor:
    """Checks a `block_table`, and returns which of its entries these lengths reach."""
    count, _, size, _ = pool.shape
    check.integers("block_table", table, pool)
    if table.dim() != 2 or len(table) < len(lengths) or not (table.shape[1] and size):
        raise check.ArgumentError(
            f"block_table must have pages for {len(lengths)} sequences, "
            f"but has shape {tuple(table.shape)}"
        )
    if not 0 <= min(lengths) <= max(lengths) <= table.shape[1] * size:
        raise check.ArgumentError(
            f"block_table has room for {table.shape[1] * size} keys, but the lengths are {lengths}"
        )
    firsts = torch.arange(table.shape[1], device=table.device) * size
    is_used = firsts < firsts.new_tensor([*lengths, *[0] * (len(table) - len(lengths))])[:, None]
    check.within("block_table", table[is_used], 0, count)
    return is_used


def attend(
    name: str, operands: Operands, options: Options, pages: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the output and each row's log-sum-exp, for packed queries.

    The keys are packed too, or lie in `pages`. `name` is the one to record.
    """
    cache = None
    if pages is not None:
        lengths = [keys for _, keys in options.lengths()]
        used_pages(pages, lengths, operands.key)
        cache = KeyValueCache(torch.tensor(lengths, device=pages.device), pages)
        # The plan is for as many keys as the pages and the masks have room for.
        masks = check.present(bias=operands.bias, hidden=operands.hidden).values()
        widths = [mask.shape[-1] for mask in masks if mask.dim()]
        capacity = max(*lengths, min([pages.shape[1] * operands.key.shape[2], *widths]))
        key_ends = [capacity * (index + 1) for index in range(len(lengths))]
        options = options._replace(key_ends=key_ends)
    output, peak, total = _attend(name, operands, options, cache)
    return output, peak + total.log()
