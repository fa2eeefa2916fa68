"""Corrects the fake tensors that PyTorch is known to get wrong on a CPU.

A graph with any other wrong fake still gives the right answer, but may have to run on PyTorch.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from . import tracing
from .graphs import fake, packet
from .sizes import is_ordinary

_HALVES = torch.bfloat16, torch.float16


def _with_statistics_as_stock(node: Node, results: Any) -> Any:
    """Beside a 16-bit input, a norm's later results are float32 exactly if its parameters are."""
    x = fake(node.args[0])
    if not is_ordinary(x) or x.dtype not in _HALVES:
        return results
    dtypes = {getattr(fake(each), "dtype", None) for each in node.all_input_nodes}
    dtype = torch.float32 if torch.float32 in dtypes else x.dtype
    with tracing.mode_of(x):
        return tuple(
            None if result is None else result.to(dtype if place else x.dtype)
            for place, result in enumerate(results)
        )


def _recomputed(node: Node) -> Any:
    args: Any = map_arg(node.args, fake)
    kwargs = map_arg(node.kwargs, fake)
    if node.target is operator.getitem:
        return args[0][args[1]]
    tensors = [each for each in tracing.leaves((args, kwargs)) if isinstance(each, Tensor)]
    if not isinstance(node.target, tracing.Overload) or not tensors:
        return fake(node)
    with tracing.mode_of(tensors[0]), tracing.symbolic_dispatch():
        return node.target(*args, **kwargs)


def _dtypes(value: Any) -> list[torch.dtype | None]:
    return [getattr(each, "dtype", None) for each in tracing.leaves(value)]


def correct_dtypes(graph: Graph) -> None:
    """Gives the statistics of norms, and all that is computed from them, their real dtypes."""
    changed: set[Node] = set()
    for node in graph.nodes:
        if node.op != "call_function" or (value := fake(node)) is None:
            continue
        if not changed.isdisjoint(node.all_input_nodes):
            value = _recomputed(node)
        if packet(node) in tracing.NORMS:
            value = _with_statistics_as_stock(node, value)
        if value is not fake(node) and _dtypes(value) != _dtypes(fake(node)):
            node.meta["val"] = value
            changed.add(node)


def forget_generator_states(graph: Graph) -> None:
    """A checkpoint saves the generator's state, whose fake has a size that no input shows."""
    for node in graph.find_nodes(op="call_function", target=tracing.SAVE_GENERATOR):
        for user in node.users:
            if user.args[1:] == (0,):
                user.meta.pop("val", None)
