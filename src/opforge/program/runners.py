"""Binds a program to the sizes of a call, and runs its stages."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from .expressions import Getter, SizeTable, Values, tuple_getter
from .kinds import Kinds
from .programs import Program
from .records import TorchCall
from .schedule import schedule
from .stages import NativeStage, Run, TorchStage
from .tensors import OverlapCheck, layout_enforcer, reader

MOST_BINDINGS = 256  # that a caller keeps for one program, each for other sizes


class Binding(NamedTuple):
    """A program's stages, planned for one set of sizes."""

    values: Values
    stages: list[tuple[Run, list[int]]]  # each with the buffers to let go afterwards
    input_spans: Sequence[int]  # for the `OverlapCheck`


def _symbol_reader(program: Program) -> Getter:
    sources = [symbol.source for symbol in program.symbols]
    if all(source.kind == "value" for source in sources):
        return tuple_getter([source.input for source in sources])
    return lambda inputs: tuple([source.of(inputs) for source in sources])


class Runner:
    """Runs a program on inputs that are known to pass its guards. Threads may share it."""

    def __init__(
        self, program: Program, kinds: Kinds | None = None, *, owns_inputs: bool = False
    ) -> None:
        """Schedules the program. `kinds` may have plans from its front end.

        If it `owns_inputs`, as a backward pass does, it lets each go after its last use, and
        copies those that have other strides than declared.
        """
        assert not (owns_inputs and program.written_inputs), "a write to a copy would be lost"
        self.program = program
        self.symbols_of = _symbol_reader(program)
        kinds = kinds or Kinds()
        sizes = self._sizes = SizeTable(len(program.symbols))
        scheduled = schedule(program, frees_inputs=owns_inputs)
        self.stages = [
            TorchStage(stage, program, sizes)
            if isinstance(stage, TorchCall)
            else NativeStage(stage, program, sizes, kinds)
            for stage, _ in scheduled
        ]
        self._freed = [freed for _, freed in scheduled]
        owned = program.input_views if owns_inputs else []
        self._enforcers = [(view.buffer, layout_enforcer(view, program, sizes)) for view in owned]
        self._overlaps = OverlapCheck(program, sizes) if program.written_inputs else None
        others = range(program.inputs, len(program.buffers))
        self._other_buffers = [program.constants.get(buffer) for buffer in others]
        self._outputs = reader(program.outputs, program, sizes)

    def bind(
        self, symbols: Sequence[Any], settings: Hashable, inputs: Sequence[Any] = ()
    ) -> Binding:
        """Plans every step. It raises `Declined` if a kernel cannot take these sizes.

        With `inputs`, the binding serves only those, and their memory must never move.
        """
        values = self._sizes.evaluate(symbols)
        runs = [stage.bind(values, settings, inputs) for stage in self.stages]
        spans = self._overlaps.spans(values) if self._overlaps else ()
        return Binding(values, list(zip(runs, self._freed, strict=True)), spans)

    def prepare(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        """Returns the list of tensors that `run` takes. It changes nothing."""
        tensors = [*inputs, *self._other_buffers]
        for buffer, enforce in self._enforcers:
            tensors[buffer] = enforce(tensors[buffer], binding.values)
        if self._overlaps:
            self._overlaps.check(tensors, binding.input_spans)
        return tensors

    def run(self, binding: Binding, tensors: list[Any]) -> Any:
        """Returns the outputs. If a stage raises, what was written in place is undone first."""
        values, stages, _ = binding
        finished = 0
        try:
            for run, freed in stages:
                run(tensors)
                finished += 1
                for buffer in freed:
                    tensors[buffer] = None
        except Exception:
            for stage in reversed(self.stages[:finished]):
                stage.undo(values, tensors)
            raise
        return self._outputs(tensors, values)
