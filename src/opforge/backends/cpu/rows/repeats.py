"""Lowers the scores of tokens that would repeat a history. `opforge.spec.sampling` defines that."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import (
    FLOAT32,
    INT32,
    Address,
    Float,
    Int,
    Pointer,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    constant,
    kernel,
    loop,
    maximum,
    repeat_while,
    vectors,
    when,
    where,
)
from ....jit.foreign import word
from ....spec.sampling import COLUMN_STRIDE, FAILED, LENGTH, ROW_STRIDE, STARTS
from ..arena import ThreadScratch, clear
from ..tuning import padded, threads_for

__all__ = ["ban_repeated_ngrams", "penalise_repeats"]

_WORD_BITS = 32


class _Rows(NamedTuple):
    """Contiguous scores, and the history of each row."""

    scores: Address
    tokens: Address
    header: Address
    rows: Int
    vocabulary: Int


class _History:
    """The tokens of one row, which count from `start` to `stop`."""

    def __init__(self, given: _Rows, row: Value) -> None:
        self._given = given
        self._tokens = given.tokens + row * given.header[ROW_STRIDE]
        self._stride = given.header[COLUMN_STRIDE]
        self.start = maximum(given.header[STARTS + row], 0)
        self.stop = given.header[LENGTH]

    def __getitem__(self, position: Value) -> Value:
        return self._tokens[position * self._stride]

    def has_score(self, token: Value) -> Value:
        """Says whether a token is in the vocabulary, and reports it if it is negative."""
        with when(token < 0):
            self._given.header[FAILED] = word(1)
        return (token >= 0) & (token < self._given.vocabulary)


@kernel
def _penalise_kernel(team: Team, given: _Rows, scratch: ThreadScratch, penalty: Float) -> None:
    """Marks the tokens in a set of bits first, so that each is penalised only once."""
    marks: Pointer = scratch.of_thread(team.thread).view(torch.int32)
    for row in loop(*team.share(given.rows)):
        clear(marks.view(torch.float32), ceil_div(given.vocabulary, _WORD_BITS))
        history = _History(given, row)
        for position in loop(history.start, history.stop):
            token = history[position]
            with when(history.has_score(token)):
                marks[token // _WORD_BITS] |= constant(1, INT32) << (token % _WORD_BITS).to(INT32)

        for first, count in blocks(0, given.vocabulary, _WORD_BITS):
            bits = marks[first // _WORD_BITS]
            scores = given.scores + (row * given.vocabulary + first)
            with when(bits != 0):
                for at in vectors(0, count):
                    shifts = constant(range(at.lanes), INT32) + word(at.offset).to(INT32)
                    score = scores[at]
                    penalised = where(score < 0.0, score * penalty, score / penalty)
                    scores[at] = where(bits >> shifts & 1 != 0, penalised, score)


@kernel
def _ban_ngrams_kernel(team: Team, given: _Rows, size: Int) -> None:
    """Compares the tokens before each position with those at the history's end."""
    for row in loop(*team.share(given.rows)):
        scores = given.scores + row * given.vocabulary
        history = _History(given, row)
        for position in loop(history.start + size - 1, history.stop):
            distance = Variable(1)  # ends at `size` if all are equal, and beyond it if not
            for back in repeat_while(distance, size):
                is_equal = history[position - back] == history[history.stop - back]
                distance.set(where(is_equal, back + 1, size + 1))
            with when(distance == size):
                token = history[position]
                with when(history.has_score(token)):
                    scores[token] = constant(-math.inf, FLOAT32)


def _threads(scores: Tensor) -> int:
    return min(threads_for(scores.numel()), max(len(scores), 1))


def penalise_repeats(scores: Tensor, tokens: Tensor, header: Tensor, penalty: float) -> None:
    threads = _threads(scores)
    scratch = ThreadScratch.allocate(threads, padded(ceil_div(scores.shape[1], _WORD_BITS)))
    _penalise_kernel(threads, _Rows(scores, tokens, header, *scores.shape), scratch, penalty)


def ban_repeated_ngrams(scores: Tensor, tokens: Tensor, header: Tensor, size: int) -> None:
    _ban_ngrams_kernel(_threads(scores), _Rows(scores, tokens, header, *scores.shape), size)
