"""Cuts a program's steps into *segments*, each of which is one native call, and decides lifetimes.

A buffer that only one segment uses lies in that segment's arena. Any other is a tensor of its own,
so nothing that a caller or another operator holds is ever part of an arena.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .expressions import Size, evaluate, product
from .programs import Program
from .records import FAILED, Step, TorchCall, Work, references

# A segment's tensors are all made before it and freed after it. So it ends once it could free this
# much, or a backward pass would hold every saved activation beside every gradient.
_MOST_DEAD_BYTES = 8 << 20


@dataclass(eq=False)
class Segment:
    """Steps that run in one native call, and where their buffers lie."""

    steps: list[Step] = field(default_factory=list)
    given: list[int] = field(default_factory=list)  # the tensors that were there before
    made: list[int] = field(default_factory=list)  # the tensors that it fills
    arena: dict[int, tuple[int, int]] = field(default_factory=dict)  # (first step, last step)


def size_in_bytes(buffer: Any) -> Size:
    return product([*buffer.shape, buffer.dtype.itemsize])


def buffers_of(work: Work | Segment) -> list[int]:
    if isinstance(work, Segment):
        return [buffer for step in work.steps for buffer in buffers_of(step)]
    kwargs = work.kwargs if isinstance(work, TorchCall) else {}
    views = references((work.args, kwargs, work.results))
    return [view.buffer for view in views if view.buffer != FAILED.buffer]


def _cut(program: Program, lasting: set[int]) -> Iterator[Segment | TorchCall]:
    """Yields the stages. A call that is independent of the open segment goes before it."""
    uses = [set(buffers_of(work)) for work in program.work]
    last_uses = {buffer: index for index, used in enumerate(uses) for buffer in used}
    examples = [symbol.example for symbol in program.symbols]
    older = {*range(program.inputs), *program.constants}
    segment = Segment()
    changed: set[int] = set()  # by the open segment
    dead_bytes = 0
    for index, (work, used) in enumerate(zip(program.work, uses, strict=True)):
        must_follow = isinstance(work, TorchCall) and (work.writes or used & changed)
        if segment.steps and (must_follow or dead_bytes > _MOST_DEAD_BYTES):
            yield segment
            older |= changed
            segment = Segment()
            changed = set()
            dead_bytes = 0
        if isinstance(work, TorchCall):
            older |= used
            yield work
            continue
        segment.steps.append(work)
        changed.update(used - older, work.writes)
        for buffer in (used & older) - lasting - program.constants.keys():
            if last_uses[buffer] == index:
                dead_bytes += evaluate(size_in_bytes(program.buffers[buffer]), examples)
    if segment.steps:
        yield segment


def _place_buffers(segment: Segment, present: set[int], shared: set[int], kept: set[int]) -> None:
    """Makes a tensor of each new buffer that is `shared`. Those `kept` outlast the last step."""
    lifetimes: dict[int, tuple[int, int]] = {}
    for index, step in enumerate(segment.steps):
        for buffer in buffers_of(step):
            first = lifetimes[buffer][0] if buffer in lifetimes else index
            lifetimes[buffer] = first, len(segment.steps) if buffer in kept else index
    for buffer, lifetime in lifetimes.items():
        if buffer in present:
            segment.given.append(buffer)
        elif buffer in shared:
            segment.made.append(buffer)
        else:
            segment.arena[buffer] = lifetime


def schedule(program: Program, frees_inputs: bool) -> list[tuple[Segment | TorchCall, list[int]]]:
    """Returns what to run, in order, each with the buffers to let go afterwards."""
    returned = {view.buffer for view in references(program.outputs)}
    for_undoing = {buffer for work in program.work if work.undo for buffer in buffers_of(work.undo)}
    lasting = returned | for_undoing | set(range(0 if frees_inputs else program.inputs))
    stages = list(_cut(program, lasting))
    uses = [set(buffers_of(stage)) for stage in stages]
    users = Counter(buffer for used in uses for buffer in used)
    shared = returned | {buffer for buffer, count in users.items() if count > 1}
    present = {*range(program.inputs), *program.constants}
    for stage, used in zip(stages, uses, strict=True):
        if isinstance(stage, Segment):
            # An arena is gone once a later stage fails, so only the last can hold old values.
            outliving = shared if stage is stages[-1] else shared | for_undoing
            _place_buffers(stage, present, outliving, for_undoing)
        present |= used
    last_uses = {buffer: index for index, used in enumerate(uses) for buffer in used}
    freed: list[list[int]] = [[] for _ in stages]
    for buffer, index in last_uses.items():
        if buffer not in lasting and buffer not in getattr(stages[index], "arena", ()):
            freed[index].append(buffer)
    return list(zip(stages, freed, strict=True))
