"""The pass that finds convolutions and pooling, and what can be fused into their kernels."""

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..dispatch import costs
from ..dispatch.checks import ArgumentError
from ..ops.conv import _convolution
from ..ops.conv._convolution import as_images, like
from ..ops.quantised import _quantised
from ..runtime.plans import Layout
from ..spec.convolution import Convolution, Windows, windows_of
from ..spec.epilogues import AFFINE, RESIDUAL, Epilogue
from . import tracing
from .epilogues import Candidate, fuse_epilogues
from .graphs import arguments, fake, first_input, match, only_user, packet, replace
from .library import LaidOut, are_alike, as_hinted
from .sizes import is_whole, shape_of

aten = torch.ops.aten

_ONE_TAP = windows_of([1], [1], [0], [1])


def _as_images_layout(layout: Layout) -> Layout:
    """Gives a signal, which is (batch, channels, width), a height of 1."""
    if len(layout.shape) == 4:
        return layout
    (images, channels, width), (*leading, step), dtype = layout
    return Layout((images, channels, 1, width), (*leading, width * step, step), dtype)


@dataclasses.dataclass(frozen=True)
class Convolved(LaidOut):
    """A convolution's node, whose arguments are (input, weight, bias, batch norm, residual).

    A batch norm is a scale and a shift in the epilogue. They are worked out in each call, so no
    copy of any weight can go stale. Without a weight, they make a depthwise window of one tap.
    """

    name: str
    how: Convolution
    epilogue: Epilogue = ()
    eps: float = 0.0

    @property
    def __name__(self) -> str:
        return "+".join([self.name, *self.epilogue]).replace(AFFINE, "batch_norm")

    def followed_by(self, step: str, **others: Any) -> "Convolved":
        return dataclasses.replace(self, epilogue=(*self.epilogue, step), **others)

    def __call__(self, backend: Any, layout: Layout, x: Tensor, *others: Any) -> Tensor:
        weight, bias, norm, residual = others
        if norm:
            bias = backend.batch_norm_affine(*norm, bias, self.eps)
        if weight is None:
            weight, bias = bias[0].view(-1, 1, 1, 1), bias[1]
        is_quantised = weight.dtype is torch.uint8
        run = backend.quantised_convolution if is_quantised else backend.convolution_forward
        tensors = as_images(x), as_images(weight), bias
        finish = self.epilogue, None if residual is None else as_images(residual)
        return like(x, run(*tensors, self.how, _as_images_layout(layout), *finish))


@dataclasses.dataclass(frozen=True)
class Pooled(LaidOut):
    """A max pooling's node, whose only argument is the input."""

    windows: Windows

    @property
    def __name__(self) -> str:
        return "max_pool"

    def __call__(self, backend: Any, layout: Layout, x: Tensor) -> Tensor:
        return backend.max_pool(x, self.windows, layout)


def _are_constants(nested: Any) -> bool:
    """Returns whether all the numbers within are plain, and none is symbolic."""
    return all(type(leaf) in (int, bool) for leaf in tracing.leaves(nested))


def _as_convolved(node: Node) -> Convolved | None:
    """Returns our target for the node, if it is a convolution that our kernels should run."""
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
    if is_quantised:
        return Convolved("convolution_int8", how)
    return None if costs.convolution_loses(hinted[1], how) else Convolved("convolution", how)


def _absorb_padding(target: Convolved, x: Node) -> tuple[Convolved, Node]:
    """Returns a target and an input that do without a padded copy, if `x` is padded with zeros.

    Windows read zeros beyond the input on any side. The result's shape says how far they go to the
    right and downwards, so only the left and top margins are noted.
    """
    if x.target is not aten.constant_pad_nd.default or target.how.is_transposed:
        return target, x
    given = tracing.by_name(x.target, x.args, x.kwargs)
    margins = given["pad"]
    adds_zeros = _are_constants(margins) and min(margins, default=0) >= 0 and given["value"] == 0
    if not adds_zeros or len(margins) > 2 * (len(shape_of(x)) - 2):
        return target, x
    left, _, top = [*margins, 0, 0, 0][:3]
    down, across = target.how.windows
    windows = (
        down._replace(padding=down.padding + top),
        across._replace(padding=across.padding + left),
    )
    return dataclasses.replace(target, how=target.how._replace(windows=windows)), given["self"]


def _takes_epilogue(node: Any) -> bool:
    return isinstance(packet(node), Convolved) and not node.target.how.is_transposed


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
    if _takes_epilogue(x) and only_user(x) and not x.args[3]:  # which is an earlier batch norm
        replace(node, x.target.followed_by(AFFINE, eps=eps), *x.args[:3], norm, None)
    else:
        alone = Convolved("batch_norm", Convolution(_ONE_TAP, channels), eps=eps)
        replace(node, alone, x, None, None, norm, None)


def _replace_max_pool(node: Node, given: dict[str, Any]) -> None:
    x, size = given["self"], given["kernel_size"]
    fields = size, given["stride"] or size, given["padding"], given["dilation"]
    if are_alike(x) and len(shape_of(x)) == 4 and _are_constants(fields):
        pairs = [[field[0], field[-1]] for field in fields]  # one number stands for both axes
        replace(node, Pooled(windows_of(*pairs)), x)


def _convolution_for(candidate: Candidate) -> Node | None:
    """Returns the convolution that can take this step. Its residual may have any strides."""
    node, step, sums, operand = candidate
    if not (_takes_epilogue(sums) and is_whole(fake(node))):
        return None
    is_residual = step == RESIDUAL and shape_of(operand) == shape_of(sums)
    return sums if operand is None or is_residual else None


def find_convolutions(graph: Graph) -> None:
    """Puts convolutions, batch norms and max pooling on our kernels.

    A convolution absorbs the padding before it, and the batch norm, residual and activation after.
    """
    for node in list(graph.nodes):
        if target := _as_convolved(node):
            target, x = _absorb_padding(target, first_input(node))
            replace(node, target, x, *node.args[1:3], None, None)
        elif given := _first_result_of(node, tracing.INFERENCE_NORM):
            _replace_batch_norm(node, given)
        elif given := _first_result_of(node, aten.max_pool2d_with_indices.default):
            _replace_max_pool(node, given)
    fuse_epilogues(graph, _convolution_for)
