"""`Program`, the one value that a front end makes, and its printed form."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ..runtime.plans import Layout
from ..spec.formulas import Formula, Term
from .records import (
    FAILED,
    Alias,
    BufferView,
    Guard,
    Held,
    Step,
    Symbol,
    TorchCall,
    Work,
    references,
)
from .strided import bytes_of, is_ordinary


@dataclass(frozen=True, eq=False)
class Program:
    """A computation whose sizes are left open. Its plans are made from it, and are no part of it.

    Two programs are equal if they have the same records, and constants of the same bits.
    """

    symbols: tuple[Symbol, ...]
    guards: tuple[Guard, ...]
    buffers: tuple[BufferView | Held, ...]  # each as a whole, by its number
    inputs: int  # how many of the first buffers the caller passes
    constants: dict[int, Any]  # the values of some other buffers
    work: tuple[Work, ...]
    outputs: Any  # views, sizes and constants, nested as the result is

    @property
    def input_views(self) -> list[BufferView]:
        """Returns the inputs that are ordinary CPU tensors."""
        return [view for view in self.buffers[: self.inputs] if type(view) is BufferView]

    @cached_property
    def written_inputs(self) -> list[int]:
        """Returns the inputs that it changes in place."""
        written = {buffer for work in self.work for buffer in work.writes}
        return sorted(buffer for buffer in written if buffer < self.inputs)

    @cached_property
    def relied_on(self) -> set[int]:
        """Returns the buffers that a step uses or a view is taken of, which must be as declared."""
        calls = [(work.args, work.kwargs) for work in self.work if isinstance(work, TorchCall)]
        passed = references((calls, self.outputs))
        viewed = {view.buffer for view in passed if view != self.buffers[view.buffer]}
        steps = [work for work in self.work if isinstance(work, Step)]
        return viewed | {view.buffer for step in steps for view in step.views}

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        # As text, 1 differs from 1.0 and 0.0 from -0.0, and NaN equals itself.
        records = repr(replace(self, constants={}))
        constants = [
            (buffer, bytes_of(value) if is_ordinary(value) else id(value))
            for buffer, value in sorted(self.constants.items())
        ]
        return records, *constants

    def __eq__(self, other: object) -> bool:
        return type(other) is Program and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __str__(self) -> str:
        lines = [
            f"symbol s{number} = {source}, such as {example}"
            for number, (source, example) in enumerate(self.symbols)
        ]
        lines += [f"guard {guard}" for guard in self.guards]
        lines += [f"input {_declaration(buffer)}" for buffer in self.buffers[: self.inputs]]
        lines += [f"constant {_declaration(self.buffers[buffer])}" for buffer in self.constants]
        declared = {FAILED.buffer, *range(self.inputs), *self.constants}
        for work in self.work:
            for view in references(work.results):
                if view.buffer not in declared:
                    declared.add(view.buffer)
                    lines.append(f"buffer {_declaration(self.buffers[view.buffer])}")
            lines.append(self._statement(work))
            if work.undo:
                lines.append(f"    undo by {self._statement(work.undo)}")
        return "\n".join([*lines, f"return {self._text(self.outputs)}"])

    def _statement(self, work: Work) -> str:
        arguments = list(map(self._text, work.args))
        if isinstance(work, TorchCall):
            arguments += [f"{name}={self._text(value)}" for name, value in work.kwargs.items()]
        results = ", ".join(map(self._text, references(work.results)))
        operator = getattr(work.operator, "__name__", work.operator)
        text = f"{results} = " if results else ""
        text += f"{'step' if isinstance(work, Step) else 'call'} {operator}({', '.join(arguments)})"
        text += "".join(f" writes %{buffer}" for buffer in work.writes)
        return f"{text}  # {work.name}"

    def _text(self, value: Any) -> str:
        if type(value) is Alias:
            return self._text(value.view) + (".detach()" if value.is_detached else "")
        if type(value) in (BufferView, Held):
            if value == FAILED:
                return "failed"
            if value == self.buffers[value.buffer]:
                return f"%{value.buffer}"
            offset = f"+({value.offset})" if value.offset else ""
            axes = f"{list(value.shape)} strides {value.strides}" if value.shape else ""
            return f"%{value.buffer}{offset}{axes}"
        if type(value) is Formula:
            return f"<{' '.join(map(_term, value.terms))}>"
        if type(value) in (list, tuple):
            return f"[{', '.join(map(self._text, value))}]"
        return repr(value)


class Preparation(NamedTuple):
    """How an input of a program is computed, once, from the weights that its `sources` name.

    If the result is panels, `packed` lists the weights that they hold whole. Each has its first
    column there, and whether its rows became columns.
    """

    program: Program
    sources: tuple[str, ...]
    packed: tuple[tuple[str, int, bool], ...] = ()


def _term(term: Term) -> str:
    return term.constant if term.operator == "number" else term.operator


def _declaration(buffer: BufferView | Held) -> str:
    if isinstance(buffer, Held):
        return f"%{buffer.buffer}"
    return f"%{buffer.buffer}: {Layout(buffer.shape, buffer.strides, buffer.dtype)}"
