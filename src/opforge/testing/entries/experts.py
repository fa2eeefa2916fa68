"""Grouped products, and the routing of tokens to their experts and back."""

import itertools

import torch
from torch import Tensor

from ...nn._quantised import Quantised, times_chosen
from ...ops.gemm import _grouped
from ...ops.rows import _experts
from ...spec.quantised import WEIGHT_FORMATS
from ..tolerance import INT8_INPUT_ERROR
from ..trials import Trial
from .quantised import exact_values
from .table import entry


# (the groups' sizes, spare rows, depth, columns, whether the weights lie as `nn.Linear`'s do)
@entry(
    ((3, 0, 45, 1, 0), 2, 70, 50, True),
    ((0, 9, 2, 70), 0, 33, 145, False),
    ((130,), 0, 300, 17, False),
    ((0, 0), 3, 4, 5, True),
    triton=None,
)
def grouped_mm(
    trial: Trial, sizes: tuple[int, ...], spare: int, depth: int, columns: int, is_transposed: bool
) -> None:
    ends = torch.tensor([*itertools.accumulate(sizes)], dtype=torch.int32)
    count = len(sizes)
    owners = torch.arange(count + 1).repeat_interleave(torch.tensor([*sizes, spare]))
    chosen = (owners[:, None] == torch.arange(count)).double()

    def formula(x: Tensor, weight: Tensor) -> Tensor:
        return (chosen.T[..., None] * (x @ weight)).sum(0)

    x = trial.tensor(len(owners), depth)
    weight = (
        trial.tensor(count, columns, depth).mT
        if is_transposed
        else trial.tensor(count, depth, columns)
    )
    trial.both_ways(lambda *operands: _grouped.grouped_product(*operands, ends), formula, x, weight)

    # In int8, with an even depth. The extremes are common, since they would saturate first.
    left, right = ((100 * side.float()).clamp(-128, 127).to(torch.int8) for side in (x, weight))
    left = left[:, depth % 2 :]
    right = right[:, depth % 2 :]
    bias = trial.tensor(count, columns)
    wrong = _grouped.multiply(left, right, ends) != formula(left.double(), right.double())
    trial.errors["wrong integers"] = int(wrong.sum())
    x = x[:, depth % 2 :] / 64
    exact = formula(x.double(), right.double()) + chosen @ bias.double()
    trial.compare("int8 weights", _grouped.multiply(x, right, ends, bias), exact)


# (weights, experts, tokens, experts of each, whether those share an input, depth, columns)
@entry(
    ("int8", 5, 1, 3, True, 300, 520),
    ("int4", 7, 9, 2, False, 192, 101),
    ("int4", 2, 260, 2, True, 70, 80),
    ("int8", 3, 40, 1, False, 5, 33),
    ("int8", 3, 0, 2, True, 40, 20),
    triton=None,
)
def quantised_experts(
    trial: Trial, weights: str, count: int, tokens: int, copies: int, is_shared: bool, *sizes: int
) -> None:
    depth, columns = sizes
    trial.allowance = INT8_INPUT_ERROR
    values = trial.tensor(count * columns * depth, scale=depth**-0.5).reshape(count, columns, depth)
    stack = Quantised.stack_of(values, WEIGHT_FORMATS[weights], False)
    exact = torch.stack([exact_values(stack.matrix(index)) for index in range(count)])
    indices = torch.randint(count + 1, (copies, tokens), generator=trial.generator).T
    chosen = (indices == torch.arange(count)[:, None, None]).double()[..., None]

    def formula(x: Tensor, bias: Tensor) -> Tensor:
        return (chosen * (x @ exact.mT[:, None] + bias[:, None, None])).sum(0)

    x = trial.tensor(tokens, 1 if is_shared else copies, depth)
    bias = trial.tensor(count, columns)
    trial.both_ways(lambda x, bias: times_chosen(stack, x, indices, bias), formula, x, bias)
    trial.compare("no bias", times_chosen(stack, x, indices), formula(x.double(), 0 * bias))


# (tokens, experts of each, width, rows that are dropped)
@entry((50, 3, 77, 0), (700, 2, 130, 9), (5, 1, 3, 0), (0, 2, 4, 0), triton=None)
def token_permute(trial: Trial, tokens: int, copies: int, width: int, dropped: int) -> None:
    experts = torch.randint(7, (tokens, copies), generator=trial.generator)
    order = experts.flatten().argsort(stable=True)[: tokens * copies - dropped]

    def run(x: Tensor, factors: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        rows, places = _experts.permute(x, experts, len(order))
        return rows, _experts.unpermute(factors, places.view(tokens, copies), weights)

    def formula(x: Tensor, factors: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        weighted = factors * weights.flatten()[order, None]
        return x[order // copies], torch.zeros_like(x).index_add(0, order // copies, weighted)

    shapes = (tokens, width), (len(order), width), (tokens, copies)
    trial.both_ways(run, formula, *(trial.tensor(*shape) for shape in shapes), differentiable=2)
