"""What the passes ask about a graph's nodes, and a matcher for small trees of them."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from . import tracing
from .sizes import is_ordinary

aten = torch.ops.aten

RESHAPES = aten.view, aten._unsafe_view
# Their results do not follow from the first argument's own elements alone.
_OPAQUE_VIEWS = aten.as_strided, aten._reshape_alias
ADDRESS_STORAGE = aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter
# Their results have a copy of the first argument's whole storage, and its offset.
_COPY_STORAGE = aten.copy, aten.select_scatter, aten.slice_scatter
_COMMUTATIVE = aten.add, aten.mul


def fake(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def packet(node: Any) -> Any:
    """Returns the operator that a node calls, without its overload."""
    if not isinstance(node, Node):
        return None
    if node.target is aten.view.dtype:  # which changes values, unlike every other `view`
        return node.target
    return getattr(node.target, "overloadpacket", node.target)


def arguments(node: Node) -> tuple[Any, ...]:
    """Returns a node's arguments as `Any`, since its schema has already narrowed FX's union."""
    return node.args


def first_input(node: Node) -> Node:
    assert isinstance(node.args[0], Node)
    return node.args[0]


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def may_alias(node: Node) -> bool:
    is_part = node.target is operator.getitem and may_alias(first_input(node))
    return is_part or tracing.may_alias(node.target)


def is_view(node: Node) -> bool:
    """Returns whether each result of a node is its first argument with other strides and offset."""
    if node.target is operator.getitem:
        return is_view(first_input(node))
    if not tracing.may_alias(node.target) or packet(node) in _OPAQUE_VIEWS:
        return False
    source = fake(node.args[0])
    return is_ordinary(source) and all(
        is_ordinary(view) and view.dtype is source.dtype for view in tracing.leaves(fake(node))
    )


def owners(node: Node) -> list[Node]:
    """Returns the node and those whose memory it may share, down to the one that made it."""
    chain = [node]
    while may_alias(chain[-1]):
        chain.append(first_input(chain[-1]))
    return chain


def escaping(graph: Graph) -> set[Node]:
    """Returns the nodes whose memory the caller may get."""
    return {owner for result in graph.output_node().all_input_nodes for owner in owners(result)}


def reads_only_values(node: Node) -> bool:
    """Returns whether the operator is known not to share or look into its arguments' storage."""
    if not isinstance(target := node.target, tracing.Overload) or may_alias(node):
        return False
    is_tagged = torch.Tag.core in target.tags or torch.Tag.pointwise in target.tags
    return (is_tagged or target.namespace == "opforge") and packet(node) not in _COPY_STORAGE


def addresses_input_storage(graph: Graph) -> bool:
    """Returns whether the graph finds elements of an input by their place in its storage."""
    return any(
        owners(first_input(node))[-1].op == "placeholder"
        for node in graph.nodes
        if packet(node) in ADDRESS_STORAGE
    )


def replace(node: Node, target: Any, *args: Any, **kwargs: Any) -> None:
    """Makes a node another call, in the same place and layout, and erases what only it used."""
    before = node.all_input_nodes
    node.target, node.args, node.kwargs = target, args, kwargs
    erase_unused(*before)


def erase_unused(*nodes: Node) -> None:
    """Erases those nodes that have no user and no side effect, and then likewise their inputs."""
    for node in nodes:
        is_pure = node.op == "call_function" and not node.is_impure()
        if is_pure and not node.users and not node._erased:
            inputs = node.all_input_nodes
            node.graph.erase_node(node)
            erase_unused(*inputs)


def _bindings(
    pattern: Any, value: Any, found: dict[str, Any], is_root: bool
) -> Iterator[dict[str, Any]]:
    if isinstance(pattern, str):
        if found.get(pattern, value) == value:
            yield found | {pattern: value}
    elif isinstance(pattern, float):
        if type(value) in (int, float) and math.isclose(value, pattern, rel_tol=1e-7):
            yield found
    elif isinstance(pattern, list):
        if isinstance(value, list | tuple) and len(value) == len(pattern):
            rest = _bindings(pattern[1:], value[1:], found, False) if pattern else [found]
            for names in rest:
                yield from _bindings(pattern[0], value[0], names, False) if pattern else [names]
    elif isinstance(pattern, tuple):
        if packet(value) is pattern[0] and not value.kwargs and (is_root or len(value.users) == 1):
            for args in [value.args, value.args[::-1]][: 1 + (pattern[0] in _COMMUTATIVE)]:
                yield from _bindings(list(pattern[1:]), args, found, False)
    elif pattern == value:
        yield found


def match(pattern: Any, node: Any) -> dict[str, Any] | None:
    """Returns the value of each name in a pattern, or None if the node does not match.

    A pattern is (operator, *arguments), a list of patterns, a name to bind, or a constant.
    Nothing else may use the nodes within, since they will be gone.
    """
    return next(_bindings(pattern, node, {}, True), None)
