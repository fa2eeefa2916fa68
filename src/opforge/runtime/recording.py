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
    Split,
)

_META = torch.device("meta")
_ALIGNMENT = 64  # of each buffer in the scratch: a cache line, and whole vectors


class Reinterpreted(NamedTuple):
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
        self.launches: list[tuple[Code, Split, Sequence[Argument | _Reference]]] = []

    def add(self, layout: Layout, place: Place | None = None) -> Tensor:
        shape, strides, dtype = layout
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
        storage = tensor.untyped_storage()
        self.buffers[id(storage)] = _Buffer(storage, place)
        return tensor

    def describe(self, value: Any) -> Any:
        """Returns the value with a description for each tensor in it. Those become the inputs."""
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

    def refer(self, tensor: Tensor) -> _Reference:
        """Returns the tensor's address as an argument of the launch that is noted next."""
        buffer = self.buffer_of(tensor)
        buffer.uses.append(len(self.launches))
        return _Reference(buffer, int(tensor.storage_offset()) * tensor.itemsize)

    def finish(self, returned: Any) -> Plan:
        is_single = isinstance(returned, Tensor)
        results = [returned] if is_single else returned or ()
        present = [result for result in results if result is not None]
        for slot, result in enumerate(present, FIRST_INPUT + len(self.inputs)):
            buffer = self.buffer_of(result)
            if buffer.place or result.storage_offset() or result.nbytes != buffer.storage.nbytes():
                raise KernelError("a planner's result must be the whole of a buffer of its own")
            buffer.place = Place(slot, 0)
        temporary = [buffer for buffer in self.buffers.values() if buffer.uses and not buffer.place]
        starts, size = arrange(
            [(buffer.storage.nbytes(), (buffer.uses[0], buffer.uses[-1])) for buffer in temporary]
        )
        for buffer, start in zip(temporary, starts, strict=True):
            buffer.place = Place(SCRATCH, start)
        launches = [
            Launch(code, split, tuple(map(_resolved, arguments)))
            for code, split, arguments in self.launches
        ]
        layouts = tuple([None if result is None else Layout.of(result) for result in results])
        return Plan(
            tuple(self.inputs), layouts, is_single, size, tuple(self.constants), tuple(launches)
        )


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
    starts = [0] * len(buffers)
    total = 0
    # Of the buffers that begin together, those that live longest lie lowest.
    for first, negated_last, index, size in sorted(
        (first, -last, index, size) for index, (size, (first, last)) in enumerate(buffers)
    ):
        size += -size % _ALIGNMENT
        live = [span for span in live if span[2] >= first]
        start = 0
        for other_start, other_end, _ in live:
            if start + size <= other_start:
                break
            start = other_end
        live = sorted([*live, (start, start + size, -negated_last)])
        starts[index] = start
        total = max(total, start + size)
    return starts, total


class _CurrentRecording(threading.local):
    recording: Any = None


_current = _CurrentRecording()


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """Returns the tensors among nested arguments, in the order of a plan's inputs."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def is_recording() -> bool:
    return _current.recording is not None


def record(planner: Callable[..., Any], *args: Any) -> Plan:
    """Returns the plan for arguments like these. Its inputs are their tensors, depth first.

    The planner returns a tensor, a sequence of tensors and Nones, or nothing.
    """
    outer = _current.recording
    recording = _current.recording = _Recording()
    try:
        with internals.without_function_modes(), internals.without_dispatch_modes():
            return recording.finish(planner(*recording.describe(args)))
    finally:
        _current.recording = outer


def empty(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()) -> Tensor:
    """Returns a new buffer. It is a result if the planner returns it, and otherwise scratch."""
    return _current.recording.add((shape, strides or dense_strides(shape), dtype))


def scratch(floats: int) -> Tensor:
    return _current.recording.add(((floats,), (1,), torch.float32))


def table(numbers: Sequence[int]) -> Tensor:
    """Returns a buffer of int64 constants for a kernel to read."""
    recording = _current.recording
    place = Place(CONSTANTS, 8 * len(recording.constants))
    recording.constants += numbers
    return recording.add(((len(numbers),), (1,), torch.int64), place)


def launch(
    code: Code,
    split: Split,
    pointers: Sequence[Tensor | Reinterpreted | None],
    scalars: Sequence[float],
) -> None:
    """Notes one launch of a kernel, whose pointers come before its scalars."""
    recording = _current.recording
    tensors = [given.tensor if type(given) is Reinterpreted else given for given in pointers]
    references = [None if tensor is None else recording.refer(tensor) for tensor in tensors]
    recording.launches.append((code, split, [*references, *scalars]))


@contextmanager
def only_if(flag: Tensor) -> Iterator[None]:
    """Makes the launches within run only if an earlier one has left this int64 other than 0."""
    launches = _current.recording.launches
    launches.append((SKIP_UNLESS, Split(1), arguments := [_current.recording.refer(flag)]))
    first = len(launches)
    yield
    arguments.append(len(launches) - first)
