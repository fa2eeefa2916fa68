"""The operators of a recorded step of decoding, which append to a key-value cache and read it.

Both read the cache's length at run time, so one plan serves every token. They set the int64
`failed` if the length is not a row of the cache, or if a finite new value overflows the cache's
dtype. Their result then means nothing.
"""

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...spec.attention import DecodingStep
from ._attention import check_covers


def _check_cache(**tensors: Tensor) -> None:
    check.alike(**tensors)
    check.rank(4, **tensors)
    for name, rows in tensors.items():
        if 0 in rows.shape[1:] or (rows.shape[3] > 1 and rows.stride(3) != 1):
            raise check.ArgumentError(
                f"{name} must have heads, rows and adjacent columns, but has shape "
                f"{tuple(rows.shape)} and strides {rows.stride()}"
            )


def _check_append(name: str, new: Tensor | None, rows: Tensor, length: Tensor | None) -> None:
    if (new is None) != (length is None):
        raise check.ArgumentError(f"{name} and length must be given together")
    if new is None or length is None:
        return
    check.floats(cache=rows, **{name: new})
    check.dtype_of("the cache", rows, or_float32=True, **{name: new})
    check.shape((*rows.shape[:2], 1, rows.shape[3]), **{name: new})
    check.buffer("length", length, torch.int64, 1, rows)
    check.shape((), length=length)


def _check_window(window: int, length: Tensor | None) -> None:
    if window < 0 or (window and length is None):
        raise check.ArgumentError(
            f"window must be 0, or else positive and come with a length, but is {window}"
        )


def _check_step(step: DecodingStep) -> None:
    query, keys, values = step[:3]
    _check_cache(keys=keys, values=values)
    check.floats(keys=keys, query=query, **check.present(bias=step.bias))
    check.rank(4, query=query)
    check.dtype_of("keys", keys, or_float32=True, query=query)
    check.dtype_of("query", query, or_float32=True, **check.present(bias=step.bias))
    batch, key_heads, capacity, width = keys.shape
    beams = len(query) // batch if batch and step.length is None else 1
    fits = len(query) == batch * beams and not query.shape[1] % key_heads
    if not fits or query.shape[3] != width or values.shape[:3] != keys.shape[:3]:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, keys, values))
        raise check.ArgumentError(f"query, keys and values do not fit together: they are {shapes}")
    _check_append("new_key", step.new_key, keys, step.length)
    _check_append("new_value", step.new_value, values, step.length)
    _check_window(step.window, step.length)
    if step.hidden is not None:
        check.buffer("hidden", step.hidden, torch.bool, 0, query)
    masks = check.present(bias=step.bias, hidden=step.hidden)
    check_covers([(*query.shape[:3], capacity)], False, **masks)


@declare("graph::decoding_attention", cpu_only=True, integers=(torch.int64,))
def decoding_attention(
    backend: Backend,
    failed: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    new_key: Tensor | None,
    new_value: Tensor | None,
    length: Tensor | None,
    bias: Tensor | None,
    hidden: Tensor | None,
    scale: float,
    window: int,
) -> Tensor:
    """Returns a contiguous (B R, N, Q, E). `DecodingStep` defines the arguments."""
    step = DecodingStep(
        query, keys, values, new_key, new_value, length, bias, hidden, scale, window
    )
    _check_step(step)
    check.buffer("failed", failed, torch.int64, 1, query)
    return backend.decoding_attention(step, failed)


@declare("graph::cache_rows", cpu_only=True, integers=(torch.int64,))
def cache_rows(
    backend: Backend,
    failed: Tensor,
    rows: Tensor,
    new: Tensor | None,
    length: Tensor | None,
    repeats: int,
    dtype: torch.dtype,
    window: int,
) -> Tensor:
    """Writes `new` to the row `length` of (B, H, C, D), and returns a copy for any other attention.

    The copy is contiguous, and has each batch `repeats` times in a row. It is zero in the rows that
    `decoding_attention` would not see.
    """
    _check_cache(rows=rows)
    _check_append("new", new, rows, length)
    _check_window(window, length)
    check.buffer("failed", failed, torch.int64, 1, rows)
    if repeats < 1 or not dtype.is_floating_point:
        raise check.ArgumentError(
            f"repeats must be positive and dtype floating-point, but they are {repeats} and {dtype}"
        )
    return backend.cache_rows(rows, new, length, repeats, dtype, window, failed)
