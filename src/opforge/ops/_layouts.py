"""The layouts that stock gives to the results of elementwise operators."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor


def _ranked(numbers: Sequence[int], least: int) -> list[int]:
    """Returns the smallest numbers that compare as these do, with each other and with `least`."""
    return [least + sorted({least, *numbers}).index(number) for number in numbers]


@lru_cache(maxsize=256)
def _order(shape: Sequence[int], *strides: Sequence[int]) -> list[int]:
    """Returns the axes of stock's result as they lie in memory, outermost first.

    Stock's rule only compares sizes and strides, so a product of miniatures gives the answer.
    """
    small = [
        torch.empty_strided(_ranked(shape, 1), _ranked(own, 0), dtype=torch.uint8, device="cpu")
        for own in strides
    ]
    steps = (small[0] * small[-1]).stride()
    return sorted(range(len(shape)), key=lambda axis: (-steps[axis], shape[axis] == 1))


def in_memory_order(run: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
    """Runs an elementwise function of one or two tensors. Its results lie as stock's would."""
    if tensors[0].is_contiguous():
        return run(*tensors)
    order = _order(tensors[0].shape, *map(Tensor.stride, tensors))
    back = sorted(range(len(order)), key=order.__getitem__)
    results = run(*(tensor.permute(order) for tensor in tensors))
    return [result.permute(back) for result in results]
