"""A step: one node's work, with the sizes left open. Planning it again takes only their values.

Steps that differ only in their buffers and their symbols are of one *kind*, and share their plans.
So a repeated layer is planned once.
"""

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from ..dispatch import routing
from ..dispatch.planning import Declined
from ..runtime import recording
from ..runtime.plans import FIRST_INPUT, Place, Plan
from ..spec.formulas import Formula
from .formulas import fits
from .sizes import Size, View, mapped

_MOST_PLANS = 128  # of one kind


class _Parameter(NamedTuple):
    place: int


def _described(view: View) -> Tensor:
    return torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device="meta")


def _start(view: View) -> int:
    return view.offset * view.dtype.itemsize


def _views_in(nested: Any) -> list[View]:
    found: list[Any] = []
    mapped(found.append, nested, (View, Formula))
    return [each for each in found if type(each) is View]


def _laid_out(result: Tensor | None, view: View) -> Tensor:
    """In the strides that the graph expects. A dense result may have split or joined axes."""
    if result is None:
        raise Declined("our kernel lacks one of PyTorch's results")
    if result.shape != view.shape and result.is_contiguous() and result.numel() == view.numel:
        result = result.view(view.shape)
    if result.shape != view.shape or result.dtype is not view.dtype:
        raise Declined("our kernel's result is not like PyTorch's")
    pairs = zip(view.shape, view.strides, result.stride(), strict=True)
    is_alike = all(size == 1 or wanted == own for size, wanted, own in pairs)
    return result if is_alike else routing.cpu().converted(result, view.dtype, view.strides)


def plan_body(body: Any, args: Sequence[Any], results: Sequence[View | None]) -> Plan:
    def planner(*given: Any) -> list[Tensor]:
        found = body(routing.cpu(), *given)
        pairs = zip([found] if isinstance(found, Tensor) else found, results, strict=True)
        return [_laid_out(result, view) for result, view in pairs if view is not None]

    if any(view.numel == 0 for view in _views_in((args, results))):
        raise Declined("a tensor is empty")
    plan = recording.record(
        planner, *mapped(lambda it: _described(it) if type(it) is View else it, args, View)
    )
    shifts = [0] * FIRST_INPUT + [_start(each) for each in _views_in((args, results))]
    if not any(shifts):
        return plan

    def moved(argument: Any) -> Any:
        is_place = type(argument) is Place
        return (
            Place(argument.slot, argument.offset + shifts[argument.slot]) if is_place else argument
        )

    launches = [
        each._replace(arguments=tuple(map(moved, each.arguments))) for each in plan.launches
    ]
    return plan._replace(launches=tuple(launches))


def _conversions_of_sizes(formula: Formula) -> Iterator[tuple[int, torch.dtype]]:
    """Yields the place of each size among the table's numbers, with each dtype that it takes."""
    for term in formula.terms:
        if term.operator == "size":
            yield term.constant, term.dtype
        elif (
            term.operator == "cast" and (source := formula.terms[term.inputs[0]]).operator == "size"
        ):
            yield source.constant, term.constant


def plan_formula(
    formula: Formula, table: Sequence[int], failed: View, operands: Sequence[View | None]
) -> Plan:
    """The kernel finds its way by the table alone, so the operands have no shapes."""
    width, *sizes = table[: 1 + formula.outer_axes]
    if formula.reduces and not width and all(sizes):
        raise Declined("a reduction is empty")
    numbers = table[(1 + formula.outer_axes) * (1 + len(operands)) :]
    if not all(numbers[term.constant[0]] for term in formula.terms if term.operator == "offset"):
        raise Declined("an indexed tensor is empty")
    if not all(fits(numbers[place], dtype) for place, dtype in _conversions_of_sizes(formula)):
        raise Declined("a number is out of the range of its dtype")
    views, slots = (failed, *operands), itertools.count(FIRST_INPUT)
    places = [each and Place(next(slots), _start(each)) for each in views]
    launches = routing.cpu().formula_launch(
        formula, table, [it and it.dtype for it in views], places
    )
    return Plan((), (), False, 0, tuple(table), launches)


def _filler(template: Any) -> Callable[[Sequence[Any]], Any] | None:
    """Puts values in place of the parameters. None if it has none."""
    if type(template) is _Parameter:
        return operator.itemgetter(template.place)
    if not isinstance(template, list | tuple) or type(template) is Formula:
        return None
    if not any(fillers := list(map(_filler, template))):
        return None
    make = getattr(template, "_make", type(template))
    parts = list(zip(fillers, template, strict=True))
    return lambda values: make([fill(values) if fill else each for fill, each in parts])


class Kind:
    def __init__(self, planner: Callable[..., Plan], template: Any) -> None:
        self._planner, self._fill = planner, _filler(template) or (lambda _: template)
        self._programs: dict[Hashable, Any] = {}

    def plan(self, values: Sequence[Any]) -> Plan:
        """Its slots are whole buffers, one for each view in the template."""
        return self._planner(*self._fill(values))

    def program(self, values: tuple[Any, ...], settings: Hashable) -> Any:
        """The cost model has no say here: it had that when the graph was compiled."""
        if (found := self._programs.get((values, settings))) is None:
            with routing.past_the_cost_model():
                found = routing.jit().Executable(self.plan(values))
            if len(self._programs) >= _MOST_PLANS:
                self._programs.clear()
            self._programs[values, settings] = found
        return found


class Step(NamedTuple):
    name: str
    kind: Kind
    parameters: tuple[Size, ...]  # the expressions that its kind leaves open
    buffers: tuple[int, ...]


class Steps:
    """Makes the steps of one graph."""

    def __init__(self) -> None:
        self._kinds: dict[Any, Kind] = {}

    def make(self, name: str, planner: Callable[..., Plan], *args: Any) -> Step:
        parameters: dict[Size, _Parameter] = {}

        def opened(value: Any) -> Any:
            if type(value) is View:
                return mapped(opened, value._replace(buffer=-1))
            is_open = isinstance(value, sympy.Basic)
            return parameters.setdefault(value, _Parameter(len(parameters))) if is_open else value

        template = mapped(opened, args, (View, Formula))
        key = planner, repr(template)  # which tells 1 from 1.0 and 0.0 from -0.0
        kind = self._kinds[key] = self._kinds.get(key) or Kind(planner, template)
        return Step(name, kind, tuple(parameters), tuple(each.buffer for each in _views_in(args)))
