"""Compiles a graph whose weights never change, so that all work on them alone is done once."""

from collections.abc import Mapping

import torch
from torch.fx import Graph, GraphModule, Node

from ..program.kinds import Kinds
from ..program.programs import Preparation, Program
from . import constants, prepacking, running
from .graphs import erase_unused, first_input
from .lowering import lower
from .symbols import Symbols

aten = torch.ops.aten


def _steady(graph: Graph, weights: Mapping[Node, str], storages: Mapping[str, int]) -> set[Node]:
    """Returns the weights whose memory the graph does not write to."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {storages[weights[node]] for node in map(first_input, copies) if node in weights}
    return {node for node, name in weights.items() if storages[name] not in written}


def _preparation(result: Node, weights: Mapping[Node, str]) -> Preparation:
    graph = Graph()
    nodes = constants.ancestry(result)
    copies: dict[Node, Node] = {}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[result])
    return Preparation(
        lower(graph, None, Symbols(graph), Kinds()),
        tuple(weights[node] for node in nodes if node in weights),
        tuple((weights[node], *place) for node, *place in prepacking.whole_weights(result)),  # type: ignore[misc]
    )


def _take_out_constants(
    graph: Graph, weights: Mapping[Node, str], steady: set[Node]
) -> list[str | Preparation]:
    """Makes inputs of the constants, drops the weights that nothing reads, and lists the rest."""
    folded = constants.foldable(graph, constants.constant_nodes(graph, steady))
    preparations = [_preparation(node, weights) for node in folded]
    first_work = next(node for node in graph.nodes if node.op != "placeholder")
    for node in folded:
        with graph.inserting_before(first_work):
            input = graph.placeholder(f"prepared_{node.name}")
        input.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(input)
    erase_unused(*reversed(graph.nodes))
    used = [name for node, name in weights.items() if node.users]
    for node in weights:
        if not node.users:
            graph.erase_node(node)
    return [*used, *preparations]


def compiled(
    module: GraphModule, weights: Mapping[Node, str], storages: Mapping[str, int]
) -> tuple[Program, list[str | Preparation]]:
    """Compiles a graph whose last inputs are `weights`, with their names.

    It returns the program, and what that takes in place of those. `storages` has the same number
    for weights that share memory.
    """
    graph = module.graph
    symbols = Symbols(graph)
    steady = _steady(graph, weights, storages)
    constants.share_repeats(graph)
    constants.copy_owned_outputs(graph, constants.constant_nodes(graph, steady) | {*weights})
    for run_pass in running.BEFORE_PRODUCTS:
        run_pass(graph)
    prepacking.Prepacker(graph, constants.constant_nodes(graph, steady)).run_passes()
    inputs = _take_out_constants(graph, weights, steady)
    for run_pass in running.AFTER_PRODUCTS:
        run_pass(graph)
    return lower(graph, module, symbols, Kinds()), inputs
