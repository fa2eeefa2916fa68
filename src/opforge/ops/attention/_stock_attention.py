"""Attention without dropout or sinks on PyTorch's fused kernels, which is what a GPU runs."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backends.reference.attention import hidden_keys, joined, probabilities, sequences
from ...runtime import internals
from ...spec.attention import UNLIMITED, Operands, Options

_STATISTIC_ROWS = 256  # at a time, which bounds the memory


def _output(operands: Operands, options: Options, hidden: Tensor | None) -> Tensor:
    query, key, value, bias = operands[:4]
    attend = partial(
        F.scaled_dot_product_attention,
        query,
        key,
        value,
        scale=options.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    has_one_diagonal = not options.from_end or query.shape[2] == key.shape[2]
    is_causal = options.before >= UNLIMITED and options.after == 0 and has_one_diagonal
    if operands.hidden is None and bias is None and (is_causal or hidden is None):
        return attend(is_causal=is_causal)
    mask = query.new_zeros(()) if bias is None else (options.bias_scale * bias).to(query.dtype)
    mask = mask if hidden is None else torch.where(hidden, -torch.inf, mask)
    return attend(mask.expand(*query.shape[:3], key.shape[2]))


@torch.no_grad()
def _statistics(operands: Operands, options: Options, hidden: Tensor | None) -> list[Tensor]:
    """Returns each row's peak and total from a second pass, as PyTorch keeps only a logarithm."""
    query, key, value, bias = operands[:4]
    shape = *query.shape[:3], key.shape[2]
    plain = Options(options.scale, options.bias_scale)
    found = []
    for first in range(0, max(shape[2], 1), _STATISTIC_ROWS):
        rows = slice(first, first + _STATISTIC_ROWS)
        own = [None if mask is None else mask.expand(shape)[:, :, rows] for mask in (bias, hidden)]
        part = Operands(query[:, :, rows], key, value, own[0], None, own[1])
        found.append(probabilities(part, plain)[1:])
    return [torch.cat(parts, 2) for parts in zip(*found, strict=True)]


def attention(operands: Operands, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    results = []
    with internals.without_autocast():
        for part in sequences(operands, options):
            hidden = hidden_keys(part, options)
            results.append([_output(part, options, hidden), *_statistics(part, options, hidden)])
    outputs, peaks, totals = zip(*results, strict=True)
    output = joined(outputs, operands.query.dtype, options.order)
    return output, torch.cat(peaks, 2), torch.cat(totals, 2)
