"""The guarded cache, which maps a call to its plan or to the reason why it is PyTorch's.

A call's *guard* is all that its checks and its plan can depend on: the layouts of its tensors, its
other arguments, and the machine's settings. No value of a tensor is part of it, and no tensor is
kept, so nothing here can go stale.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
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
    """Raised by a body whose call is not for the kernels, with the reason to record, if any."""

    def __init__(self, reason: str = "") -> None:
        self.reason = reason


class Unplanned(Declined):
    """Raised by a body whose call takes more than a plan can do."""


def decline_if(verdict: Callable[..., str | None], *args: Any) -> None:
    """Asks the cost model, which has a say only about the CPU and if no back end is forced."""
    if recording.is_recording() and not routing.is_forced() and (reason := verdict(*args)):
        raise Declined(reason)


class Ready(NamedTuple):
    op: str
    program: Any  # a `jit.Program`

    def run(self, addresses: Sequence[int]) -> Any:
        if not (explaining.recorders or internals.is_profiling()):
            return self.program(addresses)
        with explaining.running(self.op, "cpu", routing.reason_for_kernels()):
            return self.program(addresses)


Outcome = Ready | Declined | None  # None where the CPU's kernels cannot take the tensors
_cache: dict[Hashable, Outcome] = {}


def forget() -> None:
    _cache.clear()
    native.clear()


def settings() -> Hashable:
    """All that a plan depends on, other than its call."""
    return (
        *(torch.get_num_threads(), threads.has_workers, machine.substitutes),
        *(internals.float32_precision("mkldnn", "matmul"), internals.is_onednn_enabled()),
        *(
            internals.float32_precision("mkldnn", "rnn"),
            internals.float32_precision("mkldnn", "conv"),
        ),
    )


def guard(values: Sequence[Any], addresses: list[int]) -> tuple[Any, ...]:
    """Adds each tensor's address to `addresses`. Raises for a tensor that is not ordinary."""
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
        self._op, self._choose, self._choice = op, choose, None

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
        """`op` is the name to record, or a function from the arguments to it.

        `unread` is the place of a tensor that counts only by its layout, and `otherwise` takes the
        calls that the body declines.
        """
        self.body, self._op, self._otherwise = body, op, otherwise
        self._cpu_only, self._allows_dual, self._unread = cpu_only, allows_dual, unread
        self._integers = integers

    def name(self, args: Sequence[Any]) -> str:
        return self._op if isinstance(self._op, str) else self._op(*args)

    def _needs(self, args: Sequence[Any]) -> routing.Needs:
        tensors = tensors_in([each for at, each in enumerate(args) if at != self._unread])
        return routing.Needs(tensors, self._cpu_only, self._allows_dual, True, self._integers)

    def obstacle(self, args: Sequence[Any]) -> str | None:
        return routing.obstacle(self._needs(args))

    def _decide(self, args: Sequence[Any]) -> Outcome:
        if routing.verdict(self._needs(args)) != "cpu":
            return None
        try:
            plan = recording.record(partial(self.body, _Kernels), *args)
        except Declined as declined:
            return type(declined)(declined.reason)  # without the frames, which hold the tensors
        return Ready(self.name(args), routing.jit().Program(plan))

    def lookup(self, args: Sequence[Any], addresses: list[int]) -> Outcome:
        """Fills `addresses` for a `Ready` outcome. Raises whatever the checks raise."""
        mode = routing.cpu_mode()
        if mode is None or (internals.is_transformed() and not self._takes_transform()):
            return None
        try:
            return _cache[key := (self, mode, settings(), guard(args, addresses))]
        except KeyError:
            pass
        except (TypeError, RuntimeError):  # too odd to describe, or unhashable
            key = None
        outcome = self._decide(args)
        if key is None:
            addresses[:] = [each.data_ptr() for each in tensors_in(args)] if outcome else ()
            return outcome
        if len(_cache) >= _CAPACITY:
            _cache.clear()
        _cache[key] = outcome
        return outcome

    def _takes_transform(self) -> bool:
        return self._allows_dual and internals.is_only_dual()

    def run_routed(self, args: Sequence[Any]) -> Any:
        op = self.name(args)
        return self.body(_Routed(op, lambda: routing.choose(op, self._needs(args))), *args)

    def call_or_decline(self, args: Sequence[Any], publish: native.Publish | None = None) -> Any:
        addresses: list[int] = []
        outcome = self.lookup(args, addresses)
        if type(outcome) is Ready:
            if publish and not outcome.program.needs_python:
                publish(outcome.program)
            return outcome.run(addresses)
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
        """The result if the call has a plan, and else None. It leaves mistakes to a later check."""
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


_Kernels = _LazyKernels()


def planned(op: str | Callable[..., str], **options: Any) -> Callable[..., Planned]:
    return partial(Planned, op, **options)
