"""Lets the blocks of a transformers model share one trace although each fills its own cache layer.

Dynamo would guard the number of the layer. So a block gets a cache that only notes its updates, and
the real one takes them afterwards. That is right while the layer is empty, as it is in training.
"""

from functools import cache
from typing import Any

from torch import Tensor

_MODULE = "transformers.cache_utils"
_PAIR = "EncoderDecoderCache"
_HALVES = "self_attention_cache", "cross_attention_cache"
_PLAIN_LAYERS = "DynamicLayer", "DynamicSlidingWindowLayer"


class _Opaque:
    """Dynamo guards the numbers in a tuple of constants, but not those beside one of these."""


_OPAQUE = _Opaque()


class ReadsCache(Exception):
    """A block has used its cache in another way than to fill an empty layer."""


def is_cache(value: Any) -> bool:
    return _is_cache_class(type(value))  # type: ignore[arg-type]


@cache
def _is_cache_class(kind: type) -> bool:
    return any((base.__module__, base.__name__) == (_MODULE, "Cache") for base in kind.__mro__)


def _is_empty(layer: Any) -> bool:
    return type(layer).__name__ in _PLAIN_LAYERS and not layer.get_seq_length()


def _is_a(value: Any, name: str) -> bool:
    return (type(value).__module__, type(value).__name__) == (_MODULE, name)


def _halves(cache: Any) -> list[Any]:
    return [getattr(cache, name) for name in _HALVES]


def is_being_filled(real: Any) -> bool:
    """Returns whether it is a plain cache that the model's first call has not yet filled."""
    if _is_a(real, _PAIR):
        return all(map(is_being_filled, _halves(real)))
    return _is_a(real, "DynamicCache") and bool(real.layers) and _is_empty(real.layers[-1])


class _Noting:
    """Answers as an empty cache would, and raises `ReadsCache` for anything that is not known."""

    def __init__(self) -> None:
        self.updates: list[tuple[Any, ...]] = []
        self.taken_for_empty: list[Any] = []

    @property
    def layers(self) -> Any:
        raise ReadsCache

    def __bool__(self) -> bool:
        return True

    def get_seq_length(self, layer_idx: Any = 0) -> int:
        if self.updates:
            raise ReadsCache
        self.taken_for_empty.append((_OPAQUE, layer_idx))
        return 0

    def update(self, keys: Tensor, values: Tensor, layer_idx: Any, *_: Any, **__: Any) -> Any:
        self.updates.append((keys, values, layer_idx))
        return keys, values


class _NotedFlags:
    """Stands in for the flags by which an encoder-decoder knows that it has the encoder's keys."""

    def __init__(self) -> None:
        self.changes: list[tuple[Any, ...]] = []

    def get(self, layer_idx: Any, default: Any = None) -> bool:
        if self.changes:
            raise ReadsCache
        return False

    def __setitem__(self, layer_idx: Any, value: bool) -> None:
        self.changes.append((_OPAQUE, layer_idx, value))

    def __getitem__(self, layer_idx: Any) -> bool:
        raise ReadsCache


@cache
def _noting_class(base: type) -> type:
    return type("NotingCache", (_Noting, base), {})


def noting(real: Any) -> Any:
    stand_in = _noting_class(type(real))()  # type: ignore[arg-type]
    if _is_a(real, _PAIR):
        vars(stand_in).update(zip(_HALVES, map(noting, _halves(real)), strict=True))
        stand_in.is_updated = _NotedFlags()
    return stand_in


def apply(noted: Any, real: Any) -> None:
    """Makes the noted changes, or raises `ReadsCache` if the stand-in's answers were wrong."""
    pairs = [(noted, real)]
    if _is_a(real, _PAIR):  # whose own methods go to its first half
        pairs = [(noted, _halves(real)[0]), *zip(_halves(noted), _halves(real), strict=True)]
    for own, half in pairs:
        updated = [index for *_, index in own.updates]
        layers = [half.layers[index] for *_, index in (*own.updates, *own.taken_for_empty)]
        if len({*updated}) < len(updated) or not all(map(_is_empty, layers)):
            raise ReadsCache
    for own, half in pairs:
        for update in own.updates:
            half.update(*update)
    if _is_a(real, _PAIR):
        real.is_updated.update(change[1:] for change in noted.is_updated.changes)
