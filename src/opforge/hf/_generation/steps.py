"""Records one decoding step of a model, on throwaway inputs.

The step's cache keeps its length in a tensor, so that no number in the model's Python code changes
from token to token.
"""

import copy
import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin
from transformers.utils import ModelOutput

from ...compile.caches import CACHE_ROWS
from ...dispatch.planning import Declined
from ...program.records import FAILED, leaves
from ...replay.recorder import Recorder
from ...replay.recordings import Recording
from ...replay.watching import CodeLog
from .caches import parts_of
from .forms import CacheForm, LayerForm, Sizes
from .inputs import LENGTH, MASK, StepInputs


class Transient(Declined):
    """A reason not to record that may not hold in the next call."""


class _RecordedLayer(CacheLayerMixin):
    """Stands in for a layer of the cache. One of cross-attention has no `length`."""

    is_compileable = True  # so transformers makes masks for the whole capacity

    def __init__(
        self,
        recorder: Recorder,
        form: CacheForm,
        window: int,
        rows: Sequence[Tensor],
        length: Tensor | None,
    ) -> None:
        self.is_initialized = True
        self.is_sliding = bool(window)
        self.has_grown = False
        self._recorder = recorder
        self._form = form
        self._window = window
        self._rows = rows
        self._length = length

    def _read(self, rows: Tensor, new: Tensor | None) -> Tensor:
        form = self._form
        if (new is None) != (self._length is None):
            self._recorder.decline("it uses its cache in an unusual way")
        repeats = form.batch // len(rows)
        args = FAILED, rows, new, self._length, repeats, form.dtype, self._window
        return self._recorder.note(CACHE_ROWS, args, (form.batch, *rows.shape[1:]), form.dtype)

    @property
    def keys(self) -> Tensor:
        return self._read(self._rows[0], None)

    @property
    def values(self) -> Tensor:
        return self._read(self._rows[1], None)

    def lazy_initialization(self, *_: Any) -> None:
        self._recorder.decline("it uses its cache in an unusual way")

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.has_grown:
            self._recorder.decline("it adds to a layer of its cache twice in one step")
        self.has_grown = True
        return tuple(map(self._read, self._rows, (keys, values)))

    def get_max_length(self) -> int:
        return self._rows[0].shape[2]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self.get_max_length() if self._length is None else self._length + self.has_grown


def _throwaway_rows(form: CacheForm, sizes: Sizes) -> dict[Hashable, Tensor]:
    """Returns a tensor for each layer's keys and values. Nothing reads or writes their memory."""
    kinds = (
        ("own", form.own, form.batch, sizes.capacity),
        ("cross", form.cross, form.batch // form.repeats, sizes.encoded),
    )
    return {
        (kind, 2 * index + is_value): torch.empty(
            batch, heads, length, features, dtype=layer.dtype, device="cpu"
        )
        for kind, layers, batch, length in kinds
        for index, layer in enumerate(layers)
        for is_value, (heads, features) in enumerate((layer.key_heads, layer.value_heads))
    }


def _recorded_cache(
    cache: Cache, form: CacheForm, recorder: Recorder, tensors: dict[Hashable, Tensor]
) -> Any:
    """Returns a copy of a cache with `_RecordedLayer`s. Its empty layers are copies too."""

    def recorded(part: Any, kind: str, layers: Sequence[LayerForm]) -> Any:
        twin = copy.copy(part)
        twin.layers = list(map(copy.copy, part.layers))
        length = tensors[LENGTH] if kind == "own" else None
        for index, layer in enumerate(layers):
            rows = tensors[kind, 2 * index], tensors[kind, 2 * index + 1]
            twin.layers[layer.number] = _RecordedLayer(recorder, form, layer.window, rows, length)
        for empty in set(twin.layers) - {twin.layers[layer.number] for layer in layers}:
            empty.is_compileable = True
            empty.update = lambda *_, **__: recorder.decline("it adds layers to its cache")
        return twin

    own, cross = parts_of(cache)
    if cross is None:
        return recorded(own, "own", form.own)
    both: Any = copy.copy(cache)
    both.is_updated = dict(both.is_updated)
    both.self_attention_cache = recorded(own, "own", form.own)
    both.cross_attention_cache = recorded(cross, "cross", form.cross)
    return both


def _throwaway_inputs(inputs: StepInputs, sizes: Sizes) -> dict[Hashable, Tensor]:
    found: dict[Hashable, Tensor] = {LENGTH: torch.ones((), dtype=torch.int64, device="cpu")}
    for key, tensor in inputs.tensors.items():
        if key == MASK:
            found[key] = tensor.new_zeros(len(tensor), sizes.capacity)
            found[key][:, :2] = 1
        elif key in inputs.encoded:
            found[key] = tensor.new_ones(len(tensor), sizes.encoded, *tensor.shape[2:])
            found[key][0, -1] = not inputs.is_padded
        else:
            found[key] = tensor.new_empty(tensor.shape).copy_(tensor)
    return found


def record_step(
    model: Any,
    weights: Sequence[Tensor],
    inputs: StepInputs,
    form: CacheForm,
    sizes: Sizes,
    log: CodeLog,
) -> Recording:
    """Returns a recording whose one output is the logits. It changes neither model nor cache."""
    with torch.inference_mode(False):
        tensors = _throwaway_inputs(inputs, sizes) | _throwaway_rows(form, sizes)
    recorder = Recorder({**dict(enumerate(weights)), **tensors})
    cache = _recorded_cache(inputs.cache, form, recorder, tensors)
    arguments = inputs.arguments(tensors, cache)
    takes_mask = inputs.mask_name in inspect.signature(model.forward).parameters

    def step() -> list[Tensor]:
        # Without a mask, many models would make one whose size is the cache's length.
        if takes_mask and arguments.get(inputs.mask_name) is None:
            is_filled = torch.arange(sizes.capacity, device="cpu") <= tensors[LENGTH]
            arguments[inputs.mask_name] = is_filled.long().expand(form.batch, -1)
        outputs = log.run(lambda: model(**arguments), recorder.decline)
        _check_outputs(outputs, cache, tensors)
        return [outputs.logits]

    try:
        recording = recorder.record(step)
    except Declined:
        raise
    except IndexError:
        raise Transient("an index is out of range") from None
    except (MemoryError, OSError) as error:
        raise Transient(f"recording it failed: {error!r}") from None
    except Exception as error:  # the model may fail in any way on a cache that it does not expect
        raise Declined(f"it does not run on a cache with spare capacity: {error!r}") from None
    if not all(parts_of(cache)[0].layers[layer.number].has_grown for layer in form.own):
        raise Declined("it does not add to every layer of its cache")
    return recording


def _check_outputs(outputs: ModelOutput, cache: Cache, tensors: dict[Hashable, Tensor]) -> None:
    """Declines a step that returns anything new but its logits."""
    known = {id(cache), id(outputs.logits), id(None), *map(id, tensors.values())}
    for name, value in outputs.items():
        if not known.issuperset(map(id, leaves(value))):
            raise Declined(f"it returns {name} at every step")
