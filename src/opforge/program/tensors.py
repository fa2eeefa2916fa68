"""Turns a program's views into real tensors, and checks real tensors against its buffers.

`tensors` has the tensor of each buffer in a call, or None, and `values` has the call's sizes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch import routing
from ..runtime import internals
from ..runtime.plans import Layout
from ..spec.attention import unexpanded
from .expressions import SizeExpression, SizeTable, Values, tuple_getter
from .programs import Program
from .records import Alias, BufferView, Held
from .strided import has_strides, is_strided_on_cpu, span_in_bytes

Reader = Callable[[list[Any], Values], Any]

_LEAST_ADDRESS = 1 << 32  # a tensor without memory has only its offset for an address


class Mispredicted(RuntimeError):
    """A real tensor has another shape, dtype or kind than the program declares."""


class Overlapping(RuntimeError):
    """An input that the program writes to may share memory with another. Nothing has run."""


def reader(nested: Any, program: Program, sizes: SizeTable) -> Reader:
    """Returns a function that gives arguments or outputs with real tensors and numbers in them."""
    kind = type(nested)
    if kind in (Held, BufferView) and nested == program.buffers[nested.buffer]:
        return lambda tensors, _: tensors[nested.buffer]
    if kind is BufferView:
        shape = sizes.getter(nested.shape)
        strides = sizes.getter(nested.strides)
        offset = sizes.index(nested.offset)

        def view(tensors: list[Any], values: Values) -> Tensor:
            base = tensors[nested.buffer]
            start = base.storage_offset() + values[offset]
            return base.as_strided(shape(values), strides(values), start)

        return view
    if kind is Alias:
        read = reader(nested.view, program, sizes)
        if not nested.is_detached and nested.view != program.buffers[nested.view.buffer]:
            return read
        alias = Tensor.detach if nested.is_detached else torch.ops.aten.alias.default
        return lambda tensors, values: alias(read(tensors, values))
    if kind is SizeExpression:
        index = sizes.index(nested)
        return lambda _, values: values[index]
    if isinstance(nested, dict):
        named = {key: reader(part, program, sizes) for key, part in nested.items()}
        return lambda *given: {key: read(*given) for key, read in named.items()}
    if isinstance(nested, list | tuple):
        parts = [reader(part, program, sizes) for part in nested]
        make = list if isinstance(nested, list) else tuple
        return lambda tensors, values: make([read(tensors, values) for read in parts])
    return lambda *_: nested


def layout_enforcer(
    buffer: BufferView, program: Program, sizes: SizeTable
) -> Callable[[Any, Values], Any]:
    """Returns a function that gives its buffer's strides to a tensor which no guard has seen.

    A tensor that differs in more than that passes as it is, unless a step or a view relies on it.
    """
    shape = sizes.getter(buffer.shape)
    strides = sizes.getter(buffer.strides)
    is_relied_on = buffer.buffer in program.relied_on

    def enforce(tensor: Any, values: Values) -> Any:
        if not (
            is_strided_on_cpu(tensor)
            and internals.has_storage(tensor)  # which a batch of gradients lacks
            and tensor.dtype is buffer.dtype
            and tensor.shape == shape(values)
        ):
            if is_relied_on:
                raise Mispredicted("a tensor is not as PyTorch's tracing predicted")
            return tensor
        wanted = strides(values)
        is_alike = tensor.stride() == wanted or has_strides(tensor, wanted)
        if is_alike and not (tensor.is_neg() or internals.is_placeholder(tensor)):
            return tensor
        copy = torch.empty_strided(tensor.shape, wanted, dtype=buffer.dtype, device="cpu")
        distinct = unexpanded(copy)
        distinct.copy_(tensor[tuple(map(slice, distinct.shape))])
        return copy

    return enforce


def addresses_of(tensors: Sequence[Tensor]) -> list[int]:
    """Returns the address of each tensor, and raises if one has elements but no memory."""
    addresses = list(map(Tensor.data_ptr, tensors))
    if min(addresses, default=_LEAST_ADDRESS) < _LEAST_ADDRESS:
        if any(map(internals.is_placeholder, tensors)):
            raise Mispredicted("a tensor of zeros has no memory")
        if any(map(internals.storage_was_freed, tensors)):
            raise RuntimeError(f"cannot compute: {routing.NO_STORAGE}")
    return addresses


class OverlapCheck:
    """Finds written inputs whose range of addresses meets that of another input."""

    def __init__(self, program: Program, sizes: SizeTable) -> None:
        # An empty input overlaps nothing. An effect's token is traced as one, but arrives as None.
        views = [view for view in program.input_views if 0 not in view.shape]
        self._tensors = tuple_getter([view.buffer for view in views])
        self._are_written = [view.buffer in program.written_inputs for view in views]
        layouts = [Layout(view.shape, view.strides, view.dtype) for view in views]
        distinct = list(dict.fromkeys(layouts))
        self._by_input = tuple_getter(list(map(distinct.index, layouts)))
        self._layouts = [
            (sizes.getter(shape), sizes.getter(strides), dtype)
            for shape, strides, dtype in distinct
        ]

    def spans(self, values: Values) -> tuple[int, ...]:
        """Returns the length of each input's range, in bytes."""
        return self._by_input(
            [
                span_in_bytes(Layout(shape(values), strides(values), dtype))
                for shape, strides, dtype in self._layouts
            ]
        )

    def check(self, tensors: list[Any], spans: Sequence[int]) -> None:
        starts = addresses_of(self._tensors(tensors))
        any_end = written_end = 0
        for start, span, is_written in sorted(zip(starts, spans, self._are_written, strict=True)):
            if span and start < (any_end if is_written else written_end):
                raise Overlapping("an input that is written to shares memory with another")
            if start + span > any_end:
                any_end = start + span
            if is_written and span:
                written_end = start + span
