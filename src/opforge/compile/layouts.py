"""The pass that keeps images channels-last from one convolution to the next.

It gives nodes other strides than the model has. A view, or an operator that might rely on the
model's strides, gets a copy that has them. What the caller can reach is never changed.
"""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..dispatch.operators import OPERATORS, Operator
from . import tracing
from .graphs import arguments, escaping, fake, first_input, packet, replace
from .images import GROUP_NORM
from .library import are_alike
from .sizes import SymbolicView, hint, is_contiguous, is_whole, shape_of

aten = torch.ops.aten

_TRANSPOSITIONS = aten.permute, aten.transpose
# These take any strides. So do the pointwise ones, and the results of both lie as their inputs do.
_FOLLOWING = (
    aten.cat,
    aten._to_copy,
    aten.hardswish,
    aten.hardtanh,
    aten._unsafe_index,
    GROUP_NORM,
    aten.constant_pad_nd,
    aten.avg_pool2d,
    aten._adaptive_avg_pool2d,
    aten.upsample_nearest2d,
    aten.upsample_bilinear2d,
)
_INDIFFERENT = aten.clone, aten.mean, aten.convolution, aten.native_layer_norm


def _prefers_channels_last(node: Node) -> bool:
    return (
        isinstance(node.target, Operator)
        and node.target.takes_layout
        and node.target is not GROUP_NORM
    )


def _is_mean_of_images(node: Node) -> bool:
    if node.target is not aten.mean.dim or node.kwargs or len(shape_of(first_input(node))) != 4:
        return False
    axes = sorted(axis % 4 for axis in arguments(node)[1] or ())
    return axes == [2, 3] and are_alike(node, node.args[0]) and is_contiguous(node)


def _follows_inputs(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return packet(node) in _FOLLOWING or (is_pointwise and packet(node) is not aten.clone)


def _takes_any_strides(node: Node) -> bool:
    is_ours = isinstance(node.target, Operator)
    return is_ours or _follows_inputs(node) or packet(node) in _INDIFFERENT


def _channels_last_fake(node: Node, inputs: list[Node]) -> Tensor | None:
    """Returns a node's new fake, if it should have one. `inputs` are its inputs that have one."""
    before = fake(node)
    with tracing.mode_of(before):
        if inputs and packet(node) in _TRANSPOSITIONS:
            return packet(node)(fake(inputs[0]), *node.args[1:])
        strides = [hint(x.stride(1)) for x in map(fake, inputs) if x.dim() == before.dim()]
        if not (_prefers_channels_last(node) or (1 in strides and _follows_inputs(node))):
            return None
        order = 0, *range(2, before.dim()), 1
        after = torch.empty_permuted(before.shape, order, dtype=before.dtype, device=before.device)
    old, new = (SymbolicView.of(x).strides_over(shape_of(node)) for x in (before, after))
    return None if old == new else after


def keep_channels_last(graph: Graph) -> None:
    kept = escaping(graph)
    originals: dict[Node, Tensor] = {}  # the fakes that were replaced
    copies: dict[Node, Node] = {}
    for node in list(graph.nodes):
        inputs = [source for source in node.all_input_nodes if source in originals]
        if not (inputs or _prefers_channels_last(node)):
            continue
        is_free = node not in kept and is_whole(fake(node)) and fake(node).dim() in (3, 4)
        if is_free and (after := _channels_last_fake(node, inputs)) is not None:
            originals[node] = fake(node)
            node.meta["val"] = after
        elif _is_mean_of_images(node):
            replace(node, OPERATORS["graph::channel_means"], node.args[0])
        elif not _takes_any_strides(node):
            for source in inputs:
                if source not in copies:
                    with graph.inserting_before(node):
                        copies[source] = graph.call_function(aten.clone.default, (source,))
                    copies[source].meta["val"] = originals[source]
                node.replace_input_with(source, copies[source])
