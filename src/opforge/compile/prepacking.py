"""The passes that put a graph's own weights into the layouts that the kernels read.

They add nodes on the constants, which `constants.py` then takes out of the graph.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..dispatch import routing
from ..dispatch.operators import OPERATORS
from ..ops.rnn._rnn_layer import rnn_layer
from ..spec.recurrent import CELLS
from . import fakes, library, patterns, tracing
from .graphs import arguments, escaping, fake, is_view, may_alias, owners, replace
from .images import ConvolutionArguments
from .sizes import is_contiguous, shape_of
from .writes import write

aten = torch.ops.aten

PACKED_WEIGHTS = OPERATORS["graph::packed_weights"]
_CONVOLUTION = OPERATORS["graph::convolution"]
_NORMED = _CONVOLUTION, OPERATORS["graph::quantised_convolution"], OPERATORS["graph::batch_norm"]
_LEAST_PACKED_COLUMNS = 16  # a product with fewer is faster as dot products


def _end_of_constants() -> None:
    """Marks a place in a graph."""


class Prepacker:
    """Puts a graph's products on our kernels, and prepares the weights among its `constants`."""

    def __init__(self, graph: Graph, constants: set[Node]) -> None:
        self._graph = graph
        self._constants = constants
        self._known: dict[Any, Node] = {}
        others = [node for node in graph.nodes if node.op != "placeholder"]
        # The constants go before this node, which no pass erases, so a new one can follow them all.
        with graph.inserting_before(others[0]):
            self._boundary = graph.call_function(_end_of_constants)
        for node in others:
            if node in constants:
                self._boundary.prepend(node)

    def run_passes(self) -> None:
        patterns.find_products(self._graph, self._takes_product)
        self._join_products()
        self._pack_products()
        self._pack_recurrences()
        self._fold_batch_norms()
        self._pack_convolutions()
        self._graph.erase_node(self._boundary)

    def _constant(self, target: Any, *args: Any, shape: Sequence[int] | None = None) -> Node:
        """Adds a node. For an operator of ours, it takes the `shape` of a float32 result."""
        if (key := (target, repr(args))) not in self._known:
            with self._graph.inserting_before(self._boundary):
                node = self._known[key] = self._graph.call_function(target, args)
            if shape is None:
                node.meta["val"] = fakes.recomputed(node)
            else:
                node.meta["val"] = fakes.new_like(node.all_input_nodes[0], shape, torch.float32)
            self._constants.add(node)
        return self._known[key]

    def _are_constant(self, *nodes: Node | None) -> bool:
        return all(node is None or node in self._constants for node in nodes)

    def _are_packable(self, *nodes: Node | None) -> bool:
        dtypes = {fake(node).dtype for node in nodes if node}
        return self._are_constant(*nodes) and dtypes == {torch.float32}

    def _packed(self, right: Node) -> Node:
        shape = routing.cpu().packed_shape(*fake(right).shape)
        return self._constant(PACKED_WEIGHTS, right, shape=shape)

    def _takes_product(self, right: Node) -> bool:
        """Returns whether a product by this operand will be packed, and so is ours on any CPU."""
        return self._are_packable(right) and shape_of(right)[1] >= _LEAST_PACKED_COLUMNS

    def _products(self) -> list[Node]:
        products = self._graph.find_nodes(op="call_function", target=library.LINEAR)
        return [node for node in products if node not in self._constants]

    def _join_products(self) -> None:
        """Makes one product of those that share their input, as attention's three do."""
        exposed = escaping(self._graph)
        groups = defaultdict(list)
        for node in self._products():
            left, right, bias, epilogue, _ = arguments(node)
            if self._are_constant(right, bias) and not epilogue and node not in exposed:
                groups[left, bias is None].append(node)
        for products in groups.values():
            if len(products) > 1:
                self._join(sorted(products))

    def _join(self, products: list[Node]) -> None:
        left, _, bias, *_ = arguments(products[0])
        bounds = [*itertools.accumulate((shape_of(node)[1] for node in products), initial=0)]
        whole = fakes.new_like(left, (fake(left).shape[0], bounds[-1]))
        changed: dict[Node, Any] = {}
        with tracing.mode_of(whole), tracing.symbolic_dispatch():
            for node, (start, stop) in zip(products, itertools.pairwise(bounds), strict=True):
                changed[node] = aten.slice.Tensor(whole, 1, start, stop)
        if not all(_follow_with_views(node, changed) for node in products):
            return
        rights, biases = ([node.args[index] for node in products] for index in (1, 2))
        rows = [self._constant(aten.t.default, right) for right in rights]
        right = self._constant(aten.t.default, self._constant(aten.cat.default, rows))
        bias = bias and self._constant(aten.cat.default, biases)
        with self._graph.inserting_before(products[0]):
            joined = self._graph.call_function(library.LINEAR, (left, right, bias, (), None))
        joined.meta["val"] = whole
        for node, (start, stop) in zip(products, itertools.pairwise(bounds), strict=True):
            replace(node, aten.slice.Tensor, joined, 1, start, stop)
        for node, value in changed.items():
            node.meta["val"] = value

    def _pack_products(self) -> None:
        for node in self._products():
            left, right, *others = arguments(node)
            if self._takes_product(right):
                packed = self._packed(right), shape_of(right)[1]
                replace(node, OPERATORS["graph::packed_linear"], left, *packed, *others)

    def _pack_recurrences(self) -> None:
        for node in self._graph.find_nodes(op="call_function", target=rnn_layer.overload):
            cell, has_biases, batch_sizes, x, states, params, saves = arguments(node)
            if batch_sizes or saves or not self._are_packable(*params):
                continue
            if library.are_alike(x, *states, *params):
                directions, _, hidden = shape_of(states[0])
                size = routing.cpu().packed_rnn_size(CELLS[cell], shape_of(x)[-1], hidden)
                pack = OPERATORS["graph::packed_recurrent_weights"]
                words = self._constant(pack, cell, has_biases, params, shape=[directions * size])
                replace(node, OPERATORS["graph::packed_recurrence"], cell, x, states, words)

    def _convolutions(self, *targets: Any) -> Iterator[tuple[Node, ConvolutionArguments]]:
        for node in list(self._graph.nodes):
            if node.target in targets and node not in self._constants:
                yield node, ConvolutionArguments(*node.args)

    def _fold_batch_norms(self) -> None:
        """Works out each batch norm's scale and shift, which its convolution's epilogue applies."""
        for node, given in self._convolutions(*_NORMED):
            if given.norm and self._are_constant(*given.norm, given.bias):
                shape = 2, shape_of(node)[1]
                operands = *given.norm, given.bias, given.eps
                affine = self._constant(
                    OPERATORS["graph::batch_norm_affine"], *operands, shape=shape
                )
                replace(node, node.target, *given._replace(bias=affine, norm=None))

    def _pack_convolutions(self) -> None:
        """Packs the filters of direct convolutions, and makes the others' outputs adjacent."""
        for node, given in self._convolutions(_CONVOLUTION):
            x, weight, bias, norm, _, how, epilogue, residual = given
            if weight is None or norm or how.is_transposed or not self._are_packable(weight):
                continue
            outputs, channels, *window = shape_of(weight)
            axes = range(2, 2 + len(window))
            by_taps = self._constant(aten.permute.default, weight, [*axes, 1, 0])
            is_direct = how.groups == 1 and not how.is_winograd(outputs, channels)
            if is_direct and outputs >= _LEAST_PACKED_COLUMNS:
                right = self._dense(by_taps) if how.taps > 1 else by_taps
                panels = self._packed(self._constant(aten.view.default, right, [-1, outputs]))
                packed = OPERATORS["graph::packed_convolution"]
                replace(node, packed, x, panels, bias, how, epilogue, residual)
            else:
                back = [len(window) + 1, len(window), *range(len(window))]
                filters = self._constant(aten.permute.default, self._dense(by_taps), back)
                replace(node, node.target, *given._replace(weight=filters))

    def _dense(self, node: Node) -> Node:
        strides = fakes.new_like(node, fake(node).shape).stride()
        return self._constant(OPERATORS["graph::copy"], node, strides, shape=fake(node).shape)


def _follow_with_views(node: Node, changed: dict[Node, Any]) -> bool:
    """Adds the new fakes of a node's views, and returns whether they are all still possible."""
    for user in node.users:
        if user.target is write or (may_alias(user) and not is_view(user)):
            return False
        if is_view(user):
            try:
                changed[user] = fakes.recomputed(user, lambda own: changed.get(own, fake(own)))
            except (RuntimeError, ValueError):
                return False
            if not _follow_with_views(user, changed):
                return False
    return True


def whole_weights(packing: Node) -> Iterator[tuple[Node, int, bool]]:
    """Yields each weight that a node packs whole, its first column, and if it is transposed."""
    if packing.target is not PACKED_WEIGHTS:
        return
    right = arguments(packing)[0]
    owner = owners(right)[-1]
    is_joined = owner.target is aten.cat.default and len(owner.args) == 1
    if is_joined and _orientation(right, owner):
        parts = [(rows, True) for rows in arguments(owner)[0]]
    else:
        parts = [(right, False)]
    first = 0
    for part, is_flipped in parts:
        weight = owners(part)[-1]
        if weight.op == "placeholder" and (is_transposed := _orientation(part, weight)) is not None:
            yield weight, first, is_transposed != is_flipped
        first += shape_of(part)[0]


def _orientation(matrix: Node, owner: Node) -> bool | None:
    """Returns whether a view is the transpose of all its owner's rows, or None if it is neither."""
    view: Tensor = fake(matrix)
    if not (
        fake(owner).dim() > 1 and is_contiguous(owner) and all(map(is_view, owners(matrix)[:-1]))
    ):
        return None
    rows = fake(owner).shape[0]
    width = fake(owner).numel() // rows
    layouts: dict[Any, bool] = {
        ((rows, width), (width, 1)): False,
        ((width, rows), (1, width)): True,
    }
    return layouts.get((tuple(view.shape), view.stride()))
