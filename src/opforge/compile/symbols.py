"""A traced graph's symbols and guards, and its SymPy sizes, in the form that a program holds."""

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx import Graph

from ..dispatch.planning import Declined
from ..program.expressions import CLASS_FUNCTIONS, SizeExpression, symbol
from ..program.records import Guard, Measure, Symbol
from . import tracing
from .graphs import addresses_input_storage, fake
from .sizes import SYMBOLIC, Size, hint, plain, size_of

DEPENDS_ON_DATA = "a size or a branch depends on the values in a tensor"


def _measures(index: int, value: Any) -> Iterator[tuple[Measure, Any]]:
    """Yields each number that a value shows, and the way to read it if the value is an input."""
    if isinstance(value, (*SYMBOLIC, int, float)):
        yield Measure(index), value
    elif isinstance(value, torch.Tensor) and value.layout is torch.strided:
        for kind, numbers in ("size", value.shape), ("stride", value.stride()):
            yield from ((Measure(index, kind, axis), number) for axis, number in enumerate(numbers))
        yield Measure(index, "storage_offset"), value.storage_offset()


class Symbols:
    """Finds where a call's inputs show each of a graph's symbols, and translates its sizes."""

    def __init__(self, graph: Graph) -> None:
        self.symbols: list[Symbol] = []
        self._traced: dict[sympy.Symbol, Any] = {}  # the `SymInt` of each
        self._translated: dict[Any, Any] = {}
        inputs = enumerate(map(fake, graph.find_nodes(op="placeholder")))
        shown = [pair for index, value in inputs for pair in _measures(index, value)]
        # An input that is a number is the fastest to read, so those come first.
        for measure, number in sorted(shown, key=lambda pair: pair[0].kind != "value"):
            size = size_of(number)
            is_new = isinstance(size, sympy.Symbol) and size not in self._traced
            if is_new and hint(number) is not None:
                self._traced[size] = number
                self._translated[size] = symbol(len(self.symbols))
                self.symbols.append(Symbol(measure, hint(number)))
        for node in graph.nodes:
            for value in tracing.leaves(fake(node)):
                if not all(self._is_known(size_of(number)) for _, number in _measures(0, value)):
                    raise Declined(DEPENDS_ON_DATA)

        # Shapes and strides need no guards, since the inputs' buffers declare them.
        kinds = ["value", "storage_offset"] if addresses_input_storage(graph) else ["value"]
        sources = {known.source for known in self.symbols}
        self._fixed_inputs = [
            Guard(measure, self.translated(size_of(number)))
            for measure, number in shown
            if measure.kind in kinds and measure not in sources
        ]

    def guards(self) -> tuple[Guard, ...]:
        """Returns all that tracing and the passes have assumed about the inputs so far."""
        conditions = tracing.conditions_on(self._traced)
        guards = [guard for condition in conditions for guard in self._guards_for(condition)]
        return tuple(dict.fromkeys(self._fixed_inputs + guards))

    def _is_known(self, size: Size) -> bool:
        return not isinstance(size, sympy.Basic) or size.free_symbols <= self._traced.keys()

    def _guards_for(self, condition: Any) -> list[Guard]:
        """Returns the condition, or fixes its symbols if a program could not check it."""
        try:
            return [Guard(self.translated(condition))]
        except Declined:
            fixed = [own for own in self._traced if own in condition.free_symbols]
            return [Guard(self._translated[own], hint(self._traced[own])) for own in fixed]

    def translated(self, size: Size) -> Any:
        """Returns a SymPy expression as a number or a `SizeExpression`, and all else as it is."""
        if not isinstance(size := plain(size), sympy.Basic):
            return size
        if size not in self._translated:
            self._translated[size] = self._translate(size)
        return self._translated[size]

    def _translate(self, size: Any) -> Any:
        name = type(size).__name__
        if name == "Piecewise":
            *cases, (result, _) = (map(self.translated, case.args) for case in size.args)
            for chosen, condition in reversed(cases):
                result = SizeExpression("where", condition, chosen, result)
            return result
        operands = list(map(self.translated, size.args))
        if name == "Identity":
            return operands[0]
        if name == "ModularIndexing":
            return SizeExpression("%", SizeExpression("//", *operands[:2]), operands[2])
        if name not in CLASS_FUNCTIONS:
            raise Declined(f"a program cannot compute the size {size}")
        return SizeExpression(CLASS_FUNCTIONS[name], *operands)
