"""A product in which each row chooses its matrix from a stack. `spec.stacks` has the format."""

import torch
from torch import Tensor

from ...spec.quantised import QuantisedForm
from .quantised import quantised_linear

__all__ = ["quantised_experts"]


def quantised_experts(
    input: Tensor,
    packed: Tensor,
    form: QuantisedForm,
    count: int,
    indices: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """Returns input[t, c] @ weight[e].T + bias[e], where e is indices[t, c].

    `indices` is (T, C), and `input` is (T, C, depth) or (T, 1, depth). `bias` is (count, rows).
    """
    input = input.expand(*indices.shape, form.depth)
    out = input.new_zeros(*indices.shape, form.rows)
    out = out.masked_fill((indices != count)[..., None], torch.nan)
    for expert in set(indices.flatten().tolist()).intersection(range(count)):
        chosen = (indices == expert).nonzero().unbind(1)
        matrix = packed[expert * form.nbytes :]
        own_bias = None if bias is None else bias[expert]
        out = out.index_put(chosen, quantised_linear(input[chosen], matrix, form, 0, own_bias))
    return out
