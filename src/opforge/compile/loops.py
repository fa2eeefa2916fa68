"""Turns expressions over a shape into a formula, and the table of sizes that its kernel reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..spec.formulas import ADJACENT, REPEATED, STRIDED, Formula, Term
from .formulas import Expression, Read
from .sizes import Size, View, plain, same_stride, without_floors


def _in_order(values: Sequence[Expression]) -> list[Expression]:
    """Each once, after those that it uses."""
    found: dict[Expression, None] = {}

    def visit(value: Expression) -> None:
        if value not in found:
            for each in value.inputs:
                visit(each)
            found[value] = None

    for value in values:
        visit(value)
    return list(found)


def reads_of(values: Sequence[Expression]) -> list[Read]:
    return [
        *dict.fromkeys(each.constant for each in _in_order(values) if type(each.constant) is Read)
    ]


@dataclass(eq=False)
class Loop:
    """The target of a node with several results. `inputs` name its arguments as the `Read`s do."""

    name: str
    shape: tuple[Size, ...]
    reduced: int  # how many of the last axes make a row
    values: Sequence[Expression]
    inputs: Sequence[Any]

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError("a loop runs only as a kernel")


def _merged(
    shape: tuple[Size, ...], strides: Sequence[Sequence[Size]], order: Sequence[int]
) -> list[list[Size]]:
    """The fewest axes for the same places, innermost first, as [size, *each operand's stride]."""
    axes: list[list[Size]] = []
    for axis in reversed(order):
        steps = [without_floors(each[axis], shape) for each in strides]
        if shape[axis] == 1:
            continue
        if axes and all(
            same_stride(step, axes[-1][0] * inner, shape)
            for step, inner in zip(steps, axes[-1][1:], strict=True)
        ):
            axes[-1][0] *= shape[axis]
        else:
            axes.append([shape[axis], *steps])
    return axes


def formula_of(
    loop: Loop, results: Sequence[View], order: Sequence[int]
) -> tuple[Formula, list[Size], list[Read]]:
    """Also returns its table, and its first operands. The results follow those.

    `order` lists the axes, outermost first, and ends in those of a row that is reduced.
    """
    reads, rank = reads_of(loop.values), len(loop.shape)
    # A reduction's result may have lost its last axes.
    stored = [(*each.strides_over(each.shape), *[0] * (rank - len(each.shape))) for each in results]
    strides = [*(read.strides for read in reads), *stored]
    outer, row = order[: rank - loop.reduced], order[rank - loop.reduced :]
    nothing = [[1, *[0] * len(strides)]]
    along_row = (_merged(loop.shape, strides, row) or nothing) if row else []
    axes = along_row + _merged(loop.shape, strides, outer) or nothing
    terms: dict[Term, int] = {}
    places: dict[Expression, int] = {}
    numbers: list[Size] = []
    for value in _in_order(loop.values):
        constant = value.constant
        if type(constant) is Read:
            constant = reads.index(constant)
        elif value.operator == "size":
            numbers.append(constant)
            constant = len(numbers) - 1
        elif value.operator == "offset":
            numbers += constant[:2]
            constant = len(numbers) - 2, constant[2]
        term = Term(
            value.operator, value.dtype, tuple(places[each] for each in value.inputs), constant
        )
        places[value] = terms.setdefault(term, len(terms))
    stores = tuple((len(reads) + at, places[each]) for at, each in enumerate(loop.values))
    steps = tuple({0: REPEATED, 1: ADJACENT}.get(plain(each), STRIDED) for each in axes[0][1:])
    table = [plain(each) for column in zip(*axes, strict=True) for each in column]
    return Formula(tuple(terms), stores, steps, len(axes) - 1), [*table, *numbers], reads
