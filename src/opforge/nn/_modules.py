"""Subclasses that change `forward` and nothing else."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import functional, internals, routing
from ..ops import _gru


class Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class LayerNorm(torch.nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


def _bad_ranks(input: Tensor, hx: Tensor | None, batched: int) -> str | None:
    """PyTorch has its own words for these mistakes, which callers may rely on."""
    if input.dim() in (batched, batched - 1) and (hx is None or hx.dim() == input.dim()):
        return None
    return "the input or the state has an unusual rank"


class GRU(torch.nn.GRU):
    def forward(self, input: Any, hx: Tensor | None = None) -> Any:  # type: ignore[override]
        params = internals.refresh_flat_weights(self)
        is_packed = isinstance(input, PackedSequence)
        data, batch_sizes, order, inverse = input if is_packed else (input, None, None, None)
        reason = None if is_packed else _bad_ranks(data, hx, batched=3)
        if routing.hands_over("gru", data, hx, *params, reason=reason):
            return super().forward(input, hx)

        batch_axis, is_single = 0 if self.batch_first else 1, not is_packed and data.dim() == 2
        if is_single:
            data, hx = data.unsqueeze(batch_axis), None if hx is None else hx.unsqueeze(1)
        if hx is None:
            hx = data.new_zeros(self.get_expected_hidden_size(data, batch_sizes))
        self.check_forward_args(data, hx, batch_sizes)
        output, final = _gru.run_layers(
            *(data, batch_sizes, self.permute_hidden(hx, order), params, self.bias),
            *(self.num_layers, self.dropout, self.training, self.bidirectional),
            batch_first=self.batch_first and not is_packed,
            packed=self._packed(params),
        )
        if is_packed:
            output = PackedSequence(output, batch_sizes, order, inverse)
            return output, self.permute_hidden(final, inverse)
        return (output.squeeze(batch_axis), final.squeeze(1)) if is_single else (output, final)

    def _packed(self, params: Sequence[Tensor]) -> Sequence[Tensor] | None:
        return None


class GRUCell(torch.nn.GRUCell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        params = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        if routing.hands_over("gru_cell", input, hx, *params, reason=_bad_ranks(input, hx, 2)):
            return super().forward(input, hx)
        if hx is None:
            hx = input.new_zeros(*input.shape[:-1], self.hidden_size)
        if input.dim() == 1:
            return _gru.gru_cell(input[None], hx[None], *params)[0]
        return _gru.gru_cell(input, hx, *params)
