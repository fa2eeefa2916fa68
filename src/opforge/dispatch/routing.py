"""Which back end runs a call, and why."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import reference
from ..runtime import internals, threads
from ..runtime.errors import KernelError

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_KERNELS = ("cpu", "triton")
_BACKENDS = ("auto", *_KERNELS, "reference")
TOO_SMALL = "too small to gain"
NO_DERIVATIVE = "this derivative has no kernel"
UNUSUAL = "the arguments are unusual or wrong"
AUTOCAST = "autocast picks the dtypes"
TRANSFORMED = "torch.func or forward-mode AD is active"
_FAILED = "opforge's kernels cannot be used in this process"
_UNMEASURED = 'the Triton kernels have not been timed on a GPU; backend("triton") opts in'
_BATCHED = "autograd is batching gradients"
_NO_TRITON = "Triton has no kernel for this operator"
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
    raises = False  # whether a caller further up deals with a `KernelError`


_state = _ThreadState()
_recorders: dict[int, Calls] = {}
# One for each open `explain()` and `backend()`, on any thread: None, or the back end's name.
watchers: list[str | None] = []
_call = cache(Call)  # a long run repeats a few records, so it costs one pointer a call
failure: str | None = None  # why no kernel is tried any more, unless a back end is forced
before_triton: list[Callable[[], None]] = []  # called whenever `backend("triton")` is entered
MUST_RAISE = "opforge: a back end was forced"  # a key in the metadata of an autograd node


@contextmanager
def _watching(name: str | None = None) -> Iterator[None]:
    watchers.append(name)
    try:
        yield
    finally:
        watchers.remove(name)


@contextmanager
def explain() -> Iterator[Calls]:
    """Records every call that opforge sees, on any thread, with `.op`, `.backend` and `.reason`."""
    calls = Calls()
    _recorders[id(calls)] = calls
    try:
        with _watching():
            yield calls
    finally:
        del _recorders[id(calls)]


def record(op: str, backend: str, reason: str) -> None:
    if _recorders and not torch.compiler.is_dynamo_compiling():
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
    return _forcing(name)


@contextmanager
def _forcing(name: str) -> Iterator[None]:
    # A GPU's backward pass would otherwise run on another thread, which knows nothing of this.
    on_this_thread = torch.autograd.set_multithreading_enabled
    with _watching(name), _setting("forced", name), on_this_thread(False):
        for prepare in before_triton if name == "triton" else ():
            prepare()
        yield


def reference_only(reason: str) -> AbstractContextManager[None]:
    """For work that has to be made of PyTorch's operators. An empty reason is not recorded."""
    return _setting("pinned", reason)


def is_pinned() -> bool:
    return _state.pinned is not None


def is_automatic() -> bool:
    return _state.forced == "auto" and _state.pinned is None and failure is None


def is_forced() -> bool:
    return _state.forced != "auto"


def forced_backend() -> str:
    return _state.forced


def give_up(cause: object) -> str:
    """Leaves all later calls to PyTorch, with a warning the first time. Returns what to record."""
    global failure
    if failure is None:
        failure = _FAILED
        message = f"opforge cannot use its kernels, so PyTorch will run instead: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return failure


def recover(error: KernelError) -> AbstractContextManager[None]:
    """The context in which to run a call again, on the reference, after its kernel has failed.

    With a forced back end this raises instead. In a backward pass it does so only for the nodes of
    `opforge.ops`, since it is too late to hand a stock call to PyTorch.
    """
    node = internals.running_node()
    if _state.raises or (is_forced() and (node is None or MUST_RAISE in node.metadata)):
        raise error
    return reference_only(give_up(error))


def without_recovery(run: Callable[..., Any], *args: Any) -> Any:
    """For a caller that would rather have a `KernelError` than the reference's result."""
    previous, _state.raises = _state.raises, True
    try:
        return run(*args)
    finally:
        _state.raises = previous


def _imported(name: str) -> ModuleType:
    try:
        with threads.build_lock:
            return import_module(f"..{name}", __package__)
    except Exception as error:  # a broken installation can raise anything
        raise KernelError(
            f"the {name.rpartition('.')[2]} back end cannot be loaded: {error!r}"
        ) from error


@cache
def cpu() -> ModuleType:
    """Imported on first use, since it loads LLVM."""
    module = _imported("backends.cpu")
    _imported("jit").target()  # so that a bad OPFORGE_ISA shows before anything is begun
    return module


@cache
def gpu() -> ModuleType:
    """Imported on first use, since it loads Triton."""
    return _imported("backends.gpu")


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


def _verdict(
    tensors: tuple[Tensor | None, ...], cpu_only: bool = False, allows_dual: bool = False
) -> str:
    """The kernels that can take these tensors' addresses, "cpu" or "triton", or else why none.

    `allows_dual` is for a caller that sees to forward-mode AD itself.
    """
    if internals.is_transformed() and not (allows_dual and internals.is_only_dual()):
        if internals.IS_COMPLETE:
            return TRANSFORMED
        return failure or give_up(internals.describe_missing())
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
            return "a tensor is a placeholder" if internals.is_placeholder(tensor) else _NO_STORAGE
    if failure and _state.forced == "auto":
        return failure
    if not on_gpu and _state.forced != "triton":
        return "cpu"
    if _state.forced == "cpu":
        return "the tensors are on a GPU"
    if cpu_only:
        return _NO_TRITON
    if not has_triton():
        return "Triton is not installed"
    return gpu().refusal(next(each.device for each in tensors if each is not None)) or "triton"


def choose(
    op: str, *tensors: Tensor | None, cpu_only: bool = False, allows_dual: bool = False
) -> ModuleType:
    """The back end for one of our operators, given its floating-point tensors on one device."""
    forced, reason = _state.forced, _state.pinned
    if reason is None:
        reason = _verdict(tensors, cpu_only, allows_dual)
        if reason in _KERNELS and forced != "reference":
            return chosen(op, reason)
        if reason is _NO_STORAGE or (reason is not _BATCHED and forced in _KERNELS):
            raise RuntimeError(f"{op} cannot run on the {forced} back end: {reason}")
        if forced == "reference":
            reason = "forced"
    if reason:
        record(op, "reference", reason)
    return reference


def chosen(op: str, kernels: str = "cpu") -> Any:
    """Records that these kernels run `op`, and returns their back end."""
    module = cpu() if kernels == "cpu" else gpu()
    record(op, kernels, "supported" if _state.forced == "auto" else "forced")
    return _Profiled(module, op, kernels) if internals.is_profiling() else module


def profiled(op: str, function: Callable[..., Any], kernels: str = "cpu") -> Callable[..., Any]:
    """The function, shown to torch's profiler if that is on."""
    if not internals.is_profiling():
        return function

    def run(*args: Any) -> Any:
        with internals.profiler_range(f"opforge::{kernels}::{op}"):
            return function(*args)

    return run


class _Profiled:
    def __init__(self, backend: ModuleType, op: str, kernels: str) -> None:
        self._backend, self._op, self._kernels = backend, op, kernels

    def __getattr__(self, function: str) -> Callable[..., Any]:
        return profiled(self._op, getattr(self._backend, function), self._kernels)


def _obstacle(verdict: str) -> str | None:
    if verdict is _NO_STORAGE:  # some of PyTorch's kernels would crash
        raise RuntimeError(f"cannot compute: {verdict}")
    return None if verdict in _KERNELS or _state.forced == "reference" else verdict


def leave_to_torch(
    *tensors: Tensor | None, cpu_only: bool = False, allows_dual: bool = False
) -> str | None:
    """Why a stock call under `accelerate()` should stay with PyTorch, if it should."""
    verdict = _verdict(tensors, cpu_only, allows_dual)
    return _UNMEASURED if verdict == "triton" and _state.forced == "auto" else _obstacle(verdict)


def _lasting_obstacle(tensors: tuple[Tensor | None, ...]) -> str | None:
    """Goes by the tensors alone, so a checkpoint's two passes save the same ones."""
    with _setting("forced", "triton" if getattr(tensors[0], "is_cuda", False) else "cpu"):
        return _obstacle(_verdict(tensors, allows_dual=True))


def hands_over(op: str, *tensors: Tensor | None, reason: str | None = None) -> bool:
    """Whether `opforge.functional` or `opforge.nn` should call PyTorch, which is then recorded."""
    if isinstance(tensors[0], Tensor) and tensors[0].is_cuda and torch.is_autocast_enabled("cuda"):
        reason = AUTOCAST
    if torch.jit.is_tracing() or internals.is_exporting_onnx():
        reason = "the graph has to run without opforge"
    if torch.compiler.is_compiling():  # the tensors have no addresses yet, and nothing runs
        usable = all(
            each is None or ((each.is_cpu or each.is_cuda) and each.dtype in KERNEL_DTYPES)
            for each in tensors
        )
        return reason is not None or not usable
    if reason is None and (verdict := _verdict(tensors)) not in _KERNELS:
        reason = _lasting_obstacle(tensors) if internals.saving_hooks() else _obstacle(verdict)
    if reason:
        record(op, "torch", reason)
    return reason is not None


def prefers_torch(
    first: Tensor, depth: int, dtype: torch.dtype | None = None, is_steady: bool = False
) -> str | None:
    """Why PyTorch's product of CPU tensors is far ahead, in the first's dtype or this one.

    A steady verdict leaves out the threads and the precision, which a recomputation may change.
    """
    if first.is_cpu and is_automatic():
        return cpu().loses_to_torch(dtype or first.dtype, depth, is_steady)
    return None


def may_bypass_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether a call can go straight to the CPU kernels. Autograd is the caller's to see to."""
    return (
        not internals.is_observed()
        and _state.forced != "reference"
        and _state.pinned is None
        and _verdict(tensors) == "cpu"
    )
