"""Shares the time in a profile among the calls that `explain(timed=True)` lists."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from ..runtime import internals

# Why an operator that opforge never saw ran on PyTorch.
NOT_COVERED = "not covered"
NOT_OFFERED = "covered by accelerate()"
LEFT_ALONE = "left to PyTorch in this form"
NO_ARITHMETIC = "no arithmetic"
COMPILING = "call the model once before timing it"
UNSEEN = NOT_COVERED, NOT_OFFERED, LEFT_ALONE, NO_ARITHMETIC, COMPILING

_ATEN = "aten::"
_DYNAMO = "(dynamo_timed)"  # ends the name of each range of torch.compile's own work
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

covered: set[str] = set()  # the aten operators that `accelerate()` takes over


class Call(NamedTuple):
    """One entry of the list that `explain()` gives."""

    op: str
    backend: str
    reason: str


def _names(event: Any) -> Iterator[str]:
    """Yields the name of an event, and those of all the events within it."""
    yield event.name
    for child in event.cpu_children:
        yield from _names(child)


@cache
def _computes(op: str) -> bool:
    """Returns whether an aten operator does more than allocate or take a view."""
    packet = getattr(torch.ops.aten, op, None)
    return op not in _ALLOCATIONS and not (packet and internals.may_return_view(packet))


def _reason(event: Any, is_accelerated: bool) -> str:
    """Returns why opforge never saw an operator.

    It looks at all that the operator calls, since we cover `linear` by taking `addmm` over.
    """
    ops = {name.removeprefix(_ATEN) for name in _names(event)}
    if ops == {"dropout"}:  # in eval mode, where it calls nothing
        return NO_ARITHMETIC
    if ops & covered:
        return LEFT_ALONE if is_accelerated else NOT_OFFERED
    return NOT_COVERED if any(map(_computes, ops)) else NO_ARITHMETIC


def timed_calls(
    event: Any, ranges: Mapping[str, Call], is_accelerated: bool
) -> list[tuple[Call, float]]:
    """Returns the calls within an event, each with the seconds that no other of them took.

    `ranges` has the calls that opforge saw, by their names in the profile.
    """

    def has_range(part: Any) -> bool:
        return any(name in ranges for name in _names(part))

    seconds = event.cpu_time_total * 1e-6
    if event.name.endswith(_DYNAMO):  # the operators in there ran on fake tensors
        return [(Call("(compiling)", "torch", COMPILING), seconds)]
    if event.name.startswith(_ATEN) and not has_range(event):
        op = event.name.removeprefix(_ATEN)
        return [(Call(op, "torch", _reason(event, is_accelerated)), seconds)]
    call = ranges.get(event.name)
    children = event.cpu_children if call is None else filter(has_range, event.cpu_children)
    within = [found for child in children for found in timed_calls(child, ranges, is_accelerated)]
    if call is None:
        return within
    return [*within, (call, seconds - sum(taken for _, taken in within))]
