"""The choice of the next token. `opforge.spec.sampling` defines the arguments."""

import math

import torch
from torch import Tensor

from ...spec.sampling import FAILED, INVALID, LENGTH, STARTS, TIED, Filters
from .precision import widened

__all__ = ["ban_repeated_ngrams", "draw_tokens", "penalise_repeats"]


def draw_tokens(scores: Tensor, uniforms: Tensor, filters: Filters) -> Tensor:
    """Draws a token for each row, given a float64 number in [0, 1) for each."""
    scores = (widened(scores) / filters.temperature).double()
    vocabulary = scores.shape[1]
    ranked, order = scores.sort(descending=True, stable=True)
    weights = (ranked - ranked[:, :1]).exp()
    weights = weights * (ranked >= ranked[:, min(filters.top_k, vocabulary) - 1, None])

    tails = weights.flip(1).cumsum(1).flip(1)
    is_kept = tails > (1 - filters.top_p) * tails[:, :1]
    is_kept[:, : filters.least_kept] = True
    highest_dropped = ranked.masked_fill(is_kept, -math.inf).amax(1, keepdim=True)
    weights = weights * (is_kept & (weights >= filters.min_p))
    weights = torch.empty_like(weights).scatter(1, order, weights)

    is_tied = scores == highest_dropped
    ends = torch.cat([weights * ~is_tied, weights * is_tied], 1).cumsum(1)
    places = (ends <= uniforms[:, None] * ends[:, -1:]).sum(1)
    tokens = torch.where(places < vocabulary, places, TIED - (places - vocabulary))
    return tokens.where(ranked[:, 0].isfinite(), INVALID)


def _histories(tokens: Tensor, header: Tensor) -> list[Tensor]:
    length, *strides = header[LENGTH:STARTS].tolist()
    starts = header[STARTS:].clamp(min=0).tolist()
    rows = tokens.as_strided((len(starts), length), strides)
    return [row[start:] for row, start in zip(rows, starts, strict=True)]


def _in_vocabulary(tokens: Tensor, vocabulary: int, header: Tensor) -> Tensor:
    header[FAILED] |= (tokens < 0).any()
    return tokens[(tokens >= 0) & (tokens < vocabulary)]


def penalise_repeats(scores: Tensor, tokens: Tensor, header: Tensor, penalty: float) -> None:
    """Divides the scores of a history's tokens by the penalty, or multiplies them if negative."""
    for row, history in zip(scores, _histories(tokens, header), strict=True):
        seen = _in_vocabulary(history, len(row), header)
        row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)


def ban_repeated_ngrams(scores: Tensor, tokens: Tensor, header: Tensor, size: int) -> None:
    """Gives -inf to each token that would complete `size` tokens that a history already has."""
    for row, history in zip(scores, _histories(tokens, header), strict=True):
        if len(history) >= size:
            ngrams = history.unfold(0, size, 1)
            is_begun = (ngrams[:, :-1] == ngrams[-1, 1:]).all(1)
            row[_in_vocabulary(ngrams[is_begun, -1], len(row), header)] = -math.inf
