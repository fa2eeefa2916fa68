"""The decision of which sequences stop."""

from collections.abc import Callable

from torch import Tensor


class Stopper:
    """Applies the stopping criteria of one `generate()` call."""

    def __init__(self, stopping_criteria: Callable[..., Tensor], batch: int) -> None:
        self._criteria = stopping_criteria

    def __call__(
        self, input_ids: Tensor, tokens: list[int], scores: tuple[Tensor, ...] | None
    ) -> list[bool]:
        """Returns whether each sequence stops. `tokens` is the last column of `input_ids`."""
        return self._criteria(input_ids, scores).tolist()
