"""Runs the stages of a schedule. `values` has the number that each size has in this call."""

import operator
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from ..dispatch import explaining, routing
from ..runtime import internals, memory
from ..runtime.recording import arrange
from ..spec.attention import unexpanded
from .lowering import FAILED, Alias, Call, Held, Lowered
from .schedule import Segment
from .sizes import Size, View, is_strided_on_cpu, mapped

Values = Sequence[Any]
Reader = Callable[[list[Any], Values], Any]  # from the tensors of the buffers

_MOST_ARRANGEMENTS = 64
_LEAST_ADDRESS = 1 << 32  # a tensor whose storage was freed has only its offset for an address


class BadIndex(IndexError):
    """A kernel met an index that is out of range, and read no memory for it."""


class Mispredicted(RuntimeError):
    """A real tensor has another shape, dtype or kind than the fake that we compiled for."""


class Sizes:
    """Numbers the sizes that a graph needs, so that one function can compute them all."""

    def __init__(self) -> None:
        self.places: dict[Size, int] = {}

    def place(self, size: Size) -> int:
        return self.places.setdefault(size, len(self.places))

    def getter(self, sizes: Sequence[Size]) -> Callable[[Values], tuple[Any, ...]]:
        if not any(isinstance(each, sympy.Basic) for each in sizes):
            constant = tuple(sizes)
            return lambda _: constant
        return tuple_getter([self.place(each) for each in sizes])


def tuple_getter(places: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda items: tuple([items[each] for each in places])


def reader(nested: Any, graph: Lowered, sizes: Sizes) -> Reader:
    """Gives an argument or a result, with real tensors and numbers in it."""
    if type(nested) is Held or (type(nested) is View and nested == graph.buffers[nested.buffer]):
        return lambda tensors, _: tensors[nested.buffer]
    if type(nested) is View:
        shape, strides = sizes.getter(nested.shape), sizes.getter(nested.strides)
        offset = sizes.place(nested.offset)

        def view(tensors: list[Any], values: Values) -> Tensor:
            base = tensors[nested.buffer]
            start = base.storage_offset() + values[offset]
            return base.as_strided(shape(values), strides(values), start)

        return view
    if type(nested) is Alias:
        read = reader(nested.view, graph, sizes)
        if not nested.is_detached and nested.view != graph.buffers[nested.view.buffer]:
            return read
        alias = Tensor.detach if nested.is_detached else torch.ops.aten.alias.default
        return lambda tensors, values: alias(read(tensors, values))
    if isinstance(nested, dict):
        named = {key: reader(each, graph, sizes) for key, each in nested.items()}
        return lambda *given: {key: each(*given) for key, each in named.items()}
    if isinstance(nested, list | tuple):
        parts = [reader(each, graph, sizes) for each in nested]
        kind = list if isinstance(nested, list) else tuple
        return lambda tensors, values: kind([each(tensors, values) for each in parts])
    if isinstance(nested, sympy.Basic):
        place = sizes.place(nested)
        return lambda _, values: values[place]
    return lambda *_: nested


def conformer(view: View, graph: Lowered, sizes: Sizes) -> Callable[[Any, Values], Any]:
    """Returns a function that gives a tensor which no guard has seen the strides of its fake.

    A tensor that differs in more than that passes as it is, unless a step or a view relies on it.
    """
    shape, strides = sizes.getter(view.shape), sizes.getter(view.strides)
    is_relied_on = view.buffer in graph.relied_on

    def conform(tensor: Any, values: Values) -> Any:
        if not (
            is_strided_on_cpu(tensor)
            and internals.has_storage(tensor)  # which a batch of gradients lacks
            and tensor.dtype is view.dtype
            and tensor.shape == shape(values)
        ):
            if is_relied_on:
                raise Mispredicted("a tensor is not as PyTorch's tracing predicted")
            return tensor
        wanted = strides(values)
        lies_alike = tensor.stride() == wanted or all(
            size <= 1 or own == step
            for size, own, step in zip(tensor.shape, tensor.stride(), wanted, strict=True)
        )
        if lies_alike and not (tensor.is_neg() or internals.is_placeholder(tensor)):
            return tensor
        copy = torch.empty_strided(tensor.shape, wanted, dtype=view.dtype, device="cpu")
        own = unexpanded(copy)
        own.copy_(tensor[tuple(map(slice, own.shape))])
        return copy

    return conform


class OnTorch:
    def __init__(self, call: Call, graph: Lowered, sizes: Sizes) -> None:
        self._call, self._has_parts = call, type(call.results) not in (View, Held)
        mapped((leaves := list[Any]()).append, call.results, (View, Held))
        self._args = reader(call.args, graph, sizes)
        self._kwargs = reader(call.kwargs, graph, sizes)
        self._results = [
            (at, each.buffer, conformer(each, graph, sizes) if type(each) is View else None)
            for at, each in enumerate(leaves)
            if type(each) in (View, Held)
        ]

    def bind(self, values: Values, settings: Hashable) -> Callable[[list[Any]], None]:
        return partial(self._run, values)

    def _run(self, values: Values, tensors: list[Any]) -> None:
        call, args, kwargs = self._call, self._args(tensors, values), self._kwargs(tensors, values)
        if explaining.recorders and getattr(call.function, "namespace", "") != "opforge":
            with explaining.running(call.name, "torch", call.reason):
                result = call.function(*args, **kwargs)
        else:
            result = call.function(*args, **kwargs)
        leaves = [result]
        if self._has_parts:
            mapped((leaves := []).append, result)
        for at, buffer, conform in self._results:
            tensors[buffer] = conform(leaves[at], values) if conform else leaves[at]


def _size_class(size: int) -> int:
    """Rounds up by an eighth at most, so that a growing length seldom changes an arrangement."""
    step = 1 << max(size.bit_length() - 4, 0)
    return size + -size % step


class _Bound(NamedTuple):
    made: list[tuple[Any, ...]]  # a buffer, the function that allocates it, and its arguments
    programs: list[Any]  # which own the memory that `addresses` points to
    addresses: bytes
    offsets: bytes
    arena_floats: int


class Native:
    def __init__(self, segment: Segment, graph: Lowered, sizes: Sizes) -> None:
        scripts = routing.jit().scripts
        tensors = [*segment.read, *(each.buffer for each in segment.made)]
        self._scripts, self._run_steps = scripts, scripts.run_steps()
        places = {buffer: at for at, buffer in enumerate(tensors)}
        places |= {buffer: ~at for at, buffer in enumerate([FAILED.buffer, *segment.arena])}
        self._script = scripts.script_of(
            [[places[each] for each in step.buffers] for step in segment.steps]
        )
        self._names = [step.name for step in segment.steps]
        distinct = {(step.kind, step.parameters): None for step in segment.steps}
        self._kinds = [(kind, sizes.getter(parameters)) for kind, parameters in distinct]
        numbers = {each: at for at, each in enumerate(distinct)}
        self._by_step = tuple_getter(
            [numbers[step.kind, step.parameters] for step in segment.steps]
        )
        self._made = [
            (each.buffer, sizes.getter(each.shape), sizes.getter(each.strides), each.dtype)
            for each in segment.made
        ]
        views: list[Any] = [graph.buffers[each] for each in segment.arena]
        needs = [each.numel * each.dtype.itemsize for each in views]
        kinds = [*dict.fromkeys(needs)]
        self._needs, self._by_buffer = sizes.getter(kinds), tuple_getter([*map(kinds.index, needs)])
        self._lifetimes = list(segment.arena.values())
        self._arrangements: dict[tuple[int, ...], tuple[bytes, int]] = {}
        self._tensors, self._pack = tuple_getter(tensors), struct.Struct(f"@{len(tensors)}Q").pack

    def _arranged(self, needs: tuple[int, ...]) -> tuple[bytes, int]:
        """From the bytes of the scratch and of each size of buffer, to offsets and their end."""
        if (found := self._arrangements.get(needs)) is None:
            starts, size = arrange(
                list(zip(self._by_buffer(needs[1:]), self._lifetimes, strict=True))
            )
            first = self._scripts.FAILURE_BYTES + needs[0] + -needs[0] % self._scripts.FAILURE_BYTES
            if len(self._arrangements) >= _MOST_ARRANGEMENTS:
                self._arrangements.clear()
            found = self._scripts.words([0, *(first + each for each in starts)]), first + size
            self._arrangements[needs] = found
        return found

    def bind(self, values: Values, settings: Hashable) -> Callable[[list[Any]], None]:
        programs = [kind.program(parameters(values), settings) for kind, parameters in self._kinds]
        scratch = max(each.plan.scratch_bytes for each in programs)
        offsets, size = self._arranged(tuple(map(_size_class, (scratch, *self._needs(values)))))
        made = [
            (buffer, *memory.allocation(shape(values), dtype, strides(values)))
            for buffer, shape, strides, dtype in self._made
        ]
        addresses = self._scripts.words(self._by_step([each.address for each in programs]))
        return partial(self._run, _Bound(made, programs, addresses, offsets, size // 4))

    def _run(self, bound: _Bound, tensors: list[Any]) -> None:
        for buffer, allocate, layout in bound.made:
            tensors[buffer] = allocate(*layout)
        addresses = list(map(Tensor.data_ptr, own := self._tensors(tensors)))
        is_suspect = min(addresses, default=_LEAST_ADDRESS) < _LEAST_ADDRESS
        if is_suspect and any(map(internals.is_placeholder, own)):
            raise Mispredicted("a tensor of zeros has no memory")
        if is_suspect and any(map(internals.storage_was_freed, own)):
            raise RuntimeError(f"cannot compute: {routing.NO_STORAGE}")
        arena = memory.workspace(bound.arena_floats)
        places = self._pack(*addresses), arena.data_ptr()
        call = self._script, bound.addresses, bound.offsets, *places
        if not (explaining.recorders or internals.is_profiling()):
            return self._check(self._run_steps(*call, 0, len(self._names)))
        for at, name in enumerate(self._names):
            with explaining.running(name, "cpu", "compiled"):
                self._check(self._run_steps(*call, at, at + 1))

    def _check(self, status: int) -> None:
        if status == self._scripts.BAD_INDEX:
            raise BadIndex("index out of range in self")
        if status:
            raise RuntimeError("PyTorch's thread pool failed to run a kernel")
