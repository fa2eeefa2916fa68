"""Finds, in Dynamo's graph, a head whose logits only its loss reads, and runs the two in chunks."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from ..dispatch import costs
from ..ops.rows import _linear_cross_entropy
from . import tracing
from .sizes import hint, is_ordinary

_FLATTENINGS = "view", "reshape", "flatten", "float", "contiguous"
_PURE = {*_FLATTENINGS, "to", "size", F.pad, tracing.PAD, operator.getitem, operator.mul, getattr}
_OPTIONS = {"weight", "reduction", "ignore_index", "label_smoothing"}


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _are_plain(*values: Any) -> bool:
    tensors = [value for value in values if isinstance(value, Tensor)]
    return all(is_ordinary(x) and not tracing.is_wrapper(x) and hint(x.numel()) for x in tensors)


def head_with_loss(
    input: Tensor, weight: Tensor, bias: Any, target: Tensor, /, **options: Any
) -> Tensor:
    rows = input.flatten(0, -2)
    loss = _linear_cross_entropy.attempt(rows, weight, target, linear_bias=bias, **options)
    return (
        F.cross_entropy(F.linear(rows, weight, bias), target, **options) if loss is None else loss
    )


def _chain_to_head(logits: Node) -> list[Node]:
    """Returns the nodes from these logits back to their linear layer, if nothing else uses any."""
    chain = [logits]
    while chain[-1].op == "call_method" and chain[-1].target in _FLATTENINGS:
        chain.append(chain[-1].args[0])  # type: ignore[arg-type]
    head = chain[-1]
    if head.target is not F.linear or head.kwargs or any(len(node.users) > 1 for node in chain):
        return []
    first, last = _example(head), _example(logits)
    is_flattened = first.dim() >= last.dim() == 2 and bool(first.shape[-1] == last.shape[-1])
    return chain if is_flattened and first.dtype is last.dtype is torch.float32 else []


def _is_pure(node: Node) -> bool:
    """Returns whether it is one of the calls by which models prepare their targets."""
    return node.op == "placeholder" or node.target in _PURE


def _nothing_intervenes(head: Node, loss: Node) -> bool:
    """Returns whether no call between the two can change a mode, or what the head has read."""
    node = head.next
    while node is not loss and _is_pure(node):
        node = node.next
    return node is loss


def fuse_heads(graph: Graph) -> None:
    for loss in graph.find_nodes(op="call_function", target=F.cross_entropy):
        if len(loss.args) != 2 or not loss.kwargs.keys() <= _OPTIONS:
            continue
        logits, target = loss.args
        if not (chain := _chain_to_head(logits)) or not _nothing_intervenes(chain[-1], loss):
            continue
        operands = *(*chain[-1].args, None)[:3], target
        is_large = (hint(_example(logits).numel()) or 0) >= costs.least_size(
            "cross_entropy", costs.WITH_AUTOGRAD
        )
        if is_large and _are_plain(*map(_example, (*operands, *loss.kwargs.values()))):
            loss.target, loss.args = head_with_loss, operands
            for node in chain:
                graph.erase_node(node)
