"""Attention with a bias, a mask, sinks and dropout, on (batch, heads, sequence, features)."""

import torch
from torch import Tensor

from .dropout import dropped
from .precision import product, rounded, widened


def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    hidden: Tensor | None,
    sink: Tensor | None,
    kept: Tensor | None,
    scale: float,
    boost: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, and each row's peak and its sum of exp(score - peak), in float32.

    A row with nothing visible gives zeros, a peak of -inf and a sum of 0.
    """
    group = query.shape[1] // key.shape[1]
    key, value = (widened(each).repeat_interleave(group, 1) for each in (key, value))
    scores = product(query, key.mT)
    scores = scale * (scores if bias is None else scores + widened(bias))
    if hidden is not None:
        scores = scores.masked_fill(hidden, -torch.inf)
    # A sink is one more score in each row, with no value. One of -inf is none at all.
    extra = (
        scores.new_full((), -torch.inf) if sink is None else sink.to(scores.dtype)[:, None, None]
    )
    scores = torch.cat([scores, extra.expand(*scores.shape[:-1], 1)], -1)
    peak = scores.detach().amax(-1, keepdim=True)
    weights = (scores - peak.masked_fill(peak.isneginf(), 0)).exp()
    total = weights.sum(-1, keepdim=True)
    probabilities = weights[..., :-1] / total.masked_fill(total == 0, 1)
    if kept is not None:
        probabilities = dropped(probabilities, kept, boost)
    output = rounded(product(probabilities, value), query.dtype)
    return output, rounded(peak, torch.float32), rounded(total.detach(), torch.float32)
