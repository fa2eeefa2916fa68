"""Products and convolutions at the default precision, with each element held to its own bound.

An error over a whole tensor hides a small element that has lost all its digits. These cases have
elements of very different sizes, or results that stock PyTorch gets exactly.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..aten import accelerate
from ..dispatch import routing
from ..dispatch.explaining import explain
from ..ops.gemm import _grouped
from .rounding import reproducibly
from .tolerance import worst_element_error

Shape = tuple[int, ...]


class Bilinear(NamedTuple):
    """A function that is linear in an input and in a weight, whose first axis is its outputs."""

    run: Callable[[Tensor, Tensor], Tensor]
    formula: Callable[[Tensor, Tensor], Tensor]
    input: Shape
    weight: Shape


def _in_two_groups(x: Tensor, weight: Tensor) -> Tensor:
    ends = torch.tensor([len(x) // 2, len(x)], dtype=torch.int32)
    return _grouped.grouped_product(x, weight.view(2, -1, x.shape[1]).mT, ends)


def _by_halves(x: Tensor, weight: Tensor) -> Tensor:
    return torch.cat([*map(F.linear, x.chunk(2), weight.chunk(2))])


def _stock(
    function: Callable[..., Tensor], input: Shape, weight: Shape, **options: Any
) -> Bilinear:
    return Bilinear(partial(function, **options), partial(function, **options), input, weight)


# Each is large enough for int16 or for F(4 x 4), if the precision setting allowed them.
PRODUCTS = {
    "npu_linear": Bilinear(ops.npu_linear, F.linear, (300, 270), (280, 270)),
    "linear": _stock(F.linear, (300, 270), (280, 270)),
    "grouped_mm": Bilinear(_in_two_groups, _by_halves, (540, 260), (520, 260)),
    "3 x 3 convolution": _stock(F.conv2d, (2, 35, 17, 18), (40, 35, 3, 3), padding=1),
    "the same on few pixels": _stock(F.conv2d, (1, 50, 9, 8), (33, 50, 3, 3)),
    "strided convolution": _stock(F.conv1d, (1, 90, 1101), (130, 90, 3), stride=2),
}


def _log_normal(shape: Shape) -> Tensor:
    """Returns values that span about five decades, which float16 can hold."""
    return (1.5 * torch.randn(shape)).exp() * torch.randn(shape).sign() / 16


def _with_a_huge_pixel(shape: Shape) -> Tensor:
    """Returns small values, with one row or pixel marked as "no data" in all its features."""
    x = torch.randn(shape) / 1024
    x.movedim(1, -1)[(0, *(size // 2 for size in shape[2:]))] = 500
    return x


def _with_a_huge_element(shape: Shape) -> Tensor:
    x = torch.randn(shape) / 4096
    x[tuple(size // 2 for size in shape)] = 4096
    return x


def _one_impulse(shape: Shape) -> Tensor:
    return (_with_a_huge_element(shape) > 1).float()


def _probabilities(shape: Shape) -> Tensor:
    return (4 * torch.randn(shape)).softmax(1)


def _selection(shape: Shape) -> Tensor:
    """Returns weights that give each output a single 1."""
    terms = math.prod(shape[1:])
    return F.one_hot(torch.randint(terms, shape[:1]), terms).view(shape).float()


def _masked(shape: Shape) -> Tensor:
    """Returns weights that ignore the end of their last axis, as a causal filter does."""
    return torch.randn(shape) * (torch.arange(shape[-1]) < shape[-1] * 2 // 3)


def _masked_in_a_few_channels(shape: Shape) -> Tensor:
    weight = torch.randn(shape)
    weight[:, :3] *= _masked(shape)[:, :3] != 0
    return weight


def _in_a_few_channels(shape: Shape) -> Tensor:
    x = _with_a_huge_pixel(shape)
    x[:, 3:] = 0
    return x


def _rare_ones(shape: Shape) -> Tensor:
    return (torch.rand(shape[0], 1, *shape[2:]) < 0.03).expand(shape).float()


def _whole_numbers(*choices: int) -> Callable[[Shape], Tensor]:
    return lambda shape: torch.tensor(choices)[torch.randint(len(choices), shape)].float()


class Data(NamedTuple):
    """The makers of an input and a weight. The result's gradient is made as the input is."""

    input: Callable[[Shape], Tensor]
    weight: Callable[[Shape], Tensor]
    exact_results: int = 0  # of the result, the input's gradient and the weight's, in that order


DATA = {
    "values of many sizes": Data(_log_normal, torch.randn),
    "a huge row or pixel": Data(_with_a_huge_pixel, torch.randn),
    "a huge element": Data(_with_a_huge_element, torch.randn),
    "a huge pixel under a mask": Data(_with_a_huge_pixel, _masked),
    "the same in a few channels": Data(_in_a_few_channels, _masked_in_a_few_channels),
    "a selection": Data(_probabilities, _selection, 1),
    "an impulse": Data(_one_impulse, torch.randn, 3),
    "counts": Data(_whole_numbers(0, 1), _whole_numbers(-1, 0, 1), 3),
    "counts of up to 2^24": Data(
        _whole_numbers(*range(200, 256)), _whole_numbers(*range(99, 128)), 1
    ),
    "a sparse mask": Data(_rare_ones, torch.ones, 3),
}


def _both_passes(function: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
    *operands, grad = tensors
    leaves = [operand.detach().requires_grad_() for operand in operands]
    result = function(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, grad)]


def element_error(
    product: Bilinear, data: Data, dtype: torch.dtype, setting: str = "highest"
) -> float:
    """Returns the worst error of an element of the result or a gradient, over its own terms.

    That is infinite if an element that has to be exact is not.
    """
    with reproducibly(setting):
        x, weight = data.input(product.input), data.weight(product.weight)
        grad = data.input(product.formula(x.to("meta"), weight.to("meta")).shape)
        tensors = [tensor.to(dtype) for tensor in (x, weight, grad)]
        with accelerate(), routing.backend("cpu"), explain() as calls:
            found = _both_passes(product.run, *tensors)
    if {call.backend for call in calls} != {"cpu"}:
        raise AssertionError(f"expected our kernels alone, but got\n{calls}")
    exact = _both_passes(product.formula, *(tensor.double() for tensor in tensors))
    terms = _both_passes(product.formula, *(tensor.double().abs() for tensor in tensors))
    for result, expected in zip(found[: data.exact_results], exact, strict=False):
        if not torch.equal(result, expected.to(dtype)):
            return math.inf
    return max(map(worst_element_error, found, exact, terms))
