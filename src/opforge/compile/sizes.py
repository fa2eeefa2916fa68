"""Sizes that may be symbolic, and where a graph's tensors lie.

A size is an int or a SymPy expression. Comparing two of them asks whether they are the same for
every call, and so never leaves a guard, as comparing PyTorch's `SymInt`s would.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..program.records import BufferView
from ..program.strided import is_ordinary

Size = Any
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def plain(size: Size) -> Size:
    """Returns an expression without symbols as Python's own number, and all else as it is."""
    if isinstance(size, sympy.Basic) and not size.free_symbols:
        return int(size) if size.is_Integer else float(size) if size.is_number else bool(size)
    return size


def size_of(value: Any) -> Size:
    return plain(value.node.expr) if isinstance(value, SYMBOLIC) else value


def specialised(value: Any) -> Any:
    """Returns a symbolic number that guards have fixed as Python's own, and all else as it is."""
    return value if isinstance(known := size_of(value), sympy.Basic) else known


def hint(value: Any) -> Any:
    """Returns what a `SymInt` was in the call being compiled, or None if it depends on data."""
    return value.node.hint if isinstance(value, SYMBOLIC) else value


def same(first: Size, second: Size) -> bool:
    if first == second or (type(first) is int and type(second) is int):
        return first == second
    return sympy.expand(first - second) == 0


def shape_of(node: Node) -> tuple[Size, ...]:
    return tuple(map(size_of, node.meta["val"].shape))


class SymbolicView(BufferView):
    """A view whose sizes are still SymPy's."""

    @staticmethod
    def of(fake: Tensor, buffer: int = -1, offset: Size = 0) -> "SymbolicView":
        shape = tuple(map(size_of, fake.shape))
        return SymbolicView(buffer, fake.dtype, shape, tuple(map(size_of, fake.stride())), offset)

    @property
    def numel(self) -> Size:
        return plain(math.prod(self.shape))

    def strides_over(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        """Returns strides for this shape. Only a size that is the constant 1 is repeated."""
        own = [
            0 if size == 1 else step for size, step in zip(self.shape, self.strides, strict=True)
        ]
        return (*[0] * (len(shape) - len(own)), *own)


def _broadcast_stride(size: Any, stride: Any, wanted: Size) -> Size:
    if hint(size) != 1:  # so tracing has guarded that it is the wanted size
        return size_of(stride)
    if statically_known_true(size == 1):
        return 0
    if same(size_of(size), wanted):
        return size_of(stride)
    return size_of(stride) * sympy.Min(size_of(size) - 1, 1)


def broadcast_strides(fake: Tensor, shape: Sequence[Size]) -> tuple[Size, ...]:
    """Returns the strides that broadcast a tensor to this shape, in every call of its graph.

    A derived size such as `s // 7` keeps its expression even where a guard says that it is 1.
    """
    missing = len(shape) - fake.dim()
    axes = zip(fake.shape, fake.stride(), shape[missing:], strict=True)
    return (*[0] * missing, *(_broadcast_stride(*axis) for axis in axes))


def is_dense(view: SymbolicView, order: Sequence[int]) -> bool:
    """Returns whether a view has no gaps, with its axes in this order, outermost first."""
    expected: Size = 1
    for axis in reversed(order):
        if view.shape[axis] != 1 and not same_stride(view.strides[axis], expected, view.shape):
            return False
        expected *= view.shape[axis]
    return True


def is_contiguous(node: Node) -> bool:
    view = SymbolicView.of(node.meta["val"])
    return is_dense(view, range(len(view.shape)))


def same_stride(first: Size, second: Size, shape: tuple[Size, ...]) -> bool:
    """Returns whether two strides are equal in every call in which this shape is not empty."""
    return same(without_floors(first, shape), without_floors(second, shape))


def _is_factor(part: Size, size: Size) -> bool:
    """Returns whether `part` is at least 1 whenever `size` is."""
    if not isinstance(size, sympy.Basic):
        return False
    rest = sympy.S.One if part == size else sympy.cancel(size / part)
    return bool(rest.is_integer and rest.is_nonnegative)


@lru_cache(maxsize=4096)
def without_floors(stride: Size, shape: tuple[Size, ...]) -> Size:
    """Simplifies a stride for the calls in which this shape is not empty.

    PyTorch writes `Max(1, size)` for a size in a stride. A `Max` of anything but a factor of this
    shape may be the model's own, and stays.
    """
    if type(stride) is int:
        return stride

    def unfloored(floor: Any) -> Size:
        inner = next(operand for operand in floor.args if operand != 1)
        return inner if any(_is_factor(inner, size) for size in shape) else floor

    return stride.replace(
        lambda part: type(part).__name__ == "Max" and len(part.args) == 2 and 1 in part.args,
        unfloored,
    )


def memory_order(fake: Tensor) -> list[int]:
    """Returns a tensor's axes, outermost first."""
    return sorted(range(fake.dim()), key=lambda axis: -hint(fake.stride(axis)))


def is_whole(fake: Any) -> bool:
    """Returns whether a kernel's result can lie as this fake tensor does."""
    if not is_ordinary(fake) or size_of(fake.storage_offset()) != 0:
        return False
    view = SymbolicView.of(fake)
    return view.numel == 0 or is_dense(view, memory_order(fake))


def lie_alike(first: Tensor, second: Tensor) -> bool:
    """Returns whether two fakes have the same dtype, shape and strides in every call."""
    one, other = SymbolicView.of(first), SymbolicView.of(second)
    if one.dtype is not other.dtype or one.shape != other.shape:
        return False
    strides = zip(one.strides_over(one.shape), other.strides_over(one.shape), strict=True)
    return all(same_stride(*pair, one.shape) for pair in strides)


def has_overlapping_windows(fake: Tensor) -> bool:
    """Returns whether axes that are not broadcast may share elements, as those of `unfold` do."""
    axes = [
        (hint(stride), hint(size)) for stride, size in zip(fake.stride(), fake.shape, strict=True)
    ]
    last = 0  # the offset of the last element along the inner axes
    for stride, size in sorted(axis for axis in axes if all(axis) and axis[1] > 1):
        if stride <= last:
            return True
        last += stride * (size - 1)
    return False


def is_self_overlapping(fake: Tensor) -> bool:
    """Returns whether two of a tensor's elements may have the same address."""
    axes = zip(fake.shape, fake.stride(), strict=True)
    is_broadcast = any(hint(size) > 1 and not hint(stride) for size, stride in axes)
    return is_broadcast or has_overlapping_windows(fake)
