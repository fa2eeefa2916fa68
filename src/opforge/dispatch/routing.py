"""Which back end runs a call, and why."""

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
_KERNELS = ("cpu", "triton")
_BACKENDS = ("auto", *_KERNELS, "reference")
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
    cpu_only: bool = False  # whether Triton lacks a kernel for it
    allows_dual: bool = False  # whether the caller sees to forward-mode AD itself
    has_indices: bool = False  # whether the tensors after the first may be masks, seeds or indices
    integers: tuple[torch.dtype, ...] = ()  # that its kernels take besides


class _ThreadState(threading.local):
    forced = "auto"
    pinned: str | None = None  # why only the reference will do; "" if that is not worth telling
    raises = False  # whether a caller further up deals with a `KernelError`
    is_past_take_overs = False
    is_replaying = False


_state = _ThreadState()
forcing: list[str] = []  # the name of each `backend()` that is open, on any thread
failure: str | None = None  # why no kernel is tried any more, unless a back end is forced
before_triton: list[Callable[[], None]] = []  # called whenever `backend("triton")` is entered
MUST_RAISE = "opforge: a back end was forced"  # a key in the metadata of an autograd node


@contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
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
    forcing.append(name)
    try:
        with gate.closed(), _setting("forced", name), on_this_thread(False):
            for prepare in before_triton if name == "triton" else ():
                prepare()
            yield
    finally:
        forcing.remove(name)


@contextmanager
def past_take_overs() -> Iterator[None]:
    """For our own use of PyTorch's operators, which must not come back to us."""
    with gate.closed(), _setting("is_past_take_overs", True):
        yield


@contextmanager
def reference_only(reason: str) -> Iterator[None]:
    """For work that has to be made of PyTorch's operators. An empty reason is not recorded."""
    with past_take_overs(), _setting("pinned", reason):
        yield


def past_the_cost_model() -> AbstractContextManager[None]:
    """For planning a call that is known to be ours."""
    return _setting("forced", "cpu")


def is_past_take_overs() -> bool:
    return _state.is_past_take_overs


def replaying() -> AbstractContextManager[None]:
    """For a recomputation of a call that we took, which must be ours again."""
    return _setting("is_replaying", True)


def is_observed() -> bool:
    """Whether a composite is left to whatever follows the operators that run."""
    return internals.is_observed() and not _state.is_replaying


def cpu_mode() -> str | None:
    """ "auto" or "cpu" if the CPU's kernels may run now, on tensors that suit them."""
    forced = _state.forced
    is_open = forced == "cpu" or (forced == "auto" and failure is None)
    return forced if is_open and _state.pinned is None else None


def reason_for_kernels() -> str:
    return "supported" if _state.forced == "auto" else "forced"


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
        native.clear()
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


def without_recovery() -> AbstractContextManager[None]:
    """For a caller that would rather have a `KernelError` than the reference's result."""
    return _setting("raises", True)


def _imported(name: str) -> Any:
    try:
        with threads.build_lock:
            return import_module(f"..{name}", __package__)
    except Exception as error:  # a broken installation can raise anything
        raise KernelError(f"opforge.{name} cannot be loaded: {error!r}") from error


@cache
def jit() -> ModuleType:
    """Imported on first use, since it loads LLVM."""
    module = _imported("jit")
    module.target()  # so that a bad OPFORGE_ISA shows before anything is begun
    return module


@cache
def cpu() -> CpuBackend:
    jit()
    return _imported("backends.cpu")


@cache
def gpu() -> ModuleType:
    """Imported on first use, since it loads Triton."""
    return _imported("backends.gpu")


@cache
def has_triton() -> bool:
    return find_spec("triton") is not None


def verdict(needs: Needs) -> str:
    """The kernels that can take these tensors' addresses, "cpu" or "triton", or else why none."""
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
    return gpu().refusal(next(each.device for each in tensors if each is not None)) or "triton"


def choose(op: str, needs: Needs) -> tuple[ModuleType, str, str]:
    """The back end of a call that the CPU's kernels do not take, its name, and the reason."""
    forced, reason = _state.forced, _state.pinned
    if reason is None:
        reason = verdict(needs)
        if reason == "triton" and forced != "reference":
            record(op, reason, reason_for_kernels())
            return gpu(), reason, reason_for_kernels()
        if reason is NO_STORAGE or (reason is not _BATCHED and forced in _KERNELS):
            raise RuntimeError(f"{op} cannot run on the {forced} back end: {reason}")
        if forced == "reference":
            reason = "forced"
    if reason:
        record(op, "reference", reason)
    return reference, "reference", reason


def _obstacle(found: str) -> str | None:
    if found is NO_STORAGE:  # some of PyTorch's kernels would crash
        raise RuntimeError(f"cannot compute: {found}")
    return None if found in _KERNELS or _state.forced == "reference" else found


def obstacle(needs: Needs) -> str | None:
    """Why a stock call under `accelerate()` has to stay with PyTorch, if it has to."""
    found = verdict(needs)
    return _UNMEASURED if found == "triton" and _state.forced == "auto" else _obstacle(found)


def leave_to_torch(*tensors: Tensor | None, **needs: Any) -> str | None:
    return obstacle(Needs(tensors, **needs))


def _lasting_obstacle(tensors: tuple[Tensor | None, ...]) -> str | None:
    """Goes by the tensors alone, so a checkpoint's two passes save the same ones."""
    with _setting("forced", "triton" if getattr(tensors[0], "is_cuda", False) else "cpu"):
        return _obstacle(verdict(Needs(tensors, allows_dual=True)))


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
    if reason is None and (found := verdict(Needs(tensors))) not in _KERNELS:
        reason = _lasting_obstacle(tensors) if internals.saving_hooks() else _obstacle(found)
    if reason:
        record(op, "torch", reason)
    return reason is not None


def is_autocast(value: object) -> bool:
    """Whether the CPU's autocast would cast this argument."""
    return isinstance(value, Tensor) and value.is_cpu and value.dtype in KERNEL_DTYPES


def may_bypass_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether a call can go straight to the CPU kernels. Autograd is the caller's to see to."""
    return (
        not internals.is_observed()
        and _state.forced != "reference"
        and _state.pinned is None
        and verdict(Needs(tensors)) == "cpu"
    )
