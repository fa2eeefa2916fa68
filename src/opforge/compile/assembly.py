"""Nodes whose result is put together from parts, each of which a loop copies or fills."""

from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.fx import Node

from . import formulas, tracing
from .graphs import fake, packet
from .loops import Loop
from .sizes import Size, View, is_ordinary, is_whole, plain

aten = torch.ops.aten

Part = tuple[View | float, View]  # a source, and where it goes


def _narrowed(view: View, axis: int, start: Size, length: Size, step: int = 1) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape[axis], strides[axis] = length, plain(strides[axis] * step)
    offset = plain(view.offset + start * view.strides[axis])
    return view._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)


def _joined(out: View, tensors: list[View], dim: int) -> Iterator[Part]:
    start = 0
    for each in tensors:
        if each.numel != 0 and len(each.shape) == len(out.shape):  # an empty vector joins anything
            yield each, _narrowed(out, dim, start, each.shape[dim])
            start += each.shape[dim]


def _with_slice(
    out: View, around: Any, part: View, dim: int, start: Any, step: Any
) -> Iterator[Part]:
    if type(start := start or 0) is not int or type(step) is not int:
        raise formulas.Unsupported
    first = start if start >= 0 else plain(sympy.Max(out.shape[dim] + start, 0))
    if part.shape != out.shape:
        yield around, out
    yield part, _narrowed(out, dim, first, part.shape[dim], step)


def _with_row(out: View, around: Any, part: View, dim: int, index: Any) -> Iterator[Part]:
    axis = dim % len(out.shape)
    shape, strides = ((*each[:axis], 1, *each[axis:]) for each in (part.shape, part.strides))
    return _with_slice(out, around, part._replace(shape=shape, strides=strides), axis, index, 1)


_ASSEMBLED: dict[Any, Callable[..., Iterator[Part]]] = {
    aten.cat: _joined,
    aten.slice_backward: lambda out, grad, _, dim, start, end, step: _with_slice(
        out, 0, grad, dim, start, step
    ),
    aten.slice_scatter: lambda out, x, part, dim, start, end, step: _with_slice(
        out, x, part, dim, start, step
    ),
    aten.select_backward: lambda out, grad, _, dim, index: _with_row(out, 0, grad, dim, index),
    aten.select_scatter: _with_row,
}


def _loop(name: str, source: View | float, part: View) -> tuple[Loop, list[View], View]:
    if not isinstance(source, View):
        return Loop(name, part.shape, 0, [formulas.number(source, part.dtype)], []), [], part
    value = formulas.load(name, source.dtype, source.strides_over(part.shape))
    value = value if source.dtype is part.dtype else formulas.cast(value, part.dtype)
    return Loop(name, part.shape, 0, [value], [name]), [source], part


def parts(
    node: Node, out: Any, resolved: Callable[[Any], Any]
) -> list[tuple[Loop, list[View], View]]:
    """Each loop with its inputs and its result. None of them, if the node is not of this kind."""
    if packet(node) not in _ASSEMBLED or not is_whole(fake(node)):
        return []
    tensors = [
        each for each in map(fake, (node, *node.all_input_nodes)) if isinstance(each, torch.Tensor)
    ]
    if not all(is_ordinary(each) and each.dtype in formulas.DTYPES for each in tensors):
        return []
    args = resolved(list(tracing.by_name(node.target, node.args, node.kwargs).values()))
    try:
        return [
            _loop(packet(node).__name__, *each) for each in _ASSEMBLED[packet(node)](out, *args)
        ]
    except formulas.Unsupported:
        return []
