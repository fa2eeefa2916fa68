"""A key-value cache in a graph, and the pass that lets attention read it in place.

A recorded step has a `CACHE_ROWS` node wherever the model got its keys or its values. By itself
such a node appends the new row and copies all the rows.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import has_side_effect

from ..aten._attention import bias_and_hidden, options_for
from ..dispatch import routing
from ..dispatch.operators import OPERATORS
from ..program.records import FAILED
from ..spec.attention import HEADS_FIRST
from .graphs import arguments, match, packet, replace
from .patterns import unrepeated
from .sizes import shape_of

aten = torch.ops.aten

CACHE_ROWS = has_side_effect(OPERATORS["graph::cache_rows"])
_ATTENTION = has_side_effect(OPERATORS["graph::decoding_attention"])


def attention_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Any, tuple[Any, ...], tuple[int, ...]] | None:
    """Returns the operator, the arguments and the result's shape for a usual call of attention."""
    heads = query, key, value
    is_usual = (
        not (dropout_p or is_causal)
        and all(x.dim() == 4 and x.stride(3) == 1 and len(x) == len(query) for x in heads)
        and query.dtype in routing.KERNEL_DTYPES
        and (enable_gqa or query.shape[1] == key.shape[1])
    )
    if not is_usual:
        return None
    scale = options_for(query, 0.0, False, scale, HEADS_FIRST).scale
    args = FAILED, *heads, None, None, None, *bias_and_hidden(attn_mask), float(scale), 0
    return _ATTENTION, args, (*query.shape[:3], value.shape[3])


def _cache_behind(heads: Any) -> Node | None:
    """Returns the `CACHE_ROWS` that these heads are, perhaps repeated for their groups."""
    while packet(heads) in (aten.expand, aten.alias) and shape_of(heads.args[0]) == shape_of(heads):
        heads = heads.args[0]
    heads = unrepeated(heads)
    return heads if packet(heads) is CACHE_ROWS else None


def _untransposed(key: Node) -> Any:
    found = match((aten.transpose, "key", "one", "other"), key)
    return found["key"] if found and {found["one"] % 4, found["other"] % 4} == {2, 3} else None


def _parts(node: Node) -> tuple[Any, ...] | None:
    """Returns the query, key, value, bias, mask and scale of either kind of attention."""
    args = arguments(node)
    if node.target is _ATTENTION:
        return *args[1:4], *args[7:10]
    if node.target is OPERATORS["graph::attention"] and not args[5]:
        return args[0], _untransposed(args[1]), args[2], args[3], None, args[4]
    return None


def attend_in_place(graph: Graph) -> None:
    """Makes attention append to a cache and read it, with no copy."""
    for node in list(graph.nodes):
        if not (parts := _parts(node)):
            continue
        query, key, value, *options = parts
        keys, values = _cache_behind(key), _cache_behind(value)
        if not (keys and values) or arguments(keys)[3:] != arguments(values)[3:]:
            continue
        _, key_rows, new_key, length, _, _, window = arguments(keys)
        _, value_rows, new_value, *_ = arguments(values)
        cache = key_rows, value_rows, new_key, new_value, length
        replace(node, _ATTENTION, FAILED, query, *cache, *options, window)
        for rows in keys, values:
            if not rows.users:
                graph.erase_node(rows)
