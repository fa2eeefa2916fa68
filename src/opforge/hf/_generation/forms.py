"""What a recorded step depends on in a cache, and the sizes that it leaves open."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch import routing
from ...dispatch.planning import Declined
from . import caches
from .holding import HeldCache
from .inputs import StepInputs
from .rows import stored_dtype

LEAST_ENCODED = 2  # since tracing treats a size of 1 apart


class Sizes(NamedTuple):
    """The values of a step's symbols."""

    capacity: int
    encoded: int  # the length of the encoder's output

    @staticmethod
    def of(capacity: int, inputs: StepInputs) -> "Sizes":
        if inputs.encoded and inputs.encoded_length < LEAST_ENCODED:
            raise Declined("its encoder's output has only one position")
        return Sizes(capacity, inputs.encoded_length or LEAST_ENCODED)


class LayerForm(NamedTuple):
    """The shapes of a layer's keys and values, without their lengths."""

    number: int
    key_heads: tuple[int, int]  # how many there are, and their features
    value_heads: tuple[int, int]
    window: int
    dtype: torch.dtype  # as they are stored


class CacheForm(NamedTuple):
    """All that a recording depends on in a cache."""

    batch: int
    repeats: int  # the sequences that share one encoding
    dtype: torch.dtype  # as the model sees its rows
    own: tuple[LayerForm, ...]
    cross: tuple[LayerForm, ...]


def _layer_forms(
    layers: Mapping[int, Any], tensors: Sequence[Tensor], dtype: torch.dtype
) -> tuple[LayerForm, ...]:
    if not all(tensor.dim() == 4 and tensor.numel() for tensor in tensors):
        raise Declined("its cache does not hold (batch, heads, tokens, features)")
    heads = [(tensor.shape[1], tensor.shape[3]) for tensor in tensors]
    return tuple(
        LayerForm(number, heads[2 * index], heads[2 * index + 1], caches.window_of(layer), dtype)
        for index, (number, layer) in enumerate(layers.items())
    )


def _only(values: set[Any], what: str) -> Any:
    if len(values) != 1:
        raise Declined(f"the layers of its cache do not have one {what}")
    return values.pop()


def form_of(inputs: StepInputs, held: HeldCache | None, repeats: int, may_round: bool) -> CacheForm:
    """Describes a step's cache. If it `may_round`, float32 is stored in float16 where that fits."""
    if not held:
        caches.check_kind(inputs.cache)
    own, cross = map(caches.filled_layers, caches.parts_of(inputs.cache))
    inputs.check_none_grows(_only({layer.get_seq_length() for layer in own.values()}, "length"))
    own_rows = held.rows.tensors if held else caches.tensors_of(own)
    cross_rows = caches.tensors_of(cross)
    batch = _only({len(rows) for rows in own_rows}, "batch size")
    own_dtypes = {held.rows.model_dtype} if held else {rows.dtype for rows in own_rows}
    dtype = _only(own_dtypes | {rows.dtype for rows in cross_rows}, "dtype")
    if dtype not in routing.KERNEL_DTYPES:
        raise Declined(f"no kernel takes {dtype}")
    own_dtype = held.rows.dtype if held else stored_dtype(own_rows, dtype, may_round)
    cross_dtype = stored_dtype(cross_rows, dtype, may_round)
    forms = _layer_forms(own, own_rows, own_dtype), _layer_forms(cross, cross_rows, cross_dtype)
    if any(rows.shape[2] != inputs.encoded_length for rows in cross_rows):
        raise Declined("its cross-attention does not span its encoder's output")
    return CacheForm(batch, repeats, dtype, *forms)


def cross_rows(cache: Any, form: CacheForm) -> list[Tensor]:
    """Returns the keys and the values of cross-attention as a program takes them."""
    prompts = form.batch // form.repeats
    tensors = caches.tensors_of(caches.filled_layers(cache))
    return [rows[:: len(rows) // prompts].to(form.cross[0].dtype).contiguous() for rows in tensors]
