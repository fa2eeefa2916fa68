"""Makes fake tensors for new nodes, and corrects those that PyTorch is known to get wrong on a CPU.

A graph with any other wrong fake still gives the right answer, but may have to run on PyTorch.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..dispatch.checks import HALVES
from . import tracing
from .graphs import fake, packet
from .sizes import is_ordinary, memory_order


def _with_statistics_as_stock(node: Node, results: Any) -> Any:
    """Returns a norm's fakes. Beside 16 bits, its statistics are float32 if its parameters are."""
    x = fake(node.args[0])
    if not is_ordinary(x) or x.dtype not in HALVES:
        return results
    dtypes = {getattr(fake(operand), "dtype", None) for operand in node.all_input_nodes}
    dtype = torch.float32 if torch.float32 in dtypes else x.dtype
    with tracing.mode_of(x):
        return tuple(
            None if result is None else result.to(dtype if index else x.dtype)
            for index, result in enumerate(results)
        )


def recomputed(node: Node, fake_of: Callable[[Node], Any] = fake) -> Any:
    """Returns the fake that a node's operator makes of its arguments' fakes."""
    args: Any = map_arg(node.args, fake_of)
    kwargs = map_arg(node.kwargs, fake_of)
    if node.target is operator.getitem:
        return args[0][args[1]]
    tensors = [leaf for leaf in tracing.leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if not isinstance(node.target, tracing.Overload) or not tensors:
        return fake(node)
    with tracing.mode_of(tensors[0]), tracing.symbolic_dispatch():
        return node.target(*args, **kwargs)


def indexed(source: Node, indices: Sequence[Node | None]) -> Tensor:
    """Returns the contiguous fake of `source[indices]`, for indices that are integers."""
    with tracing.mode_of(fake(source)), tracing.symbolic_dispatch():
        picked = torch.ops.aten.index.Tensor(fake(source), list(map(fake, indices)))
        return picked.new_empty(picked.shape)


def new_like(node: Node, shape: Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
    """Returns a contiguous fake of this shape, by default in the dtype of a node."""
    with tracing.mode_of(fake(node)), tracing.symbolic_dispatch():
        return fake(node).new_empty(shape, dtype=dtype)


def dense_like(tensor: Tensor) -> Tensor:
    """Returns a fake without gaps, whose axes lie in the order of this one's."""
    order = memory_order(tensor)
    with tracing.mode_of(tensor):
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)


def _dtypes(value: Any) -> list[torch.dtype | None]:
    return [getattr(leaf, "dtype", None) for leaf in tracing.leaves(value)]


def correct_dtypes(graph: Graph) -> None:
    """Gives the statistics of norms, and all that is computed from them, their real dtypes."""
    changed: set[Node] = set()
    for node in graph.nodes:
        if node.op != "call_function" or (value := fake(node)) is None:
            continue
        if not changed.isdisjoint(node.all_input_nodes):
            value = recomputed(node)
        if packet(node) in tracing.NORMS:
            value = _with_statistics_as_stock(node, value)
        if value is not fake(node) and _dtypes(value) != _dtypes(fake(node)):
            node.meta["val"] = value
            changed.add(node)


def forget_generator_states(graph: Graph) -> None:
    """Drops the fake of each generator state that a checkpoint saves: no input shows its size."""
    for node in graph.find_nodes(op="call_function", target=tracing.SAVE_GENERATOR):
        for user in node.users:
            if user.args[1:] == (0,):
                user.meta.pop("val", None)
