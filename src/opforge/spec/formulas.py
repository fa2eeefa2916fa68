"""A formula that a kernel is generated from: pointwise terms, and reductions along rows.

It is evaluated at each element of some rows, which several outer axes count. An *operand* has a
stride for each of those axes and for the row. No size is part of a formula, so one kernel serves
them all. It reads them from a table:

    the width, and the size of each outer axis, innermost first
    for each operand, its stride along the row and then along each outer axis
    the numbers that terms refer to

Terms are float32, int32, int64 or bool. Beside plain arithmetic, their operators are:

    load       the operand `constant`; without a tensor, its offset, which makes an `arange`
    number     `constant`, as text, since 0.0 equals -0.0 and NaN does not equal itself
    size       the table's number `constant`
    offset     an index times a stride, which fails if the index is out of range; `constant` is (the
               number that is the axis's size, whether a negative index wraps), and the stride is
               the next number
    lookup     the operand `constant`, moved by an offset
    cast       to the dtype `constant`, and so rounded if that has 16 bits
    sum, amax  over the row
"""

from typing import Any, NamedTuple

import torch

REDUCTIONS = "sum", "amax"
REPEATED, ADJACENT, STRIDED = range(3)  # how an operand lies along a row


class Term(NamedTuple):
    operator: str
    dtype: torch.dtype
    inputs: tuple[int, ...] = ()  # earlier terms
    constant: Any = None


class Formula(NamedTuple):
    terms: tuple[Term, ...]
    stores: tuple[tuple[int, int], ...]  # (operand, term)
    steps: tuple[int, ...]  # for each operand: `REPEATED`, `ADJACENT` or `STRIDED`
    outer_axes: int

    @property
    def reduces(self) -> bool:
        return any(term.operator in REDUCTIONS for term in self.terms)
