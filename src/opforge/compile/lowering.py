"""Gives each tensor of a graph its buffer, and each node its steps, or else a call of PyTorch."""

import itertools
import operator
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..dispatch import routing
from ..dispatch.checks import ArgumentError
from ..dispatch.operators import OPERATORS, Operator
from ..dispatch.planning import Declined, settings
from . import assembly, library, tracing
from .graphs import arguments, fake, first_input, is_view, owners, packet
from .loops import Loop, formula_of
from .sizes import SYMBOLIC, View, is_ordinary, is_whole, mapped, memory_order, plain, size_of
from .steps import Step, Steps, plan_body, plan_formula

FAILED = View(-1, torch.int64, (), ())  # the arena's first word, which is no buffer


class Held(NamedTuple):
    """A buffer that is no ordinary tensor, and that only PyTorch gets to see."""

    buffer: int


class Alias(NamedTuple):
    """A result of the graph that is a view. It is a tensor object of its own, as in eager mode."""

    view: View
    is_detached: bool  # whether autograd must not take it for a view


class Call(NamedTuple):
    """A node that runs on PyTorch. `results` are nested as what it returns is."""

    name: str
    reason: str
    function: Any
    args: Any
    kwargs: Any
    results: Any


def references(nested: Any) -> list[View | Held]:
    found: list[Any] = []
    mapped(found.append, nested, (View, Held))
    return [each for each in found if type(each) in (View, Held)]


class Lowered:
    """A graph as a list of `Step`s and `Call`s. The first buffers are its inputs."""

    def __init__(self, module: GraphModule, hints: dict[Any, Any]) -> None:
        """`hints` are the values of its symbols in the call that is being compiled."""
        self.buffers: list[View | Held] = []
        self.constants: dict[int, Any] = {}
        self.work: list[Step | Call] = []
        self._hints, self._steps, self._values = hints, Steps(), dict[Node, Any]()
        self._refusals: dict[Any, str | None] = {}
        for node in module.graph.find_nodes(op="placeholder"):
            self._values[node] = self._buffer(fake(node))
        self.inputs = len(self.buffers)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self.constants[len(self.buffers)] = value = operator.attrgetter(node.target)(module)
                self._values[node] = self._buffer(value)
            elif node.op == "call_function":
                self._values[node] = self._lower(node)
        self.outputs = mapped(self._output, module.graph.output_node().args[0])

    @cached_property
    def relied_on(self) -> set[int]:
        """The buffers that a step uses or a view is taken of, which must be like their fakes."""
        calls = [(work.args, work.kwargs) for work in self.work if isinstance(work, Call)]
        passed = references((calls, self.outputs))
        viewed = {each.buffer for each in passed if each != self.buffers[each.buffer]}
        return viewed.union(*(work.buffers for work in self.work if isinstance(work, Step)))

    def hinted(self, size: Any) -> Any:
        return plain(size.xreplace(self._hints)) if isinstance(size, sympy.Basic) else size

    def _buffer(self, value: Any) -> View | Held:
        number = len(self.buffers)
        self.buffers.append(View.of(value, number) if is_ordinary(value) else Held(number))
        return self.buffers[-1]

    def _resolved(self, nested: Any) -> Any:
        def value_of(each: Any) -> Any:
            if not isinstance(each, Node):
                return FAILED if isinstance(each, library.Failure) else each
            return size_of(fake(each)) if isinstance(fake(each), SYMBOLIC) else self._values[each]

        return mapped(value_of, nested)

    def _output(self, result: Any) -> Any:
        value = self._resolved(result)
        if type(value) is not View or not is_view(result):
            return value
        views = itertools.takewhile(is_view, owners(result))
        return Alias(value, any(tracing.hides_alias(each.target) for each in views))

    def _lower(self, node: Node) -> Any:
        value = fake(node)
        if isinstance(value, SYMBOLIC):
            return size_of(value)
        if "val" not in node.meta:  # so whatever it returns stays whole
            self._add_call(node, library.NO_KERNEL, held := self._buffer(None))
            return held
        if node.target is operator.getitem:
            whole, place = self._values[first_input(node)], arguments(node)[1]
            if type(whole) in (list, tuple):
                return whole[place]
        if is_view(node):
            return mapped(partial(self._view_of, first_input(node)), value)
        if isinstance(loop := node.target, Loop):
            results = tuple(map(self._buffer, value))
            widest = max(value, key=lambda each: View.of(each).shape == tuple(loop.shape))
            order = range(len(loop.shape)) if loop.reduced else memory_order(widest)
            self._add_loop(loop, self._resolved(node.args), results, order)
            return results
        return self._lower_operator(node)

    def _view_of(self, source: Node, view: Tensor) -> View:
        base = self._values[source]
        shift = size_of(view.storage_offset()) - size_of(fake(source).storage_offset())
        return View.of(view, base.buffer, plain(base.offset + shift))

    def _result(self, value: Any) -> Any:
        is_number = value is None or isinstance(value, (*SYMBOLIC, int, float))
        return size_of(value) if is_number else self._buffer(value)

    def _lower_operator(self, node: Node) -> Any:
        value = fake(node)
        results = self._spent(node) or mapped(self._result, value)
        if parts := assembly.parts(node, results, self._resolved):
            for loop, inputs, part in parts:
                self._add_loop(loop, inputs, [part], memory_order(value))
        elif reason := self._add_body(node, results):
            self._add_call(node, reason, results)
        return results

    def _spent(self, node: Node) -> View | None:
        """The buffer of an argument that the node may overwrite, if only this node reads it."""
        if not getattr(node.target, "may_overwrite", False):
            return None
        source: Any = node.args[-1]
        view = self._values[source]
        while is_view(source) and len(source.users) == 1:
            source = first_input(source)
        is_own = len(source.users) == 1 and source.target in library.PRODUCTS
        is_whole_buffer = view == self.buffers[view.buffer] == View.of(fake(node), view.buffer)
        return view if is_own and is_whole_buffer else None

    def _add_loop(
        self, loop: Loop, inputs: Sequence[View], results: Sequence[Any], order: Sequence[int]
    ) -> None:
        formula, table, reads = formula_of(loop, results, order)
        given = [
            None if each.node is None else inputs[loop.inputs.index(each.node)] for each in reads
        ]
        operands = [each and each._replace(shape=(), strides=()) for each in (*given, *results)]
        self.work.append(
            self._steps.make(loop.__name__, plan_formula, formula, table, FAILED, operands)
        )

    def _add_body(self, node: Node, results: Any) -> str | None:
        """Returns why not, if it has no body that can be planned."""
        if isinstance(found := library.lowering(node), str):
            return found
        name, declared, args, is_settled = found
        body = OPERATORS[declared].body
        is_single = isinstance(fake(node), Tensor)
        fakes, views = ([fake(node)], [results]) if is_single else (fake(node), results)
        parts = {arguments(it)[1] if it.target is operator.getitem else None for it in node.users}
        used: set[Any] = {0} if is_single else parts
        if not isinstance(fakes, list | tuple) or None in used:
            return library.NO_KERNEL
        if not all(fakes[at] is None or is_whole(fakes[at]) for at in used):
            return library.NO_KERNEL
        wanted = [view if at in used else None for at, view in enumerate(views)]
        step = self._steps.make(name, plan_body, body, self._resolved(args), wanted)
        values = tuple(map(self.hinted, step.parameters))
        if (key := (step.kind, values)) not in self._refusals:
            try:
                step.kind.program(values, settings()) if is_settled else step.kind.plan(values)
                self._refusals[key] = None
            except Declined as declined:
                self._refusals[key] = declined.reason or library.NO_KERNEL
            except ArgumentError:
                self._refusals[key] = routing.UNUSUAL
        if self._refusals[key] is None:
            self.work.append(step)
        return self._refusals[key]

    def _add_call(self, node: Node, reason: str, results: Any) -> None:
        if isinstance(node.target, Operator):
            raise Declined(f"{node.target.__name__}: {reason}")
        name = getattr(packet(node), "__name__", str(node.target))
        args, kwargs = self._resolved((node.args, dict(node.kwargs)))
        self.work.append(Call(name, reason, node.target, args, kwargs, results))
