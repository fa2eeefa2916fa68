"""The passes that turn a functional graph's changes of its inputs into writes in place.

Tracing makes each change of an input a new *version* of the whole tensor, and ends by copying the
last version into the input. So `cache[i] = x` becomes `cache.copy_(index_put(cache, [i], x))`.
A *link* is a node that makes one version from the last, as that `index_put` does. `find_writes`
replaces each link with a `write` of only the changed part.

The other passes may treat a `write` as functional, and may move a read of a version behind the
write that destroys it. `keep_old_values` then gives that reader a copy of what it reads.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import has_side_effect

from ..dispatch.planning import Declined
from . import fakes, tracing
from .graphs import (
    ADDRESS_STORAGE,
    arguments,
    erase_unused,
    escaping,
    fake,
    first_input,
    is_view,
    may_alias,
    only_user,
    owners,
    packet,
    replace,
)
from .sizes import SYMBOLIC, is_ordinary, is_self_overlapping, lie_alike, same, size_of

aten = torch.ops.aten

# Each of these replaces a part of its first argument, and maps to the view that is that part.
_SCATTERS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
_OVERWRITES = aten.copy.default, aten.fill.Tensor
_FILLS = aten.fill.Scalar, aten.zero.default
_INDEXED = aten.index_put.default, aten.index_copy.default
# These views have each element of their argument exactly once.
_REARRANGEMENTS = (
    aten.view,
    aten._unsafe_view,
    aten.permute,
    aten.transpose,
    aten.t,
    aten.squeeze,
    aten.unsqueeze,
    aten.alias,
    aten.detach,
)
_WHOLE = "opforge: copy the whole input"  # a key in the `meta` of a `copy_`


class Update(NamedTuple):
    """The change `part[indices] = values`, or without indices, `part.copy_(values)`."""

    part: Node
    values: Node
    indices: Sequence[Node | None] = ()
    wraps: bool = True  # whether a negative index counts from the end
    accumulates: bool = False


@has_side_effect
def write(version: Tensor, *update: Any) -> Tensor:
    """Stands for the next version after an `Update` to a view of this one, in the same memory."""
    raise NotImplementedError("a write runs only as part of a program")


def _final_copies(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=aten.copy_.default)


def _is_link(node: Node) -> bool:
    """Returns whether a node is its first argument with some elements replaced."""
    if node.target not in (*_SCATTERS, *_OVERWRITES, *_FILLS, *_INDEXED):
        return False
    if node.target in _INDEXED and not fake(node).dim():  # which has no axis to index
        return False
    if node.target in _OVERWRITES and not isinstance(fake(node.args[1]), Tensor):  # `copy_(3)`
        return False
    return is_ordinary(fake(node)) and is_ordinary(fake(node.args[0]))


def _chain(copy: Node) -> list[Node]:
    """Returns the links and views that lead from an input to what is copied into it, if any do."""
    destination, node = arguments(copy)[:2]
    chain = []
    while node is not destination:
        if not (_is_link(node) or (packet(node) in _REARRANGEMENTS and is_view(node))):
            return []
        chain.append(node)
        node = first_input(node)
    return chain[::-1]


def _insert(before: Node, target: Any, *args: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta["val"] = fakes.recomputed(node)
    return node


def _copy_before(before: Node, view: Node) -> Node:
    """Adds a copy of a view before a node, and moves the view there if it comes later."""
    for node in reversed(owners(view)):
        if node > before:
            before.prepend(node)
    with before.graph.inserting_before(before):
        copy = before.graph.call_function(aten.clone.default, (view,))
    copy.meta["val"] = fakes.dense_like(fake(view))
    return copy


def protect_saved_tensors(forward: GraphModule, first_saved: int) -> None:
    """Keeps a training graph from handing out the memory of an input that it writes to.

    The backward pass expects the values that its saved tensors had when they were computed.
    """
    graph = forward.graph
    if not (copies := _final_copies(graph)):
        return
    outliving = escaping(graph)
    for copy in copies:
        copy.meta[_WHOLE] = not outliving.isdisjoint(_chain(copy))
    written = {first_input(copy): copy for copy in copies}
    outputs = list(arguments(graph.output_node())[0])
    for index, saved in enumerate(outputs[first_saved:], first_saved):
        if isinstance(saved, Node) and owners(saved)[-1] in written:
            outputs[index] = _copy_before(written[owners(saved)[-1]], saved)
    graph.output_node().args = (tuple(outputs),)
    forward.recompile()


def _fakes_in_place(chain: Sequence[Node]) -> dict[Node, Any] | None:
    """Returns new fakes for the versions and their views, which will all lie as the input does.

    It returns None if one of the views needs the strides that tracing gave to a version.
    """
    changed: dict[Node, Any] = {}

    def fake_in_place(node: Node) -> Any:
        return changed.get(node, fake(node))

    for link in filter(_is_link, chain):
        if lie_alike(fake(link), previous := fake_in_place(first_input(link))):
            continue
        changed[link] = previous
        waiting = [link]
        while waiting:
            for view in filter(may_alias, waiting.pop().users):
                if not is_view(view):
                    return None
                try:
                    changed[view] = fakes.recomputed(view, fake_in_place)
                except (RuntimeError, ValueError):
                    return None
                waiting.append(view)
    return changed


def _is_same_part(part: Node, view: Node, layout: Tensor) -> bool:
    """Returns whether a view, if it had this layout, would be this part of the same version."""
    *views, version = owners(view)
    if version is not owners(part)[-1] or not all(map(is_view, views)):
        return False
    starts = (size_of(fake(node).storage_offset()) for node in (view, part))
    return lie_alike(layout, fake(part)) and same(*starts)


def _link_within(part: Node, values: Node) -> Node | None:
    """Returns the link that these values come from, if they are the part with a smaller change.

    `x[1][i] = y` is traced as `select_scatter(x, index_put(x[1], [i], y), 0, 1)`, for example.
    """
    link = values
    while only_user(link) and packet(link) in _REARRANGEMENTS and is_view(link):
        link = first_input(link)
    if not (only_user(link) and _is_link(link)):
        return None
    before = first_input(link)
    if link is not values and not lie_alike(fake(link), fake(before)):
        return None
    layout = fake(before if link is values else values)
    return link if _is_same_part(part, before, layout) else None


def _update(link: Node, position: Node) -> Update:
    """Returns what a link changes. Any view that this takes is added before `position`."""
    given = tracing.by_name(link.target, link.args, link.kwargs)
    whole, *others = given.values()
    if link.target in _SCATTERS:
        values, *bounds = others
        part = _insert(position, _SCATTERS[link.target], whole, *bounds)
        inner = _link_within(part, values)
        return _update(inner, position) if inner else Update(part, values)
    if link.target in _OVERWRITES:
        return Update(whole, others[0])
    if link.target in _FILLS:
        value = given.get("value", 0)
        return Update(whole, _insert(position, aten.new_full.default, whole, [], value))
    if link.target is aten.index_put.default:
        return Update(whole, given["values"], given["indices"], accumulates=given["accumulate"])
    index = given["index"]
    if not fake(index).dim():
        index = _insert(position, aten.unsqueeze.default, index, 0)
    skipped = [None] * (given["dim"] % fake(whole).dim())
    return Update(whole, given["source"], [*skipped, index], wraps=False)


def _write_parts(copy: Node) -> bool:
    """Makes each link that leads to this copy a write, if that is safe, and says whether it was."""
    destination = fake(copy.args[0])
    chain = _chain(copy)
    if not chain or copy.meta.get(_WHOLE) or is_self_overlapping(destination):
        return False
    if (changed := _fakes_in_place(chain)) is None:
        return False
    if not lie_alike(changed.get(chain[-1], fake(chain[-1])), destination):
        return False
    for node, value in changed.items():
        node.meta["val"] = value
    for link in list(filter(_is_link, chain)):
        update = _update(link, link)
        # `x[part] += y` ends by assigning the part to itself.
        if not update.indices and _is_same_part(update.part, update.values, fake(update.values)):
            replace(link, aten.alias.default, link.args[0])
        else:
            replace(link, write, link.args[0], *update)
    copy.replace_all_uses_with(chain[-1])
    copy.graph.erase_node(copy)
    erase_unused(chain[-1])
    return True


def find_writes(graph: Graph) -> None:
    """Replaces each final copy into an input with writes. It declines any other change in place."""
    copies = _final_copies(graph)
    destinations = {first_input(copy) for copy in copies}
    are_inputs = all(node.op == "placeholder" for node in destinations)
    in_place = [node for node in graph.nodes if tracing.is_mutating(node.target)]
    if not are_inputs or len(in_place) != len(destinations):
        raise Declined("the graph changes a tensor in place")
    # A version has a storage of its own, which these operators may look into.
    needs_storages = any(packet(node) in ADDRESS_STORAGE for node in graph.nodes)
    for copy in copies:
        if needs_storages or not _write_parts(copy):
            destination, values = arguments(copy)[:2]
            replace(copy, write, destination, *Update(destination, values))


def _reads_values(node: Node) -> bool:
    return not (may_alias(node) or isinstance(fake(node), SYMBOLIC))


def keep_old_values(graph: Graph) -> None:
    """Gives a copy to each node that reads a version while it is overwritten, or afterwards."""
    overwriters: dict[Node, Node] = {}  # by the version that each destroys
    copies: dict[Node, Node] = {}

    def preserved(read: Node) -> Node:
        if not (overwriter := overwriters.get(owners(read)[-1])):
            return read
        if read not in copies:
            copies[read] = _copy_before(overwriter, read)
        return copies[read]

    for node in list(graph.nodes):
        if node.target is write:
            overwriters[owners(first_input(node))[-1]] = node
            node.args = *node.args[:2], *map_arg(node.args[2:], preserved)
        elif overwriters and node.op == "call_function" and _reads_values(node):
            node.args = map_arg(node.args, preserved)
            node.kwargs = map_arg(node.kwargs, preserved)
