"""The axes of tensors that a kernel walks together, each with strides of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each tensor


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]], count: int) -> list[Axis]:
    """The fewest axes that give the same elements in order, after axes of 1 to make up `count`."""
    axes: list[Axis] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        continues = axes and axes[-1].strides == tuple(size * step for step in steps)
        axes.append(Axis(size * (axes.pop().size if continues else 1), tuple(steps)))
    return [Axis(1, (0,) * len(strides))] * (count - len(axes)) + axes


def with_adjacent_columns(tensor: Tensor, width: int | None = None) -> Tensor:
    """Copied only if need be. With a `width`, its last axis is broadcast to that."""
    if width is not None and tensor.shape[-1:] != (width,):
        tensor = tensor.expand(*tensor.shape[:-1], width)
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
