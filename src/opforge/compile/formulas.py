"""What each pointwise operator, reduction and lookup of aten is, as terms of a formula."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..dispatch.checks import INDICES
from ..dispatch.routing import KERNEL_DTYPES
from ..program.kinds import fits
from . import tracing
from .graphs import fake, first_input, is_view, packet
from .sizes import Size, SymbolicView, broadcast_strides, is_ordinary, is_whole, shape_of, size_of

aten = torch.ops.aten

DTYPES = (*KERNEL_DTYPES, torch.bool, torch.int32, torch.int64)


class Unsupported(Exception):
    """The node has no formula."""


class Read(NamedTuple):
    """An operand, with strides over the loop's shape. Without a node, it is its own offsets."""

    node: Node | str | None
    strides: tuple[Size, ...]


@dataclass(frozen=True, eq=False)
class Expression:
    """A `spec.formulas.Term` as a tree, with `Read`s and sizes in place of their numbers."""

    operator: str
    dtype: torch.dtype
    inputs: tuple["Expression", ...] = ()
    constant: Any = None


def _in_registers(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


def cast(value: Expression, dtype: torch.dtype) -> Expression:
    return (
        value if value.dtype is dtype else Expression("cast", _in_registers(dtype), (value,), dtype)
    )


def number(value: Any, dtype: torch.dtype) -> Expression:
    """Returns a Python number or a symbolic size, rounded to `dtype`."""
    if type(value) not in (bool, int, float):
        if not getattr(value, "is_integer", False):
            raise Unsupported
        return cast(Expression("size", torch.int64, constant=value), dtype)
    if not fits(value, dtype):
        raise Unsupported
    wide = _in_registers(dtype)
    kind: Any = {torch.float32: float, torch.bool: lambda truth: int(bool(truth))}.get(wide, int)
    return cast(Expression("number", wide, constant=repr(kind(value))), dtype)


def load(node: Node | str | None, dtype: torch.dtype, strides: Sequence[Size]) -> Expression:
    return Expression("load", _in_registers(dtype), constant=Read(node, tuple(strides)))


_FILLS = {
    **dict.fromkeys([aten.zeros, aten.zeros_like, aten.new_zeros], 0),
    **dict.fromkeys([aten.ones, aten.ones_like, aten.new_ones], 1),
}


def _fill_of(node: Node) -> Any:
    """Returns the number that a node has in every element, or None."""
    if (
        packet(node) in (aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)
        or node.target is aten.fill.Scalar
    ):
        return node.args[-1]
    return _FILLS.get(packet(node))


def _stand_in(value: Any) -> Any:
    """Returns a value that promotes as this one does. A fake would ask about its sizes."""
    if isinstance(value := fake(value), torch.SymFloat | torch.SymBool):
        raise Unsupported
    if isinstance(value, Tensor):
        return torch.empty([1][: value.dim()], dtype=value.dtype, device="meta")
    return 1 if isinstance(value, torch.SymInt) else value


class Builder:
    """Makes one node's expression. Calling it applies an operator in the node's own dtype."""

    def __init__(self, node: Node, shape: Sequence[Size], known: dict[Node, Expression]) -> None:
        self.node = node
        self.shape = shape
        self.dtype = fake(node).dtype
        self._known = known  # the nodes that the same loop computes

    def _tensor(self, node: Node) -> Expression:
        if node in self._known:
            return self._known[node]
        source = node
        while is_view(source):
            source = first_input(source)
        if (fill := _fill_of(source)) is not None:
            return self.operand(fill, fake(node).dtype)
        return load(node, fake(node).dtype, broadcast_strides(fake(node), self.shape))

    def operand(self, value: Any, dtype: torch.dtype) -> Expression:
        if isinstance(value, Expression):
            return value
        if not isinstance(fake(value), Tensor):
            return number(size_of(fake(value)), dtype)
        is_exact = fake(value).dtype is dtype
        return self._tensor(value) if is_exact else cast(self._tensor(value), dtype)

    def unrounded(self, value: Any) -> Expression:
        """Returns an operand that stock keeps in float32 beside 16-bit tensors."""
        return self.operand(value, _in_registers(self.dtype))

    def factor(self, value: Any) -> Any:
        """Returns the second operand of `mul` or `div`, unrounded if it is one number."""
        is_single = not isinstance(fake(value), Tensor) or SymbolicView.of(fake(value)).numel == 1
        return self.unrounded(value) if is_single else value

    def __call__(self, operator: str, *values: Any, dtype: Any = None) -> Expression:
        dtype = dtype or self.dtype
        is_logical = operator in ("and_", "or_", "xor", "invert")
        if (dtype is torch.bool and not is_logical) or (is_logical and dtype.is_floating_point):
            raise Unsupported
        return Expression(
            operator, _in_registers(dtype), tuple(self.operand(value, dtype) for value in values)
        )

    def compare(self, operator: str, *values: Any) -> Expression:
        dtype = torch.result_type(*map(_stand_in, values))
        dtype = torch.int32 if dtype is torch.bool else dtype
        if dtype not in DTYPES:
            raise Unsupported
        return Expression(
            operator, torch.bool, tuple(self.operand(value, dtype) for value in values)
        )

    def where(self, condition: Any, *values: Any) -> Expression:
        inputs = (
            self.operand(condition, torch.bool),
            *(self.operand(value, self.dtype) for value in values),
        )
        return Expression("where", _in_registers(self.dtype), inputs)

    def scaled(self, value: Any, alpha: Any) -> Any:
        return value if alpha == 1 else self("mul", value, alpha)

    def lookup(
        self,
        table: Node,
        strides: Sequence[Size],
        *indices: tuple[Node, Sequence[Size], int],
        wraps: bool = False,
    ) -> Expression:
        """Returns the elements of a table that indices pick.

        Each index is a tensor, its strides over the loop, and the table's axis that it picks along.
        """
        view = SymbolicView.of(fake(table))
        offsets = []
        for index, index_strides, axis in indices:
            if fake(index).dtype not in INDICES or not view.shape or view.numel == 0:
                raise Unsupported
            loaded = cast(load(index, fake(index).dtype, index_strides), torch.int64)
            bounds = view.shape[axis], view.strides[axis], wraps
            offsets.append(Expression("offset", torch.int64, (loaded,), bounds))
        while len(offsets) > 1:
            offsets.append(Expression("add", torch.int64, (offsets.pop(), offsets.pop())))
        return Expression(
            "lookup", _in_registers(view.dtype), tuple(offsets), Read(table, tuple(strides))
        )


def _power(f: Builder, x: Any, exponent: Any) -> Expression:
    if type(exponent) not in (int, float) or (exponent < 0 and not f.dtype.is_floating_point):
        raise Unsupported
    if exponent in (-0.5, -1, -2):
        return f("truediv", 1.0, _power(f, x, -exponent))
    if exponent not in (0.5, 1, 2, 3):
        raise Unsupported
    base = f.operand(x, f.dtype)
    if exponent in (0.5, 1):
        return base if exponent == 1 else f("sqrt", base)
    return f("mul", base if exponent == 2 else f("mul", base, base), base)


def _clamp(f: Builder, x: Any, min: Any = None, max: Any = None) -> Expression:
    """Clamps x, which comes second so that it wins a tie: -0 then stays -0, as in stock."""
    x = x if min is None else f("maximum", min, x)
    return f.operand(x, f.dtype) if max is None else f("minimum", max, x)


def _arange(f: Builder, *args: Any, **_: Any) -> Expression:
    start, step = (0, 1) if len(args) == 1 else (args[0], (*args, 1)[2])
    scaled = f("mul", load(None, torch.int64, [1]), step, dtype=torch.int64)
    return cast(f("add", scaled, start, dtype=torch.int64), f.dtype)


def _strides(node: Node) -> tuple[Size, ...]:
    return SymbolicView.of(fake(node)).strides_over(shape_of(node))


def _indexed(f: Builder, x: Node, first: int, indices: Sequence[Node], wraps: bool) -> Expression:
    """Returns a lookup whose axes are x's before `first`, the indices' own, and the rest of x's."""
    before, after = _strides(x)[:first], _strides(x)[first + len(indices) :]
    middle = f.shape[first : len(f.shape) - len(after)]
    spread = [
        (*[0] * first, *broadcast_strides(fake(index), middle), *[0] * len(after))
        for index in indices
    ]
    picks = zip(indices, spread, range(first, first + len(indices)), strict=True)
    return f.lookup(x, (*before, *[0] * len(middle), *after), *picks, wraps=wraps)


def _index(f: Builder, x: Node, indices: Sequence[Node | None]) -> Expression:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if not axes or axes[-1] - axes[0] >= len(axes):
        raise Unsupported
    return _indexed(f, x, axes[0], [index for index in indices if index is not None], True)


def _index_select(f: Builder, x: Node, dim: int, index: Node) -> Expression:
    if not shape_of(x):
        raise Unsupported
    return _indexed(f, x, dim % len(shape_of(x)), [index], False)


def _gather(f: Builder, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Expression:
    if not f.shape or len(f.shape) != len(shape_of(x)):
        raise Unsupported
    strides = [0 if axis == dim % len(f.shape) else step for axis, step in enumerate(_strides(x))]
    return f.lookup(x, strides, (index, _strides(index), dim))


def _summed(f: Builder, x: Node, *_: Any, **__: Any) -> Expression:
    return f("sum", x)


def _mean(f: Builder, x: Node, *_: Any, **__: Any) -> Expression:
    count = math.prod(f.shape[len(f.shape) - reduced_axes(f.node) :])
    return f("truediv", f("sum", x), f.unrounded(count))


def _amax(f: Builder, x: Node, *_: Any) -> Expression:
    if not f.dtype.is_floating_point:
        raise Unsupported
    return f("amax", x)


def _gelu_name(approximate: str) -> str:
    return "gelu_tanh" if approximate == "tanh" else "gelu"


def _plain(operator: str, dtype: Any = None) -> Callable[..., Expression]:
    return lambda f, *values: f(operator, *values, dtype=dtype)


def _comparison(operator: str) -> Callable[..., Expression]:
    return lambda f, *values: f.compare(operator, *values)


def _copy(f: Builder, x: Node, *_: Any, **__: Any) -> Expression:
    return f.operand(x, f.dtype)


def _divide(f: Builder, a: Any, b: Any, rounding_mode: Any = None) -> Expression:
    if rounding_mode:
        raise Unsupported
    return f("truediv", a, f.factor(b))


def _leaky_relu(f: Builder, x: Node, negative_slope: Any = 0.01) -> Expression:
    return f.where(f.compare("gt", x, 0), x, f("mul", x, f.unrounded(negative_slope)))


def _threshold_backward(f: Builder, grad: Node, x: Node, threshold: Any) -> Expression:
    is_cut = Expression("le", torch.bool, (f.operand(x, f.dtype), f.unrounded(threshold)))
    return f.where(is_cut, 0, grad)


_LOGIC = {"and": "and_", "or": "or_", "xor": "xor", "not": "invert"}
_NAMESAKES = (
    "neg abs floor maximum minimum sqrt exp log erf sin cos sigmoid tanh silu silu_backward"
)
_LOOKUPS: dict[Any, Callable[..., Expression]] = {
    aten.embedding: lambda f, weight, indices, *_: _indexed(f, weight, 0, [indices], False),
    aten.index: _index,
    aten._unsafe_index: _index,  # of which resizing an image is made
    aten.index_select: _index_select,
    aten.gather: _gather,
}
_REDUCTIONS: dict[Any, Callable[..., Expression]] = {
    aten.sum: _summed,
    aten.mean: _mean,
    aten.amax: _amax,
}
_FORMULAS: dict[Any, Callable[..., Expression]] = {
    **{getattr(aten, name): _plain(name) for name in _NAMESAKES.split()},
    **{getattr(aten, name): _comparison(name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{getattr(aten, f"bitwise_{name}"): _plain(own) for name, own in _LOGIC.items()},
    **{getattr(aten, f"logical_{name}"): _plain(own, torch.bool) for name, own in _LOGIC.items()},
    **dict.fromkeys(
        [aten.clone, aten._to_copy, aten.lift_fresh_copy, torch.ops.prims.convert_element_type],
        _copy,
    ),
    **_LOOKUPS,
    **_REDUCTIONS,
    aten.copy: lambda f, _, source, *__: f.operand(source, f.dtype),
    aten.add: lambda f, a, b, alpha=1: f("add", a, f.scaled(b, alpha)),
    aten.sub: lambda f, a, b, alpha=1: f("sub", a, f.scaled(b, alpha)),
    aten.rsub: lambda f, a, b, alpha=1: f("sub", b, f.scaled(a, alpha)),
    aten.mul: lambda f, a, b: f("mul", a, f.factor(b)),
    aten.div: _divide,
    aten.reciprocal: lambda f, x: _power(f, x, -1),
    aten.rsqrt: lambda f, x: _power(f, x, -0.5),
    aten.pow: _power,
    aten.relu: lambda f, x: _clamp(f, x, 0),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda f, x, max: _clamp(f, x, None, max),
    aten.hardtanh: lambda f, x, min=-1, max=1: _clamp(f, x, min, max),
    aten.where: Builder.where,
    aten.masked_fill: lambda f, x, mask, value: f.where(mask, value, x),
    aten.leaky_relu: _leaky_relu,
    aten.hardswish: lambda f, x: f("truediv", f("mul", x, _clamp(f, f("add", x, 3), 0, 6)), 6),
    aten.gelu: lambda f, x, approximate="none": f(_gelu_name(approximate), x),
    aten.gelu_backward: lambda f, grad, x, approximate="none": f(
        f"{_gelu_name(approximate)}_backward", grad, x
    ),
    aten.threshold_backward: _threshold_backward,
    aten.tanh_backward: lambda f, grad, y: f("mul", grad, f("sub", 1, f("mul", y, y))),
    aten.sigmoid_backward: lambda f, grad, y: f("mul", f("mul", grad, f("sub", 1, y)), y),
    aten.arange: _arange,
}


def is_lookup(node: Node) -> bool:
    return packet(node) in _LOOKUPS


def reduced_axes(node: Node) -> int:
    """Returns how many of its input's last axes a node reduces."""
    if packet(node) not in _REDUCTIONS:
        return 0
    rank = len(shape_of(first_input(node)))
    dim = tracing.by_name(node.target, node.args, node.kwargs).get("dim")
    axes = sorted(axis % rank for axis in dim) if dim and rank else [*range(rank)]
    if not axes or axes != [*range(rank - len(axes), rank)]:
        raise Unsupported
    return len(axes)


def has_usual_tensors(node: Node) -> bool:
    """Returns whether a formula could read a node's arguments and write its result."""
    values = map(fake, (node, *node.all_input_nodes))
    tensors = [value for value in values if isinstance(value, Tensor)]
    are_usual = all(is_ordinary(tensor) and tensor.dtype in DTYPES for tensor in tensors)
    return are_usual and is_whole(fake(node))


def expression(node: Node, shape: Sequence[Size], known: dict[Node, Expression]) -> Expression:
    """Returns the node's value in a loop over this shape, rounded to its dtype."""
    if not has_usual_tensors(node):
        raise Unsupported
    f = Builder(node, shape, known)
    if (fill := _fill_of(node)) is not None:
        return f.operand(fill, f.dtype)
    if packet(node) not in _FORMULAS:
        raise Unsupported
    return cast(_FORMULAS[packet(node)](f, *node.args, **node.kwargs), f.dtype)
