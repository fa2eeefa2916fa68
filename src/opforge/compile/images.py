"""The pass that finds convolutions and pooling, with all that can join their kernels."""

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
from .graphs import arguments, fake, first_input, match, only_user, packet, replace
from .library import LaidOut, activation_of, are_alike, as_hinted
from .sizes import is_whole, shape_of

aten = torch.ops.aten

_ONE_TAP = windows_of([1], [1], [0], [1])


def _of_images(layout: Layout) -> Layout:
    if len(layout.shape) == 4:
        return layout
    (images, channels, width), (*leading, step), dtype = layout
    return Layout((images, channels, 1, width), (*leading, width * step, step), dtype)


@dataclasses.dataclass(frozen=True)
class Convolved(LaidOut):
    """Takes (input, weight, bias, a batch norm's tensors, residual).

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
        return like(x, run(*tensors, self.how, _of_images(layout), *finish))


@dataclasses.dataclass(frozen=True)
class Pooled(LaidOut):
    windows: Windows

    @property
    def __name__(self) -> str:
        return "max_pool"

    def __call__(self, backend: Any, layout: Layout, x: Tensor) -> Tensor:
        return backend.max_pool(x, self.windows, layout)


def _are_known(nested: Any) -> bool:
    return all(type(each) in (int, bool) for each in tracing.leaves(nested))


def _as_convolved(node: Node) -> Convolved | None:
    is_quantised = node.target is _quantised.convolution.overload
    if not (is_quantised or node.target is aten.convolution.default) or not is_whole(fake(node)):
        return None
    x, weight, bias, *options = arguments(node)
    floats = [each for each in (x, None if is_quantised else weight, bias) if each]
    if not are_alike(node, *floats) or not _are_known([options, shape_of(weight)]):
        return None
    hinted: list[Any] = [each and as_hinted(each) for each in (x, weight, bias)]
    check: Any = _quantised.checked_convolution if is_quantised else _convolution.checked_call
    try:
        how, _ = check(*hinted, *options)
    except ArgumentError:
        return None
    if is_quantised:
        return Convolved("convolution_int8", how)
    return None if costs.convolution_loses(hinted[1], how) else Convolved("convolution", how)


def _without_padding(own: Convolved, x: Node) -> tuple[Convolved, Node]:
    """Windows read zeros beyond the input on any side, so padding needs no copy."""
    if x.target is not aten.constant_pad_nd.default or own.how.is_transposed:
        return own, x
    given = tracing.by_name(x.target, x.args, x.kwargs)
    margins, (down, across) = given["pad"], own.how.windows
    is_plain = _are_known(margins) and min(margins, default=0) >= 0 and given["value"] == 0
    if not is_plain or len(margins) > 2 * (len(shape_of(x)) - 2):
        return own, x
    left, _, top = [*margins, 0, 0, 0][:3]
    windows = (
        down._replace(padding=down.padding + top),
        across._replace(padding=across.padding + left),
    )
    return dataclasses.replace(own, how=own.how._replace(windows=windows)), given["self"]


def _is_open(node: Any) -> bool:
    """Whether it is a convolution that can take one more step for its only user."""
    is_plain = isinstance(packet(node), Convolved) and not node.target.how.is_transposed
    return is_plain and bool(only_user(node))


def _first_result_of(node: Node, target: Any) -> dict[str, Any] | None:
    """The arguments of the call that this node is the only used result of."""
    call = (match((operator.getitem, "call", 0), node) or {}).get("call")
    if not (call and call.target is target and only_user(call) and is_whole(fake(node))):
        return None
    return tracing.by_name(target, call.args, call.kwargs)


def _fuse_norm(node: Node, given: dict[str, Any]) -> None:
    x, eps, shape = given["input"], given["eps"], shape_of(node)
    norm = [given[each] for each in ("running_mean", "running_var", "weight", "bias")]
    vectors = [each for each in norm if each]
    if not (are_alike(node, x) and are_alike(*vectors) and len(shape) in (3, 4)):
        return
    if (type(eps), type(shape[1])) != (float, int) or {*map(shape_of, vectors)} != {shape[1:2]}:
        return
    if _is_open(x) and not (x.target.epilogue or x.args[3]):
        replace(node, x.target.followed_by(AFFINE, eps=eps), *x.args[:3], norm, None)
    else:
        alone = Convolved("batch_norm", Convolution(_ONE_TAP, shape[1]), eps=eps)
        replace(node, alone, x, None, None, norm, None)


def _fuse_pool(node: Node, given: dict[str, Any]) -> None:
    x, size = given["self"], given["kernel_size"]
    fields = size, given["stride"] or size, given["padding"], given["dilation"]
    if are_alike(x) and len(shape_of(x)) == 4 and _are_known(fields):
        replace(node, Pooled(windows_of(*[([*each] * 2)[:2] for each in fields])), x)


def _fuse_step(node: Node) -> None:
    args = arguments(node)
    if (name := activation_of(node)) and _is_open(args[0]):
        replace(node, args[0].target.followed_by(name), *args[0].args)
    elif node.target is aten.add.Tensor and not node.kwargs and are_alike(node, *args):
        for own, other in args[::-1], args:
            is_free = _is_open(own) and own.args[-1] is None and own is not other
            if is_free and shape_of(own) == shape_of(other):
                return replace(node, own.target.followed_by(RESIDUAL), *own.args[:-1], other)


def find_convolutions(graph: Graph) -> None:
    """With the padding before them, and the batch norm, the residual and the activation after."""
    for node in list(graph.nodes):
        if own := _as_convolved(node):
            own, x = _without_padding(own, first_input(node))
            replace(node, own, x, *node.args[1:3], None, None)
        elif given := _first_result_of(node, tracing.INFERENCE_NORM):
            _fuse_norm(node, given)
        elif given := _first_result_of(node, aten.max_pool2d_with_indices.default):
            _fuse_pool(node, given)
        elif node.op == "call_function" and is_whole(fake(node)):
            _fuse_step(node)
