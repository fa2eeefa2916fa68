"""The decision of which sequences stop."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import stopping_criteria as stock

from .processors import is_stock


def _by_length(criterion: Any, input_ids: Tensor, tokens: list[int]) -> list[bool] | None:
    length = input_ids.shape[1]
    positions = criterion.max_position_embeddings
    if positions is not None and length > positions:  # the criterion itself warns of this
        return None
    return [bool(length >= criterion.max_length)] * len(tokens)


def _by_last_token(criterion: Any, input_ids: Tensor, tokens: list[int]) -> list[bool] | None:
    ends = criterion.eos_token_id
    if type(ends) is not Tensor or ends.dtype is not torch.int64 or ends.ndim > 1:
        return None
    ends = ends.tolist() if ends.ndim else [ends.item()]
    return [token in ends for token in tokens]


# Each returns the criterion's verdicts, or None if the criterion has to be called after all.
_REPLACEMENTS = {stock.MaxLengthCriteria: _by_length, stock.EosTokenCriteria: _by_last_token}


def _replacement(criterion: Any) -> Any:
    kind = type(criterion)
    return _REPLACEMENTS[kind] if kind in _REPLACEMENTS and is_stock(criterion, kind) else None


class Stopper:
    """Applies the stopping criteria of one `generate()` call."""

    def __init__(self, stopping_criteria: Any, batch: int) -> None:
        self._criteria = stopping_criteria
        self._batch = batch
        self._is_stock_list = is_stock(stopping_criteria, stock.StoppingCriteriaList)
        self._members = list(stopping_criteria) if self._is_stock_list else []
        self._replacements = [_replacement(criterion) for criterion in self._members]

    def __call__(
        self, input_ids: Tensor, tokens: list[int], scores: tuple[Tensor, ...] | None
    ) -> list[bool]:
        """Returns whether each sequence stops. `tokens` is the last column of `input_ids`."""
        if not self._is_stock_list or self._criteria != self._members:
            return self._listed(self._criteria(input_ids.contiguous(), scores))
        stops = [False] * self._batch
        for criterion, replacement in zip(self._members, self._replacements, strict=True):
            verdicts = replacement(criterion, input_ids, tokens) if replacement else None
            if verdicts is None:
                input_ids = input_ids.contiguous()
                verdicts = self._listed(criterion(input_ids, scores))
            if True in verdicts:
                stops = [old or new for old, new in zip(stops, verdicts, strict=True)]
        return stops

    def _listed(self, verdicts: Any) -> list[bool]:
        """Returns a verdict for each sequence, given one for each or one for all."""
        if type(verdicts) is bool:
            return [verdicts] * self._batch
        is_usual = type(verdicts) is Tensor and verdicts.dtype is torch.bool
        if is_usual and verdicts.shape == (self._batch,):
            return verdicts.tolist()
        # Stock merges them bit by bit into its flags, so only an integer's lowest bit counts.
        merged = torch.zeros(self._batch, dtype=torch.bool, device="cpu") | verdicts
        return (merged & 1).bool().view(self._batch).tolist()
