"""Attention for one step of decoding, as an append followed by the forward pass."""

import itertools

import torch
from torch import Tensor

from ....jit import Int, Pointer, Team, kernel, loop, when
from ....runtime.recording import empty
from ....spec.attention import UNLIMITED, DecodingStep, KeyValueCache, Operands, Options
from ..copies import converted, copy_into
from .cache_rows import NewRows, fail_if
from .launches import attention_forward
from .tasks import HeadTensor

__all__ = ["decoding_attention"]


@kernel
def _append_kernel(
    team: Team,
    rows: HeadTensor,
    new: NewRows,
    length: Pointer,
    count: Pointer,
    failed: Pointer,
    batches: Int,
    heads: Int,
    capacity: Int,
) -> None:
    last = length[0]
    count[0] = last + 1
    is_valid = (last >= 0) & (last < capacity)
    fail_if(~is_valid, failed)
    with when(is_valid):
        for batch in loop(0, batches):
            for head in loop(0, heads):
                first = rows.start + batch * rows.batch_stride + head * rows.head_stride
                new.append(batch, head, first + last * rows.row_stride, rows.width, failed)


def decoding_attention(step: DecodingStep, failed: Tensor) -> Tensor:
    query, keys, values = step[:3]
    cache = None
    if step.length is not None:
        cache = KeyValueCache(empty((), torch.int64))
        for rows, new in (keys, step.new_key), (values, step.new_value):
            tensors = HeadTensor.of(rows), NewRows.of(new), step.length, cache.lengths, failed
            _append_kernel(1, *tensors, *rows.shape[:3])
    sequences, heads, queries, _ = query.shape
    beams = sequences // len(keys)
    options = Options(
        step.scale, before=step.window - 1 if step.window else UNLIMITED, from_end=True
    )
    parts = empty((beams, queries, len(keys), heads, 1, values.shape[3]), query.dtype)
    for beam, row in itertools.product(range(beams), range(queries)):
        bias, hidden = (
            None
            if mask is None
            else mask.expand(sequences, heads, queries, keys.shape[2])[beam::beams, :, row, None]
            for mask in (step.bias, step.hidden)
        )
        operands = Operands(query[beam::beams, :, row, None], keys, values, bias, hidden=hidden)
        output = attention_forward(operands, options, True, cache)[0]
        if beams * queries == 1:
            return output
        copy_into(parts[beam, row], output)
    return converted(parts[..., 0, :].permute(2, 0, 3, 1, 4), query.dtype).flatten(0, 1)
