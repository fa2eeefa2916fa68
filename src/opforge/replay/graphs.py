"""Turns a recording into a graph, and compiles that with the back end's passes."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..compile import running, tracing
from ..program.guarded import GuardedRunner
from ..program.records import BufferView, mapped
from .recordings import CONSTANT, INPUT, Call, Geometry, OpenSize, Recording, Result


class _GraphBuilder:
    """Makes the graph's nodes. Equal calls share one, and so do equal geometries a fake tensor."""

    def __init__(self, examples: Sequence[int]) -> None:
        self.graph = Graph()
        self.constants = torch.nn.Module()
        self._mode, self._symbols = tracing.new_symbols(examples)
        self._nodes: list[Node] = []
        self._known: dict[Any, Node] = {}
        self._fake = cache(self._new_fake)
        self._size = cache(self._new_size)
        for index, symbol in enumerate(self._symbols):
            self._last_input = self.graph.placeholder(f"s{index}")
            self._last_input.meta["val"] = symbol

    def _traced(self, size: Any) -> Any:
        return size.at(self._symbols) if type(size) is OpenSize else size

    def _new_fake(self, geometry: Geometry) -> Tensor:
        shape, strides, offset, dtype = mapped(self._traced, geometry, OpenSize)
        return tracing.new_fake(self._mode, shape, strides, offset, dtype)

    def _new_size(self, size: OpenSize) -> Node:
        node = self.graph.create_node("call_function", OpenSize.at, name="size")
        node.meta["val"] = self._traced(size)
        return node

    def resolved(self, nested: Any) -> Any:
        def node_for(value: Any) -> Any:
            if type(value) is Result:
                return self._nodes[value.number]
            return self._size(value) if type(value) is OpenSize else value

        return mapped(node_for, nested, (Result, OpenSize, BufferView))

    def _node(self, call: Call) -> Node:
        name = f"n{len(self._nodes)}"
        if call.target is INPUT:
            with self.graph.inserting_after(self._last_input):
                self._last_input = self.graph.placeholder(name)
            return self._last_input
        if call.target is CONSTANT:
            constant = torch.tensor(call.args[0], dtype=call.result.dtype, device="cpu")
            setattr(self.constants, name, constant.view(call.result.shape))
            return self.graph.create_node("get_attr", name, name=name)
        args, kwargs = self.resolved((call.args, call.kwargs))
        if (key := (call.target, repr((args, kwargs)))) not in self._known:
            node = self.graph.create_node("call_function", call.target, args, kwargs, name)
            self._known[key] = node
        return self._known[key]

    def add(self, call: Call) -> None:
        node = self._node(call)
        node.meta["val"] = mapped(self._fake, call.result, Geometry)
        self._nodes.append(node)


def compiled(recording: Recording, examples: Sequence[int]) -> GuardedRunner:
    """Returns a recording's program, given a typical value for each of its symbols.

    It takes the symbols and then the inputs. It returns the outputs and then the conditions.
    """
    builder = _GraphBuilder(examples)
    for call in recording.calls:
        builder.add(call)
    outputs = [*recording.outputs, *(tensor for tensor, _ in recording.conditions)]
    builder.graph.output(builder.resolved(outputs))
    builder.graph.eliminate_dead_code()
    return GuardedRunner(running.runner_for(builder.graph, builder.constants))
