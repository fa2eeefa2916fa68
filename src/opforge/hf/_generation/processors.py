"""Quicker equivalents of transformers' logits processors, whose results are the same bit for bit.

A replacement changes the scores in place. It reads its processor's options in every call, since
the user's own code may change them between steps, and leaves unusual calls to the processor.
"""

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from ...ops.rows import _sampling
from ...ops.rows._sampling import HistoryCall, is_plain

Processor = Callable[..., Tensor]


def is_stock(instance: object, kind: type) -> bool:
    """Returns whether this is exactly transformers' class, and nobody has patched its call."""
    if type(instance) is not kind or "__call__" in vars(instance):
        return False
    # A wrapper can copy a function's name, but not the module in which it was written.
    namespace = getattr(kind.__call__, "__globals__", None)
    owners = [f"{base.__name__}.__call__" for base in kind.__mro__]
    return namespace is vars(sys.modules[kind.__module__]) and kind.__call__.__qualname__ in owners


class _Replacement:
    """Does the work of one stock processor, on plain and contiguous float32 scores."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def apply(self, input_ids: Tensor, scores: Tensor) -> bool:
        """Changes the scores, or returns False if the processor itself has to take this call."""
        raise NotImplementedError


class _Suppression(_Replacement):
    """Gives some tokens a score of -inf. Stock searches the whole vocabulary for them."""

    _key: Any = None

    def _suppress(self, tokens: Tensor, scores: Tensor) -> bool:
        if type(tokens) is not Tensor or tokens.dtype is not torch.int64:
            return False
        vocabulary = scores.shape[1]
        key = tokens.tolist(), vocabulary
        if key != self._key:
            self._columns = tokens[(tokens >= 0) & (tokens < vocabulary)].cpu()
            self._key = key
        scores.index_fill_(1, self._columns, -math.inf)
        return True


class _SuppressTokens(_Suppression):
    def apply(self, input_ids: Tensor, scores: Tensor) -> bool:
        return self._suppress(self._processor.suppress_tokens, scores)


class _SuppressTokensAtBegin(_Suppression):
    def apply(self, input_ids: Tensor, scores: Tensor) -> bool:
        if input_ids.shape[1] != self._processor.begin_index:
            return True
        return self._suppress(self._processor.begin_suppress_tokens, scores)


class _MinLength(_Suppression):
    def apply(self, input_ids: Tensor, scores: Tensor) -> bool:
        if input_ids.shape[1] >= self._processor.min_length:
            return True
        return self._suppress(self._processor.eos_token_id, scores)


class _MinNewTokens(_Suppression):
    def apply(self, input_ids: Tensor, scores: Tensor) -> bool:
        processor = self._processor
        if input_ids.shape[1] - processor.prompt_length_to_skip >= processor.min_new_tokens:
            return True
        return self._suppress(processor.eos_token_id, scores)


class _NoBadWords(_Replacement):
    """Serves words of one token, once the processor has built its bias in its first call."""

    def apply(self, input_ids: Tensor, scores: Tensor) -> bool:
        bias = self._processor.length_1_bias
        if bias is None or getattr(self._processor, "multi_token_biases", None) != []:
            return False
        scores.add_(bias)
        return True


class _RepetitionPenalty(_Replacement):
    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self._call = HistoryCall(_sampling.penalise_repeats)

    def apply(self, input_ids: Tensor, scores: Tensor) -> bool:
        rows = input_ids.shape[0]
        penalty = self._processor.penalty
        ignored = self._processor.prompt_ignore_length
        if ignored is None or (type(ignored) is int and 0 <= ignored <= sys.maxsize):
            starts = [ignored or 0] * rows
        elif type(ignored) is Tensor and ignored.dtype is torch.int64 and ignored.shape == (rows,):
            starts = ignored.tolist()
        else:
            return False
        is_usual = isinstance(penalty, float) and _sampling.is_normal(penalty)
        return is_usual and self._call(scores, input_ids, starts, penalty)


class _NoRepeatNGram(_Replacement):
    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self._call = HistoryCall(_sampling.ban_repeated_ngrams)

    def apply(self, input_ids: Tensor, scores: Tensor) -> bool:
        size = self._processor.ngram_size
        rows, length = input_ids.shape
        if type(size) is not int or size < 1:
            return False
        return length < size or self._call(scores, input_ids, [0] * rows, size)


_REPLACEMENTS: dict[type, type[_Replacement]] = {
    stock.SuppressTokensLogitsProcessor: _SuppressTokens,
    stock.SuppressTokensAtBeginLogitsProcessor: _SuppressTokensAtBegin,
    stock.MinLengthLogitsProcessor: _MinLength,
    stock.MinNewTokensLengthLogitsProcessor: _MinNewTokens,
    stock.NoBadWordsLogitsProcessor: _NoBadWords,
    stock.RepetitionPenaltyLogitsProcessor: _RepetitionPenalty,
    stock.NoRepeatNGramLogitsProcessor: _NoRepeatNGram,
}

# These keep neither their arguments nor their results, so nothing has to be copied for them.
_STATELESS = {
    *_REPLACEMENTS,
    stock.ForcedBOSTokenLogitsProcessor,
    stock.ForcedEOSTokenLogitsProcessor,
    stock.InfNanRemoveLogitsProcessor,
    stock.LogitNormalization,
    stock.MinPLogitsWarper,
    stock.TemperatureLogitsWarper,
    stock.TopKLogitsWarper,
    stock.TopPLogitsWarper,
    stock.WhisperTimeStampLogitsProcessor,
}


def _can_replace(input_ids: Tensor, scores: Tensor) -> bool:
    return (
        _sampling.takes_scores(scores)
        and is_plain(input_ids, torch.int64)
        and input_ids.shape[0] == scores.shape[0]
    )


class _Stage:
    """One processor of a list, and how to call it."""

    def __init__(self, processor: Any) -> None:
        kind = type(processor)
        self.processor = processor
        self.is_stateless = kind in _STATELESS and is_stock(processor, kind)
        is_replaced = self.is_stateless and kind in _REPLACEMENTS
        self.replacement = _REPLACEMENTS[kind](processor) if is_replaced else None
        self.takes_keywords = (
            not self.is_stateless and len(inspect.signature(processor.__call__).parameters) > 2
        )


class Pipeline:
    """Applies processors in their order, and may overwrite the scores that it is given."""

    def __init__(self, processors: Sequence[Processor]) -> None:
        self._stages = [_Stage(processor) for processor in processors]
        self.is_stateless = all(stage.is_stateless for stage in self._stages)

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        is_shared = False  # whether a processor may have kept the scores
        is_checked = False  # whether a replacement has already taken these very tensors
        for stage in self._stages:
            if stage.replacement and (is_checked or _can_replace(input_ids, scores)):
                if not is_checked and (is_shared or not scores.is_contiguous()):
                    scores = scores.clone(memory_format=torch.contiguous_format)
                    is_shared = False
                is_checked = True
                if stage.replacement.apply(input_ids, scores):
                    continue
            is_checked = False
            if not stage.is_stateless:
                input_ids = input_ids.contiguous()
                is_shared = True
            if stage.takes_keywords:  # the list checks that none is missing
                scores = stock.LogitsProcessorList([stage.processor])(input_ids, scores, **kwargs)
            else:
                scores = stage.processor(input_ids, scores)
        return scores


def quickened(logits_processor: Any) -> Processor:
    """Returns a callable with the results of a list of processors. It may overwrite the scores."""
    if not is_stock(logits_processor, stock.LogitsProcessorList):
        return logits_processor
    members = list(logits_processor)
    pipeline = Pipeline(members)

    def process(input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        current = pipeline if logits_processor == members else logits_processor
        return current(input_ids, scores, **kwargs)

    return process
