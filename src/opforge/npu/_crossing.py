"""Runs an operator for npu tensors: on CPU tensors that share their memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from . import _internals, _random, _storage, _strict
from ._internals import restrided
from ._ledger import Ledger, ledger_of
from ._settings import settings
from ._storage import adopt

_CPU = torch.device("cpu")
_LAZY_KEYS = "Conjugate", "Negative"
_TENSOR_TYPES = "Tensor", "Optional[Tensor]"
# Real devices take these arguments from the CPU too.
_HOST_ARGUMENTS = {"batch_sizes", "input_lengths", "target_lengths", "seq_length"}
_COPIES = {"copy_", "copy", "_copy_from", "_foreach_copy_", "_foreach_copy"}


def mixed_devices(op: str, first: torch.device, name: str, other: torch.device) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first} and {other}! (when checking argument {name} of {op})"
    )


class Plan:
    """What an operator's schema says about running it. `run` takes the CPU tensors."""

    def __init__(self, op: Any, run: Callable[..., Any] | None = None) -> None:
        schema = _internals.schema(op)
        self.name, self.arguments = schema.name, schema.arguments
        namespace, _, bare = schema.name.partition("::")
        self.op, self.run = op, run or _internals.cpu_kernel(op)
        self.names = [each.name for each in self.arguments]
        self.tensors = {each.name for each in self.arguments if str(each.type) in _TENSOR_TYPES}
        self.written = {each.name for each in self.arguments if each.is_write}
        self.is_collective = namespace == "c10d"  # their schemas do not say what they write
        self.is_copy, self.is_indexing = bare in _COPIES, "Optional[Tensor]]" in self._types()
        self.takes_numbers = namespace == "aten" and _internals.takes_numbers_as_tensors(bare)
        self.sees_lazy_bits = any(_internals.has_kernel(op.name(), key) for key in _LAZY_KEYS)

    def _types(self) -> str:
        return " ".join(str(each.type) for each in self.arguments)

    def is_simple(self) -> bool:
        """It takes tensors singly and by position, and if it writes, then to the first alone."""
        by_keyword = {each.name for each in self.arguments if each.kwarg_only}
        return not (
            any(
                word in self._types() for word in ("Tensor]]", "List[Tensor", "Generator", "Device")
            )
            or self.tensors & by_keyword
            or self.written - {"self"}
            or "resize" in self.name
        )

    def may_be_on_host(self, name: str, tensor: Tensor) -> bool:
        return (
            name in _HOST_ARGUMENTS
            or (self.is_indexing and name == "indices")
            or (tensor.dim() == 0 and name not in self.written)
            or (name == "scalars" and "_foreach" in self.name)
        )


class _Visit:
    """One call's stay on the host, for any operator and any format."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.device: torch.device | None = None
        self.stranger: tuple[str, torch.device] | None = None
        # The logical values of each storage, and their size. Views of it share the one copy.
        self.opened: dict[Any, tuple[UntypedStorage, int]] = {}
        self.owners: dict[int, tuple[Tensor, Tensor]] = {}  # by the identity of the CPU tensor
        self.written: list[tuple[Tensor, Tensor]] = []

    def enter(self, name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.enter(name, each) for each in value]
        if not isinstance(value, Tensor):
            return value
        device, host = value.device, value
        if device.type == "npu":
            self.device, host = self.device or device, self._open(name, value)
        if device != self.device and not (value.is_cpu and self.plan.may_be_on_host(name, value)):
            self.stranger = name, device
        self.owners[id(host)] = host, value
        return host

    def _open(self, name: str, tensor: Tensor) -> Tensor:
        _strict.check_dtype(self.plan.name, name, tensor.dtype)
        storage = tensor.untyped_storage()
        if storage not in self.opened:
            values = _storage.logical(storage)
            self.opened[storage] = values, values.nbytes()
        host = _storage.values_of(tensor, self.opened[storage][0])
        if name in self.plan.written or (self.plan.is_collective and _storage.is_blocked(storage)):
            self.written.append((tensor, host))
        return host

    def follow_moves(self) -> None:
        """Growing an `out` frees its old memory, even if the kernel then goes on to raise."""
        for storage, (values, size) in self.opened.items():
            if values.nbytes() != size and not _storage.is_blocked(storage):
                _storage.follow(storage, values)

    def write_back(self) -> None:
        for tensor, host in self.written:
            storage: Any = tensor.untyped_storage()
            values, size = self.opened[storage]
            if values.nbytes() != size:
                _storage.rebind(storage, values)
            elif _storage.is_blocked(storage):
                _storage.raw(storage).copy_(storage._layout.blocked(values))
            if host.untyped_storage() is not values:  # the kernel put other memory in its place
                tensor.resize_(host.shape).copy_(host)
            elif host.shape != tensor.shape or host.stride() != tensor.stride():
                tensor.set_(storage, host.storage_offset(), host.shape, host.stride())

    def leave(self, value: Any, ledger: Ledger) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(self.leave(each, ledger) for each in value)
        if not isinstance(value, Tensor):
            return value
        if id(value) in self.owners:
            return self.owners[id(value)][1]
        _strict.check_dtype(self.plan.name, "the result", value.dtype)
        return adopt(value.resolve_neg(), ledger)


def visit(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The long way through an operator, which takes every case."""
    stay, given = _Visit(plan), dict(zip(plan.names, args, strict=False)) | kwargs
    hosts = {name: stay.enter(name, value) for name, value in given.items()}
    if stay.stranger and stay.device and not plan.is_copy:
        raise mixed_devices(plan.name, stay.device, *stay.stranger)
    ledger = ledger_of(given.get("device") or stay.device, RuntimeError)
    if "device" in plan.names:
        hosts["device"] = _CPU
    if "generator" in plan.names:
        hosts["generator"] = _random.checked(given.get("generator"), ledger.index)
    run = plan.run
    if numbers := [name for name in plan.tensors & hosts.keys() if _is_number(hosts[name])]:
        if plan.takes_numbers:
            run = plan.op
        else:  # C++ wrapped them in tensors, and Python has unwrapped them
            beside = next(each for each in hosts.values() if isinstance(each, Tensor))
            hosts |= {name: _as_tensor(hosts[name], beside) for name in numbers}
    try:
        result = run(*[hosts.pop(name) for name in plan.names[: len(args)]], **hosts)
    finally:
        stay.follow_moves()
    if plan.is_collective and stay.written:
        _internals.unboxed_work(result[-1] if isinstance(result, tuple) else result).wait()
    stay.write_back()
    return stay.leave(result, ledger)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex)


def _as_tensor(number: Any, beside: Tensor) -> Tensor:
    exact = torch.float64 if isinstance(number, float) else None
    return torch.tensor(number, dtype=exact, device=_CPU).to(torch.result_type(beside, number))


def kernel_for(op: Any, run: Callable[..., Any] | None = None) -> Callable[..., Any]:
    plan = Plan(op, run)
    if not plan.is_simple():
        return lambda *args, **kwargs: visit(plan, args, kwargs)
    wants_tensor = [name in plan.tensors for name in plan.names]
    direct, is_in_place, sees_lazy_bits = plan.run, bool(plan.written), plan.sees_lazy_bits
    with_numbers = op if plan.takes_numbers else None

    def quick(*args: Any, **kwargs: Any) -> Any:
        """Plain tensors on one device. Every call in here would show in the operator's cost."""
        hosts, ledger, run = [], None, direct
        for arg, is_tensor in zip(args, wants_tensor):  # noqa: B905
            if is_tensor and arg is not None:
                if not isinstance(arg, Tensor):
                    run = with_numbers
                else:
                    storage: Any = arg.untyped_storage()
                    own, host = storage._ledger, storage._host
                    if (
                        own is None
                        or own is not (ledger := ledger or own)
                        or arg.dtype is not host.dtype
                        or (sees_lazy_bits and (arg.is_conj() or arg.is_neg()))
                    ):
                        return visit(plan, args, kwargs)
                    shape, strides = arg.shape, arg.stride()
                    if shape != host.shape or strides != host.stride():
                        host = restrided(host, shape, strides, arg.storage_offset())
                    arg = host
            hosts.append(arg)
        if run is None or ledger is None or settings.strict:
            return visit(plan, args, kwargs)
        result = run(*hosts, **kwargs)
        if is_in_place and result is hosts[0]:
            return args[0]
        if type(result) is Tensor:
            return adopt(result, ledger)
        if isinstance(result, tuple | list):
            return [adopt(each, ledger) if type(each) is Tensor else each for each in result]
        return result

    return quick
