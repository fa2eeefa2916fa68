"""Turns expressions over a shape into a formula, and the table of sizes that its kernel reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..spec.formulas import ADJACENT, REPEATED, STRIDED, Formula, Term
from .formulas import Expression, Read
from .sizes import Size, SymbolicView, plain, same_stride, without_floors


def _in_order(values: Sequence[Expression]) -> list[Expression]:
    """Returns each expression within these once, after those that it uses."""
    found: dict[Expression, None] = {}

    def visit(value: Expression) -> None:
        if value not in found:
            for operand in value.inputs:
                visit(operand)
            found[value] = None

    for value in values:
        visit(value)
    return list(found)


def reads_of(values: Sequence[Expression]) -> list[Read]:
    constants = (value.constant for value in _in_order(values))
    return list(dict.fromkeys(constant for constant in constants if type(constant) is Read))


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
    """Returns the fewest axes for the same elements, innermost first, as [size, *strides]."""
    axes: list[list[Size]] = []
    for axis in reversed(order):
        steps = [without_floors(operand[axis], shape) for operand in strides]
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
    loop: Loop, results: Sequence[SymbolicView], order: Sequence[int]
) -> tuple[Formula, list[Size], list[Read]]:
    """Returns a loop's formula, its table, and the operands that it reads. The results follow.

    `order` lists the axes, outermost first, and ends in those of a row that is reduced.
    """
    reads = reads_of(loop.values)
    rank = len(loop.shape)
    # A reduction's result may have lost its last axes.
    stored = [(*view.strides_over(view.shape), *[0] * (rank - len(view.shape))) for view in results]
    strides = [*(read.strides for read in reads), *stored]
    outer, row = order[: rank - loop.reduced], order[rank - loop.reduced :]
    nothing = [[1, *[0] * len(strides)]]
    along_row = (_merged(loop.shape, strides, row) or nothing) if row else []
    axes = along_row + _merged(loop.shape, strides, outer) or nothing
    terms: dict[Term, int] = {}
    term_of: dict[Expression, int] = {}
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
        inputs = tuple(term_of[operand] for operand in value.inputs)
        term = Term(value.operator, value.dtype, inputs, constant)
        term_of[value] = terms.setdefault(term, len(terms))
    stores = tuple(enumerate((term_of[value] for value in loop.values), len(reads)))
    steps = tuple({0: REPEATED, 1: ADJACENT}.get(plain(step), STRIDED) for step in axes[0][1:])
    table = [plain(size) for column in zip(*axes, strict=True) for size in column]
    return Formula(tuple(terms), stores, steps, len(axes) - 1), [*table, *numbers], reads
