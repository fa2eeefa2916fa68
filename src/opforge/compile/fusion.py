"""The pass that gathers pointwise nodes and row reductions into loops, each of which is one kernel.

It goes through the graph in order. A node joins the open loops whose values it reads in place, and
any other use of a loop closes it. So no open loop depends on another, and no cycle can form.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from . import formulas
from .formulas import Expression, Unsupported
from .graphs import erase_unused, fake, first_input, is_view, packet
from .loops import Loop, reads_of
from .sizes import Size, View, hint, is_dense, memory_order, shape_of

aten = torch.ops.aten

_MOST_NODES, _MOST_INPUTS = 40, 14  # which keeps a kernel's pointers in registers, or nearly
# One thread takes a whole row, so PyTorch is the faster for a few rows that are longer than this.
_FEW_ROWS, _LONG_ROW = 8, 1 << 17
# Alone, these have kernels of their own, which hide their latencies better.
_PIPELINED = aten.gelu, aten.gelu_backward, aten.silu, aten.silu_backward


@dataclass(eq=False)
class _Group:
    shape: tuple[Size, ...]
    reduced: int = 0  # how many of the last axes make a row
    members: list[Node] = field(default_factory=list)
    views: list[Node] = field(default_factory=list)  # of members, which have to follow the loop

    def takes(self, node: Node) -> bool:
        """Whether the node's places are this loop's own, or one for each of its rows."""
        if (
            self.reduced > 1
            or formulas.is_lookup(node)
            or (axes := formulas.reduced_axes(node)) > 1
        ):
            return False
        read = [each for each in node.all_input_nodes if each in self.members]
        if any(len(shape_of(each)) != len(self.shape) for each in read):
            return False
        if axes:
            return shape_of(first_input(node)) == self.shape and _has_adjacent_rows(self.members, 1)
        is_by_rows = self.reduced and shape_of(node) == (*self.shape[:-1], 1)
        return is_by_rows or shape_of(node) == self.shape


def _has_adjacent_rows(nodes: Sequence[Node], axes: int) -> bool:
    views = [View.of(fake(each)) for each in nodes]
    return all(is_dense(view, range(len(view.shape))[-axes:]) for view in views)


def _alone(node: Node) -> _Group | None:
    """The loop that has just this node, if it has a formula."""
    if node.op != "call_function" or not isinstance(fake(node), torch.Tensor):
        return None
    try:
        axes = formulas.reduced_axes(node)
        shape = shape_of(first_input(node) if axes else node)
        formulas.expression(node, shape, {})
    except Unsupported:
        return None
    if axes:
        sizes = [hint(each) for each in fake(node.args[0]).shape]
        rows, width = (torch.Size(part).numel() for part in (sizes[:-axes], sizes[-axes:]))
        if (
            not width
            or (rows < _FEW_ROWS and width > _LONG_ROW)
            or not _has_adjacent_rows([first_input(node)], axes)
        ):
            return None
    return _Group(shape, axes, [node])


def _is_transposition(node: Node) -> bool:
    if packet(node) is not aten.clone or not (
        order := [it for it in memory_order(fake(node)) if shape_of(node)[it] != 1]
    ):
        return False
    return hint(fake(node.args[0]).stride(order[-1])) > 1 and fake(node).is_floating_point()


def _close(graph: Graph, group: _Group) -> list[Node]:
    """Puts a `Loop` in place of its members, and returns the nodes that stand for them now."""
    members, first = group.members, group.members[0]
    if (
        len(members) == 1
        and (packet(first) in _PIPELINED or _is_transposition(first))
        and fake(first).is_floating_point()
    ):
        return [first, *group.views]
    known: dict[Node, Expression] = {}
    for node in members:
        known[node] = formulas.expression(node, group.shape, known)
    results = [node for node in members if not node.users.keys() <= known.keys()]
    if not results:
        return [*members, *group.views]
    names = dict.fromkeys(packet(node).__name__.strip("_") for node in members)
    values = [known[each] for each in results]
    inputs = [*dict.fromkeys(read.node for read in reads_of(values) if read.node)]
    loop = Loop(f"fused({', '.join(names)})", group.shape, group.reduced, values, inputs)
    with graph.inserting_before(graph.output_node()):
        made = [graph.create_node("call_function", loop, tuple(inputs), name="loop")]
        made[0].meta["val"] = tuple(map(fake, results))
        for place, result in enumerate(results):
            made.append(graph.call_function(operator.getitem, (made[0], place)))
            made[-1].meta["val"] = fake(result)
            result.replace_all_uses_with(made[-1], lambda user: user not in known)
    return [*made, *group.views]


def fuse(graph: Graph) -> None:
    order: list[Node] = []
    owners: dict[Node, _Group] = {}  # of the members of open loops, and of their views
    members: list[Node] = []

    def close(group: _Group) -> None:
        for each in *group.members, *group.views:
            del owners[each]
        order.extend(made := _close(graph, group))
        members.extend(each for each in group.members if each not in made)

    for node in list(graph.nodes):
        read = [*dict.fromkeys(owners[each] for each in node.all_input_nodes if each in owners)]
        if is_view(node) and first_input(node) in owners:
            owners[node] = owners[first_input(node)]
            owners[node].views.append(node)
            continue
        own, joined = _alone(node), list[_Group]()
        for group in read:
            together = [node, *(member for each in (*joined, group) for member in each.members)]
            inputs = {each for member in together for each in member.all_input_nodes} - {*together}
            fits = len(together) <= _MOST_NODES and len(inputs) <= _MOST_INPUTS
            is_in_place = own and not any(each in group.views for each in node.all_input_nodes)
            if (
                is_in_place
                and fits
                and group.takes(node)
                and all(each.shape == group.shape for each in joined)
            ):
                joined.append(group)
            else:
                close(group)
        if own is None:
            if node.op == "output":
                for group in dict.fromkeys(owners.values()):
                    close(group)
            order.append(node)
            continue
        for group in joined:
            own.shape, own.reduced = group.shape, max(own.reduced, group.reduced)
            own.members, own.views = group.members + own.members, group.views + own.views
        owners.update(dict.fromkeys([*own.members, *own.views], own))
    for node in order[:-1]:
        order[-1].prepend(node)
    erase_unused(*reversed(members))
