"""The place of each row's highest score."""

import math

import torch
from torch import Tensor

from ....jit import (
    INT32,
    Int,
    Pointer,
    Team,
    Variable,
    concatenate,
    constant,
    fold,
    kernel,
    loop,
    maximum,
    minimum,
    target,
    vectors,
    where,
    zeros,
)
from ....jit.foreign import word
from ....runtime.recording import empty
from ....spec.sampling import MOST_TOKENS
from ..copies import with_adjacent_columns
from ..tuning import ELEMENT_WORK, threads_for

__all__ = ["highest_tokens"]


@kernel
def _argmax_kernel(
    team: Team, scores: Pointer, tokens: Pointer, rows: Int, stride: Int, vocabulary: Int
) -> None:
    """Each lane remembers its first NaN or else its first highest score, and where that was."""
    lanes = target().lanes
    copies = target().registers // 8  # of the loop's body, which hide its latency
    for row in loop(*team.share(rows)):
        bests = [Variable(zeros(lanes) - math.inf) for _ in range(copies)]
        offsets = [Variable(zeros(lanes, INT32)) for _ in range(copies)]
        for at in vectors(0, vocabulary, unroll=copies):
            score = at.fill((scores + row * stride)[at], -math.inf)
            best = bests[at.slot]
            is_better = ~(score <= best) & (best == best)
            offsets[at.slot].set(where(is_better, word(at.offset).to(INT32), offsets[at.slot]))
            best.set(where(is_better, score, best))

        finalists = concatenate(bests)
        places = concatenate([offset + constant(range(lanes), INT32) for offset in offsets])
        first_nan = fold(where(finalists != finalists, places, MOST_TOKENS), minimum)
        is_highest = finalists == fold(finalists, maximum)
        first_highest = fold(where(is_highest, places, MOST_TOKENS), minimum)
        tokens[row] = where(first_nan < MOST_TOKENS, first_nan, first_highest)


def highest_tokens(scores: Tensor) -> Tensor:
    rows, vocabulary = scores.shape
    scores = with_adjacent_columns(scores)
    tokens = empty((rows,), torch.int64)
    threads = min(threads_for(scores.numel() * ELEMENT_WORK // 8), max(rows, 1))
    _argmax_kernel(threads, scores, tokens, rows, scores.stride(0), vocabulary)
    return tokens
