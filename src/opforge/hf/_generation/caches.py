"""A key-value cache with spare capacity, which takes over the layers of transformers' own.

The user's cache object stays theirs. While we hold it, its layers are `_GrowingLayer`s. Afterwards
it has its own layers again, whose tensors are views of our rows. If those come back unchanged in
the next call, as in a chat, the rows go on growing in place.
"""

import copy
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from ...dispatch.planning import Declined
from ...runtime import memory
from .originals import has_original_methods

_METHODS = "update", "reorder_cache", "get_seq_length", "get_mask_sizes"
_GRANULE = 64  # rows
_LEAST_PEAK = 2.0**-8  # beside which the subnormal numbers of float16 are fine enough
_LARGEST_HALF = torch.finfo(torch.float16).max

# By the first view that a cache was handed back with: its rows, and references to all its views.
_handed_back = WeakTensorKeyDictionary()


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
            layer = layer.handed_back() if type(layer) is _GrowingLayer else layer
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


def _fits_float16(tensor: Tensor) -> bool:
    least, most = tensor.aminmax()
    peak = max(-float(least), float(most))
    return peak == 0 or _LEAST_PEAK <= peak <= _LARGEST_HALF


def stored_dtype(tensors: Sequence[Tensor], dtype: torch.dtype, may_round: bool) -> torch.dtype:
    """Returns the dtype in which to keep these rows of a model that computes in `dtype`."""
    is_halved = may_round and dtype is torch.float32 and all(map(_fits_float16, tensors))
    return torch.float16 if is_halved else dtype


def capacity_for(needed: int) -> int:
    """Returns a capacity with a quarter to spare, so that each row is moved only a few times."""
    wanted = needed + max(needed // 4, _GRANULE // 2)
    return wanted + -wanted % _GRANULE


def first_capacity(cache: Any) -> int:
    """Returns the capacity that a cache will have once we have taken it over."""
    return capacity_for(length_of(cache) + 1)


def snapshot(cache: Any) -> Callable[[], None]:
    """Returns a function that takes back the steps since. A layer never changes its old rows."""
    states = [(vars(layer), vars(layer).copy()) for layer in cache.layers]

    def undo() -> None:
        for state, before in states:
            state.update(before)

    return undo


def _allocate_like(
    tensors: Sequence[Tensor], capacity: int, dtype: torch.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns one block for each shape among the tensors, and each tensor's part of its block."""
    by_shape = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_shape[(*tensor.shape[:2], capacity, tensor.shape[3])].append(index)
    blocks = [memory.empty((len(members), *shape), dtype) for shape, members in by_shape.items()]
    parts = {
        index: part
        for block, members in zip(blocks, by_shape.values(), strict=True)
        for index, part in zip(members, block, strict=True)
    }
    return blocks, [parts[index] for index in range(len(tensors))]


class Rows:
    """The keys and the values of every layer, each as (batch, heads, capacity, features)."""

    def __init__(self, tensors: Sequence[Tensor], length: int, dtype: torch.dtype) -> None:
        """Copies tensors that end at `length`. Those of a sliding window may begin later than 0."""
        self._fill(tensors, length, length + 1, dtype)
        batch = len(tensors[0])
        # For each two sequences, a number of first rows that they are known to have in common.
        self._common: list[dict[int, int]] = [{} for _ in range(batch)]

    @torch.inference_mode(False)
    def _fill(self, tensors: Sequence[Tensor], length: int, needed: int, dtype: Any) -> None:
        capacity = capacity_for(needed)
        blocks, parts = _allocate_like(tensors, capacity, dtype)
        for block in blocks:  # a pickle of a view has all of its storage
            block[..., length:, :] = 0
        for part, tensor in zip(parts, tensors, strict=True):
            if first := length - tensor.shape[2]:
                part[:, :, :first] = 0
            part[:, :, first:length] = tensor
        self._by_beam = [block.unbind(1) for block in blocks]
        self.tensors = parts
        self.capacity = capacity
        self.dtype = dtype

    def reserve(self, needed: int, dtype: torch.dtype | None = None) -> None:
        """Moves the rows to new tensors, if they need more room or another dtype."""
        if needed > self.capacity or dtype not in (None, self.dtype):
            self._fill(self.tensors, self.capacity, max(needed, self.capacity), dtype or self.dtype)

    def forget_beams(self) -> None:
        for common in self._common:
            common.clear()

    def reorder(self, parents: Sequence[int], length: int, beams: int) -> None:
        """Gives each beam the rows of its parent, and copies only those in which the two differ."""
        common = self._common
        moves = [
            (beam, parent, common[beam].get(parent, 0))
            for beam, parent in enumerate(parents)
            if beam != parent
        ]
        for by_beam in self._by_beam:
            sources = [
                by_beam[parent].narrow(2, first, length - first) for _, parent, first in moves
            ]
            for index, (_, parent, _) in enumerate(moves):
                if parents[parent] != parent:  # so it is overwritten too
                    sources[index] = sources[index].clone()
            for (beam, _, first), source in zip(moves, sources, strict=True):
                by_beam[beam].narrow(2, first, length - first).copy_(source)
        self._common = [
            {
                other: length if parents[other] == parent else common[parent].get(parents[other], 0)
                for other in range(beam - beam % beams, beam - beam % beams + beams)
            }
            for beam, parent in enumerate(parents)
        ]


class _GrowingLayer(CacheLayerMixin):
    """A layer whose eager steps append to the rows, and see what they would in transformers'.

    Any other use, as by a logits processor, ends our hold and goes to the cache's own layer.
    """

    is_croppable = True
    holder: "HeldCache | None"
    length: int
    model_dtype: Any  # in which the last eager step gave its keys

    def __init__(self, holder: "HeldCache", index: int, stock: Any) -> None:
        self.__dict__.update(
            is_initialized=True,
            is_sliding=stock.is_sliding,
            sliding_window=window_of(stock),
            device=stock.device,
            length=stock.get_seq_length(),
            model_dtype=None,
            holder=holder,
            _stock=stock,
            _rows=holder.rows,
            _indices=slice(2 * index, 2 * index + 2),
        )

    def handed_back(self) -> Any:
        if self.holder:
            self.holder.hand_back()
        return self._stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self.handed_back(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__:
            self.__dict__[name] = value
        else:
            setattr(self.handed_back(), name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.handed_back(),)

    def lazy_initialization(self, *states: Tensor) -> None:
        self.handed_back().lazy_initialization(*states)

    def reset(self) -> None:
        self.handed_back().reset()

    @property
    def first(self) -> int:
        """Returns the first row that the next token can see."""
        return max(self.length + 1 - self.sliding_window, 0) if self.is_sliding else 0

    def views(self, first: int) -> list[Tensor]:
        return [rows[:, :, first : self.length] for rows in self._rows.tensors[self._indices]]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        first = self.first
        stop = self.length + keys.shape[2]
        is_halved = self._rows.dtype is not keys.dtype and self._rows.dtype is torch.float16
        self._rows.reserve(stop, stored_dtype((keys, values), keys.dtype, is_halved))
        for rows, new in zip(self._rows.tensors[self._indices], (keys, values), strict=True):
            held, given = ([*tensor.shape[:2], tensor.shape[3]] for tensor in (rows, new))
            if held != given:
                raise RuntimeError(
                    f"the cache has a batch, heads and features of {held}, and not {given}"
                )
            rows[:, :, self.length : stop] = new
        self.length = stop
        self.model_dtype = keys.dtype
        return tuple(view.to(keys.dtype) for view in self.views(first))

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length - self.first, self.first

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.sliding_window or -1


class HeldCache:
    """A cache of self-attention whose rows we hold, until `hand_back`."""

    def __init__(self, cache: Any, rows: Rows) -> None:
        self.rows = rows
        self.cache = cache
        self.is_held = True
        self._stock = filled_layers(cache)
        self.layers = {
            number: _GrowingLayer(self, index, layer)
            for index, (number, layer) in enumerate(self._stock.items())
        }
        self._first_layer = next(iter(self.layers.values()))
        for number, layer in self.layers.items():
            cache.layers[number] = layer
            self._stock[number].keys = self._stock[number].values = None

    @staticmethod
    def take(cache: Any, dtype: torch.dtype) -> "HeldCache":
        """Moves a cache's tensors to rows of this dtype."""
        return HeldCache(cache, Rows(tensors_of(filled_layers(cache)), length_of(cache), dtype))

    @staticmethod
    def resume(cache: Any) -> "HeldCache | None":
        """Takes a cache over again if it is as we handed it back. Only the first to ask gets it."""
        tensors = tensors_of(filled_layers(cache))
        if not tensors or not (found := _handed_back.pop(tensors[0], None)):
            return None
        rows, references = found
        handed = [reference() for reference in references]
        if len(handed) != len(tensors) or not all(map(operator.is_, handed, tensors)):
            return None
        rows.forget_beams()
        return HeldCache(cache, rows)

    @property
    def length(self) -> int:
        return self._first_layer.length

    @property
    def model_dtype(self) -> torch.dtype:
        """Returns the dtype in which the model's last eager step gave its keys."""
        return self._first_layer.model_dtype

    def advance(self) -> None:
        """Counts the row that a program has appended."""
        for layer in self.layers.values():
            layer.length += 1

    def hand_back(self) -> None:
        """Gives the cache its own layers. After an interrupt, any use of ours calls it again."""
        if not self.is_held:
            return
        for number, layer in self.layers.items():
            stock = self._stock[number]
            stock.keys, stock.values = layer.views(layer.first)
            if stock.is_sliding:
                stock.cumulative_length = layer.length
            self.cache.layers[number] = stock
        self.is_held = False
        for layer in self.layers.values():
            layer.holder = None  # so that no cycle keeps the rows
        tensors = tensors_of(self._stock)
        _handed_back[tensors[0]] = self.rows, list(map(weakref.ref, tensors))
