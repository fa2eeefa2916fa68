"""The passes for low-rank adapters, each of which adds `dropout(x) @ A.T @ B.T * scale` to a layer.

`move_scales` takes the scale from the wide tensors to the narrow ones. The sum is then the epilogue
of a product, and the backward pass needs no scaled gradient.
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch.fx import Graph, Node

from ..ops.pointwise import _bit_dropout
from . import fakes
from .graphs import (
    RESHAPES,
    arguments,
    escaping,
    fake,
    first_input,
    match,
    only_user,
    owners,
    packet,
)
from .sizes import hint, lie_alike

aten = torch.ops.aten

_DROPOUT = _bit_dropout.draw_and_apply_mask.overload
_NARROWER = 4  # times, than the tensor that was scaled
_MOST_SCALE = 64  # so that moving it can hardly cause an overflow, or prevent one


def _is_much_smaller(first: Node, second: Node) -> bool:
    return _NARROWER * hint(fake(first).numel()) <= hint(fake(second).numel())


def _scale_for(user: Node, source: Node, factor: Any) -> None:
    with user.graph.inserting_before(user):
        scaled = user.graph.call_function(aten.mul.Tensor, (source, factor))
    scaled.meta["val"] = fakes.recomputed(scaled)
    user.replace_input_with(source, scaled)


def _moved_to_operand(scaled: Node, source: Node, factor: Any) -> bool:
    while packet(source) in RESHAPES and only_user(source):
        source = first_input(source)
    if source.target is not aten.mm.default or not only_user(source):
        return False
    left, right = arguments(source)
    if left is right or not _is_much_smaller(left, scaled):
        return False
    _scale_for(source, left, factor)
    return True


def _products_after(node: Node) -> list[Node] | None:
    """Returns the products that each use a tensor once, or None if it has other uses."""
    found = []
    for user in node.users:
        if user.target is aten.mm.default:
            found.append(user)
        elif packet(user) in (*RESHAPES, aten.t) and (more := _products_after(user)) is not None:
            found += more
        else:
            return None
    is_each_once = len({*found}) == len(found) and all(
        len(own.all_input_nodes) == 2 for own in found
    )
    return found if is_each_once else None


def _moved_to_results(scaled: Node, factor: Any) -> bool:
    products = _products_after(scaled)
    if not products or not all(_is_much_smaller(product, scaled) for product in products):
        return False
    for product in products:
        with product.graph.inserting_after(product):
            result = product.graph.call_function(aten.mul.Tensor, (product, factor))
        result.meta["val"] = fake(product)
        product.replace_all_uses_with(result, lambda user: user is not result)  # noqa: B023
    return True


def move_scales(graph: Graph) -> None:
    exposed = escaping(graph)
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        found = match((aten.mul, "x", "factor"), node) or {}
        source, factor = found.get("x"), found.get("factor")
        if type(factor) not in (int, float) or not isinstance(source, Node) or node in exposed:
            continue
        is_modest = 1 / _MOST_SCALE <= abs(factor) <= _MOST_SCALE  # type: ignore[arg-type]
        is_float = getattr(fake(node), "dtype", None) in (torch.float32, torch.bfloat16)
        if not (is_modest and is_float and lie_alike(fake(source), fake(node))):
            continue
        if _moved_to_operand(node, source, factor) or _moved_to_results(node, factor):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _dropout_behind(operand: Node) -> Node | None:
    """Returns the call of dropout whose result a node is, or is a view of."""
    result = owners(operand)[-1]
    found = match((operator.getitem, "call", 0), result)
    return found["call"] if found and found["call"].target is _DROPOUT else None


def _masked_again(operand: Node, dropout: Node, user: Node) -> Node | None:
    """Returns a copy of the operand, which is computed from dropout's input just before `user`."""
    x, _, p = dropout.args
    mask = next((part for part in dropout.users if part.args[1:] == (1,)), None)
    if mask is None:
        return None
    *views, result = owners(operand)
    with user.graph.inserting_before(user):
        copies = {result: user.graph.call_function(_bit_dropout.apply_mask.overload, (x, mask, p))}
        copies[result].meta["val"] = fake(result)
        for view in reversed(views):
            copies[view] = user.graph.node_copy(view, lambda own: copies.get(own, own))
    return copies[operand]


def save_masks_only(joint: Graph) -> None:
    """Lets the backward pass mask an input again, if several adapters drop parts of the same one.

    It then keeps that input and a bit for each element, in place of a copy for each adapter.
    """
    dropouts = joint.find_nodes(op="call_function", target=_DROPOUT)
    counts = Counter(map(first_input, dropouts))
    backward = {node for node in joint.find_nodes(op="placeholder") if "tangents" in node.name}
    for node in list(joint.nodes):
        if backward.isdisjoint(node.all_input_nodes):
            continue
        backward.add(node)
        for operand in node.all_input_nodes if node.target is aten.mm.default else ():
            dropout = _dropout_behind(operand)
            is_shared = dropout is not None and counts[first_input(dropout)] > 1
            if dropout and is_shared and (copy := _masked_again(operand, dropout, node)):
                node.replace_input_with(operand, copy)
