"""Takes over the layers of a user's cache for one call, and hands them back.

The cache object stays the user's. While we hold it, its layers are `_GrowingLayer`s. Afterwards it
has its own layers again, whose tensors are views of our rows. If those come back unchanged in the
next call, as in a chat, the rows go on growing in place.
"""

import copy
import operator
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.cache_utils import (
    CacheLayerMixin,
)

from .caches import filled_layers, length_of, parts_of, tensors_of, window_of
from .rows import Rows, stored_dtype

# By the first view that a cache was handed back with: its rows, and references to all its views.
_handed_back = WeakTensorKeyDictionary()


class _GrowingLayer(CacheLayerMixin):
    """A layer whose eager steps append to the rows, and see what they would in transformers'.

    Any other use, as by a logits processor, ends our hold and goes to the cache's own layer.
    """

    is_croppable = True
    holder: "HeldCache | None"
    length: int

    def __init__(self, holder: "HeldCache", index: int, stock: Any) -> None:
        self.__dict__.update(
            is_initialized=True,
            is_sliding=stock.is_sliding,
            sliding_window=window_of(stock),
            device=stock.device,
            length=stock.get_seq_length(),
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
        self._rows.model_dtype = keys.dtype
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

    def advance(self) -> None:
        """Counts the row that a program has appended."""
        for layer in self.layers.values():
            layer.length += 1

    def hand_back(self) -> None:
        """Gives the cache its own layers. After an interrupt, any use of ours calls it again."""
        if not self.is_held:
            return
        length = min(layer.length for layer in self.layers.values())  # as a step may be cut short
        for number, layer in self.layers.items():
            layer.length = length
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


def end_stale_hold(cache: Any) -> None:
    """Finishes handing a cache back, if an interrupt has cut that short."""
    for layer in getattr(parts_of(cache)[0], "layers", ()):
        if type(layer) is _GrowingLayer:
            layer.handed_back()
