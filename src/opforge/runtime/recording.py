"""Makes a plan by running a planner on descriptions of tensors.

A description is a meta tensor, so a planner takes views of it as of any other. Its storage stands
for a buffer. A planner gets new buffers from `empty`, and the kernels that it calls are noted and
not run. PyTorch's own arithmetic and copies have no place in it: their results belong to no
buffer, and a kernel refuses them.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import internals
from .errors import KernelError
from .memory import dense_strides
from .plans import (
    CONSTANTS,
    FIRST_INPUT,
    SCRATCH,
    SKIP_UNLESS,
    Argument,
    Code,
    Launch,
    Layout,
    Place,
    Plan,
)

_META = torch.device("meta")
_ALIGNMENT = 64  # of each buffer in the scratch: a cache line, and whole vectors


class View(NamedTuple):
    """A kernel's argument that has another dtype than its tensor. No tensor is the address 0."""

    tensor: Tensor | None
    dtype: torch.dtype


@dataclass(eq=False, slots=True)
class _Buffer:
    storage: torch.UntypedStorage  # held, so that no other gets its identity
    place: Place | None = None
    uses: list[int] = field(default_factory=list)  # by these launches


class _Reference(NamedTuple):
    buffer: _Buffer
    offset: int


class _Recording:
    def __init__(self) -> None:
        self.buffers: dict[int, _Buffer] = {}
        self.inputs: list[Layout] = []
        self.constants: list[int] = []
        self.launches: list[tuple[Code, int, Sequence[Argument | _Reference]]] = []

    def add(self, layout: Layout, place: Place | None = None) -> Tensor:
        shape, strides, dtype = layout
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
        storage = tensor.untyped_storage()
        self.buffers[id(storage)] = _Buffer(storage, place)
        return tensor

    def describe(self, value: Any) -> Any:
        """The value, with a description for each tensor in it. Those become the inputs."""
        if isinstance(value, Tensor):
            self.inputs.append(layout := Layout.of(value))
            return self.add(layout, Place(FIRST_INPUT + len(self.inputs) - 1, 0))
        if not isinstance(value, list | tuple) or type(value) is torch.Size:
            return value
        return getattr(value, "_make", type(value))(map(self.describe, value))

    def buffer_of(self, tensor: Tensor) -> _Buffer:
        if buffer := self.buffers.get(id(tensor.untyped_storage())):
            return buffer
        raise KernelError("a planner used a tensor that is neither an input nor from `empty`")

    def refer(self, tensor: Tensor, offset: int = 0) -> _Reference:
        """For the launch that is noted next."""
        buffer = self.buffer_of(tensor)
        buffer.uses.append(len(self.launches))
        return _Reference(buffer, int(tensor.storage_offset()) * tensor.itemsize + offset)

    def finish(self, returned: Any) -> Plan:
        is_single = isinstance(returned, Tensor)
        results = [returned] if is_single else returned or ()
        present = [each for each in results if each is not None]
        for slot, result in enumerate(present, FIRST_INPUT + len(self.inputs)):
            buffer = self.buffer_of(result)
            if buffer.place or result.storage_offset() or result.nbytes != buffer.storage.nbytes():
                raise KernelError("a planner's result must be the whole of a buffer of its own")
            buffer.place = Place(slot, 0)
        inner = [each for each in self.buffers.values() if each.uses and not each.place]
        starts, size = arrange([(it.storage.nbytes(), (it.uses[0], it.uses[-1])) for it in inner])
        for buffer, start in zip(inner, starts, strict=True):
            buffer.place = Place(SCRATCH, start)
        launches = [
            Launch(code, threads, tuple([_resolved(each) for each in arguments]))
            for code, threads, arguments in self.launches
        ]
        layouts = tuple([None if each is None else Layout.of(each) for each in results])
        inputs, constants = tuple(self.inputs), tuple(self.constants)
        return Plan(inputs, layouts, is_single, size, constants, tuple(launches))


def _resolved(argument: Any) -> Argument:
    if type(argument) is not _Reference:
        return argument
    slot, start = argument.buffer.place  # type: ignore[misc]
    return Place(slot, start + argument.offset)


def arrange(buffers: Sequence[tuple[int, tuple[int, int]]]) -> tuple[list[int], int]:
    """Gives each buffer, (bytes, (first use, last use)), the lowest place that is free meanwhile.

    Returns where each starts, and the bytes needed.
    """
    live: list[tuple[int, int, int]] = []  # (start, end, last use), in the order of memory
    starts, total = [0] * len(buffers), 0
    for first, before_last, at, size in sorted(
        (a, -b, at, size) for at, (size, (a, b)) in enumerate(buffers)
    ):
        size, start = size + -size % _ALIGNMENT, 0
        live = [each for each in live if each[2] >= first]
        for other_start, other_end, _ in live:
            if start + size <= other_start:
                break
            start = other_end
        live = sorted([*live, (start, start + size, -before_last)])
        starts[at], total = start, max(total, start + size)
    return starts, total


class _ThreadState(threading.local):
    recording: Any = None


_state = _ThreadState()


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """In the order of a plan's inputs."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def is_recording() -> bool:
    return _state.recording is not None


def record(planner: Callable[..., Any], *args: Any) -> Plan:
    """The plan for arguments like these. Its inputs are their tensors, depth first.

    The planner returns a tensor, a sequence of tensors and Nones, or nothing.
    """
    outer, _state.recording = _state.recording, (recording := _Recording())
    try:
        with internals.without_function_modes(), internals.without_dispatch_modes():
            return recording.finish(planner(*recording.describe(args)))
    finally:
        _state.recording = outer


def empty(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()) -> Tensor:
    """A new buffer. It is a result if the planner returns it, and otherwise scratch."""
    return _state.recording.add((shape, strides or dense_strides(shape), dtype))


def scratch(floats: int) -> Tensor:
    return _state.recording.add(((floats,), (1,), torch.float32))


def table(numbers: Sequence[int]) -> Tensor:
    """Constants for a kernel to read, as int64."""
    recording = _state.recording
    place = Place(CONSTANTS, 8 * len(recording.constants))
    recording.constants += numbers
    return recording.add(((len(numbers),), (1,), torch.int64), place)


def launch(
    code: Code, threads: int, pointers: Sequence[Tensor | View | None], scalars: Sequence[float]
) -> None:
    recording = _state.recording
    tensors = [each.tensor if type(each) is View else each for each in pointers]
    references = [None if each is None else recording.refer(each) for each in tensors]
    recording.launches.append((code, threads, [*references, *scalars]))


@contextmanager
def only_if(flag: Tensor) -> Iterator[None]:
    """The launches within run only if an earlier one has left this int64 other than 0."""
    launches = _state.recording.launches
    launches.append((SKIP_UNLESS, 1, arguments := [_state.recording.refer(flag)]))
    first = len(launches)
    yield
    arguments.append(len(launches) - first)


def include(plan: Plan, *inputs: Tensor) -> Any:
    """Joins a finished plan to the one that is being recorded, and returns its results."""
    if tuple(map(Layout.of, inputs)) != plan.inputs:
        raise KernelError("a plan was joined to tensors of other layouts than it was made for")
    recording = _state.recording
    results = [each and recording.add(each) for each in plan.results]
    slots = [empty((plan.scratch_bytes,), torch.uint8), table(plan.constants), *inputs]
    slots += [each for each in results if each is not None]
    for code, threads, arguments in plan.launches:
        moved = [
            recording.refer(slots[each.slot], each.offset) if isinstance(each, Place) else each
            for each in arguments
        ]
        recording.launches.append((code, threads, moved))
    return results[0] if plan.is_single else tuple(results)
