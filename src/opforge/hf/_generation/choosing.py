"""The choice of the next tokens from a step's logits."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from ...ops.rows import _sampling
from ...spec.sampling import INVALID, TIED, Filters
from .processors import Pipeline, is_stock

# The processors that a draw can apply itself, in the order in which transformers lists them.
_WARPERS = (
    stock.TemperatureLogitsWarper,
    stock.TopKLogitsWarper,
    stock.TopPLogitsWarper,
    stock.MinPLogitsWarper,
    stock.LogitNormalization,  # which changes no probability
)


def _options(warper: Any) -> dict[str, Any] | None:
    """Returns the fields of `Filters` that do a stock warper's work, or None if none can."""
    match type(warper):
        case stock.LogitNormalization:
            return {}
        case stock.TemperatureLogitsWarper:
            options = {"temperature": warper.temperature}
        case _ if warper.filter_value != -math.inf:
            return None
        case stock.TopKLogitsWarper:
            options = {"top_k": warper.top_k}
        case stock.TopPLogitsWarper:
            options = {"top_p": warper.top_p, "least_kept": warper.min_tokens_to_keep}
        case stock.MinPLogitsWarper if warper.min_tokens_to_keep == 1:
            options = {"min_p": warper.min_p}
        case _:
            return None
    for name, value in options.items():
        if not isinstance(value, int | Filters.__annotations__[name]):
            return None
    return options if _sampling.are_valid(Filters(**options)) else None


def _final_warpers(processors: list[Any]) -> list[Any]:
    """Returns the stock warpers at the end of a list that are in the order of a draw's filters."""
    first = len(processors)
    for kind in reversed(_WARPERS):
        if first and is_stock(processors[first - 1], kind):
            first -= 1
    return processors[first:]


class _Draw:
    """Applies the final warpers of a list, and draws a token from each row."""

    def __init__(self, warpers: list[Any]) -> None:
        self.states = [vars(warper).copy() for warper in warpers]
        first = len(warpers)
        fields: dict[str, Any] = {}
        while first and (options := _options(warpers[first - 1])) is not None:
            fields |= options
            first -= 1
        self._filters = Filters(**fields)
        self._choose = _sampling.TokenChoice(self._filters)
        self._unfused = Pipeline(warpers[:first]) if first else None
        self._fused = Pipeline(warpers[first:])

    def __call__(
        self, input_ids: Tensor, scores: Tensor, keeps_scores: bool
    ) -> tuple[Tensor, Tensor | None]:
        if self._unfused:
            scores = self._unfused(input_ids, scores)
        if _sampling.takes_scores(scores):
            tokens = self._choose(scores)
            drawn = tokens.tolist()
            if INVALID not in drawn:
                for row, code in enumerate(drawn):
                    if code <= TIED:
                        rows = slice(row, row + 1)
                        tokens[row] = self._as_stock_ties(
                            input_ids[rows], scores[rows], TIED - code
                        )
                return tokens, self._fused(input_ids, scores) if keeps_scores else None

        scores = self._fused(input_ids, scores)
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0]  # which raises for an invalid row
        return tokens, scores if keeps_scores else None

    def _as_stock_ties(self, input_ids: Tensor, scores: Tensor, token: int) -> int:
        """Exchanges the nth of one row's equal scores for the nth of those that stock keeps.

        When top-p keeps only some of them, torch's unstable sort decides which.
        """
        tempered = scores[0] / self._filters.temperature
        is_tied = tempered == tempered[token]
        kept = (is_tied & self._fused(input_ids, scores)[0].isfinite()).nonzero()
        # Stock's rounding can make it keep one more or fewer than we do.
        return int(kept[int(is_tied[:token].sum()) % len(kept)]) if len(kept) else token


class Chooser:
    """Processes the logits of each step of one `generate()` call, and picks the next tokens."""

    def __init__(self, logits_processor: Any, do_sample: bool, keeps_scores: bool) -> None:
        self._processors = logits_processor
        self._is_stock_list = is_stock(logits_processor, stock.LogitsProcessorList)
        self._do_sample = do_sample
        self._keeps_scores = keeps_scores
        self._highest = _sampling.TokenChoice(None)
        self._prepare()

    def _prepare(self) -> None:
        self._members = list(self._processors) if self._is_stock_list else []
        self._warpers = _final_warpers(self._members) if self._do_sample else []
        self._pipeline = Pipeline(self._members[: len(self._members) - len(self._warpers)])
        self._draw = _Draw(self._warpers)

    def _processed(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """Applies all but the final warpers. Whatever may be kept is a copy of the logits."""
        if not self._is_stock_list:
            return self._processors(input_ids.contiguous(), logits.clone())
        if self._processors != self._members:
            self._prepare()
        is_kept = self._keeps_scores or not self._pipeline.is_stateless
        return self._pipeline(input_ids, logits.clone() if is_kept else logits)

    def __call__(self, input_ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns each row's next token and, if they are kept, the processed scores.

        It may overwrite the logits, and nothing refers to their memory afterwards.
        """
        scores = self._processed(input_ids, logits)
        if self._do_sample:
            if [*map(vars, self._warpers)] != self._draw.states:  # as by a temperature's schedule
                self._draw = _Draw(self._warpers)
            return self._draw(input_ids, scores, self._keeps_scores)
        tokens = self._highest(scores) if _sampling.takes_scores(scores) else scores.argmax(-1)
        return tokens, scores if self._keeps_scores else None
