"""Makes the plans of steps.

Steps that differ only in their buffers and their open sizes are of one *kind*, and share their
plans. So a repeated layer is planned once.
"""

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import routing
from ..dispatch.operators import OPERATORS
from ..dispatch.planning import Declined
from ..runtime import recording, threads
from ..runtime.plans import FIRST_INPUT, Place, Plan
from ..spec.formulas import Formula
from .expressions import SizeExpression
from .records import FORMULA, BufferView, Step, mapped
from .strided import has_strides

_MOST_PLANS = 128  # of one kind

Results = Sequence[BufferView | None]


def _first_byte(view: BufferView) -> int:
    return view.offset * view.dtype.itemsize


def _laid_out(result: Tensor | None, view: BufferView) -> Tensor:
    """Returns a body's result in the view's strides. A dense one may have split or joined axes."""
    if result is None:
        raise Declined("our kernel lacks one of PyTorch's results")
    needs_view = result.shape != view.shape and result.numel() == math.prod(view.shape)
    if needs_view and result.is_contiguous():
        result = result.view(view.shape)
    if result.shape != view.shape or result.dtype is not view.dtype:
        raise Declined("our kernel's result is not like PyTorch's")
    is_alike = has_strides(result, view.strides)
    return result if is_alike else routing.cpu().converted(result, view.dtype, view.strides)


def _plan_body(body: Callable[..., Any], args: Sequence[Any], results: Results) -> Plan:
    def planner(*given: Any) -> list[Tensor]:
        found = body(routing.cpu(), *given)
        pairs = zip([found] if isinstance(found, Tensor) else found, results, strict=True)
        return [_laid_out(result, view) for result, view in pairs if view is not None]

    views: list[BufferView] = []

    def described(value: Any) -> Any:
        if type(value) is not BufferView:
            return value
        views.append(value)
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")

    descriptions = mapped(described, args, BufferView)
    views += [view for view in results if view is not None]
    if any(0 in view.shape for view in views):
        raise Declined("a tensor is empty")
    plan = recording.record(planner, *descriptions)
    shifts = [0] * FIRST_INPUT + list(map(_first_byte, views))
    if not any(shifts):
        return plan

    def shifted(argument: Any) -> Any:
        if type(argument) is not Place:
            return argument
        return Place(argument.slot, argument.offset + shifts[argument.slot])

    launches = [
        launch._replace(arguments=tuple(map(shifted, launch.arguments))) for launch in plan.launches
    ]
    return plan._replace(launches=tuple(launches))


def fits(value: float, dtype: torch.dtype) -> bool:
    """Returns whether a number is in the range of a dtype. Some operators raise if it is not."""
    if dtype is torch.bool:
        return True
    if dtype.is_floating_point:
        return abs(value) <= torch.finfo(dtype).max or not abs(value) < math.inf
    return type(value) is not float and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def _conversions_of_sizes(formula: Formula) -> Iterator[tuple[int, torch.dtype]]:
    """Yields the index of each size among the table's numbers, with each dtype that it takes."""
    for term in formula.terms:
        if term.operator == "size":
            yield term.constant, term.dtype
        elif term.operator == "cast":
            source = formula.terms[term.inputs[0]]
            if source.operator == "size":
                yield source.constant, term.constant


def _plan_formula(args: Sequence[Any], results: Results) -> Plan:
    formula, table, failed, reads = args
    views = failed, *reads, *results
    width, *outer_sizes = table[: 1 + formula.outer_axes]
    if formula.reduces and not width and all(outer_sizes):
        raise Declined("a reduction is empty")
    numbers = table[(1 + formula.outer_axes) * (1 + len(reads) + len(results)) :]
    if not all(numbers[term.constant[0]] for term in formula.terms if term.operator == "offset"):
        raise Declined("an indexed tensor is empty")
    if not all(fits(numbers[index], dtype) for index, dtype in _conversions_of_sizes(formula)):
        raise Declined("a number is out of the range of its dtype")
    slots = itertools.count(FIRST_INPUT)
    places = [view and Place(next(slots), _first_byte(view)) for view in views]
    dtypes = [view and view.dtype for view in views]
    launches = routing.cpu().formula_launch(formula, table, dtypes, places)
    return Plan((), (), False, 0, tuple(table), launches)


class _Parameter(NamedTuple):
    """Stands in a kind's template for one of the sizes that it leaves open."""

    number: int


def _filler(template: Any) -> Callable[[Sequence[Any]], Any] | None:
    """Returns a function that puts values in place of the parameters, or None if there are none."""
    if type(template) is _Parameter:
        return operator.itemgetter(template.number)
    if not isinstance(template, list | tuple) or type(template) is Formula:
        return None
    if not any(fillers := list(map(_filler, template))):
        return None
    make = getattr(template, "_make", type(template))
    parts = list(zip(fillers, template, strict=True))
    return lambda values: make([fill(values) if fill else part for fill, part in parts])


class Kind:
    """An operator with a template of its arguments and results, and the latest plans for them."""

    def __init__(self, name: str, template: Any) -> None:
        is_formula = name == FORMULA
        self._planner = _plan_formula if is_formula else partial(_plan_body, OPERATORS[name].body)
        self._fill = _filler(template) or (lambda _: template)
        self.executable = lru_cache(_MOST_PLANS)(self._executable)

    def plan(self, parameters: Sequence[Any]) -> Plan:
        """Returns a plan whose slots are whole buffers, one for each view in the template."""
        return self._planner(*self._fill(parameters))

    def _executable(self, parameters: tuple[Any, ...], settings: Hashable, in_region: bool) -> Any:
        """Plans past the cost model, which had its say earlier. `settings` only keys the cache."""
        with routing.past_the_cost_model(), threads.planning_for_pool(is_awake=in_region):
            return routing.jit().Executable(self.plan(parameters))


class Kinds:
    """The kinds of one program's steps."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[str, str], Kind] = {}

    def of(self, step: Step) -> tuple[Kind, tuple[SizeExpression, ...]]:
        """Returns a step's kind, and the sizes that are its parameters."""
        parameters: dict[SizeExpression, _Parameter] = {}

        def opened(value: Any) -> Any:
            if type(value) is BufferView:
                return mapped(opened, value._replace(buffer=-1))
            if type(value) is SizeExpression:
                return parameters.setdefault(value, _Parameter(len(parameters)))
            return value

        template = mapped(opened, (step.args, step.results), (BufferView, Formula))
        key = step.operator, repr(template)  # which tells 1 from 1.0 and 0.0 from -0.0
        if key not in self._kinds:
            self._kinds[key] = Kind(step.operator, template)
        return self._kinds[key], tuple(parameters)
