"""The guarded cache, which maps a call to its plan or to the reason why it is PyTorch's.

A call's *guard* is all that its checks and its plan can depend on: the layouts of its tensors, its
other arguments, and the machine's settings. No value of a tensor is part of it, and no tensor is
kept, so nothing here can go stale. When the cache is full, its least recently used entry goes.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from .. import native
from ..backends import reference
from ..runtime import internals, machine, recording, threads
from ..runtime.errors import KernelError
from ..runtime.recording import tensors_in
from . import explaining, routing
from .checks import ArgumentError

_CAPACITY = 8192  # entries of a few kilobytes
_CONSTANTS = frozenset([type(None), bool, int, float, str, torch.dtype, torch.Size])


class Declined(Exception):
    """A body raises this if its call is not for the kernels, with any reason to record."""

    def __init__(self, reason: str = "") -> None:
        self.reason = reason


class Unplanned(Declined):
    """A body raises this if its call takes more than a plan can do."""


def decline_if(verdict: Callable[..., str | None], *args: Any) -> None:
    """Asks the cost model, which has a say only about the CPU and if no back end is forced."""
    if recording.is_recording() and not routing.is_forced() and (reason := verdict(*args)):
        raise Declined(reason)


class Ready(NamedTuple):
    """The outcome of a call that has a plan."""

    op: str
    executable: Any  # a `jit.Executable`

    def run(self, addresses: Sequence[int], publish: native.Publish | None = None) -> Any:
        """Runs the plan. With `publish`, it also offers the plan to the native path."""
        op, executable = self
        if publish and not executable.needs_python:
            publish(executable)
        if not (explaining.recorders or internals.is_profiling()):
            return executable(addresses)
        with explaining.running(op, "cpu", routing.reason_for_kernels()):
            return executable(addresses)


Outcome = Ready | Declined | None  # None where the CPU's kernels cannot take the tensors


@lru_cache(_CAPACITY)
def _entry_for(*key: Hashable) -> list[Outcome]:
    """Returns the cache's entry for a key, which is empty until the caller adds the outcome.

    The outcome cannot be computed here, since that takes the tensors, which no key may hold.
    """
    return []


def forget() -> None:
    """Drops every plan and verdict, in Python and in the native table."""
    _entry_for.cache_clear()
    native.clear()


def settings() -> Hashable:
    """Returns all that a plan depends on, other than its call."""
    return (
        torch.get_num_threads(),
        threads.has_workers,
        machine.substitutes,
        internals.is_onednn_enabled(),
        internals.float32_precision("mkldnn", "matmul"),
        internals.float32_precision("mkldnn", "rnn"),
        internals.float32_precision("mkldnn", "conv"),
    )


def guard(values: Sequence[Any], addresses: list[int]) -> tuple[Any, ...]:
    """Returns the guard of these arguments, and adds each tensor's address to `addresses`.

    It raises `TypeError` for a tensor that is not ordinary.
    """
    parts = []
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            addresses.append(address := value.data_ptr())
            is_usable = (
                value.is_cpu
                and address != value.storage_offset() * value.itemsize
                and not value.is_neg()
            )
            if not is_usable and not (value.is_cpu and value.numel() == 0):
                raise TypeError
            value = value.shape, value.stride(), value.dtype
        elif kind not in _CONSTANTS:
            if isinstance(value, list | tuple):
                value = guard(value, addresses)
            elif isinstance(value, Tensor):
                raise TypeError
        parts.append(value)
    return tuple(parts)


class _Routed:
    """The back end of a call that has no plan. It is chosen at its first use, after the checks."""

    def __init__(self, op: str, choose: Callable[[], Any]) -> None:
        self._op = op
        self._choose = choose
        self._choice: Any = None

    def _call(self, function: str, *args: Any, **kwargs: Any) -> Any:
        if self._choice is None:
            self._choice = self._choose()
        module, name, reason = self._choice
        run = getattr(module, function, None) or getattr(reference, function)
        if not reason:  # so a tracer may be looking
            return run(*args, **kwargs)
        with explaining.profiled(self._op, name, reason):
            return run(*args, **kwargs)

    def __getattr__(self, function: str) -> Callable[..., Any]:
        return partial(self._call, function)


class Planned:
    """A *body*, `f(backend, *args)`, which checks its arguments and calls the back end's functions.

    For the CPU it runs once for each guard, on descriptions, so it may take views of its tensors
    but not compute with them. For any other back end it runs on every call.
    """

    def __init__(
        self,
        op: str | Callable[..., str],
        body: Callable[..., Any],
        *,
        cpu_only: bool = False,
        allows_dual: bool = False,
        integers: tuple[torch.dtype, ...] = (),
        unread: int | None = None,
        otherwise: Callable[..., Any] | None = None,
    ) -> None:
        """Wraps a body. `op` is the name to record, or a function from the arguments to it.

        `unread` is the place of a tensor that counts only by its layout, and `otherwise` takes the
        calls that the body declines.
        """
        self.body = body
        self._op = op
        self._otherwise = otherwise
        self._cpu_only = cpu_only
        self._allows_dual = allows_dual
        self._unread = unread
        self._integers = integers

    def name(self, args: Sequence[Any]) -> str:
        return self._op if isinstance(self._op, str) else self._op(*args)

    def _needs(self, args: Sequence[Any]) -> routing.Needs:
        tensors = tensors_in([arg for index, arg in enumerate(args) if index != self._unread])
        return routing.Needs(tensors, self._cpu_only, self._allows_dual, True, self._integers)

    def obstacle(self, args: Sequence[Any]) -> str | None:
        return routing.obstacle(self._needs(args))

    def _decide(self, args: Sequence[Any]) -> Outcome:
        if routing.verdict(self._needs(args)) != "cpu":
            return None
        try:
            plan = recording.record(partial(self.body, _lazy_kernels), *args)
        except Declined as declined:
            return type(declined)(declined.reason)  # without the frames, which hold the tensors
        return Ready(self.name(args), routing.jit().Executable(plan))

    def lookup(self, args: Sequence[Any], addresses: list[int]) -> Outcome:
        """Returns the call's outcome, and fills `addresses` if it is `Ready`. Checks may raise."""
        mode = routing.cpu_mode()
        if mode is None or (internals.is_transformed() and not self._takes_transform()):
            return None
        try:
            entry = _entry_for(self, mode, settings(), guard(args, addresses))
        except (TypeError, RuntimeError):  # too odd to describe, or unhashable
            outcome = self._decide(args)
            addresses[:] = map(Tensor.data_ptr, tensors_in(args)) if outcome else ()
            return outcome
        if not entry:
            entry.append(self._decide(args))
        return entry[0]

    def _takes_transform(self) -> bool:
        return self._allows_dual and internals.is_only_dual()

    def run_routed(self, args: Sequence[Any]) -> Any:
        op = self.name(args)
        return self.body(_Routed(op, lambda: routing.choose(op, self._needs(args))), *args)

    def call_or_decline(self, args: Sequence[Any], publish: native.Publish | None = None) -> Any:
        addresses: list[int] = []
        outcome = self.lookup(args, addresses)
        if type(outcome) is Ready:
            return outcome.run(addresses, publish)
        if isinstance(outcome, Declined):
            raise type(outcome)(outcome.reason)
        return self.run_routed(args)

    def call(self, args: Sequence[Any], publish: native.Publish | None = None) -> Any:
        try:
            return self.call_or_decline(args, publish)
        except Declined as declined:
            reason = declined.reason
        assert self._otherwise
        with explaining.running(self.name(args), "torch", reason):
            return self._otherwise(*args)

    def has_plan(self, *args: Any) -> bool:
        try:
            return type(self.lookup(args, [])) is Ready
        except KernelError:
            return False

    def attempt(self, *args: Any) -> Any:
        """Returns the result if the call has a plan, or None. Mistakes wait for a later check."""
        try:
            addresses: list[int] = []
            outcome = self.lookup(args, addresses)
        except ArgumentError:
            return None
        except KernelError as error:
            with routing.recover(error):
                return None
        return outcome.run(addresses) if type(outcome) is Ready else None

    def __call__(self, *args: Any) -> Any:
        return self.call(args)


class _LazyKernels:
    """The CPU back end, which is not loaded for a call that is refused or declined."""

    def __getattr__(self, function: str) -> Any:
        return getattr(routing.cpu(), function)


_lazy_kernels = _LazyKernels()
