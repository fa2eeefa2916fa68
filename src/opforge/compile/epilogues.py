"""Fuses the pointwise nodes that follow a product or a convolution into its epilogue.

An activation, a residual or a gate is then applied while the kernel's sums are still in cache.
The last two arguments of such a kernel's node are its epilogue, and the one tensor that this may
read, or None.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ..spec.epilogues import GATE, RESIDUAL
from .graphs import arguments, only_user, packet, replace
from .library import are_alike

aten = torch.ops.aten

_ACTIVATIONS = aten.relu, aten.silu, aten.tanh, aten.gelu, aten.hardswish


class Candidate(NamedTuple):
    """One way to read a node as a step of an epilogue."""

    node: Node
    step: str
    sums: Any  # the node's argument that a kernel would have to produce
    operand: Node | None = None  # the residual or the gate


def _activation_of(node: Node) -> str | None:
    """Returns the node's name as a step of an epilogue, if it is an activation."""
    if node.kwargs.get("approximate") == "tanh" and packet(node) is aten.gelu:
        return "gelu_tanh"
    if packet(node) in _ACTIVATIONS:
        return packet(node).__name__
    return "relu6" if packet(node) is aten.hardtanh and node.args[1:] == (0, 6) else None


def _candidates(node: Node) -> list[Candidate]:
    args = arguments(node)
    if activation := _activation_of(node):
        return [Candidate(node, activation, args[0])]
    if packet(node) not in (aten.add, aten.mul) or node.kwargs or not are_alike(node, *args):
        return []
    first, second = args
    if first is second:
        return []
    step = RESIDUAL if packet(node) is aten.add else GATE
    return [Candidate(node, step, second, first), Candidate(node, step, first, second)]


def fuse_epilogues(graph: Graph, kernel_for: Callable[[Candidate], Any]) -> None:
    """Replaces each node that can be a step with its kernel, whose epilogue is one step longer.

    `kernel_for` returns the node that produces a candidate's sums, or None unless that is a kernel
    which supports the step and the layouts of its tensors.
    """
    for node in list(graph.nodes):
        for candidate in _candidates(node):
            kernel = kernel_for(candidate)
            if kernel is None or not only_user(kernel):
                continue
            *inputs, epilogue, operand = kernel.args
            if operand is None or candidate.operand is None:
                longer = *epilogue, candidate.step
                replace(node, kernel.target, *inputs, longer, operand or candidate.operand)
                break
