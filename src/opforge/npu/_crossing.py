"""Runs an operator for npu tensors: on CPU tensors that share their memory."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from . import _internals, _random, _storage, _strict
from ._layouts import default_format
from ._ledger import Ledger, ledger_of
from ._settings import settings
from ._storage import CPU, adopt, plain

_LAZY_KEYS = "Conjugate", "Negative"
# Real devices take these arguments from the CPU too.
LENGTH_ARGUMENTS = {"context_lens", "seq_len"}  # of the `atb` operators
_HOST_ARGUMENTS = {
    "batch_sizes",
    "input_lengths",
    "target_lengths",
    "seq_length",
    "seq_mask",
    *LENGTH_ARGUMENTS,
}
_COPIES = {"copy_", "copy", "_foreach_copy_", "_foreach_copy"}


def mixed_devices(op: str, first: torch.device, name: str, other: torch.device) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first} and {other}! (when checking argument {name} of {op})"
    )


class _Plan:
    """What an operator's schema says about running it. `run` takes the CPU tensors."""

    def __init__(self, op: Any, run: Callable[..., Any]) -> None:
        schema = _internals.schema(op)
        namespace, _, bare = schema.name.partition("::")
        self.name, self.run = schema.name, run
        self.types = {each.name: str(each.type) for each in schema.arguments}
        self.written = {each.name for each in schema.arguments if each.is_write}
        # Their schemas do not say what they write, and they write it later. A blocked tensor waits
        # for a collective. To wait for a message could deadlock, so there it gives up its format.
        self.is_receipt = schema.name.startswith("c10d::recv")
        self.is_collective = namespace == "c10d" and bare != "send"
        self.is_copy = bare in _COPIES
        self.run_with_numbers = _internals.kernel_for_numbers(op)
        # For all others, PyTorch has resolved the conjugate and negative bits by now.
        self.sees_lazy_bits = any(_internals.has_kernel(op.name(), key) for key in _LAZY_KEYS)
        # It takes its tensors by position, and writes to none but `self`.
        self.is_simple = not (
            namespace == "c10d"
            or "device" in self.types
            or self.written - ({"self"} if namespace == "aten" else set())
            or any("Tensor" in str(each.type) for each in schema.arguments if each.kwarg_only)
            or any(each.name == "generator" for each in schema.arguments if not each.kwarg_only)
        )

    def may_be_on_host(self, name: str, tensor: Tensor) -> bool:
        return (
            name in _HOST_ARGUMENTS
            or (tensor.dim() == 0 and name not in self.written)
            or self.types[name] == "List[Optional[Tensor]]"  # indices
            or (name == "scalars" and "_foreach" in self.name)
        )


def _copy_geometry(host: Tensor, tensor: Tensor) -> None:
    tensor.set_(tensor.untyped_storage(), host.storage_offset(), host.shape, host.stride())


class _Visit:
    """One call's stay on the host, for any operator and any format."""

    def __init__(self, plan: _Plan) -> None:
        self.plan = plan
        self.device: torch.device | None = None
        self.stranger: tuple[str, torch.device] | None = None
        # The logical values of each storage, and their size. Views of it share the one copy.
        self.opened: dict[Any, tuple[UntypedStorage, int]] = {}
        self.owners: dict[int, tuple[Tensor, Tensor]] = {}  # by the identity of the CPU tensor
        self.written: list[tuple[Tensor, Tensor]] = []

    def enter(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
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
        storage: Any = tensor.untyped_storage()
        if self.plan.is_receipt and _storage.is_blocked(storage):
            _storage.lay_out(
                storage, storage._layout.cast(default_format(len(storage._layout.shape)))
            )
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
                continue
            if host.shape != tensor.shape or host.stride() != tensor.stride():
                _copy_geometry(host, tensor)
            _internals.copy_lazy_bits(host, tensor)

    def leave(self, value: Any, ledger: Ledger) -> Any:
        if isinstance(value, list | tuple):
            return [self.leave(each, ledger) for each in value]
        if not isinstance(value, Tensor):
            return value
        if id(value) in self.owners:
            return self.owners[id(value)][1]
        _strict.check_dtype(self.plan.name, "the result", value.dtype)
        return adopt(value.resolve_neg(), ledger)


def _as_tensor(number: Any, dtype: torch.dtype) -> Tensor:
    exact = torch.tensor(number, dtype=torch.float64 if type(number) is float else None, device=CPU)
    return exact.to(dtype)


# Beside float32, a kernel makes just this of a number. Not of zero: the cache would lose its sign.
_as_float32 = lru_cache(1024)(partial(_as_tensor, dtype=torch.float32))


def _visit(plan: _Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The long way through an operator, which takes every case."""
    stay, run, positional = _Visit(plan), plan.run, list(plan.types)[: len(args)]
    given = dict(zip(positional, args, strict=True)) | kwargs
    hosts = {name: stay.enter(name, value) for name, value in given.items()}
    if stay.stranger and stay.device and not plan.is_copy:
        raise mixed_devices(plan.name, stay.device, *stay.stranger)
    ledger = ledger_of(given.get("device") or stay.device, RuntimeError)
    if "device" in plan.types:
        hosts["device"] = CPU
    if "generator" in plan.types:
        hosts["generator"] = _random.checked(given.get("generator"), ledger.index)
    for name, value in given.items():
        # C++ wrapped such a number in a tensor, and Python has unwrapped it.
        if "Tensor" in plan.types[name] and isinstance(value, int | float | complex):
            if plan.run_with_numbers:
                run = plan.run_with_numbers
            else:
                beside, _ = next(iter(stay.owners.values()))
                hosts[name] = _as_tensor(value, torch.result_type(beside, value))
    try:
        result = run(*[hosts.pop(name) for name in positional], **hosts)
    finally:
        stay.follow_moves()
    if plan.is_collective and stay.written:
        _internals.unboxed_work(result[-1] if isinstance(result, tuple) else result).wait()
    stay.write_back()
    return stay.leave(result, ledger)


def kernel_for(op: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    plan = _Plan(op, run)
    if not plan.is_simple:
        return lambda *args, **kwargs: _visit(plan, args, kwargs)
    places = [at for at, kind in enumerate(plan.types.values()) if "Tensor" in kind]
    is_in_place, is_random = bool(plan.written), "generator" in plan.types
    direct, sees_lazy_bits = plan.run, plan.sees_lazy_bits

    def quick(*args: Any, **kwargs: Any) -> Any:
        """For plain tensors on one device. Every call in here shows in an operator's cost."""
        if settings.strict:
            return _visit(plan, args, kwargs)
        hosts, run = [*args], direct
        ledgers: list[Ledger | None] = []
        for at in places:
            if at >= len(args) or (arg := args[at]) is None:
                continue
            if isinstance(arg, Tensor):
                hosts[at] = plain(arg, ledgers, sees_lazy_bits)
            elif type(arg) is list:
                hosts[at] = [plain(each, ledgers, sees_lazy_bits) for each in arg]
            elif (
                at == 1
                and type(arg) in (float, int)
                and arg
                and getattr(args[0], "dtype", None) is torch.float32
            ):
                hosts[at] = _as_float32(arg)
            elif not (run := plan.run_with_numbers):
                return _visit(plan, args, kwargs)
        ledger = ledgers[0] if ledgers else None
        if ledger is None or ledgers.count(ledger) != len(ledgers):
            return _visit(plan, args, kwargs)
        if is_random:
            kwargs["generator"] = _random.checked(kwargs.get("generator"), ledger.index)
        result = run(*hosts, **kwargs)
        if is_in_place and result is hosts[0]:
            if result.shape != args[0].shape:  # a few grow `self`, such as `addbmm_`
                _storage.rebind(args[0].untyped_storage(), result.untyped_storage())
                _copy_geometry(result, args[0])
            return args[0]
        if type(result) is Tensor:
            return adopt(result, ledger)
        if isinstance(result, tuple | list):
            return [adopt(each, ledger) if type(each) is Tensor else each for each in result]
        return result

    return quick
