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


def _padded(out: SymbolicView, x: SymbolicView, pad: list[Size], value: Any) -> Iterator[Part]:
    """Fills the margins of one axis after another, and copies into what is left."""
    if not all(sympy.sympify(margin).is_nonnegative for margin in pad):
        raise formulas.Unsupported
    if type(value) is float and value.is_integer() and not out.dtype.is_floating_point:
        value = int(value)  # which `F.pad` has made a float
    for index in range(len(pad) // 2):
        axis = -1 - index
        before, after = pad[2 * index : 2 * index + 2]
        for start, length in (0, before), (before + x.shape[axis], after):
            if length != 0:
                yield value, _narrowed(out, axis, start, length)
        out = _narrowed(out, axis, before, x.shape[axis])
    yield x, out


def _rolled(
    out: SymbolicView, x: SymbolicView, shifts: list[Size], dims: list[int]
) -> Iterator[Part]:
    if not dims or not x.shape or len({dim % len(x.shape) for dim in dims}) < len(dims):
        raise formulas.Unsupported
    axis, size = dims[0], x.shape[dims[0]]
    shift = plain(tracing.remainder(shifts[0], sympy.Max(size, 1)))
    for source, target, length in (0, shift, size - shift), (size - shift, 0, shift):
        pair = _narrowed(x, axis, source, length), _narrowed(out, axis, target, length)
        if length != 0:
            yield from _rolled(pair[1], pair[0], shifts[1:], dims[1:]) if dims[1:] else [pair]


_ASSEMBLED: dict[Any, Callable[..., Iterator[Part]]] = {
    aten.constant_pad_nd: _padded,
    aten.roll: _rolled,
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
