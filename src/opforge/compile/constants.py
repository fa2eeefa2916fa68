"""Finds the work that a graph repeats, and the work that follows from its own weights alone."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..dispatch.operators import Operator
from . import tracing
from .graphs import escaping, fake, may_alias, owners, packet
from .sizes import SYMBOLIC, is_ordinary, is_whole, size_of

aten = torch.ops.aten

_UNINITIALISED = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty
# A constant that is larger than this, and than what it is made from, is computed in each call. So a
# quantised table stays quantised.
_MOST_GROWN_BYTES = 4 << 20
_IS_COPY = "opforge: copies a constant for the caller"  # a key in the `meta` of a node


def _is_pure(node: Node) -> bool:
    """Returns whether a node's result follows from its arguments alone."""
    target = node.target
    if target is operator.getitem or isinstance(target, Operator):
        return True
    if not isinstance(target, tracing.Overload) or target.namespace not in ("aten", "opforge"):
        return False
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    return not (is_random or node.is_impure() or packet(node) in _UNINITIALISED)


def share_repeats(graph: Graph) -> None:
    """Lets equal calls share one node, as each layer's mask and the views of one input can."""
    exposed = escaping(graph)
    known: dict[Any, Node] = {}
    for node in list(graph.nodes):
        if isinstance(fake(node), SYMBOLIC) and node.op == "call_function":
            key: Any = type(fake(node)), size_of(fake(node))
        elif _is_pure(node) and (node not in exposed or may_alias(node)):
            key = node.target, repr((node.args, node.kwargs))
        else:
            continue
        if (first := known.setdefault(key, node)) is not node:
            node.replace_all_uses_with(first)
            graph.erase_node(node)


def _has_plain_sizes(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return value is None
    numbers = (*value.shape, *value.stride()) if is_ordinary(value) else [None]
    return all(type(size_of(number)) is int for number in numbers)


def constant_nodes(graph: Graph, weights: Collection[Node]) -> set[Node]:
    """Returns the weights, and the nodes that follow from nothing else."""
    found = set(weights)
    for node in graph.nodes:
        has_constant_inputs = node.op == "call_function" and found.issuperset(node.all_input_nodes)
        has_tensors = "val" in node.meta and all(map(_has_plain_sizes, tracing.leaves(fake(node))))
        if has_constant_inputs and has_tensors and _is_pure(node) and _IS_COPY not in node.meta:
            found.add(node)
    return found


def ancestry(node: Node) -> list[Node]:
    """Returns the node and all that it is computed from, each after its inputs."""
    found = {node}
    pending = [node]
    while pending:
        new = {*pending.pop().all_input_nodes} - found
        found |= new
        pending += new
    return sorted(found)


def _bytes(node: Node) -> int:
    return size_of(fake(node).numel()) * fake(node).itemsize


def _is_worth_keeping(node: Node) -> bool:
    value = fake(node)
    if node.op == "placeholder" or may_alias(node) or not is_whole(value):
        return False
    if getattr(node.target, "prepares_weights", False):
        return True
    weights = [source for source in ancestry(node) if source.op == "placeholder"]
    return _bytes(node) <= max(_MOST_GROWN_BYTES, sum(map(_bytes, weights)))


def foldable(graph: Graph, constants: Collection[Node]) -> list[Node]:
    """Returns the constants to compute beforehand, which are the last on each way into the rest."""
    found = []
    in_each_call: set[Node] = set()
    for node in reversed(graph.nodes):
        if node not in constants:
            in_each_call.add(node)
        elif not in_each_call.isdisjoint(node.users):
            if _is_worth_keeping(node):
                found.append(node)
            else:
                in_each_call.add(node)
    return found[::-1]


def copy_owned_outputs(graph: Graph, owned: Collection[Node]) -> None:
    """Makes each output that shares memory with a weight or a constant a copy of its own."""
    output = graph.output_node()
    for node in output.all_input_nodes:
        if isinstance(fake(node), Tensor) and owners(node)[-1] in owned:
            with graph.inserting_before(output):
                copy = graph.call_function(aten.clone.default, (node,))
            with tracing.mode_of(fake(node)), tracing.symbolic_dispatch():
                copy.meta["val"] = fake(node).clone()
            copy.meta[_IS_COPY] = True
            output.replace_input_with(node, copy)
