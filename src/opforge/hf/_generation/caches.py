"""Questions about transformers' own caches, and which of them we can take over."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from ...dispatch.planning import Declined
from .originals import has_original_methods

_METHODS = "update", "reorder_cache", "get_seq_length", "get_mask_sizes"


def name_in(arguments: dict[str, Any]) -> str:
    """Returns the name under which a model takes its cache."""
    for name, value in arguments.items():
        if isinstance(value, Cache):
            return name
    raise Declined("it has no cache of keys and values")


def parts_of(cache: Any) -> tuple[Any, Any]:
    """Returns the cache of self-attention, and that of cross-attention or None."""
    if type(cache) is EncoderDecoderCache:
        return cache.self_attention_cache, cache.cross_attention_cache
    return cache, None


def check_kind(cache: Any) -> None:
    """Declines any cache but the usual one, whose layers hold keys and values and nothing else."""
    own, cross = parts_of(cache)
    for part in [own] if cross is None else [own, cross]:
        if type(part) is not DynamicCache or part.offloading:
            raise Declined(f"its cache is a {type(part).__name__}, and no plain DynamicCache")
        for layer in part.layers:
            is_usual = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
            if not is_usual or getattr(layer, "record_past", False):
                raise Declined(f"its cache has a {type(layer).__name__}")
        kinds = {type(cache), type(part), DynamicLayer, *map(type, part.layers)}
        states = map(vars, (cache, part, *part.layers))
        is_patched = any(name in state for state in states for name in _METHODS)
        if is_patched or not all(map(has_original_methods, kinds)):
            raise Declined("a method of its cache is patched")


def window_of(layer: Any) -> int:
    """Returns the most keys that a layer gives one query, or 0 if there is no limit."""
    return layer.sliding_window if layer.is_sliding else 0


def filled_layers(cache: Any) -> dict[int, Any]:
    """Returns the layers that hold anything, by their numbers."""
    layers = () if cache is None else enumerate(cache.layers)
    return {number: layer for number, layer in layers if layer.get_seq_length()}


def length_of(cache: Any) -> int:
    return max(layer.get_seq_length() for layer in cache.layers)


def tensors_of(layers: dict[int, Any]) -> list[Tensor]:
    return [tensor for layer in layers.values() for tensor in (layer.keys, layer.values)]


def snapshot(cache: Any) -> Callable[[], None]:
    """Returns a function that takes back the steps since. A layer never changes its old rows."""
    states = [(vars(layer), vars(layer).copy()) for layer in cache.layers]

    def undo() -> None:
        for state, before in states:
            state.update(before)

    return undo
