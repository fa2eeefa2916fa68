"""How the back ends see a call of attention.

    scores = scale query key^T + bias_scale bias, and -inf where a key is hidden
    output = dropout(softmax(scores)) value

There are B batches of N query heads. Each G of them in a row share a key head.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

UNLIMITED = 2147483647
HEADS_FIRST, SEQUENCE_FIRST = (0, 1, 2, 3), (0, 2, 1, 3)


class Operands(NamedTuple):
    query: Tensor  # (B, N, queries, D)
    key: Tensor  # (B, N / G, keys, D)
    value: Tensor  # (B, N / G, keys, E)
    bias: Tensor | None = None  # broadcasts to the scores, (B, N, queries, keys)
    sink: Tensor | None = None  # (N,): one more score in each row, with no value
    hidden: Tensor | None = None  # booleans that broadcast to the scores
    seed: Tensor | None = None  # of the dropout mask, which spans all the scores in their order
    bits: Tensor | None = None  # that mask, if the caller drew it


class Options(NamedTuple):
    scale: float
    bias_scale: float = 1.0
    p: float = 0.0  # the rate of dropout
    # Query i sees the keys from i - before to i + after. With `from_end`, i is counted so that the
    # last query stands at the last key.
    before: int = UNLIMITED
    after: int = UNLIMITED
    from_end: bool = False
    # These are cumulative lengths. With them the one batch holds several sequences, and each takes
    # the top left corner of the masks, which may have a batch for each.
    query_ends: Sequence[int] = ()
    key_ends: Sequence[int] = ()
    order: Sequence[int] = HEADS_FIRST  # of the results' axes in memory, outermost first
    # This keeps the output in float32. The backward pass subtracts from each score's gradient a
    # mean that it takes from the output, and in a row with one high score little else is left.
    widens: bool = False

    def output_dtype(self, query: Tensor) -> torch.dtype:
        return torch.promote_types(query.dtype, torch.float32) if self.widens else query.dtype

    def lengths(self) -> list[tuple[int, int]]:
        """Returns the number of queries and of keys in each packed sequence."""
        return [(rows.stop - rows.start, keys.stop - keys.start) for rows, keys in self.spans()]

    def spans(self) -> list[tuple[slice, slice]]:
        """Returns the queries and the keys of each packed sequence."""
        queries, keys = (
            itertools.starmap(slice, itertools.pairwise([0, *ends]))
            for ends in (self.query_ends, self.key_ends)
        )
        return list(zip(queries, keys, strict=True))


class KeyValueCache(NamedTuple):
    """Says that packed sequences have their keys in pages, in a forward pass without dropout.

    The key and the value are pools of (P, N / G, size, width), and key j lies in row j % size of
    the page pages[sequence, j // size]. `key_ends` gives all sequences the same capacity, which the
    masks cover. Only a sequence's first keys count, and `from_end` counts from the last of those.
    """

    lengths: Tensor  # integers: the keys of each sequence, which the caller has checked
    pages: Tensor  # (sequences, count)


def unexpanded(mask: Tensor) -> Tensor:
    """Returns a view that broadcasts to the same values, without the repeats of a stride of 0."""
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


class DecodingStep(NamedTuple):
    """The attention of one step of decoding, in which all queries stand at the same position.

    Each R adjacent sequences, such as the beams of a search, share one batch of keys and values.
    With a `length`, the new key and value are first written to that row, which is the last that the
    queries see. Without one, the queries see all C rows.
    """

    query: Tensor  # (B R, N, Q, D)
    keys: Tensor  # (B, N / G, C, D), with adjacent columns
    values: Tensor  # (B, N / G, C, E), likewise
    new_key: Tensor | None  # (B, N / G, 1, D)
    new_value: Tensor | None  # (B, N / G, 1, E)
    length: Tensor | None  # one int64, which is read at run time
    bias: Tensor | None  # broadcasts to the scores, (B R, N, Q, C)
    hidden: Tensor | None  # booleans that broadcast to the scores
    scale: float
    window: int  # the most rows that the queries see, up to the row `length`, or 0 for no limit
