"""The passes that find our fused operators, as models spell them. Each changes a graph in place."""

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from ..dispatch import costs
from ..ops.attention import _attention
from ..spec.epilogues import GATE, RESIDUAL
from . import library
from .graphs import (
    RESHAPES,
    arguments,
    erase_unused,
    fake,
    first_input,
    is_view,
    match,
    only_user,
    owners,
    packet,
    reads_only_values,
    replace,
)
from .library import Product, activation_of, are_alike
from .sizes import View, is_ordinary, is_whole, same, shape_of

aten = torch.ops.aten
_END = (1 << 63) - 1  # of a slice that has none


def drop_copies(graph: Graph) -> None:
    """Removes copies that change nothing, such as those that dropout leaves in inference.

    Nothing writes in a graph, so a copy matters only to whoever can see its storage.
    """
    kept = {
        owner
        for user in graph.nodes
        if not (is_view(user) or reads_only_values(user))
        for node in user.all_input_nodes
        for owner in owners(node)
    }
    for node in graph.nodes:
        is_copy = packet(node) in (aten.clone, aten._to_copy) or match((aten.mul, "x", 1), node)
        if not is_copy or node in kept or not isinstance(source := node.args[0], Node):
            continue
        fakes = fake(source), fake(node)
        if all(map(is_whole, fakes)) and View.of(fakes[0]) == View.of(fakes[1]):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


_HALF = aten.mul, "x", 0.5
_CUBIC = aten.add, "x", (aten.mul, (aten.pow, "x", 3.0), 0.044715)
_CURVES = {
    "tanh": (aten.tanh, (aten.mul, _CUBIC, math.sqrt(2 / math.pi))),
    "none": (aten.erf, (aten.div, "x", math.sqrt(2))),
}
_GELUS = {name: (aten.mul, _HALF, (aten.add, curve, 1.0)) for name, curve in _CURVES.items()}
_SILU = aten.mul, "x", (aten.sigmoid, "x")


def find_activations(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        for approximate, pattern in _GELUS.items():
            if (found := match(pattern, node)) and are_alike(node, found["x"]):
                replace(node, aten.gelu.default, found["x"], approximate=approximate)
        if (found := match(_SILU, node)) and are_alike(node, found["x"]):
            replace(node, aten.silu.default, found["x"])


_MEAN_SQUARE = aten.mean, (aten.pow, "x", 2.0), [-1], True
_RMS_NORM = aten.mul, "gain", (aten.mul, "x", (aten.rsqrt, (aten.add, _MEAN_SQUARE, "eps")))


def find_rms_norms(graph: Graph) -> None:
    """With casts in between, it becomes a generated kernel."""
    for node in list(graph.nodes):
        found = match(_RMS_NORM, node)
        if not found or type(found["eps"]) is not float:
            continue
        x, gain = found["x"], found["gain"]
        is_usual = are_alike(node, x, gain) and shape_of(gain) == shape_of(x)[-1:]
        if is_usual and View.of(fake(node)).is_contiguous():
            replace(node, library.rms_norm, x, gain, found["eps"])


_UPPER, _LOWER = (aten.slice, "x", "axis", "half", "end"), (aten.slice, "x", "axis", 0, "half")
_TURNED = aten.cat, [(aten.neg, _UPPER), _LOWER], "joined"
_ROTARY = aten.add, (aten.mul, "x", "cos"), (aten.mul, _TURNED, "sin")


def find_rotaries(graph: Graph) -> None:
    for node in list(graph.nodes):
        found = match(_ROTARY, node)
        if found and are_alike(node, *(operands := [found[each] for each in ("x", "cos", "sin")])):
            shape = shape_of(found["x"])
            is_last = {found["axis"], found["joined"]} <= {-1, len(shape) - 1}
            is_halved = (
                type(found["half"]) is int
                and 2 * found["half"] == shape[-1]
                and found["end"] in (_END, shape[-1])
            )
            if is_last and is_halved and shape == shape_of(node) and is_whole(fake(node)):
                replace(node, library.rotary, *operands, library.order_of(node))


def _before(node: Any, *operators: Any, keeping: torch.dtype | None = None) -> Any:
    """Returns what a chain of these operators starts from, if nothing else uses its links.

    With `keeping`, the chain may also have casts to any dtype that holds all values of that one.
    """
    while packet(node) in operators or _is_cast_keeping(node, keeping):
        if len(node.users) != 1:
            break
        node = node.args[0]
    return node


def _is_cast_keeping(node: Any, dtype: torch.dtype | None) -> bool:
    if dtype is None or packet(node) is not aten._to_copy:
        return False
    return is_ordinary(fake(node.args[0])) and fake(node).dtype in (
        dtype,
        torch.float32,
        torch.float64,
    )


def _heads_of(batch: Node) -> Node | None:
    """The four axes that `matmul` made one batch of, before any copy that this took."""
    if packet(batch) not in RESHAPES or len(shape := shape_of(heads := first_input(batch))) != 4:
        return None
    while packet(heads) in (aten.clone, aten.expand) and shape_of(first_input(heads)) == shape:
        heads = first_input(heads)
    return heads if shape[2:] == shape_of(batch)[1:] else None


_SCALINGS = [(aten.mul, "scores", "factor"), (aten.div, "scores", "divisor")]


def _scaled_product(node: Any) -> tuple[Node, float] | None:
    """The `bmm` that these scores are a multiple of."""
    found = next(filter(None, (match(each, node) for each in _SCALINGS)), None) or {"scores": node}
    factor, divisor = found.get("factor", 1), found.get("divisor", 1)
    are_numbers = {type(factor), type(divisor)} <= {int, float}
    if not (are_numbers and divisor and isinstance(node, Node) and only_user(node)):
        return None
    product = _before(found["scores"], *RESHAPES)
    if packet(product) is not aten.bmm or not only_user(product):
        return None
    is_unfolded = shape_of(found["scores"])[2:] == shape_of(product)[1:]
    return (product, factor / divisor) if is_unfolded else None


def _joined_heads(product: Node, scores: tuple[Any, ...]) -> Node | None:
    """The copy that brings the heads together for each query, if that is all that follows."""
    links = [product]
    while len(links) < 4 and (user := only_user(links[-1])):
        links.append(user)
    if len(links) < 4 or packet(links[1]) not in RESHAPES or shape_of(links[1])[:-1] != scores[:3]:
        return None
    turns = (aten.transpose, "x", 1, 2), (aten.permute, "x", [0, 2, 1, 3])
    is_joined = any(match(each, links[2]) for each in turns) and packet(links[3]) is aten.clone
    return links[3] if is_joined and View.of(fake(links[3])).is_contiguous() else None


def find_attention(graph: Graph) -> None:
    """softmax(query @ key.mT * scale + mask) @ value, if nothing else wants the weights."""
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        dtype = fake(node).dtype
        softmax = _before(node.args[0], *RESHAPES, aten.expand, aten.clone, keeping=dtype)
        found = match((aten._softmax, "scores", "axis", False), softmax)
        if not found or not only_user(softmax) or found["axis"] not in (-1, 3):
            continue
        if len(shape := shape_of(softmax)) != 4 or shape[2:] != shape_of(first_input(node))[1:]:
            continue
        scores, bias = _before(found["scores"], keeping=dtype), None
        if scores.target is aten.add.Tensor and len(scores.users) == 1 and not scores.kwargs:
            scores, bias = scores.args
        if not (scaled := _scaled_product(scores)) or shape_of(scores) != shape:
            continue
        operands: list[Any] = [*map(_heads_of, (*arguments(scaled[0]), arguments(node)[1]))]
        if not (all(operands) and are_alike(node, *operands)):
            continue
        is_usual = all(shape_of(each)[:2] == shape[:2] for each in operands)
        is_usual &= bias is None or are_alike(bias)
        if is_usual and not costs.loses_to_torch(dtype, 0):
            joined = _joined_heads(node, shape)
            replace(joined or node, library.attention, *operands, bias, scaled[1], bool(joined))


def _shared_heads(heads: Any) -> Any:
    """The heads that were repeated for their groups of queries, or else these."""
    if packet(heads) not in RESHAPES or packet(copy := heads.args[0]) is not aten.clone:
        return heads
    found = match((aten.expand, (aten.unsqueeze, "heads", 2), "sizes"), copy.args[0])
    if not found or len(own := shape_of(found["heads"])) != 4:
        return heads
    shape = shape_of(heads)
    is_repeat = own[:1] + own[2:] == shape[:1] + shape[2:] and shape_of(copy)[:2] == own[:2]
    return found["heads"] if is_repeat and same(shape[1], own[1] * shape_of(copy)[2]) else heads


def share_heads(graph: Graph) -> None:
    """Our attention reads one key head for a whole group, so it needs no copies of them."""
    for node in graph.find_nodes(op="call_function", target=_attention.attention.overload):
        key, value = map(_shared_heads, before := node.args[2:4])
        if shape_of(key)[1] == shape_of(value)[1]:
            node.args = *node.args[:2], key, value, *node.args[4:]
            erase_unused(*before)


_TABLE_GRADIENT = aten.embedding_dense_backward, "grad", "indices", "rows", "padding", False


def find_tied_gradients(graph: Graph) -> None:
    """An embedding's gradient starts from that of the layer that shares its table."""
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        found = match((aten.add, "other", _TABLE_GRADIENT), node)
        if not found or not are_alike(node, found["grad"], other := found["other"]):
            continue
        is_usual = (fake(node).dtype, fake(found["indices"]).dtype) == (torch.float32, torch.int64)
        if is_usual and shape_of(other) == shape_of(node) and is_whole(fake(node)):
            given = [found[each] for each in ("grad", "indices", "rows", "padding")]
            replace(node, library.embedding_backward, *given, False, other)


def _product_before(node: Any) -> Any:
    product = _before(node, *RESHAPES)
    is_own = isinstance(packet(product), Product) and only_user(product)
    return product if is_own and View.of(fake(node)).is_contiguous() else None


def _epilogue_step(node: Node) -> tuple[Any, str, Any] | None:
    """The product that this node can be part of, its step, and the step's other tensor."""
    if name := activation_of(node):
        return (product, name, None) if (product := _product_before(node.args[0])) else None
    if packet(node) not in (aten.add, aten.mul) or node.kwargs or not are_alike(node, *node.args):
        return None
    first, second = node.args
    if first is second or any(View.of(fake(each)) != View.of(fake(node)) for each in node.args):
        return None
    for own, other in (second, first), (first, second):
        if (product := _product_before(own)) and product.args[-1] is None:
            return product, RESIDUAL if packet(node) is aten.add else GATE, other
    return None


def find_epilogues(graph: Graph) -> None:
    """An activation, a residual or a gate is applied while a product's sums are still in cache."""
    for node in list(graph.nodes):
        if found := library.as_product(node):
            replace(node, *found)
        elif (step := _epilogue_step(node)) and View.of(fake(node)).is_contiguous():
            product, name, other = step
            longer = product.target.followed_by(name)
            replace(node, longer, *product.args[:-1], other or product.args[-1])
