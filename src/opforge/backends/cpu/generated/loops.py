"""The kernel of a formula. `spec.formulas` has its terms, and the table of its sizes."""

import math
from ast import literal_eval
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ....jit import (
    INT64,
    Pointer,
    Span,
    Split,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    combine_all,
    concatenate,
    constant,
    fold,
    kernel,
    loop,
    maximum,
    minimum,
    split,
    target,
    vectors,
    when,
    where,
)
from ....runtime.plans import CONSTANTS, Launch, Place
from ....runtime.recording import table
from ....spec.formulas import ADJACENT, REDUCTIONS, REPEATED, STRIDED, Formula, Term
from ..tuning import ELEMENT_WORK, LINE_FLOATS, STEP_VECTORS, split_for
from .arithmetic import ELEMENTS, OPERATORS, cast, larger

__all__ = ["evaluate", "formula_launch"]

_SUM_BLOCK = 4096  # elements summed apart from the total, which keeps rounding errors small


class _RowEvaluator:
    """The terms of a formula along one row. Those that do not vary along it are scalars."""

    def __init__(
        self,
        formula: Formula,
        tensors: Sequence[Any],
        starts: Sequence[Value],
        steps: Sequence[Value],
        numbers: Pointer,
        failed: Pointer,
    ) -> None:
        self._formula = formula
        self._tensors = tensors
        self._starts = starts
        self._steps = steps
        self._numbers = numbers
        self._failed = failed
        self._scalars: dict[int, Value] = {}

    def _offsets(self, operand: int, at: Span) -> Value:
        """Returns an operand's offsets. Lanes that do not exist repeat the last one that does."""
        if self._formula.steps[operand] == REPEATED:
            return self._starts[operand]
        lanes = constant(range(at.lanes), INT64)
        lanes = lanes if at.count is None else minimum(lanes, at.count - 1)
        return self._starts[operand] + (lanes + at.offset) * self._steps[operand]

    def _load(self, term: Term, at: Span, moved: Value | None = None) -> Value:
        tensor = self._tensors[term.constant]
        step = self._formula.steps[term.constant]
        if tensor is None:
            return self._offsets(term.constant, at)
        if step == ADJACENT and (moved is None or moved.lanes == 1):
            value = (tensor + self._starts[term.constant] + (0 if moved is None else moved))[at]
        else:
            offsets = self._offsets(term.constant, at) + (0 if moved is None else moved)
            value = concatenate([tensor[offset] for offset in split(offsets, offsets.lanes)])
        return cast(value, torch.bool) if term.dtype is torch.bool else value

    def _checked(self, term: Term, index: Value, at: Span) -> Value:
        """Returns an index times its stride. One that is out of range is reported, and gives 0."""
        size_at, wraps = term.constant
        size = self._numbers[size_at]
        stride = self._numbers[size_at + 1]
        index = where(index < 0, index + size, index) if wraps else index
        is_wrong = (index < 0) | (index >= size)
        counted = is_wrong & at.mask() if at.count is not None else is_wrong
        with when(fold(counted.to(INT64)) != 0):
            self._failed[0] = constant(1, INT64)
        return where(is_wrong, 0, index) * stride

    def _value(self, index: int, at: Span, known: dict[int, Value]) -> Value:
        """Returns the term at this index, tracing it and its inputs unless they are `known`."""
        if index not in known:
            term = self._formula.terms[index]
            inputs = [self._value(input, at, known) for input in term.inputs]
            match term.operator:
                case "load" | "lookup":
                    known[index] = self._load(term, at, *inputs)
                case "number":
                    read = float if term.dtype.is_floating_point else literal_eval
                    known[index] = constant(read(term.constant), ELEMENTS[term.dtype])
                case "size":
                    known[index] = self._numbers[term.constant]
                case "offset":
                    known[index] = self._checked(term, inputs[0], at)
                case "cast":
                    known[index] = cast(inputs[0], term.constant)
                case name:
                    known[index] = OPERATORS[name](*inputs)
        return known[index]

    def _reduced(self, term: Term, width: Value) -> Value:
        is_sum = term.operator == "sum"
        lanes = target().lanes
        neutral, combine = (0, Value.__add__) if is_sum else (-math.inf, larger)
        nothing = constant([neutral] * lanes, ELEMENTS[term.dtype])
        total = Variable(nothing)
        for first, size in blocks(0, width, _SUM_BLOCK):
            partials = [Variable(nothing) for _ in range(STEP_VECTORS)]
            for at in vectors(first, first + size, unroll=STEP_VECTORS):
                value = self._value(term.inputs[0], at, dict(self._scalars)).broadcast(lanes)
                partials[at.slot].set(combine(partials[at.slot], at.fill(value, neutral)))
            total.set(combine_all([total, *partials], combine))
        return fold(total, combine)

    def _store(self, operand: int, at: Span, value: Value) -> None:
        row = self._tensors[operand] + self._starts[operand]
        if self._formula.steps[operand] == ADJACENT:
            row[at] = value
            return
        # A lane that does not exist has the last one's offset, and that is stored after it.
        offsets = split(self._offsets(operand, at), at.lanes)
        elements = split(value.broadcast(at.lanes), at.lanes)
        for offset, element in reversed([*zip(offsets, elements, strict=True)]):
            self._tensors[operand][offset] = element

    def run(self, start: Value, stop: Value) -> None:
        """Evaluates and stores a range of the row. A formula that reduces gets whole rows."""
        terms, stores, steps, _ = self._formula
        for index, term in enumerate(terms):
            varies = term.operator in ("load", "lookup") and steps[term.constant] != REPEATED
            if term.operator in REDUCTIONS:
                self._scalars[index] = self._reduced(term, stop)
            elif not varies and all(input in self._scalars for input in term.inputs):
                self._value(index, Span(0, 1), self._scalars)
        for operand, index in stores:
            if steps[operand] == REPEATED:
                self._tensors[operand][self._starts[operand]] = self._scalars[index]
        # Two vectors hide each other's latencies, but lanes that move one by one gain nothing.
        is_plain = STRIDED not in steps and all(
            term.dtype is not torch.int64 or index in self._scalars
            for index, term in enumerate(terms)
        )
        if along := [(operand, index) for operand, index in stores if steps[operand] != REPEATED]:
            for at in vectors(start, stop, joined=STEP_VECTORS if is_plain else 1):
                known = dict(self._scalars)
                values = [(operand, self._value(index, at, known)) for operand, index in along]
                for operand, value in values:
                    self._store(operand, at, value)


def _own_rows(
    team: Team, sizes: Sequence[Value], width: Value, is_whole: bool
) -> Iterator[tuple[Sequence[Value], Value, Value]]:
    """Yields this thread's rows, as (the index on each outer axis, start, stop)."""
    rows = math.prod(sizes, start=constant(1, INT64))
    start, stop = (
        (bound * width for bound in team.share(rows))
        if is_whole
        else team.share(rows * width, LINE_FLOATS)
    )
    first = rest = start // width
    indices = []
    for size in sizes:
        indices.append(Variable(rest % size))
        rest = rest // size
    for row in loop(first, ceil_div(stop, width)):
        yield indices, maximum(start - row * width, 0), minimum(stop - row * width, width)
        carry: Any = 1
        for index, size in zip(indices, sizes, strict=True):
            following = index + carry
            carry = (following == size).to(INT64)
            index.set(where(following == size, 0, following))


@kernel
def _formula_kernel(
    team: Team, layout: Pointer, failed: Pointer, *tensors: Pointer | None, formula: Formula
) -> None:
    per_operand = 1 + formula.outer_axes
    width, *sizes = (layout[axis] for axis in range(per_operand))
    strides = [
        [layout[per_operand * (1 + operand) + axis] for axis in range(per_operand)]
        for operand in range(len(tensors))
    ]
    numbers = layout + per_operand * (1 + len(tensors))
    steps = [own[0] for own in strides]
    for indices, start, stop in _own_rows(team, sizes, width, formula.reduces):
        starts = [sum(map(Value.__mul__, indices, own[1:]), constant(0, INT64)) for own in strides]
        _RowEvaluator(formula, tensors, starts, steps, numbers, failed).run(start, stop)


def _split(formula: Formula, layout: Sequence[int]) -> Split:
    count = math.prod(layout[: 1 + formula.outer_axes])
    work = count * ELEMENT_WORK * (2 + len(formula.terms)) // 16
    return split_for(work, count // layout[0] if formula.reduces else count)


def evaluate(formula: Formula, layout: Sequence[int], failed: Any, *tensors: Any) -> None:
    """Launches a formula's kernel. No size may be 0.

    `failed` is an int64, which an index that is out of range sets to 1.
    """
    _formula_kernel(_split(formula, layout), table(layout), failed, *tensors, formula=formula)


def formula_launch(
    formula: Formula, layout: Sequence[int], dtypes: Sequence[Any], places: Sequence[Place | None]
) -> tuple[Launch, ...]:
    """Returns the launch that `evaluate` would record, in a tenth of the time.

    The caller must make `layout` the constants of the plan.
    """
    code = _formula_kernel.build(torch.int64, *dtypes, formula=formula)
    if 0 in layout[: 1 + formula.outer_axes]:
        return ()
    return (Launch(code, _split(formula, layout), (Place(CONSTANTS, 0), *places)),)
