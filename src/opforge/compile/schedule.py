"""Cuts a graph's steps into *segments*, each of which is one native call, and decides lifetimes.

A buffer that only one segment uses lies in that segment's arena. Any other is a tensor of its own,
so nothing that a caller or another operator holds is ever part of an arena.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from .lowering import FAILED, Call, Lowered, references
from .sizes import View
from .steps import Step

# A segment's tensors are all made before it and freed after it. So it ends once it could free this
# much, or a backward pass would hold every saved activation beside every gradient.
_MOST_DEAD_BYTES = 8 << 20


@dataclass(eq=False)
class Segment:
    steps: list[Step] = field(default_factory=list)
    made: list[View] = field(default_factory=list)  # the tensors that it fills
    read: list[int] = field(default_factory=list)  # those that were there before
    arena: dict[int, tuple[int, int]] = field(default_factory=dict)  # (first step, last step)


def _buffers(work: Step | Call | Segment) -> list[int]:
    if isinstance(work, Segment):
        return [each for step in work.steps for each in _buffers(step)]
    if isinstance(work, Step):
        return [each for each in work.buffers if each != FAILED.buffer]
    return [each.buffer for each in references((work.args, work.kwargs, work.results))]


def _segments(graph: Lowered, frees_inputs: bool) -> Iterator[Segment | Call]:
    """A call that does not need the open segment runs before it, and so does not cut it."""
    last_uses = {buffer: work for work in graph.work for buffer in _buffers(work)}
    lasting = {each.buffer for each in references(graph.outputs)} | graph.constants.keys()
    lasting |= set(range(0 if frees_inputs else graph.inputs))
    older = {*range(graph.inputs), *graph.constants}
    segment, filled, dead_bytes = Segment(), set[int](), 0
    for work in graph.work:
        used = set(_buffers(work))
        if dead_bytes > _MOST_DEAD_BYTES or (isinstance(work, Call) and used & filled):
            yield segment
            older, segment, filled, dead_bytes = older | filled, Segment(), set(), 0
        if isinstance(work, Call):
            older |= used
            yield work
            continue
        segment.steps.append(work)
        filled |= used - older
        dying: list[Any] = [
            graph.buffers[each] for each in (used & older) - lasting if last_uses[each] is work
        ]
        dead_bytes += sum(graph.hinted(each.numel) * each.dtype.itemsize for each in dying)
    if segment.steps:
        yield segment


class Schedule:
    """`stages` are what to run, each with the buffers to let go afterwards."""

    def __init__(self, graph: Lowered, frees_inputs: bool) -> None:
        stages = list(_segments(graph, frees_inputs))
        outputs = Counter(references(graph.outputs))
        users = Counter(buffer for stage in stages for buffer in set(_buffers(stage)))
        returned = Counter(each.buffer for each in outputs)
        present = {*range(graph.inputs), *graph.constants}
        for stage in stages:
            if isinstance(stage, Segment):
                for at, step in enumerate(stage.steps):
                    for buffer in _buffers(step):
                        stage.arena[buffer] = stage.arena.get(buffer, (at,))[0], at
                stage.read = [each for each in stage.arena if each in present]
                new = [each for each in stage.arena if each not in present]
                made = [each for each in new if users[each] > 1 or returned[each]]
                stage.made = [cast(View, graph.buffers[each]) for each in made]
                for buffer in *stage.read, *made:
                    del stage.arena[buffer]
            present.update(_buffers(stage))
        last = {buffer: stage for stage in stages for buffer in _buffers(stage)}
        freed: dict[int, list[int]] = {id(stage): [] for stage in stages}
        for buffer, stage in last.items():
            is_kept = returned[buffer] or (buffer < graph.inputs and not frees_inputs)
            if not is_kept and buffer not in getattr(stage, "arena", ()):
                freed[id(stage)].append(buffer)
        self.stages = [(stage, freed[id(stage)]) for stage in stages]
