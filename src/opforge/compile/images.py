"""The pass that finds convolutions, norms and pooling, and what can be fused into their kernels."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ..dispatch import costs
from ..dispatch.checks import ArgumentError
from ..dispatch.operators import OPERATORS
from ..ops.conv import _convolution
from ..ops.quantised import _quantised
from ..spec.convolution import Convolution, windows_of
from ..spec.epilogues import AFFINE, RESIDUAL, Epilogue
from . import tracing
from .epilogues import Candidate, fuse_epilogues
from .graphs import arguments, fake, first_input, match, only_user, packet, replace
from .library import are_alike, as_hinted
from .sizes import is_whole, shape_of

aten = torch.ops.aten

_ONE_TAP = windows_of([1], [1], [0], [1])
_CONVOLUTION = OPERATORS["graph::convolution"]
_QUANTISED_CONVOLUTION = OPERATORS["graph::quantised_convolution"]
_BATCH_NORM = OPERATORS["graph::batch_norm"]
GROUP_NORM = OPERATORS["graph::group_norm"]


class ConvolutionArguments(NamedTuple):
    """The arguments of a node that calls one of the three operators above."""

    input: Node
    weight: Node | None
    bias: Node | None
    norm: Any  # a batch norm's tensors, or None
    eps: float
    how: Convolution
    epilogue: Epilogue = ()
    residual: Node | None = None


def _are_constants(nested: Any) -> bool:
    """Returns whether all the numbers within are plain, and none is symbolic."""
    return all(type(leaf) in (int, bool) for leaf in tracing.leaves(nested))


def _as_convolution(node: Node) -> Convolution | None:
    """Returns the node's windows and groups, if it is a convolution that our kernels should run."""
    is_quantised = node.target is _quantised.convolution.overload
    if not (is_quantised or node.target is aten.convolution.default) or not is_whole(fake(node)):
        return None
    x, weight, bias, *options = arguments(node)
    floats = filter(None, (x, None if is_quantised else weight, bias))
    if not are_alike(node, *floats) or not _are_constants([options, shape_of(weight)]):
        return None
    hinted: list[Any] = [tensor and as_hinted(tensor) for tensor in (x, weight, bias)]
    check: Any = _quantised.checked_convolution if is_quantised else _convolution.checked_call
    try:
        how, _ = check(*hinted, *options)
    except ArgumentError:
        return None
    return how if is_quantised or not costs.convolution_loses(hinted[1], how) else None


def _absorb_padding(how: Convolution, x: Node) -> tuple[Convolution, Node]:
    """Returns windows and an input that do without a padded copy, if `x` is padded with zeros.

    Windows read zeros beyond the input on any side. The result's shape says how far they go to the
    right and downwards, so only the left and top margins are noted.
    """
    if x.target is not aten.constant_pad_nd.default or how.is_transposed:
        return how, x
    given = tracing.by_name(x.target, x.args, x.kwargs)
    margins = given["pad"]
    adds_zeros = _are_constants(margins) and min(margins, default=0) >= 0 and given["value"] == 0
    if not adds_zeros or len(margins) > 2 * (len(shape_of(x)) - 2):
        return how, x
    left, _, top = [*margins, 0, 0, 0][:3]
    down, across = how.windows
    windows = (
        down._replace(padding=down.padding + top),
        across._replace(padding=across.padding + left),
    )
    return how._replace(windows=windows), given["self"]


def _takes_epilogue(node: Any) -> bool:
    is_ours = packet(node) in (_CONVOLUTION, _QUANTISED_CONVOLUTION, _BATCH_NORM)
    return is_ours and not ConvolutionArguments(*node.args).how.is_transposed


def _first_result_of(node: Node, target: Any) -> dict[str, Any] | None:
    """Returns the arguments of a call of `target`, if this node is its only used result."""
    call = (match((operator.getitem, "call", 0), node) or {}).get("call")
    if not (call and call.target is target and only_user(call) and is_whole(fake(node))):
        return None
    return tracing.by_name(target, call.args, call.kwargs)


def _replace_batch_norm(node: Node, given: dict[str, Any]) -> None:
    """Makes it the first step of its convolution's epilogue, or else a kernel of its own."""
    x, eps = given["input"], given["eps"]
    shape = shape_of(node)
    norm = [given[name] for name in ("running_mean", "running_var", "weight", "bias")]
    vectors = list(filter(None, norm))
    if not (are_alike(node, x) and are_alike(*vectors) and len(shape) in (3, 4)):
        return
    channels = shape[1]
    if (type(eps), type(channels)) != (float, int) or {*map(shape_of, vectors)} != {(channels,)}:
        return
    if _takes_epilogue(x) and only_user(x) and not (before := ConvolutionArguments(*x.args)).norm:
        replace(node, x.target, *before._replace(norm=norm, eps=eps, epilogue=(AFFINE,)))
    else:
        depthwise = Convolution(_ONE_TAP, channels)
        replace(node, _BATCH_NORM, *ConvolutionArguments(x, None, None, norm, eps, depthwise))


def _replace_group_norm(node: Node, given: dict[str, Any]) -> None:
    x, gain, shift, groups, eps = (
        given[name] for name in ("input", "weight", "bias", "group", "eps")
    )
    is_usual = (type(groups), type(eps)) == (int, float) and shape_of(x)[1:2] == (given["C"],)
    if is_usual and are_alike(node, *filter(None, (x, gain, shift))):
        replace(node, GROUP_NORM, x, gain, shift, groups, eps, (), None)


def _replace_max_pool(node: Node, given: dict[str, Any]) -> None:
    x, size = given["self"], given["kernel_size"]
    fields = size, given["stride"] or size, given["padding"], given["dilation"]
    if are_alike(x) and len(shape_of(x)) == 4 and _are_constants(fields):
        pairs = [[field[0], field[-1]] for field in fields]  # one number stands for both axes
        replace(node, OPERATORS["graph::max_pool"], x, windows_of(*pairs))


def _convolution_for(candidate: Candidate) -> Node | None:
    """Returns the convolution or norm that can take this step. A residual may have any strides."""
    node, step, sums, operand = candidate
    if packet(sums) is GROUP_NORM and is_whole(fake(node)):
        return None if operand else sums
    if not (_takes_epilogue(sums) and is_whole(fake(node))):
        return None
    if operand and (step != RESIDUAL or shape_of(operand) != shape_of(sums)):
        return None
    return sums


def find_convolutions(graph: Graph) -> None:
    """Puts convolutions, batch and group norms, and max pooling on our kernels.

    A convolution absorbs the padding before it, and the batch norm, residual and activation after.
    """
    for node in list(graph.nodes):
        if how := _as_convolution(node):
            how, x = _absorb_padding(how, first_input(node))
            _, weight, bias, *_ = arguments(node)
            is_float = node.target is aten.convolution.default
            target = _CONVOLUTION if is_float else _QUANTISED_CONVOLUTION
            replace(node, target, *ConvolutionArguments(x, weight, bias, None, 0.0, how))
        elif given := _first_result_of(node, tracing.INFERENCE_NORM):
            _replace_batch_norm(node, given)
        elif given := _first_result_of(node, aten.native_group_norm.default):
            _replace_group_norm(node, given)
        elif given := _first_result_of(node, aten.max_pool2d_with_indices.default):
            _replace_max_pool(node, given)
    fuse_epilogues(graph, _convolution_for)
