"""Lets the blocks of a transformers model share one trace although each fills its own cache layer.

Dynamo would guard the number of the layer. So a block gets a cache that only notes its updates, and
the real one takes them afterwards. That is right while the layer is empty, as it is in training.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor

_MODULE = "transformers.cache_utils"
_PLAIN_LAYERS = "DynamicLayer", "DynamicSlidingWindowLayer"


class ReadsCache(Exception):
    """A block has used its cache in another way than to fill an empty layer."""


def is_cache(value: Any) -> bool:
    return _is_cache_class(type(value))  # type: ignore[arg-type]


@cache
def _is_cache_class(kind: type) -> bool:
    return any((base.__module__, base.__name__) == (_MODULE, "Cache") for base in kind.__mro__)


def _is_empty(layer: Any) -> bool:
    return type(layer).__name__ in _PLAIN_LAYERS and not layer.get_seq_length()


def is_being_filled(real: Any) -> bool:
    """Returns whether it is a plain cache that the model's first call has not yet filled."""
    is_plain = (type(real).__module__, type(real).__name__) == (_MODULE, "DynamicCache")
    return is_plain and bool(real.layers) and _is_empty(real.layers[-1])


@cache
def _noting_class(base: type) -> type:
    class NotingCache(base):
        def __init__(self) -> None:
            self.updates: list[tuple[Any, ...]] = []

        @property
        def layers(self) -> Any:
            raise ReadsCache

        def update(self, keys: Tensor, values: Tensor, layer_idx: Any, *_: Any, **__: Any) -> Any:
            self.updates.append((keys, values, layer_idx))
            return keys, values

    return NotingCache


def noting(real: Any) -> Any:
    return _noting_class(type(real))()  # type: ignore[arg-type]


def apply(updates: Sequence[tuple[Any, ...]], real: Any) -> None:
    indices = [index for *_, index in updates]
    if len({*indices}) < len(indices) or not all(_is_empty(real.layers[own]) for own in indices):
        raise ReadsCache
    for update in updates:
        real.update(*update)
