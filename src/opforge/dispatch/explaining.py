"""`explain()`: a record of each call, and with `timed`, of where the time went."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from ..runtime import gate, internals, machine
from ..runtime.profiling import quiet_profile
from .attribution import NOT_OFFERED, UNSEEN, Call, timed_calls

_OURS = "cpu", "triton"
_IS_OFF = "accelerate() is off, so stock PyTorch operators did not reach opforge."
_NONE_COVERED = "Nothing ran on opforge's kernels."
_COULD_GAIN = (
    "With accelerate(), the operators that it covers run on opforge too, where that gains."
)
_SHOWN_SHARE = 0.002  # below this, the operators that we never saw share a row for each reason


class Calls(list[Call]):
    """The calls made under `explain()`, in order. Prints as a summary table."""

    def __init__(self, calls: Iterable[Call] = ()) -> None:
        super().__init__(calls)
        self._notes: dict[str, None] = {}
        self._seconds: dict[Call, float] = {}
        self._elapsed = 0.0
        self._was_accelerated = is_accelerated
        self._profile = machine.current.profile_in_use().name
        if problem := machine.current.problem_with_tuning():
            self._profile += f". {problem}"

    def _rows(self) -> Iterator[tuple[str, ...]]:
        """Yields the table's heading, and then a row for each kind of call."""
        counted = sorted(Counter(self).items())
        if not self._elapsed:
            yield "operator", "back end", "calls", "reason"
            yield from ((op, backend, str(count), why) for (op, backend, why), count in counted)
            return
        counts: Counter[Call] = Counter()
        times: dict[Call, float] = {}
        for call, count in counted:
            seconds = self._seconds.get(call, 0.0)
            if call.reason in UNSEEN and seconds < _SHOWN_SHARE * self._elapsed:
                call = call._replace(op="(others)")
            counts[call] += count
            times[call] = times.get(call, 0.0) + seconds
        yield "operator", "back end", "calls", "ms", "share", "reason"
        for call in sorted(times, key=times.__getitem__, reverse=True):
            milliseconds = f"{1e3 * times[call]:.2f}"
            share = f"{times[call] / self._elapsed:.0%}"
            yield call.op, call.backend, str(counts[call]), milliseconds, share, call.reason

    def _summary(self) -> Iterator[str]:
        """Yields the sentences below the table."""
        if self._elapsed:
            ours = sum(taken for call, taken in self._seconds.items() if call.backend in _OURS)
            between = max(self._elapsed - sum(self._seconds.values()), 0)
            yield (
                f"Of {1e3 * self._elapsed:.1f} ms, {ours / self._elapsed:.0%} ran on opforge's "
                f"kernels, and {between / self._elapsed:.0%} was spent outside any operator."
            )
        # A compiled or frozen model, an operator of ours and the npu device need no accelerate().
        was_reached = self._notes or any(call.reason not in UNSEEN for call in self)
        if not (self._was_accelerated or was_reached):
            yield _IS_OFF
        elif any(call.reason == NOT_OFFERED for call in self):
            yield _COULD_GAIN
        if not any(call.backend in _OURS for call in self):
            yield _NONE_COVERED
        yield from self._notes
        yield f"Profile: {self._profile}"

    def __str__(self) -> str:
        rows = list(self._rows())
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [
            f"{'<' if column < 2 else '>'}{width}" for column, width in enumerate(widths[:-1])
        ]
        lines = ["  ".join([*map(format, row, formats), row[-1]]) for row in rows]
        return "\n".join([*lines, *self._summary()])


class _ExplainingState(threading.local):
    is_in_stock = False  # within a call that was recorded as PyTorch's
    is_silent = False


_state = _ExplainingState()
recorders: dict[int, Calls] = {}  # the list of each open `explain()`, by its id
_timed_ranges: dict[str, Call] | None = None  # by their names in the profiler
_call = cache(Call)  # a long run repeats a few records, so it costs one pointer a call
is_accelerated = False


def set_accelerated(is_on: bool) -> None:
    global is_accelerated
    is_accelerated = is_on
    for calls in list(recorders.values()):
        calls._was_accelerated |= is_on


def record(op: str, backend: str, reason: str) -> None:
    """Records a call. One that is left to PyTorch has no records for the pieces that it runs."""
    is_piece = backend == "torch" and _state.is_in_stock
    if (
        recorders
        and not (is_piece or _state.is_silent)
        and not torch.compiler.is_dynamo_compiling()
    ):
        for calls in list(recorders.values()):
            calls.append(_call(op, backend, reason))


def note(sentence: str) -> None:
    """Adds a sentence below the table of every open `explain()`."""
    for calls in list(recorders.values()):
        calls._notes[sentence] = None


def profiled(op: str, backend: str, reason: str) -> AbstractContextManager[Any]:
    """Shows the work within to torch's profiler, if that is on."""
    name = f"opforge::{backend}::{op}"
    if (ranges := _timed_ranges) is not None:
        name = f"{name} ({reason})"
        ranges[name] = _call(op, backend, reason)
    elif backend not in _OURS or not internals.is_profiling():
        return nullcontext()
    return internals.profiler_range(name)


@contextmanager
def running(op: str, backend: str, reason: str) -> Iterator[None]:
    """Records a call and profiles the block that runs it, unless the reason is empty."""
    if not reason or (backend == "torch" and _state.is_in_stock):
        yield
        return
    record(op, backend, reason)
    before = _state.is_in_stock
    _state.is_in_stock = backend == "torch"
    try:
        with profiled(op, backend, reason):
            yield
    finally:
        _state.is_in_stock = before


@contextmanager
def as_one_call(op: str, backend: str, reason: str) -> Iterator[None]:
    """Records a call, and none of those that the block makes."""
    with running(op, backend, reason):
        before = _state.is_silent
        _state.is_silent = True
        try:
            yield
        finally:
            _state.is_silent = before


@contextmanager
def _timing(calls: Calls) -> Iterator[None]:
    """Profiles a block, and shares its time among the calls."""
    global _timed_ranges
    if internals.is_profiling():
        raise RuntimeError("timed=True uses torch's profiler, which is already running")
    ranges: dict[str, Call] = {}
    _timed_ranges = ranges
    try:
        with quiet_profile() as profile:
            start = time.perf_counter()
            yield
            elapsed = time.perf_counter() - start
    finally:
        _timed_ranges = None
    calls._elapsed = elapsed
    for event in profile.function_events:
        if event.cpu_parent is None:
            for call, seconds in timed_calls(event, ranges, calls._was_accelerated):
                calls._seconds[call] = calls._seconds.get(call, 0.0) + seconds
                if call.reason in UNSEEN:
                    calls.append(call)


@contextmanager
def explain(*, timed: bool = False) -> Iterator[Calls]:
    """Records every call that opforge sees, on any thread, with `.op`, `.backend` and `.reason`.

    With `timed`, the printed table also has the time of each operator on this thread, and at the
    end the list gains the operators that opforge never saw.
    """
    calls = Calls()
    with ExitStack() as stack:
        stack.enter_context(gate.closed())
        recorders[id(calls)] = calls
        stack.callback(recorders.pop, id(calls))
        if timed:
            stack.enter_context(_timing(calls))
        yield calls
