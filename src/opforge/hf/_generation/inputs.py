"""The arguments of one decoding step, as tensors for a program and a form that selects it."""

import copy
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.utils import ModelOutput

from ...dispatch.planning import Declined

# The keys of the inputs that are not an argument's own tensor.
LENGTH = "the cache's length"
MASK = "the decoder's mask, over the cache's capacity"
_ENCODING = "the encoder's output"

_CONSTANTS = frozenset([type(None), bool, int, float, str])


class StepInputs:
    """The arguments of a model's call. It raises `Declined` if a program could not take them."""

    def __init__(self, arguments: Mapping[str, Any], is_encoder_decoder: bool) -> None:
        self.cache: Any = None
        self.tensors: dict[Hashable, Tensor] = {}
        self.encoded: list[Hashable] = []  # the tensors whose second axis is the encoder's length
        self._arguments = arguments
        prefix = "decoder_" if is_encoder_decoder else ""
        self.tokens_name = f"{prefix}input_ids"
        self.positions_name = f"{prefix}position_ids"
        self.mask_name = f"{prefix}attention_mask"
        self.form = tuple(
            [(name, self._describe(name, value)) for name, value in arguments.items()]
        )

    def _describe(self, name: str, value: Any) -> Any:
        """Notes an argument's tensor, and returns all else that a recording depends on."""
        if type(value) in _CONSTANTS:
            return value
        if type(value) is Tensor and value.is_cpu:
            if name == self.mask_name and value.dim() == 2:
                self.tensors[MASK] = value
                return len(value), value.dtype
            if name == "attention_mask" and value.shape[1:] == self._encoding().shape[1:2]:
                return self._add_encoded(name, value)
            self.tensors[name] = value
            return value.shape, value.dtype
        if isinstance(value, Cache):
            self.cache = value
            return type(value)
        if name == "encoder_outputs" and isinstance(value, ModelOutput):
            return type(value), len(value), self._add_encoded(_ENCODING, value[0])
        raise Declined(f"its steps take {name}, which is a {type(value).__name__}")

    def _encoding(self) -> Tensor:
        outputs = self._arguments.get("encoder_outputs")
        return outputs[0] if outputs else torch.empty(0)

    def _add_encoded(self, key: Hashable, tensor: Tensor) -> Hashable:
        self.tensors[key] = tensor
        self.encoded.append(key)
        return len(tensor), tensor.shape[2:], tensor.dtype

    def are_like(self, other: "StepInputs") -> bool:
        """Returns whether a program for the other inputs takes these too."""
        return (self.form, self.encoded_length) == (other.form, other.encoded_length)

    @property
    def are_usual(self) -> bool:
        """Returns whether a step changes only integer tokens, positions and a mask."""
        changing = {self.tokens_name, self.positions_name, MASK} & self.tensors.keys()
        fixed = {*self.encoded, "attention_mask"}  # which is then the encoder's
        are_integers = not any(self.tensors[key].is_floating_point() for key in changing)
        return (
            self.tokens_name in changing
            and are_integers
            and self.tensors.keys() <= changing | fixed
        )

    def check_none_grows(self, length: int) -> None:
        """Declines any tensor but the mask that has an entry for each token so far."""
        for key, tensor in self.tensors.items():
            is_special = key is MASK or key in self.encoded or key == "attention_mask"
            if not is_special and length + 1 in tensor.shape[1:]:
                raise Declined(f"its {key} grows from step to step")

    @property
    def encoded_length(self) -> int:
        return self.tensors[self.encoded[0]].shape[1] if self.encoded else 0

    @cached_property
    def is_padded(self) -> bool:
        """Returns whether the encoder's mask hides anything, which models ask in Python."""
        return "attention_mask" in self.encoded and not self.tensors["attention_mask"].all()

    def arguments(self, tensors: Mapping[Hashable, Tensor], cache: Cache) -> dict[str, Any]:
        """Returns the same arguments with other tensors, and another cache."""
        found = dict(self._arguments)
        for name, value in found.items():
            if value is self.cache:
                found[name] = cache
            elif name == "encoder_outputs" and value is not None:
                found[name] = copy.copy(value)
                found[name][next(iter(value))] = tensors[_ENCODING]
            elif isinstance(value, Tensor):
                found[name] = tensors[name if name in self.tensors else MASK]
        return found
