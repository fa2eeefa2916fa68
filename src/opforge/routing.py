"""Which back end runs a call, and why."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from . import internals, reference

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_KERNELS = ("cpu", "triton")
_BACKENDS = ("auto", *_KERNELS, "reference")
TOO_SMALL = "too small to gain"
AUTOCAST = "autocast picks the dtypes"
_UNMEASURED = 'the Triton kernels have not been timed on a GPU; backend("triton") opts in'
_BATCHED = "autograd is batching gradients"
_NO_STORAGE = "a tensor's storage was freed"


class Call(NamedTuple):
    op: str
    backend: str
    reason: str


class Calls(list[Call]):
    """The calls made under `explain()`, in order. Prints as a summary table."""

    def __str__(self) -> str:
        rows = [("operator", "back end", "calls", "reason")]
        counted = sorted(Counter(self).items())
        rows += [(call.op, call.backend, str(count), call.reason) for call, count in counted]
        op, backend, calls = (max(len(row[column]) for row in rows) for column in range(3))
        return "\n".join(f"{a:{op}}  {b:{backend}}  {c:>{calls}}  {d}" for a, b, c, d in rows)


class _ThreadState(threading.local):
    forced = "auto"
    pinned: str | None = None  # why only the reference will do; "" if that is not worth telling


_state = _ThreadState()
_recorders: dict[int, Calls] = {}
_call = cache(Call)  # a long run repeats a few records, so it costs one pointer a call


@contextmanager
def explain() -> Iterator[Calls]:
    """Records every call that opforge sees, on any thread, with `.op`, `.backend` and `.reason`."""
    calls = Calls()
    _recorders[id(calls)] = calls
    try:
        yield calls
    finally:
        del _recorders[id(calls)]


def record(op: str, backend: str, reason: str) -> None:
    if _recorders:
        for calls in list(_recorders.values()):
            calls.append(_call(op, backend, reason))


@contextmanager
def _setting(name: str, value: str) -> Iterator[None]:
    previous = getattr(_state, name)
    setattr(_state, name, value)
    try:
        yield
    finally:
        setattr(_state, name, previous)


def backend(name: str) -> AbstractContextManager[None]:
    """Forces "cpu", "triton" or "reference" on this thread, at any size; the default is "auto".

    Where the forced back end cannot run a call, `opforge.ops` raise, and stock calls go to PyTorch.
    """
    if name not in _BACKENDS:
        raise ValueError(f"name must be one of {', '.join(_BACKENDS)}, but got {name!r}")
    return _setting("forced", name)


def reference_only(reason: str) -> AbstractContextManager[None]:
    """For work that has to be made of PyTorch's operators. An empty reason is not recorded."""
    return _setting("pinned", reason)


def is_pinned() -> bool:
    return _state.pinned is not None


def is_automatic() -> bool:
    return _state.forced == "auto" and _state.pinned is None


def is_forced() -> bool:
    return _state.forced != "auto"


@cache
def cpu() -> ModuleType:
    """Imported on first use, since it loads LLVM."""
    return import_module(".cpu", __package__)


@cache
def gpu() -> ModuleType:
    """Imported on first use, since it loads Triton."""
    return import_module(".gpu", __package__)


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def _verdict(tensors: tuple[Tensor | None, ...]) -> str:
    """The kernels that can take these tensors' addresses, "cpu" or "triton", or else why none."""
    if internals.is_transformed():
        return "torch.func or forward-mode AD is active"
    on_gpu = False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TYPES:
            return "a tensor is a subclass"
        if not tensor.is_cpu and not (on_gpu := tensor.is_cuda):
            return f"no kernel for device {tensor.device.type}"
        if tensor.dtype not in KERNEL_DTYPES:
            return f"no kernel for {tensor.dtype}"
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
            return "a tensor is sparse, nested or lazily negated"
        if not internals.has_storage(tensor):
            return _BATCHED
        if internals.storage_was_freed(tensor):
            return _NO_STORAGE
    if not on_gpu and _state.forced != "triton":
        return "cpu"
    if _state.forced == "cpu":
        return "the tensors are on a GPU"
    if not _has_triton():
        return "Triton is not installed"
    return gpu().refusal(next(each.device for each in tensors if each is not None)) or "triton"


def choose(op: str, *tensors: Tensor | None) -> ModuleType:
    """The back end for one of our operators, given its floating-point tensors on one device."""
    forced, reason = _state.forced, _state.pinned
    if reason is None:
        reason = _verdict(tensors)
        if reason in _KERNELS and forced != "reference":
            record(op, reason, "supported" if forced == "auto" else "forced")
            return cpu() if reason == "cpu" else gpu()
        if reason is _NO_STORAGE or (reason is not _BATCHED and forced in _KERNELS):
            raise RuntimeError(f"{op} cannot run on the {forced} back end: {reason}")
        if forced == "reference":
            reason = "forced"
    if reason:
        record(op, "reference", reason)
    return reference


def chosen_cpu(op: str) -> ModuleType:
    record(op, "cpu", "supported" if _state.forced == "auto" else "forced")
    return cpu()


def _obstacle(verdict: str) -> str | None:
    is_taken = verdict in _KERNELS or (_state.forced == "reference" and verdict is not _NO_STORAGE)
    return None if is_taken else verdict


def leave_to_torch(*tensors: Tensor | None) -> str | None:
    """Why a stock call under `accelerate()` should stay with PyTorch, if it should."""
    verdict = _verdict(tensors)
    return _UNMEASURED if verdict == "triton" and _state.forced == "auto" else _obstacle(verdict)


def hands_over(op: str, *tensors: Tensor | None, reason: str | None = None) -> bool:
    """Whether `opforge.functional` or `opforge.nn` should call PyTorch, which is then recorded."""
    if is_autocast_enabled(tensors[0]):
        reason = AUTOCAST
    if torch.compiler.is_compiling():  # the tensors have no addresses yet, and nothing runs
        usable = all(
            each is None or ((each.is_cpu or each.is_cuda) and each.dtype in KERNEL_DTYPES)
            for each in tensors
        )
        return reason is not None or not usable
    if reason := reason or _obstacle(_verdict(tensors)):
        record(op, "torch", reason)
    return reason is not None


def is_autocast_enabled(tensor: Tensor | None) -> bool:
    return torch.is_autocast_enabled(
        "cuda" if isinstance(tensor, Tensor) and tensor.is_cuda else "cpu"
    )


def may_bypass_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether a call can go straight to the CPU kernels. Autograd is the caller's to see to."""
    return (
        not internals.is_observed()
        and _state.forced != "reference"
        and _state.pinned is None
        and _verdict(tensors) == "cpu"
    )
