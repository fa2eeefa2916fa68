"""`aten::gru`: stacked layers, both directions, packed sequences, and the single cell."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import routing
from . import _checks as check
from ._dropout import dropout as drop
from ._gru_layer import check_batch_sizes, check_params, check_sequence, grouped, gru_layer
from ._registry import composite


def run_layers(
    input: Tensor,
    batch_sizes: Tensor | None,
    hx: Tensor,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool = False,
    packed: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """`packed` has each layer's weights as the CPU back end packed them, if that was done."""
    directions = 2 if bidirectional else 1
    if batch_first and isinstance(input, Tensor) and input.dim() == 3:
        input = input.transpose(0, 1)
    check_sequence(input, batch_sizes is not None, hx)
    check.probability("dropout", dropout)
    if num_layers < 1:
        raise check.ArgumentError(f"num_layers must be positive, but got {num_layers}")
    if hx.shape[0] != num_layers * directions:
        check.shape((num_layers * directions, *hx.shape[1:]), hx=hx)
    check_params(params, has_biases, hx, input.shape[-1], num_layers)

    # A streaming step takes microseconds, so the dispatcher's few count.
    direct = routing.may_bypass_dispatcher(input, hx, *params)
    if direct and batch_sizes is not None:
        check_batch_sizes(batch_sizes, input, hx)
    finals, size = [], len(params) // num_layers
    for layer in range(num_layers):
        own = params[layer * size : (layer + 1) * size]
        initial = hx if num_layers == 1 else hx[layer * directions : (layer + 1) * directions]
        if layer and train and dropout:
            input = drop(input, dropout)
        if direct:
            input, final, _ = routing.chosen_cpu("gru").gru_forward(
                *(input, batch_sizes, initial, grouped(own, has_biases)),
                *(input.dtype, False, packed and packed[layer]),
            )
        else:
            input, final = gru_layer(input, batch_sizes, initial, own, has_biases, False)
        finals.append(final)
    output = input.transpose(0, 1) if batch_first else input
    return output, finals[0] if num_layers == 1 else torch.cat(finals)


_OPTIONS = (
    "Tensor hx, Tensor[] params, bool has_biases, int num_layers, float dropout, bool train,"
    " bool bidirectional"
)


@composite(
    f"gru.input(Tensor input, {_OPTIONS}, bool batch_first) -> (Tensor, Tensor)",
    torch.Tag.nondeterministic_seeded,
)
def gru_padded(input: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return run_layers(input, None, *others)


@composite(
    f"gru.data(Tensor data, Tensor batch_sizes, {_OPTIONS}) -> (Tensor, Tensor)",
    torch.Tag.nondeterministic_seeded,
)
def gru_packed(data: Tensor, batch_sizes: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    check.same_device("batch_sizes", batch_sizes, "itself", batch_sizes)
    return run_layers(data, batch_sizes, *others)


def gru_cell(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
    packed: Sequence[Tensor] | None = None,
) -> Tensor:
    check.rank(2, input=input, hx=hx)
    params = [w_ih, w_hh]
    if b_ih is not None or b_hh is not None:
        params += [
            w_hh.new_zeros(w_hh.shape[:1]) if bias is None else bias for bias in (b_ih, b_hh)
        ]
    options = len(params) == 4, 1, 0.0, False, False, False, packed
    return run_layers(input.unsqueeze(0), None, hx.unsqueeze(0), params, *options)[1].squeeze(0)
