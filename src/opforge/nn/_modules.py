"""Subclasses that change `forward` and nothing else."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn.utils.rnn import PackedSequence

from .. import functional, internals, recurrent, routing
from ..ops import _autocast, _gru, _replay, _rnn
from ..ops._checks import ArgumentError
from . import _dynamo

FROZEN_ATTRIBUTES = "_thawed", "_names", "_cache"
_STOCK = torch.nn.Linear, torch.nn.LayerNorm, torch.nn.GRU, torch.nn.GRUCell


class Scriptable(torch.nn.Module):
    def __prepare_scriptable__(self) -> torch.nn.Module:
        """TorchScript cannot call our kernels, so it gets a stock module with these parameters."""
        if not type(self).forward.__module__.startswith(__package__):
            return self  # a user's own forward, which a stock module could not stand in for
        twin: Any = object.__new__(next(each for each in _STOCK if isinstance(self, each)))
        vars(twin).update(item for item in vars(self).items() if item[0] not in FROZEN_ATTRIBUTES)
        return twin


class Linear(Scriptable, torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class LayerNorm(Scriptable, torch.nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


def _bad_ranks(input: Tensor, hx: Tensor | None, batched: int) -> str | None:
    """PyTorch has its own words for these mistakes, which callers may rely on."""
    if input.dim() in (batched, batched - 1) and (hx is None or hx.dim() == input.dim()):
        return None
    return "the input or the state has an unusual rank"


def _as_leaf(module: torch.nn.Module, input: Any, hx: Any) -> Any:
    """One node for torch.fx, which makes that of the modules in `torch.nn` alone."""
    path = input.tracer.path_of_module(module)
    return input.tracer.create_proxy("call_module", path, (input, hx), {})


def _for_kernels(
    op: str, reason: str | None, input: Tensor, hx: Tensor | None, *params: Tensor
) -> bool:
    """Whether a recurrent call is ours. Under torch.func it always is: stock has no vmap."""
    if reason is None and not torch.compiler.is_compiling() and internals.is_transformed():
        return True
    return not routing.hands_over(op, input, hx, *params, reason=reason)


class GRU(Scriptable, torch.nn.GRU):
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        _dynamo.allow(GRU)  # here, since unpickling skips `__init__`
        return super().__new__(cls)

    def forward(self, input: Any, hx: Tensor | None = None) -> Any:
        if isinstance(input, Proxy):
            return _as_leaf(self, input, hx)
        return self._run(input, hx, internals.refresh_flat_weights(self), ())

    def _run(self, input: Any, hx: Tensor | None, params: Any, packed: Sequence[Tensor]) -> Any:
        is_ragged = isinstance(input, PackedSequence)
        batch_first = self.batch_first and not is_ragged
        flags = (
            self.bias,
            self.num_layers,
            # Left unread if unused: Dynamo would take it for a symbol, and then start again.
            self.dropout if self.training and self.num_layers > 1 else 0.0,
            self.training,
            self.bidirectional,
            batch_first,
        )
        if (
            hx is not None
            and not is_ragged
            and (done := _replay.attempt(recurrent.GRU, flags, (input, hx, *params), packed))
        ):
            return done

        data, batch_sizes, order, inverse = input if is_ragged else (input, None, None, None)
        reason = None if is_ragged else _bad_ranks(data, hx, batched=3)
        if not _for_kernels("gru", reason, data, hx, *params):
            return torch.nn.GRU.forward(self, input, hx)
        if not is_ragged and data.dim() == 2:
            axis = 0 if batch_first else 1
            y, final = self._run(
                data.unsqueeze(axis), None if hx is None else hx.unsqueeze(1), params, packed
            )
            return y.squeeze(axis), final.squeeze(1)
        if hx is None:
            return self._run(
                input,
                data.new_zeros(self.get_expected_hidden_size(data, batch_sizes)),
                params,
                packed,
            )

        self.check_forward_args(data, hx, batch_sizes)
        cast = _autocast.recurrent(given := (data, self.permute_hidden(hx, order), *params))
        if cast is None:
            routing.record("gru", "torch", routing.AUTOCAST)
            return torch.nn.GRU.forward(self, input, hx)
        if torch.compiler.is_compiling():
            y, final = _gru.as_one_node(cast[0], batch_sizes, cast[1], cast[2:], flags)
        else:
            packed = packed if cast[2] is given[2] else ()
            y, final = _rnn.run_layers(recurrent.GRU, batch_sizes, cast, flags, packed)
        if is_ragged:
            return PackedSequence(y, batch_sizes, order, inverse), self.permute_hidden(
                final, inverse
            )
        return y, final


class GRUCell(Scriptable, torch.nn.GRUCell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if isinstance(input, Proxy):
            return _as_leaf(self, input, hx)
        biases = [bias for bias in (self.bias_ih, self.bias_hh) if bias is not None]
        return self._run(input, hx, (self.weight_ih, self.weight_hh, *biases), ())

    def _run(
        self, input: Tensor, hx: Tensor | None, params: Any, packed: Sequence[Tensor]
    ) -> Tensor:
        if (
            hx is not None
            and (done := _replay.attempt(recurrent.GRU, None, (input, hx, *params), packed))
            is not None
        ):
            return done
        reason = "only one bias is given" if len(params) == 3 else _bad_ranks(input, hx, 2)
        if not _for_kernels("gru_cell", reason, input, hx, *params):
            return torch.nn.GRUCell.forward(self, input, hx)
        if hx is None:
            return self._run(
                input, input.new_zeros(*input.shape[:-1], self.hidden_size), params, packed
            )
        if input.dim() == 1:
            return self._run(input[None], hx[None], params, packed)[0]
        cast = _autocast.recurrent((input, hx, *params))
        if cast is None:
            routing.record("gru_cell", "torch", routing.AUTOCAST)
            return torch.nn.GRUCell.forward(self, input, hx)
        try:
            return _gru.gru_cell(cast, packed if cast[2] is params[0] else ())
        except ArgumentError:  # PyTorch has its own words for it
            return torch.nn.GRUCell.forward(self, input, hx)
