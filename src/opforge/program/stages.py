"""The two kinds of stage in a schedule: a call of PyTorch, and a segment in native code.

A stage is *bound* to the sizes of a call, which gives a function that takes the buffers' tensors.
It may also be bound to the very inputs, which saves reading their addresses in each call.
"""

from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import explaining, routing
from ..runtime import internals, memory
from ..runtime.recording import arrange
from .expressions import SizeTable, Values, tuple_getter
from .kinds import Kinds
from .programs import Program
from .records import FAILED, BufferView, Held, TorchCall, leaves, torch_operator
from .schedule import Segment, buffers_of, size_in_bytes
from .tensors import addresses_of, layout_enforcer, reader

_MOST_ARRANGEMENTS = 64  # of one segment's arena

Run = Callable[[list[Any]], None]


class BadIndex(IndexError):
    """A kernel met an index that is out of range, and touched no memory for it."""


class TorchStage:
    """Runs one call through PyTorch's dispatcher."""

    def __init__(self, call: TorchCall, program: Program, sizes: SizeTable) -> None:
        self.call = call
        operator = call.operator
        self._function = torch_operator(operator) if isinstance(operator, str) else operator
        self._explains_itself = getattr(self._function, "namespace", "") == "opforge"
        self._args = reader(call.args, program, sizes)
        self._kwargs = reader(call.kwargs, program, sizes)
        self._has_parts = type(call.results) not in (BufferView, Held)
        self._results = [
            (
                index,
                result.buffer,
                type(result) is not Held and layout_enforcer(result, program, sizes),
            )
            for index, result in enumerate(leaves(call.results))
            if type(result) in (BufferView, Held)
        ]
        self._undo = call.undo and TorchStage(call.undo, program, sizes)

    def bind(self, values: Values, settings: Hashable, inputs: Sequence[Any] = ()) -> Run:
        return partial(self.run, values)

    def run(self, values: Values, tensors: list[Any]) -> None:
        args = self._args(tensors, values)
        kwargs = self._kwargs(tensors, values)
        if explaining.recorders and not self._explains_itself:
            with explaining.running(self.call.name, "torch", self.call.reason):
                result = self._function(*args, **kwargs)
        else:
            result = self._function(*args, **kwargs)
        parts = leaves(result) if self._has_parts else [result]
        for index, buffer, enforce in self._results:
            tensors[buffer] = enforce(parts[index], values) if enforce else parts[index]

    def undo(self, values: Values, tensors: list[Any]) -> None:
        """Takes back what the call wrote in place."""
        if self._undo:
            self._undo.run(values, tensors)


def _size_class(size: int) -> int:
    """Rounds up by an eighth at most, so that a growing length seldom changes an arrangement."""
    step = 1 << max(size.bit_length() - 4, 0)
    return size + -size % step


class _Arrangement(NamedTuple):
    """Where a segment's buffers lie in its arena."""

    offsets: list[int]  # in bytes
    floats: int  # the arena's size
    launches: bytes  # the steps with these offsets, as the executor reads them


class _BoundSegment(NamedTuple):
    values: Values
    made: list[tuple[Any, ...]]  # a buffer, the function that allocates it, and its arguments
    executables: list[Any]  # which own the memory that `plans` points to
    plans: bytes  # the address of each
    arrangement: _Arrangement
    region_threads: int
    pinned: bytes = b""  # the addresses of the program's inputs, if those never change


class NativeStage:
    """Runs a segment's steps in one call of the executor."""

    def __init__(self, segment: Segment, program: Program, sizes: SizeTable, kinds: Kinds) -> None:
        self.names = [step.name for step in segment.steps]
        plans = [kinds.of(step) for step in segment.steps]
        plan_numbers = {plan: number for number, plan in enumerate(dict.fromkeys(plans))}
        self._plans = [(kind, sizes.getter(parameters)) for kind, parameters in plan_numbers]
        self._by_step = tuple_getter([plan_numbers[plan] for plan in plans])

        inputs = [buffer for buffer in segment.given if buffer < program.inputs]
        others = [buffer for buffer in (*segment.given, *segment.made) if buffer >= program.inputs]
        tensors = inputs + others
        self._tensors = tuple_getter(tensors)
        self._inputs = tuple_getter(inputs)
        self._others = tuple_getter(others)
        numbers = {buffer: index for index, buffer in enumerate(tensors)}
        numbers |= {buffer: ~index for index, buffer in enumerate([FAILED.buffer, *segment.arena])}
        steps = [
            (plan_numbers[plan], [numbers[view.buffer] for view in step.views])
            for plan, step in zip(plans, segment.steps, strict=True)
        ]
        self._steps = routing.jit().StepList(steps, len(tensors))

        def layout(buffer: int) -> tuple[Any, ...]:
            view: Any = program.buffers[buffer]
            return buffer, sizes.getter(view.shape), sizes.getter(view.strides), view.dtype

        self._made = list(map(layout, segment.made))
        needs = [size_in_bytes(program.buffers[buffer]) for buffer in segment.arena]
        distinct_needs = list(dict.fromkeys(needs))
        self._needs = sizes.getter(distinct_needs)
        self._by_buffer = tuple_getter(list(map(distinct_needs.index, needs)))
        self._lifetimes = list(segment.arena.values())
        self._arranged = lru_cache(_MOST_ARRANGEMENTS)(self._arrange)

        undos = {index: step.undo for index, step in enumerate(segment.steps) if step.undo}
        self._undos = [(index, TorchStage(undo, program, sizes)) for index, undo in undos.items()]
        for_undoing = {buffer for undo in undos.values() for buffer in buffers_of(undo)}
        self._old_values: list[tuple[Any, ...]] = [
            (index, *layout(buffer))
            for index, buffer in enumerate(segment.arena)
            if buffer in for_undoing
        ]

    def _arrange(self, scratch: int, *needs: int) -> _Arrangement:
        """Arranges the arena, given the bytes of the scratch and of each size of buffer."""
        starts, size = arrange(list(zip(self._by_buffer(needs), self._lifetimes, strict=True)))
        first = self._steps.first_free_byte(scratch)
        offsets = [first + start for start in starts]
        return _Arrangement(offsets, (first + size) // 4, self._steps.launches([0, *offsets]))

    def _planned(self, values: Values, settings: Hashable) -> tuple[list[Any], int]:
        """Returns the executables, and the threads of the parallel region that they share, or 0.

        In a region even small launches are parallel, provided that together they repay opening it.
        """

        def executables(in_region: bool) -> list[Any]:
            return [
                kind.executable(sizes(values), settings, in_region) for kind, sizes in self._plans
            ]

        jit = routing.jit()
        chosen = executables(jit.may_open_regions())
        steps = self._by_step(chosen)
        threads = jit.region_threads(steps)
        if threads and routing.cpu().repays_waking(sum(sum(step.teams) for step in steps)):
            return chosen, threads
        if any(executable.most_threads > 1 for executable in chosen):
            chosen = executables(False)
        return chosen, jit.region_threads(self._by_step(chosen))

    def bind(self, values: Values, settings: Hashable, inputs: Sequence[Any] = ()) -> Run:
        executables, region_threads = self._planned(values, settings)
        scratch = max(executable.plan.scratch_bytes for executable in executables)
        arrangement = self._arranged(*map(_size_class, (scratch, *self._needs(values))))
        made = [
            (buffer, *memory.allocation(shape(values), dtype, strides(values)))
            for buffer, shape, strides, dtype in self._made
        ]
        plans = array("q", [executable.address for executable in executables]).tobytes()
        pinned = array("Q", addresses_of(self._inputs(inputs)) if inputs else ()).tobytes()
        bound = _BoundSegment(values, made, executables, plans, arrangement, region_threads, pinned)
        return partial(self._run, bound)

    def _run(self, bound: _BoundSegment, tensors: list[Any]) -> None:
        _, made, _, plans, (_, floats, launches), region_threads, pinned = bound
        for buffer, allocate, layout in made:
            tensors[buffer] = allocate(*layout)
        addresses = addresses_of((self._others if pinned else self._tensors)(tensors))
        arena = memory.workspace(floats)
        slots = self._steps.slots(arena.data_ptr(), pinned, addresses, plans)
        if explaining.recorders or internals.is_profiling():
            failed_step = self._run_step_by_step(launches, slots)
        else:
            failed_step = self._steps.run(launches, slots, region_threads)
        if failed_step is not None:
            self._undo_before(failed_step, bound, arena, tensors)
            raise BadIndex("index out of range in self")

    def _run_step_by_step(self, launches: bytes, slots: bytes) -> int | None:
        for index, name in enumerate(self.names):
            with explaining.running(name, "cpu", "compiled"):
                if self._steps.run(self._steps.only(index, launches), slots) is not None:
                    return index
        return None

    def _undo_before(
        self, failed_step: int, bound: _BoundSegment, arena: Tensor, tensors: list[Any]
    ) -> None:
        values = bound.values
        for index, buffer, shape, strides, dtype in self._old_values:
            rest = arena.view(torch.uint8)[bound.arrangement.offsets[index] :]
            tensors[buffer] = rest.view(dtype).as_strided(shape(values), strides(values))
        self.undo(values, tensors, failed_step)

    def undo(self, values: Values, tensors: list[Any], stop: int | None = None) -> None:
        """Takes back what the steps wrote in place, or only those before `stop`."""
        for index, undo in reversed(self._undos):
            if stop is None or index < stop:
                undo.run(values, tensors)
