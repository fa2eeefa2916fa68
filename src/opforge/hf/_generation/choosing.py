"""The choice of the next tokens from a step's logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from .processors import quickened


class Chooser:
    """Processes the logits of each step of one `generate()` call, and picks the next tokens."""

    def __init__(
        self, logits_processor: Callable[..., Tensor], do_sample: bool, keeps_scores: bool
    ) -> None:
        self._process = quickened(logits_processor)
        self._do_sample = do_sample
        self._keeps_scores = keeps_scores

    def __call__(self, input_ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns each row's next token and, if they are kept, the processed scores."""
        scores = self._process(input_ids, logits.clone())
        tokens = (
            torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._do_sample else scores.argmax(-1)
        )
        return tokens, scores if self._keeps_scores else None
