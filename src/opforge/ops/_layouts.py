"""The layouts that stock gives to the results of elementwise operators."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor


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
