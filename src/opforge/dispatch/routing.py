"""Chooses the back end of a call, and says why.

A *reason* is a sentence that `explain()` shows. `verdict` finds the kernels that can take some
tensors, `choose` picks a back end for a call of ours, and `obstacle` and `hands_over` say when a
call that stands in for PyTorch's should go back to it.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import native
from ..backends import CpuBackend, reference
from ..runtime import gate, internals, threads
from ..runtime.errors import KernelError
from .explaining import record

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INDEX_DTYPES = (torch.int64, torch.uint8, torch.bool)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_KERNEL_BACKENDS = ("cpu", "triton")
_BACKENDS = ("auto", *_KERNEL_BACKENDS, "reference")
NO_DERIVATIVE = "this derivative has no kernel"
UNUSUAL = "the arguments are unusual or wrong"
AUTOCAST = "autocast picks the dtypes"
TRANSFORMED = "torch.func or forward-mode AD is active"
_FAILED = "opforge's kernels cannot be used in this process"
_UNMEASURED = 'the Triton kernels have not been timed on a GPU; backend("triton") opts in'
_BATCHED = "autograd is batching gradients"
_NO_TRITON = "Triton has no kernel for this operator"
NO_STORAGE = "a tensor's storage was freed"


class Needs(NamedTuple):
    """What a call asks of a back end."""

    tensors: Sequence[Tensor | None]
    cpu_only: bool = False  # Triton has no kernel for it
    allows_dual: bool = False  # the caller sees to forward-mode AD itself
    has_indices: bool = False  # the tensors after the first may be masks, seeds or indices
    integers: tuple[torch.dtype, ...] = ()  # the dtypes that its kernels take besides the usual


class _RoutingState(threading.local):
    forced = "auto"  # the innermost `backend()`
    pinned: str | None = None  # why only the reference will do; "" if that is not worth telling
    raises = False  # whether a caller further up deals with a `KernelError`
    is_past_take_overs = False
    is_replaying = False


_state = _RoutingState()
forcing: list[str] = []  # the name of each `backend()` that is open, on any thread
failure: str | None = None  # why no kernel is tried any more, unless a back end is forced
before_triton: list[Callable[[], None]] = []  # called whenever `backend("triton")` is entered
MUST_RAISE = "opforge: a back end was forced"  # a key in the metadata of an autograd node


@contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    """Sets a field of this thread's state for the duration of a block."""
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
    multithreading = torch.autograd.set_multithreading_enabled
    forcing.append(name)
    try:
        with gate.closed(), _setting("forced", name), multithreading(False):
            if name == "triton":
                for prepare in before_triton:
                    prepare()
            yield
    finally:
        forcing.remove(name)


@contextmanager
def past_take_overs() -> Iterator[None]:
    """Lets our own code call PyTorch's operators without coming back to us."""
    with gate.closed(), _setting("is_past_take_overs", True):
        yield


@contextmanager
def reference_only(reason: str) -> Iterator[None]:
    """Runs everything within on the reference. An empty reason is not recorded."""
    with past_take_overs(), _setting("pinned", reason):
        yield


def past_the_cost_model() -> AbstractContextManager[None]:
    """Plans the calls within without asking the cost model, which was asked earlier."""
    return _setting("forced", "cpu")


def is_past_take_overs() -> bool:
    return _state.is_past_take_overs


def replaying() -> AbstractContextManager[None]:
    """Marks a checkpoint's recomputation of a call that we took, and so must take again."""
    return _setting("is_replaying", True)


def is_observed() -> bool:
    """Returns whether a composite must be left to a tracer, a transform or a dispatch mode."""
    return internals.is_observed() and not _state.is_replaying


def cpu_mode() -> str | None:
    """Returns "auto" or "cpu" if the CPU's kernels may run now, and otherwise None."""
    forced = _state.forced
    is_open = forced == "cpu" or (forced == "auto" and failure is None)
    return forced if is_open and _state.pinned is None else None


def reason_for_kernels() -> str:
    return "supported" if _state.forced == "auto" else "forced"


def is_automatic() -> bool:
    """Returns whether the cost model decides: nothing is forced, and no kernel has failed."""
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
        native.clear()
        message = f"opforge cannot use its kernels, so PyTorch will run instead: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return failure


def recover(error: KernelError) -> AbstractContextManager[None]:
    """Returns the context in which to run a call again on the reference, after a kernel failed.

    With a forced back end this raises instead. In a backward pass it does so only for the nodes of
    `opforge.ops`, since it is too late to hand a stock call to PyTorch.
    """
    node = internals.running_node()
    if _state.raises or (is_forced() and (node is None or MUST_RAISE in node.metadata)):
        raise error
    return reference_only(give_up(error))


def without_recovery() -> AbstractContextManager[None]:
    """Makes `recover` raise, for a caller that would rather use PyTorch than the reference."""
    return _setting("raises", True)


def _imported(name: str) -> Any:
    try:
        with threads.build_lock:
            return import_module(f"..{name}", __package__)
    except Exception as error:  # a broken installation can raise anything
        raise KernelError(f"opforge.{name} cannot be loaded: {error!r}") from error


@cache
def jit() -> ModuleType:
    """Returns the kernel compiler, which is imported on first use since it loads LLVM."""
    module = _imported("jit")
    module.target()  # so that a bad OPFORGE_ISA shows before anything is begun
    return module


@cache
def cpu() -> CpuBackend:
    """Returns the CPU back end, which is imported on first use."""
    jit()
    return _imported("backends.cpu")


@cache
def gpu() -> ModuleType:
    """Returns the Triton back end, which is imported on first use since it loads Triton."""
    return _imported("backends.gpu")


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


def verdict(needs: Needs) -> str:
    """Returns the back end whose kernels can take these tensors, "cpu" or "triton", or why none."""
    tensors, cpu_only, allows_dual, has_indices, integers = needs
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
        is_index = has_indices and tensor is not tensors[0] and tensor.dtype in INDEX_DTYPES
        if tensor.dtype not in KERNEL_DTYPES and not is_index and tensor.dtype not in integers:
            return f"no kernel for {tensor.dtype}"
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
            return "a tensor is sparse, nested or lazily negated"
        if not internals.has_storage(tensor):
            return _BATCHED
        if internals.storage_was_freed(tensor):
            return "a tensor is a placeholder" if internals.is_placeholder(tensor) else NO_STORAGE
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
    device = next(tensor.device for tensor in tensors if tensor is not None)
    return gpu().refusal(device) or "triton"


def choose(op: str, needs: Needs) -> tuple[ModuleType, str, str]:
    """Returns, for a call that has no CPU plan, its back end, that one's name and the reason."""
    forced = _state.forced
    reason = _state.pinned
    if reason is None:
        reason = verdict(needs)
        if reason == "triton" and forced != "reference":
            record(op, "triton", reason_for_kernels())
            return gpu(), "triton", reason_for_kernels()
        if reason is NO_STORAGE or (reason is not _BATCHED and forced in _KERNEL_BACKENDS):
            raise RuntimeError(f"{op} cannot run on the {forced} back end: {reason}")
        if forced == "reference":
            reason = "forced"
    if reason:
        record(op, "reference", reason)
    return reference, "reference", reason


def _obstacle(found: str) -> str | None:
    """Turns a verdict into the reason to leave a call to PyTorch, or None if there is none."""
    if found is NO_STORAGE:  # some of PyTorch's kernels would crash
        raise RuntimeError(f"cannot compute: {found}")
    return None if found in _KERNEL_BACKENDS or _state.forced == "reference" else found


def obstacle(needs: Needs) -> str | None:
    """Returns why a stock call under `accelerate()` has to stay with PyTorch, or None."""
    found = verdict(needs)
    return _UNMEASURED if found == "triton" and _state.forced == "auto" else _obstacle(found)


def leave_to_torch(*tensors: Tensor | None, **needs: Any) -> str | None:
    """Returns the `obstacle` for these tensors. `needs` are the other fields of `Needs`."""
    return obstacle(Needs(tensors, **needs))


def _lasting_obstacle(tensors: tuple[Tensor | None, ...]) -> str | None:
    """Judges by the tensors alone, so that a checkpoint's two passes save the same ones."""
    with _setting("forced", "triton" if getattr(tensors[0], "is_cuda", False) else "cpu"):
        return _obstacle(verdict(Needs(tensors, allows_dual=True)))


def hands_over(op: str, *tensors: Tensor | None, reason: str | None = None) -> bool:
    """Returns whether `opforge.functional` or `opforge.nn` should call PyTorch, and records why."""
    if isinstance(tensors[0], Tensor) and tensors[0].is_cuda and torch.is_autocast_enabled("cuda"):
        reason = AUTOCAST
    if torch.jit.is_tracing() or internals.is_exporting_onnx():
        reason = "the graph has to run without opforge"
    if torch.compiler.is_compiling():  # the tensors have no addresses yet, and nothing runs
        usable = all(
            tensor is None or ((tensor.is_cpu or tensor.is_cuda) and tensor.dtype in KERNEL_DTYPES)
            for tensor in tensors
        )
        return reason is not None or not usable
    if reason is None and (found := verdict(Needs(tensors))) not in _KERNEL_BACKENDS:
        reason = _lasting_obstacle(tensors) if internals.saving_hooks() else _obstacle(found)
    if reason:
        record(op, "torch", reason)
    return reason is not None


def is_autocast(value: object) -> bool:
    """Returns whether the CPU's autocast would cast this argument."""
    return isinstance(value, Tensor) and value.is_cpu and value.dtype in KERNEL_DTYPES


def may_bypass_dispatcher(*tensors: Tensor | None) -> bool:
    """Returns whether a call can go straight to the CPU's kernels. It does not ask autograd."""
    return (
        not internals.is_observed()
        and _state.forced != "reference"
        and _state.pinned is None
        and verdict(Needs(tensors)) == "cpu"
    )
