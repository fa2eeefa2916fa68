"""Subclasses that change `forward` and nothing else."""

from typing import Any, Self

import torch
from torch import Tensor

from .. import functional
from . import _dynamo, _recurrent

_STOCK = torch.nn.Linear, torch.nn.LayerNorm, torch.nn.GRU, torch.nn.GRUCell


class Scriptable(torch.nn.Module):
    def __prepare_scriptable__(self) -> torch.nn.Module:
        """Returns a stock module with these parameters, as TorchScript cannot call our kernels."""
        if not type(self).forward.__module__.startswith(__package__):
            return self  # a user's own forward, which a stock module could not stand in for
        twin: Any = object.__new__(next(kind for kind in _STOCK if isinstance(self, kind)))
        vars(twin).update(vars(self))
        return twin


class Linear(Scriptable, torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class LayerNorm(Scriptable, torch.nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


def _is_our_gru(module: torch.nn.Module) -> bool:
    return isinstance(module, GRU)


class GRU(Scriptable, torch.nn.GRU):
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        _dynamo.allow(_is_our_gru)  # here, since unpickling skips `__init__`
        return super().__new__(cls)

    def forward(self, input: Any, hx: Tensor | None = None) -> Any:
        return _recurrent.gru(self, input, hx)


class GRUCell(Scriptable, torch.nn.GRUCell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return _recurrent.gru_cell(self, input, hx)
