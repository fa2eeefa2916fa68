"""The pass that gathers pointwise nodes and row reductions into loops, each of which is one kernel.

It goes through the graph in order. A node joins the open loops whose values it reads in place, and
any other use of a loop closes it. So no open loop depends on another, and no cycle can form.
A write in place closes them all, since they may read what it overwrites.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from . import formulas
from .formulas import Expression, Unsupported
from .graphs import erase_unused, fake, first_input, is_view, packet
from .loops import Loop, reads_of
from .sizes import Size, SymbolicView, hint, is_dense, memory_order, shape_of
from .writes import write

aten = torch.ops.aten

_MOST_NODES = 40
_MOST_INPUTS = 14  # which keeps a kernel's pointers in registers, or nearly
# One thread takes a whole row, so PyTorch is the faster for long rows that leave threads idle.
_FEW_ROWS = 8
_LONG_ROW = 1 << 17
# Alone, these have kernels of their own, which hide their latencies better.
_PIPELINED = aten.gelu, aten.gelu_backward, aten.silu, aten.silu_backward


@dataclass(eq=False)
class _OpenLoop:
    """The nodes of a loop that is still open."""

    shape: tuple[Size, ...]
    reduced: int = 0  # how many of the last axes make a row
    members: list[Node] = field(default_factory=list)
    views: list[Node] = field(default_factory=list)  # of members, which have to follow the loop

    def takes(self, node: Node) -> bool:
        """Returns whether the node has this loop's elements, or one for each of its rows."""
        axes = formulas.reduced_axes(node)
        if self.reduced > 1 or axes > 1 or formulas.is_lookup(node):
            return False
        read = [source for source in node.all_input_nodes if source in self.members]
        if any(len(shape_of(source)) != len(self.shape) for source in read):
            return False
        if axes:
            return shape_of(first_input(node)) == self.shape and _has_adjacent_rows(self.members, 1)
        is_by_rows = self.reduced and shape_of(node) == (*self.shape[:-1], 1)
        return is_by_rows or shape_of(node) == self.shape


def _has_adjacent_rows(nodes: Sequence[Node], axes: int) -> bool:
    views = [SymbolicView.of(fake(node)) for node in nodes]
    return all(is_dense(view, range(len(view.shape))[-axes:]) for view in views)


def _alone(node: Node) -> _OpenLoop | None:
    """Returns the loop that has just this node, if it has a formula."""
    if node.op != "call_function" or not isinstance(fake(node), torch.Tensor):
        return None
    try:
        axes = formulas.reduced_axes(node)
        shape = shape_of(first_input(node) if axes else node)
        formulas.expression(node, shape, {})
    except Unsupported:
        return None
    if axes:
        sizes = list(map(hint, fake(node.args[0]).shape))
        rows = math.prod(sizes[:-axes])
        width = math.prod(sizes[-axes:])
        is_serial = rows < max(_FEW_ROWS, torch.get_num_threads()) and width > _LONG_ROW
        if not width or is_serial or not _has_adjacent_rows([first_input(node)], axes):
            return None
    return _OpenLoop(shape, axes, [node])


def _is_transposition(node: Node) -> bool:
    if packet(node) is not aten.clone:
        return False
    order = [axis for axis in memory_order(fake(node)) if shape_of(node)[axis] != 1]
    return bool(order) and hint(fake(node.args[0]).stride(order[-1])) > 1


def _close(graph: Graph, group: _OpenLoop) -> list[Node]:
    """Puts a `Loop` in place of its members, and returns the nodes that stand for them now."""
    members = group.members
    first = members[0]
    has_own_kernel = packet(first) in _PIPELINED or _is_transposition(first)
    if len(members) == 1 and has_own_kernel and fake(first).is_floating_point():
        return [first, *group.views]
    known: dict[Node, Expression] = {}
    for node in members:
        known[node] = formulas.expression(node, group.shape, known)
    results = [node for node in members if not node.users.keys() <= known.keys()]
    if not results:
        return [*members, *group.views]
    names = dict.fromkeys(packet(node).__name__.strip("_") for node in members)
    values = [known[result] for result in results]
    inputs = [*dict.fromkeys(read.node for read in reads_of(values) if read.node)]
    loop = Loop(f"fused({', '.join(names)})", group.shape, group.reduced, values, inputs)
    with graph.inserting_before(graph.output_node()):
        made = [graph.create_node("call_function", loop, tuple(inputs), name="loop")]
        made[0].meta["val"] = tuple(map(fake, results))
        for index, result in enumerate(results):
            made.append(graph.call_function(operator.getitem, (made[0], index)))
            made[-1].meta["val"] = fake(result)
            result.replace_all_uses_with(made[-1], lambda user: user not in known)
    return [*made, *group.views]


def _can_join(node: Node, group: _OpenLoop, joined: Sequence[_OpenLoop]) -> bool:
    """Returns whether a node that has a formula can be in one loop with all of these groups."""
    together = [node, *(member for other in (*joined, group) for member in other.members)]
    inputs = {source for member in together for source in member.all_input_nodes} - {*together}
    if len(together) > _MOST_NODES or len(inputs) > _MOST_INPUTS:
        return False
    if any(source in group.views for source in node.all_input_nodes):
        return False
    return group.takes(node) and all(other.shape == group.shape for other in joined)


def fuse(graph: Graph) -> None:
    order: list[Node] = []
    groups: dict[Node, _OpenLoop] = {}  # of the members of open loops, and of their views
    replaced: list[Node] = []

    def close(group: _OpenLoop) -> None:
        for node in *group.members, *group.views:
            del groups[node]
        order.extend(made := _close(graph, group))
        replaced.extend(member for member in group.members if member not in made)

    for node in list(graph.nodes):
        if is_view(node) and first_input(node) in groups:
            groups[node] = groups[first_input(node)]
            groups[node].views.append(node)
            continue
        own = _alone(node)
        joined: list[_OpenLoop] = []
        read = [groups[source] for source in node.all_input_nodes if source in groups]
        for group in dict.fromkeys(read):
            if own and _can_join(node, group, joined):
                joined.append(group)
            else:
                close(group)
        if own is None:
            if node.op == "output" or node.target is write:
                for group in dict.fromkeys(groups.values()):
                    close(group)
            order.append(node)
            continue
        for group in joined:
            own.shape = group.shape
            own.reduced = max(own.reduced, group.reduced)
            own.members = group.members + own.members
            own.views = group.views + own.views
        groups.update(dict.fromkeys([*own.members, *own.views], own))
    for node in order[:-1]:
        order[-1].prepend(node)
    erase_unused(*reversed(replaced))
