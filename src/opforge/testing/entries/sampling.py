"""The choice of the next token, and the changes to the scores of tokens that would repeat."""

import math

import torch
from torch import Tensor

from ...ops.rows import _sampling
from ...spec.sampling import INVALID, TIED, Filters
from ..trials import Trial
from .table import WIDTHS, entry


def _drawn(scores: list[float], uniform: float, filters: Filters) -> int:
    """Returns the draw from one row of scores that are already divided by the temperature."""
    peak = max(scores)
    if math.isinf(peak) or any(map(math.isnan, scores)):
        return INVALID
    weights = [math.exp(score - peak) for score in scores]
    ranked = sorted(range(len(scores)), key=lambda token: -scores[token])
    lowest = scores[ranked[: filters.top_k][-1]]
    kept = [token for token in ranked if scores[token] >= lowest]

    budget = (1 - filters.top_p) * sum(weights[token] for token in kept)
    last_dropped = None
    while len(kept) > filters.least_kept and weights[kept[-1]] <= budget:
        budget -= weights[kept[-1]]
        last_dropped = scores[kept.pop()]
    kept = [token for token in kept if weights[token] >= filters.min_p]

    point = uniform * sum(weights[token] for token in kept)
    for token in sorted(kept, key=lambda token: (scores[token] == last_dropped, token)):
        point -= weights[token]
        if point < 0:
            break
    return TIED - token if scores[token] == last_dropped else token


@entry(
    (12, 3001, Filters(0.7, top_k=50, top_p=0.9)),
    (12, 3001, Filters(1.3, top_p=0.83)),
    (12, 1100, Filters(2.0, top_p=0.97, min_p=0.05)),
    (12, 1100, Filters(top_p=0.0, least_kept=7)),
    (12, 1100, Filters(4.0, top_k=700)),
    *((8, width, Filters(top_k=9, top_p=0.71, least_kept=2)) for width in WIDTHS),
    (8, 257, Filters()),
    (8, 1, Filters(min_p=1.0)),
    (0, 4, Filters()),
    triton=None,
)
def draw_tokens(trial: Trial, rows: int, vocabulary: int, filters: Filters) -> None:
    scores = trial.tensor(rows, vocabulary, scale=3.0).clone(memory_format=torch.contiguous_format)
    scores[::2] = scores[::2].round()
    scores[1:2, 1::2] = -math.inf
    scores[3:4, -1] = math.nan
    scores[5:6] = -math.inf
    scores = trial.layout(scores)
    uniforms = torch.rand(rows, dtype=torch.float64, generator=trial.generator)
    uniforms[::4] = 1 - uniforms[::4] / 50  # where the tokens of a split tie lie

    tokens = _sampling.draw_tokens(scores, uniforms, filters).tolist()
    tempered = (scores.double() / filters.temperature).tolist()
    exact = [_drawn(*row, filters) for row in zip(tempered, uniforms.tolist(), strict=True)]
    trial.errors["wrong tokens"] = sum(a != b for a, b in zip(tokens, exact, strict=True))


def _scores_and_history(
    trial: Trial, rows: int, vocabulary: int, length: int
) -> tuple[Tensor, Tensor]:
    """Returns contiguous scores, and a strided history with some tokens beyond the vocabulary."""
    scores = trial.tensor(rows, vocabulary).clone(memory_format=torch.contiguous_format)
    return scores, torch.randint(vocabulary + 2, (length, rows), generator=trial.generator).T


@entry((3, 1001, 90), *((2, width, width) for width in WIDTHS), (2, 5, 1), triton=None)
def penalise_repeats(trial: Trial, rows: int, vocabulary: int, length: int) -> None:
    scores, history = _scores_and_history(trial, rows, vocabulary, length)
    exact = scores.double().clone()
    for row, tokens in enumerate(history.tolist()):
        for token in set(tokens[2 * row :]) & set(range(vocabulary)):
            exact[row, token] *= 1.5 if exact[row, token] < 0 else 1 / 1.5
    _sampling.HistoryCall(_sampling.penalise_repeats)(scores, history, range(0, 2 * rows, 2), 1.5)
    trial.compare("scores", scores, exact)


@entry((4, 6, 70, 3), (3, 33, 90, 2), (3, 17, 9, 1), (2, 4, 2, 3), triton=None)
def ban_repeated_ngrams(trial: Trial, rows: int, vocabulary: int, length: int, size: int) -> None:
    scores, history = _scores_and_history(trial, rows, vocabulary, length)
    exact = scores.clone()
    for row, tokens in enumerate(history.tolist()):
        ngrams = [tokens[first : first + size] for first in range(length - size + 1)]
        for token in range(vocabulary):
            if [*tokens, token][-size:] in ngrams:
                exact[row, token] = -math.inf
    _sampling.HistoryCall(_sampling.ban_repeated_ngrams)(scores, history, [0] * rows, size)
    trial.errors["wrong scores"] = int((scores != exact).sum())
