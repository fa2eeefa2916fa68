"""Nodes whose result is put together from parts, each of which a loop copies or fills."""

from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.fx import Node

from . import formulas, tracing
from .graphs import packet
from .loops import Loop
from .sizes import Size, SymbolicView, plain

aten = torch.ops.aten

Part = tuple[SymbolicView | float, SymbolicView]  # a source, and where it goes


def _narrowed(
    view: SymbolicView, axis: int, start: Size, length: Size, step: int = 1
) -> SymbolicView:
    shape = list(view.shape)
    shape[axis] = length
    strides = list(view.strides)
    strides[axis] = plain(strides[axis] * step)
    offset = plain(view.offset + start * view.strides[axis])
    return view._replace(shape=tuple(shape), strides=tuple(strides), offset=offset)


def _joined(out: SymbolicView, tensors: list[SymbolicView], dim: int) -> Iterator[Part]:
    start = 0
    for source in tensors:
        if source.numel != 0 and len(source.shape) == len(out.shape):  # an empty one joins anything
            yield source, _narrowed(out, dim, start, source.shape[dim])
            start += source.shape[dim]


def _with_slice(
    out: SymbolicView, around: Any, part: SymbolicView, dim: int, start: Any, step: Any
) -> Iterator[Part]:
    if type(start := start or 0) is not int or type(step) is not int:
        raise formulas.Unsupported
    first = start if start >= 0 else plain(sympy.Max(out.shape[dim] + start, 0))
    if part.shape != out.shape:
        yield around, out
    yield part, _narrowed(out, dim, first, part.shape[dim], step)


def _with_row(
    out: SymbolicView, around: Any, part: SymbolicView, dim: int, index: Any
) -> Iterator[Part]:
    axis = dim % len(out.shape)
    shape, strides = ((*sizes[:axis], 1, *sizes[axis:]) for sizes in (part.shape, part.strides))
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


def _loop(
    name: str, source: SymbolicView | float, part: SymbolicView
) -> tuple[Loop, list[SymbolicView], SymbolicView]:
    if not isinstance(source, SymbolicView):
        return Loop(name, part.shape, 0, [formulas.number(source, part.dtype)], []), [], part
    value = formulas.load(name, source.dtype, source.strides_over(part.shape))
    value = value if source.dtype is part.dtype else formulas.cast(value, part.dtype)
    return Loop(name, part.shape, 0, [value], [name]), [source], part


def parts(
    node: Node, out: Any, resolved: Callable[[Any], Any]
) -> list[tuple[Loop, list[SymbolicView], SymbolicView]]:
    """Returns each loop with its inputs and its result, or none if the node is of another kind."""
    if packet(node) not in _ASSEMBLED or not formulas.has_usual_tensors(node):
        return []
    args = resolved(list(tracing.by_name(node.target, node.args, node.kwargs).values()))
    try:
        return [
            _loop(packet(node).__name__, *part) for part in _ASSEMBLED[packet(node)](out, *args)
        ]
    except formulas.Unsupported:
        return []
