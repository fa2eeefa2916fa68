"""The choice of the next tokens from a step's logits."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from ...ops.rows import _sampling
from ...spec.sampling import INVALID, TIED, UNSURE, Filters
from .processors import Pipeline, is_stock

_LEAST_FOR_NUMPY = 30_000  # scores that repay the conversions, on Zen 5 with cold caches

# The processors that a draw can apply itself, in the order in which transformers lists them.
_WARPERS = (
    stock.TemperatureLogitsWarper,
    stock.TopKLogitsWarper,
    stock.TopPLogitsWarper,
    stock.MinPLogitsWarper,
    stock.LogitNormalization,  # which changes no probability
)


def _argmax(scores: Tensor) -> Tensor:
    """Returns torch's argmax of each row. NumPy's has the same rules, and is vectorised."""
    if scores.numel() >= _LEAST_FOR_NUMPY and _sampling.takes_scores(scores):
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.argmax(-1)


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
        self._choose = _sampling.DrawCall(self._filters)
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
                    if code < 0:
                        tokens[row] = self._ask_stock(input_ids, scores, row, code)
                return tokens, self._fused(input_ids, scores) if keeps_scores else None

        scores = self._fused(input_ids, scores)
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0]  # which raises for an invalid row
        return tokens, scores if keeps_scores else None

    def _ask_stock(self, input_ids: Tensor, scores: Tensor, row: int, code: int) -> Tensor:
        """Returns the token of a row whose draw depends on the details of stock's filters."""
        filtered = self._fused(input_ids[row, None], scores[row, None])
        if code == UNSURE:
            return self._choose.redraw(row, filtered)

        # Top-p kept some of a group of equal scores, and torch's unstable sort decides which.
        # So the nth of the group is exchanged for the nth of those that stock keeps.
        token = TIED - code
        tempered = scores[row] / self._filters.temperature
        is_tied = tempered == tempered[token]
        kept = (is_tied & filtered[0].isfinite()).nonzero()[:, 0]
        rank = int(is_tied[:token].sum())
        return kept[rank] if rank < len(kept) else self._choose.redraw(row, filtered)


class Chooser:
    """Processes the logits of each step of one `generate()` call, and picks the next tokens."""

    def __init__(self, logits_processor: Any, do_sample: bool, keeps_scores: bool) -> None:
        self._processors = logits_processor
        self._is_stock_list = is_stock(logits_processor, stock.LogitsProcessorList)
        self._do_sample = do_sample
        self._keeps_scores = keeps_scores
        self._prepare()

    def _prepare(self) -> None:
        self._members = list(self._processors) if self._is_stock_list else []
        self._warpers = _final_warpers(self._members) if self._do_sample else []
        others = self._members[: len(self._members) - len(self._warpers)]
        self._pipeline = Pipeline(others) if others else None
        is_stateless = self._pipeline is None or self._pipeline.is_stateless
        self._copies = self._keeps_scores or not is_stateless  # since someone keeps the scores
        self._draw: _Draw | None = None

    def __call__(self, input_ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns each row's next token and, if they are kept, the processed scores.

        It may overwrite the logits, and nothing refers to their memory afterwards.
        """
        if self._is_stock_list:
            if self._processors != self._members:
                self._prepare()
            scores = logits.clone() if self._copies else logits
            if self._pipeline:
                scores = self._pipeline(input_ids, scores)
        else:
            scores = self._processors(input_ids.contiguous(), logits.clone())

        if not self._do_sample:
            return _argmax(scores), scores if self._keeps_scores else None
        # The user's code may change a warper between steps, as a schedule of temperatures does.
        if self._draw is None or self._draw.states != [*map(vars, self._warpers)]:
            self._draw = _Draw(self._warpers)
        return self._draw(input_ids, scores, self._keeps_scores)
