"""What the overrides of elementwise and row operators share: stock's layouts, and its `out=`."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..runtime import internals


def by_out_form(name: str, overload: str = "out") -> Callable[..., Tensor]:
    """A detour for an operator whose result has the common dtype of its tensors."""
    op = internals.find_overload(torch.ops.aten, f"{name}.{overload}")
    out = internals.parameter_names(op)[-1]

    def detour(first: Tensor, *others: Any, **kwargs: Any) -> Tensor:
        if any(isinstance(each, Tensor) and each.dtype != first.dtype for each in others):
            raise RuntimeError("the out form would cast the result")
        return op(first, *others, **kwargs, **{out: first.new_empty(0)})

    return detour


def _ranked(numbers: Sequence[int], least: int) -> list[int]:
    """The smallest numbers that compare as these do, with each other and with `least`."""
    return [least + sorted({least, *numbers}).index(number) for number in numbers]


@lru_cache(maxsize=256)
def _order(shape: Sequence[int], *strides: Sequence[int]) -> list[int]:
    """The axes of stock's result, outermost first.

    Its rule only compares sizes and strides, so a product of miniatures gives the answer.
    """
    small = [
        torch.empty_strided(_ranked(shape, 1), _ranked(each, 0), dtype=torch.uint8, device="cpu")
        for each in strides
    ]
    steps = (small[0] * small[-1]).stride()
    return sorted(range(len(shape)), key=lambda axis: (-steps[axis], shape[axis] == 1))


def in_memory_order(run: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
    """Runs an elementwise function of one or two tensors. Its results lie as stock's would."""
    if tensors[0].is_contiguous():
        return run(*tensors)
    order = _order(tensors[0].shape, *map(Tensor.stride, tensors))
    back = sorted(range(len(order)), key=order.__getitem__)
    return [each.permute(back) for each in run(*(each.permute(order) for each in tensors))]
