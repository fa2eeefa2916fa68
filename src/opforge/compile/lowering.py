"""Makes a `Program` of a graph: a buffer for each tensor, and steps or a call for each node."""

import itertools
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..dispatch import routing
from ..dispatch.checks import ArgumentError
from ..dispatch.operators import Operator
from ..dispatch.planning import Declined, settings
from ..program.expressions import evaluate
from ..program.kinds import Kinds
from ..program.programs import Program
from ..program.records import (
    FAILED,
    FORMULA,
    Alias,
    BufferView,
    Held,
    Step,
    TorchCall,
    Work,
    mapped,
    torch_operator,
)
from ..spec.formulas import Formula
from . import assembly, fakes, formulas, library, tracing
from .graphs import arguments, fake, first_input, is_view, owners, packet
from .loops import Loop, formula_of
from .sizes import (
    SYMBOLIC,
    SymbolicView,
    broadcast_strides,
    is_ordinary,
    is_self_overlapping,
    is_whole,
    memory_order,
    plain,
    size_of,
)
from .symbols import Symbols
from .writes import Update, write

aten = torch.ops.aten


class _ProgramBuilder:
    """The state of one graph's lowering. Sizes are SymPy's until they enter a step or a call."""

    def __init__(self, symbols: Symbols, kinds: Kinds) -> None:
        self._symbols = symbols
        self._kinds = kinds
        self._buffers: list[SymbolicView | Held] = []
        self._values: dict[Node, Any] = {}
        self._work: list[Work | Update] = []
        self._refusals: dict[Any, str | None] = {}

    def program(self, graph: Graph, owner: Any) -> Program:
        inputs = graph.find_nodes(op="placeholder")
        for node in inputs:
            self._values[node] = self._buffer(fake(node))
        constants = {}
        for node in graph.nodes:
            if node.op == "get_attr":
                constants[len(self._buffers)] = value = operator.attrgetter(node.target)(owner)
                self._values[node] = self._buffer(value)
            elif node.op == "call_function":
                self._values[node] = self._lower(node)
        work = self._finished_work()
        return Program(
            symbols=tuple(self._symbols.symbols),
            guards=self._symbols.guards(),
            buffers=self._as_data(tuple(self._buffers)),
            inputs=len(inputs),
            constants=constants,
            work=work,
            outputs=self._as_data(mapped(self._output, graph.output_node().args[0])),
        )

    def _as_data(self, nested: Any) -> Any:
        """Returns the same without SymPy, as a program holds it."""

        def convert(value: Any) -> Any:
            if type(value) is SymbolicView:
                return mapped(self._symbols.translated, BufferView(*value))
            return self._symbols.translated(value)

        return mapped(convert, nested, (BufferView, Formula))

    def _buffer(self, value: Any) -> Any:
        number = len(self._buffers)
        self._buffers.append(SymbolicView.of(value, number) if is_ordinary(value) else Held(number))
        return self._buffers[-1]

    def _resolved(self, nested: Any) -> Any:
        """Returns arguments with a view, a held buffer or a size in place of each node."""

        def value_of(argument: Any) -> Any:
            if not isinstance(argument, Node):
                return argument
            is_size = isinstance(fake(argument), SYMBOLIC)
            return size_of(fake(argument)) if is_size else self._values[argument]

        return mapped(value_of, nested, BufferView)

    def _output(self, result: Any) -> Any:
        value = self._resolved(result)
        if type(value) is not SymbolicView or not is_view(result):
            return value
        views = itertools.takewhile(is_view, owners(result))
        return Alias(value, any(tracing.hides_alias(view.target) for view in views))

    def _lower(self, node: Node) -> Any:
        """Adds a node's work, if it has any, and returns what stands for its result."""
        value = fake(node)
        if isinstance(value, SYMBOLIC):
            return size_of(value)
        if node.target is write:
            update = Update(*arguments(node)[1:])
            self._work.append(self._indexed_write(update) if update.indices else update)
            return self._values[first_input(node)]
        if "val" not in node.meta:  # so whatever it returns stays whole
            self._add_call(node, library.NO_KERNEL, held := self._buffer(None))
            return held
        if node.target is operator.getitem:
            whole = self._values[first_input(node)]
            if type(whole) in (list, tuple):
                return whole[arguments(node)[1]]
        if is_view(node):
            return mapped(partial(self._view_of, first_input(node)), value)
        if isinstance(loop := node.target, Loop):
            results = tuple(map(self._buffer, value))
            widest = max(value, key=lambda tensor: SymbolicView.of(tensor).shape == loop.shape)
            order = range(len(loop.shape)) if loop.reduced else memory_order(widest)
            self._work.append(self._formula_step(loop, self._resolved(node.args), results, order))
            return results
        return self._lower_operator(node)

    def _view_of(self, source: Node, view: Tensor) -> SymbolicView:
        base = self._values[source]
        shift = size_of(view.storage_offset()) - size_of(fake(source).storage_offset())
        return SymbolicView.of(view, base.buffer, plain(base.offset + shift))

    def _result(self, value: Any) -> Any:
        is_number = value is None or isinstance(value, (*SYMBOLIC, int, float))
        return size_of(value) if is_number else self._buffer(value)

    def _lower_operator(self, node: Node) -> Any:
        value = fake(node)
        reused = self._reusable_argument(node)
        results = reused or mapped(self._result, value)
        if parts := assembly.parts(node, results, self._resolved):
            for loop, inputs, part in parts:
                self._work.append(self._formula_step(loop, inputs, [part], memory_order(value)))
        elif isinstance(step := self._body_step(node, results), str):
            self._add_call(node, step, results)
        else:
            self._work.append(step._replace(writes=(reused.buffer,)) if reused else step)
        return results

    def _reusable_argument(self, node: Node) -> SymbolicView | None:
        """Returns the buffer of an argument that the node may overwrite, if only it reads that."""
        if not getattr(node.target, "may_overwrite", False):
            return None
        source: Any = node.args[-1]
        view = self._values[source]
        while is_view(source) and len(source.users) == 1:
            source = first_input(source)
        is_own = len(source.users) == 1 and source.target in library.PRODUCTS
        result = SymbolicView.of(fake(node), view.buffer)
        return view if is_own and view == self._buffers[view.buffer] == result else None

    def _formula_step(
        self, loop: Loop, inputs: Sequence[Any], results: Sequence[Any], order: Sequence[int]
    ) -> Step:
        def start_of(view: SymbolicView) -> SymbolicView:
            return view._replace(shape=(), strides=())

        formula, table, reads = formula_of(loop, results, order)
        operands = [read.node and start_of(inputs[loop.inputs.index(read.node)]) for read in reads]
        args = formula, tuple(table), FAILED, tuple(operands)
        return self._as_data(Step(loop.name, FORMULA, args, tuple(map(start_of, results))))

    def _body_step(self, node: Node, results: Any) -> Step | str:
        """Returns the step that calls the node's body, or the reason why it has none."""
        if isinstance(found := library.body_call(node), str):
            return found
        is_single = isinstance(fake(node), Tensor)
        tensors = [fake(node)] if is_single else fake(node)
        taken = {user.args[1] if user.target is operator.getitem else None for user in node.users}
        used: set[Any] = {0} if is_single else taken
        if not isinstance(tensors, list | tuple) or None in used:
            return library.NO_KERNEL
        if not all(tensors[index] is None or is_whole(tensors[index]) for index in used):
            return library.NO_KERNEL
        views = [results] if is_single else results
        wanted = tuple(view if index in used else None for index, view in enumerate(views))
        args = self._resolved(tuple(found.args))
        step = self._as_data(Step(found.name, found.operator, args, wanted))
        return self._refusal(step, found.is_settled) or step

    def _refusal(self, step: Step, is_settled: bool = True) -> str | None:
        """Plans a step for the sizes that are being compiled, and returns why not if it cannot."""
        kind, parameters = self._kinds.of(step)
        examples = [symbol.example for symbol in self._symbols.symbols]
        values = tuple(evaluate(size, examples) for size in parameters)
        if (key := (kind, values)) not in self._refusals:
            try:
                if is_settled:
                    kind.executable(values, settings(), routing.jit().may_open_regions())
                else:
                    kind.plan(values)
                self._refusals[key] = None
            except Declined as declined:
                self._refusals[key] = declined.reason or library.NO_KERNEL
            except ArgumentError:
                self._refusals[key] = routing.UNUSUAL
        return self._refusals[key]

    def _add_call(self, node: Node, reason: str, results: Any) -> None:
        target: Any = node.target
        if isinstance(target, Operator):
            raise Declined(f"{target.__name__}: {reason}")
        name = getattr(packet(node), "__name__", str(target))
        has_name = isinstance(target, tracing.Overload) and torch_operator(target.name()) is target
        args, kwargs = self._resolved((node.args, dict(node.kwargs)))
        call = TorchCall(name, reason, target.name() if has_name else target, args, kwargs, results)
        self._work.append(self._as_data(call))

    def _call(self, overload: Any, *args: Any, result: Any = None) -> TorchCall:
        name = overload.overloadpacket.__name__
        return self._as_data(TorchCall(name, library.NO_KERNEL, overload.name(), args, {}, result))

    def _indexed_write(self, update: Update) -> Work:
        """Returns the work of `part[indices] = values`, which keeps the old values for its undo.

        Our kernel does both. Where PyTorch has to write, this first adds a call that reads them.
        """
        part, values, indices, wraps, accumulates = self._resolved(tuple(update))
        operands = [fake(node) for node in (update.values, *update.indices) if node]
        dtypes = [fake(update.part).dtype, *[torch.int64] * (len(operands) - 1)]
        is_usual = (
            all(map(is_ordinary, operands)) and [tensor.dtype for tensor in operands] == dtypes
        )
        if is_usual and not accumulates:
            old = self._buffer(fakes.indexed(update.part, update.indices))
            args = part, indices, values, wraps, FAILED
            undo = self._call(aten.index_put_.default, part, indices, old)
            name = "index_put_" if wraps else "index_copy_"
            step = self._as_data(Step(name, "graph::exchange", args, (old,), (part.buffer,)))
            if not self._refusal(step):
                return step._replace(undo=undo)
        if not wraps:  # `index_put_` would accept the negative indices that `index_copy_` refuses
            raise Declined(routing.UNUSUAL)
        old = self._buffer(None)
        self._work.append(self._call(aten.index.Tensor, part, indices, result=old))
        undo = self._call(aten.index_put_.default, part, indices, old)
        call = self._call(aten.index_put_.default, part, indices, values, accumulates)
        return call._replace(writes=(part.buffer,), undo=undo)

    def _plain_write(self, update: Update, saves: bool) -> list[Work]:
        """Returns the work of `part.copy_(values)`. If it `saves` the part, it can be undone."""
        part, values = self._resolved((update.part, update.values))
        tensors = target, source = fake(update.part), fake(update.values)
        has_formula = all(is_ordinary(one) and one.dtype in formulas.DTYPES for one in tensors)
        has_formula = has_formula and not is_self_overlapping(target)
        old = saves and self._buffer(fakes.dense_like(target) if has_formula else None)
        undo = self._call(aten.copy_.default, part, old) if saves else None
        if not has_formula:
            copy = self._call(aten.copy_.default, part, values)
            saving = [self._call(aten.clone.default, part, result=old)] if saves else []
            return [*saving, copy._replace(writes=(part.buffer,), undo=undo)]
        new = formulas.load("values", source.dtype, broadcast_strides(source, part.shape))
        stored = [new if source.dtype is part.dtype else formulas.cast(new, part.dtype)]
        if saves:
            stored.append(formulas.load("part", part.dtype, part.strides_over(part.shape)))
        loop = Loop("copy_", part.shape, 0, stored, ["values", "part"])
        results = [part, old] if saves else [part]
        step = self._formula_step(loop, [values, part], results, memory_order(target))
        return [step._replace(writes=(part.buffer,), undo=undo)]

    def _finished_work(self) -> tuple[Work, ...]:
        """Lowers the plain writes, which save the old values only if later work can fail."""
        backwards: list[Work] = []
        may_fail_later = False
        for work in reversed(self._work):
            if isinstance(work, Update):
                backwards += reversed(self._plain_write(work, saves=may_fail_later))
            else:
                backwards.append(work)
                may_fail_later = may_fail_later or isinstance(work, TorchCall) or work.may_fail
        return tuple(reversed(backwards))


def lower(graph: Graph, constants: Any, symbols: Symbols, kinds: Kinds) -> Program:
    """Returns the graph's program. `kinds` keeps the plans that were made to try its steps out."""
    return _ProgramBuilder(symbols, kinds).program(graph, constants)
