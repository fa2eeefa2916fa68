"""The passes that find our fused operators, as models spell them. Each changes a graph in place."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from ..dispatch import costs
from ..dispatch.operators import OPERATORS
from ..ops.attention import _attention
from . import fakes, library
from .epilogues import Candidate, fuse_epilogues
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
from .library import PRODUCTS, are_alike
from .sizes import SymbolicView, is_contiguous, is_ordinary, is_whole, same, shape_of

aten = torch.ops.aten
_OPEN_END = (1 << 63) - 1  # the end of a slice such as `x[4:]`


def _is_cast_keeping(node: Any, dtype: torch.dtype | None) -> bool:
    """Returns whether the node is a cast to a dtype that holds all values of `dtype`."""
    if dtype is None or packet(node) is not aten._to_copy:
        return False
    is_wide_enough = fake(node).dtype in (dtype, torch.float32, torch.float64)
    return is_wide_enough and is_ordinary(fake(node.args[0]))


def _chain_start(node: Any, *operators: Any, keeping: torch.dtype | None = None) -> Any:
    """Returns what a chain of these operators starts from, if nothing else uses its links.

    With `keeping`, the chain may also have casts to any dtype that holds all values of that one.
    """
    while (packet(node) in operators or _is_cast_keeping(node, keeping)) and only_user(node):
        node = node.args[0]
    return node


def drop_copies(graph: Graph) -> None:
    """Removes copies that change nothing, such as those that dropout leaves in inference.

    A copy matters only to whoever can see its storage. `keep_old_values` later adds those that a
    write in place calls for.
    """
    exposed = {
        owner
        for user in graph.nodes
        if not (is_view(user) or reads_only_values(user))
        for node in user.all_input_nodes
        for owner in owners(node)
    }
    for node in graph.nodes:
        is_by_one = any(match((operator, "x", 1), node) for operator in (aten.mul, aten.div))
        is_copy = packet(node) in (aten.clone, aten._to_copy) or is_by_one
        if not is_copy or node in exposed or not isinstance(source := node.args[0], Node):
            continue
        fakes = fake(source), fake(node)
        if all(map(is_whole, fakes)) and SymbolicView.of(fakes[0]) == SymbolicView.of(fakes[1]):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


_HALF = aten.mul, "x", 0.5
_CUBIC = aten.add, "x", (aten.mul, (aten.pow, "x", 3.0), 0.044715)
_CURVES = {  # by GELU's `approximate`
    "tanh": (aten.tanh, (aten.mul, _CUBIC, math.sqrt(2 / math.pi))),
    "none": (aten.erf, (aten.div, "x", math.sqrt(2))),
}
_GELUS = {name: (aten.mul, _HALF, (aten.add, curve, 1.0)) for name, curve in _CURVES.items()}
_SILU = aten.mul, "x", (aten.sigmoid, "x")


def find_activations(graph: Graph) -> None:
    """Replaces a GELU or a SiLU that is written as a formula with its operator."""
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        for approximate, pattern in _GELUS.items():
            if (found := match(pattern, node)) and are_alike(node, found["x"]):
                replace(node, aten.gelu.default, found["x"], approximate=approximate)
        if (found := match(_SILU, node)) and are_alike(node, found["x"]):
            replace(node, aten.silu.default, found["x"])


_MEAN_SQUARE = aten.mean, (aten.pow, "x", 2.0), [-1], True
_RMS_NORM = aten.mul, "gain", (aten.mul, "x", (aten.rsqrt, (aten.add, _MEAN_SQUARE, "eps")))


def find_rms_norms(graph: Graph) -> None:
    """Finds RMS norms in one dtype. One with casts in between becomes a generated kernel later."""
    for node in list(graph.nodes):
        found = match(_RMS_NORM, node)
        if not found or type(found["eps"]) is not float:
            continue
        x, gain = found["x"], found["gain"]
        is_usual = are_alike(node, x, gain) and shape_of(gain) == shape_of(x)[-1:]
        if is_usual and is_contiguous(node):
            replace(node, OPERATORS["graph::rms_norm"], x, gain, found["eps"])


_LOWER_HALF = aten.slice, "x", "sliced_axis", 0, "half"
_UPPER_HALF = aten.slice, "x", "sliced_axis", "half", "end"
_ROTATED = aten.cat, [(aten.neg, _UPPER_HALF), _LOWER_HALF], "cat_axis"
_ROTARY = aten.add, (aten.mul, "x", "cos"), (aten.mul, _ROTATED, "sin")


def find_rotaries(graph: Graph) -> None:
    """Finds rotary embeddings that are written as `x * cos + rotate_half(x) * sin`."""
    for node in list(graph.nodes):
        if not (found := match(_ROTARY, node)):
            continue
        operands = found["x"], found["cos"], found["sin"]
        if not are_alike(node, *operands):
            continue
        shape = shape_of(found["x"])
        is_last_axis = {found["sliced_axis"], found["cat_axis"]} <= {-1, len(shape) - 1}
        is_halved = (
            type(found["half"]) is int
            and 2 * found["half"] == shape[-1]
            and found["end"] in (_OPEN_END, shape[-1])
        )
        if is_last_axis and is_halved and shape == shape_of(node) and is_whole(fake(node)):
            replace(node, OPERATORS["graph::rotary"], *operands, library.order_of(node))


def _heads_of(operand: Node) -> Node | None:
    """Returns the (batch, heads, rows, columns) that `matmul` reshaped into an operand of `bmm`.

    It looks through the copy that the reshape may have needed.
    """
    if packet(operand) not in RESHAPES:
        return None
    heads = first_input(operand)
    shape = shape_of(heads)
    if len(shape) != 4 or shape[2:] != shape_of(operand)[1:]:
        return None
    while packet(heads) in (aten.clone, aten.expand) and shape_of(first_input(heads)) == shape:
        heads = first_input(heads)
    return heads


def _unscaled(node: Node) -> tuple[Any, float]:
    """Returns the node as a tensor and a constant factor, which is 1 if it has none."""
    found = match((aten.mul, "x", "factor"), node) or match((aten.div, "x", "divisor"), node) or {}
    factor, divisor = found.get("factor", 1), found.get("divisor", 1)
    if found and {type(factor), type(divisor)} <= {int, float} and divisor:
        return found["x"], factor / divisor
    return node, 1.0


def _product_of_scores(scores: Any) -> tuple[Node, float] | None:
    """Returns the `bmm` that only these scores use, and the factor that they multiply it by."""
    if not (isinstance(scores, Node) and only_user(scores)):
        return None
    reshaped, scale = _unscaled(scores)
    product = _chain_start(reshaped, *RESHAPES)
    if packet(product) is not aten.bmm or not only_user(product):
        return None
    return (product, scale) if shape_of(reshaped)[2:] == shape_of(product)[1:] else None


def _scores_before(product: Node) -> Any:
    """Returns the scores whose softmax is the left operand of this `bmm`, and of nothing else."""
    dtype = fake(product).dtype
    softmax = _chain_start(product.args[0], *RESHAPES, aten.expand, aten.clone, keeping=dtype)
    found = match((aten._softmax, "scores", "axis", False), softmax)
    if not found or not only_user(softmax) or found["axis"] not in (-1, 3):
        return None
    shape = shape_of(softmax)
    if len(shape) != 4 or shape[2:] != shape_of(first_input(product))[1:]:
        return None
    return _chain_start(found["scores"], keeping=dtype)


_SWAPS_OF_HEADS_AND_QUERIES = (aten.transpose, "x", 1, 2), (aten.permute, "x", [0, 2, 1, 3])


def _joined_heads(product: Node, scores_shape: tuple[Any, ...]) -> Node | None:
    """Returns the copy that brings the heads of each query together, if only that follows."""
    reshape = only_user(product)
    swap = reshape and only_user(reshape)
    copy = swap and only_user(swap)
    if not (reshape and copy):
        return None
    is_joined = (
        packet(reshape) in RESHAPES
        and shape_of(reshape)[:-1] == scores_shape[:3]
        and any(match(pattern, swap) for pattern in _SWAPS_OF_HEADS_AND_QUERIES)
        and packet(copy) is aten.clone
        and is_contiguous(copy)
    )
    return copy if is_joined else None


def _is_plain_sum(node: Any) -> bool:
    is_sum = isinstance(node, Node) and node.target is aten.add.Tensor
    return is_sum and bool(only_user(node)) and not node.kwargs


def _sum_of(terms: list[Node], user: Node, known: dict[Any, Node]) -> Node | None:
    """Returns a node for the sum of up to two terms, which comes before the `user`."""
    if len(terms) < 2:
        return next(iter(terms), None)
    if (key := tuple(terms)) not in known:
        with user.graph.inserting_before(user):
            known[key] = user.graph.call_function(aten.add.Tensor, key)
        known[key].meta["val"] = fakes.new_like(terms[0], fakes.recomputed(known[key]).shape)
    return known[key]


def find_attention(graph: Graph) -> None:
    """Finds `softmax(query @ key.mT * scale + bias) @ value`, if nothing else uses the weights.

    The scale may also have been applied to the query. A relative bias and a mask are added to each
    other first, once for all layers.
    """
    sums: dict[Any, Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        if (scores := _scores_before(node)) is None:
            continue
        shape = shape_of(scores)
        biases: list[Any] = []
        while len(biases) < 2 and _is_plain_sum(scores):
            scores, bias = scores.args
            biases.insert(0, bias)
        if not (found := _product_of_scores(scores)) or shape_of(scores) != shape:
            continue
        product, scale = found
        operands: list[Any] = [*map(_heads_of, (*arguments(product), arguments(node)[1]))]
        is_usual = (
            all(operands)
            and are_alike(node, *operands)
            and all(shape_of(operand)[:2] == shape[:2] for operand in operands)
            and (not biases or are_alike(*biases))
            and (len(biases) < 2 or fake(biases[0]).dtype is torch.float32)
        )
        if not is_usual or costs.loses_to_torch(fake(node).dtype, 0):
            continue
        query, factor = _unscaled(operands[0])
        if 0 < factor < 1 and are_alike(node, query):  # a larger factor might have overflowed
            operands[0] = query
            scale *= factor
        joined = _joined_heads(node, shape)
        fused = OPERATORS["graph::attention"]
        bias = _sum_of(biases, node, sums)
        replace(joined or node, fused, *operands, bias, scale, bool(joined))


def unrepeated(heads: Any) -> Any:
    """Undoes the copy of each key or value head for its group of queries, if there is one."""
    if packet(heads) not in RESHAPES or packet(copy := heads.args[0]) is not aten.clone:
        return heads
    found = match((aten.expand, (aten.unsqueeze, "heads", 2), "sizes"), copy.args[0])
    if not found or len(before := shape_of(found["heads"])) != 4:
        return heads
    after = shape_of(heads)
    is_repeat = (
        before[:1] + before[2:] == after[:1] + after[2:]
        and shape_of(copy)[:2] == before[:2]
        and same(after[1], before[1] * shape_of(copy)[2])
    )
    return found["heads"] if is_repeat else heads


def share_heads(graph: Graph) -> None:
    """Removes the repeats of grouped-query attention, since ours reads one head for a group."""
    for node in graph.find_nodes(op="call_function", target=_attention.attention.overload):
        repeated = node.args[2:4]
        key, value = map(unrepeated, repeated)
        if shape_of(key)[1] == shape_of(value)[1]:
            node.args = *node.args[:2], key, value, *node.args[4:]
            erase_unused(*repeated)


_TABLE_GRADIENT = aten.embedding_dense_backward, "grad", "indices", "rows", "padding", False


def find_tied_gradients(graph: Graph) -> None:
    """Accumulates an embedding's gradient onto that of the layer which shares its table."""
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        found = match((aten.add, "tied", _TABLE_GRADIENT), node)
        if not found or not are_alike(node, found["grad"], tied := found["tied"]):
            continue
        is_usual = (fake(node).dtype, fake(found["indices"]).dtype) == (torch.float32, torch.int64)
        if is_usual and shape_of(tied) == shape_of(node) and is_whole(fake(node)):
            given = [found[name] for name in ("grad", "indices", "rows", "padding")]
            replace(node, OPERATORS["graph::embedding_backward"], *given, False, tied)


def _product_for(candidate: Candidate) -> Node | None:
    """Returns the product that can take this step, whose tensors it sees as one matrix each."""
    node, _, sums, operand = candidate
    product = _chain_start(sums, *RESHAPES)
    if packet(product) not in PRODUCTS:
        return None
    layout = SymbolicView.of(fake(node))
    if operand and any(SymbolicView.of(fake(tensor)) != layout for tensor in (sums, operand)):
        return None
    return product if is_contiguous(node) and is_contiguous(sums) else None


def find_products(graph: Graph, is_packed: Callable[[Node], bool] = lambda _: False) -> None:
    """Puts matrix products on our kernel, with the activations, residuals and gates after them."""
    for node in list(graph.nodes):
        if found := library.as_product(node, is_packed):
            replace(node, *found)
    fuse_epilogues(graph, _product_for)
