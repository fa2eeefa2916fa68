"""Finds, in Dynamo's graph, the repeats of keys and values for grouped-query attention."""

import operator
from typing import Any

from torch.fx import Node

from ..runtime import internals
from .sizes import size_of


def calls_method(node: Node, name: str) -> bool:
    return node.op == "call_method" and node.target == name


def _before_repeat(heads: Any) -> Node | None:
    """Returns x, if these heads are `x[:, :, None].expand(...).reshape(...)`."""
    if not (isinstance(heads, Node) and calls_method(heads, "reshape")):
        return None
    expanded: Any = heads.args[0]
    spread: Any = expanded.args[0] if calls_method(expanded, "expand") else None
    everything = slice(None)
    index = everything, everything, None, everything, everything
    if not (spread and spread.target is operator.getitem and spread.args[1] == index):
        return None
    before, wide, after = (
        tuple(map(size_of, node.meta["example_value"].shape))
        for node in (spread.args[0], expanded, heads)
    )
    is_repeat = len(before) == 4 and wide == (*before[:2], wide[2], *before[2:])
    return (
        spread.args[0]
        if is_repeat and after == (before[0], before[1] * wide[2], *before[2:])
        else None
    )


def share_heads(node: Node) -> None:
    """Gives attention the keys and values before their repeat, so that only those are saved."""
    if len(node.args) != 3 or "enable_gqa" in node.kwargs:
        return
    query, *repeated = node.args
    key, value = map(_before_repeat, repeated)
    if not (key and value):
        return
    tensors = [own.meta["example_value"] for own in (query, *repeated, key, value)]  # type: ignore[union-attr]
    counts = [size_of(tensor.shape[1]) for tensor in tensors if tensor.dim() == 4]
    is_alike = len(counts) == 5 and len({*counts[:3]}) == len({*counts[3:]}) == 1
    if is_alike and not any(
        internals.version_of(tensor) for tensor in tensors[1:]
    ):  # or it was written to
        node.args, node.kwargs = (query, key, value), {**node.kwargs, "enable_gqa": True}
