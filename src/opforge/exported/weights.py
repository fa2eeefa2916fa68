"""The weights that a loaded program owns, and the forms that it has prepared from them."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..dispatch import explaining
from ..nn._quantised import Quantised
from ..program.guarded import GuardedRunner
from ..program.programs import Preparation
from ..runtime import memory
from .archives import Archive


def as_exported(tensors: dict[str, Tensor], quantised: dict[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors, with a quantised weight in place of its bytes."""
    return tensors | {
        name: Quantised.__tensor_unflatten__({"packed": tensors[name]}, facts)
        for name, facts in quantised.items()
    }


class Weights:
    """Holds each value once: a matrix that has been packed is unpacked if it is needed again."""

    def __init__(self, archive: Archive) -> None:
        self.quantised = archive.quantised
        self._stored = dict(archive.tensors)
        self.layouts = {name: _layout(tensor) for name, tensor in self._stored.items()}
        # Two weights have the same number here if they share memory.
        self.storages = {name: x.untyped_storage().data_ptr() for name, x in self._stored.items()}
        self._prepared: dict[Preparation, Tensor] = {}
        self._packed: dict[str, tuple[Tensor, int, bool]] = {}  # where each one's columns begin

    def _unpacked(self, name: str) -> Tensor:
        panels, first, is_transposed = self._packed[name]
        layout = self.layouts[name]
        weight = torch.empty_strided(
            layout.shape, layout.stride(), dtype=layout.dtype, device="cpu"
        )
        matrix = weight.view(len(weight), -1)
        matrix = matrix.T if is_transposed else matrix
        matrix.copy_(panels.transpose(0, 1).flatten(1)[:, first : first + matrix.shape[1]])
        return weight

    def _original(self, name: str) -> Tensor:
        return self._stored[name] if name in self._stored else self._unpacked(name)

    def values(self) -> dict[str, Tensor]:
        """Returns each tensor as the archive had it."""
        return {name: self._original(name) for name in self.layouts}

    def originals(self) -> dict[str, Tensor]:
        """Returns the weights as the exported graph takes them, and keeps them so from now on."""
        self._stored = self.values()
        return as_exported(self._stored, self.quantised)

    def _inputs(self, weights: Sequence[str | Preparation]) -> Iterator[Tensor]:
        runner_for = cache(GuardedRunner)
        read_as_stored = {weight for weight in weights if isinstance(weight, str)}
        for weight in weights:
            if isinstance(weight, str):
                yield self._stored.setdefault(weight, self._original(weight))
                continue
            if weight not in self._prepared:
                value = runner_for(weight.program)(*map(self._original, weight.sources))
                self._prepared[weight] = value
                for name, first, is_transposed in weight.packed:
                    self._packed[name] = value, first, is_transposed
                    if name not in read_as_stored:
                        self._stored.pop(name, None)
            yield self._prepared[weight]

    def inputs(self, weights: Sequence[str | Preparation]) -> list[Tensor]:
        """Returns the tensors that a variant takes."""
        with (
            torch.inference_mode(False),
            explaining.as_one_call("preparing weights", "cpu", "once"),
        ):
            found = list(self._inputs(weights))
        memory.return_to_system()
        return found


def _layout(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
