"""Quicker equivalents of transformers' logits processors."""

from collections.abc import Callable

from torch import Tensor


def quickened(logits_processor: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Returns a callable with the results of a list of processors. It may overwrite the scores."""
    return logits_processor
