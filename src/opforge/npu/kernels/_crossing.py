"""Runs an operator for npu tensors: on CPU tensors that share their memory."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._layouts import default_format
from ..bindings import _internals
from ..device import _generators, _strict
from ..device._settings import settings
from ..memory import _storage
from ..memory._ledger import Ledger, ledger_of
from ..memory._storage import CPU, adopt, plain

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


class _CallingRules:
    """What an operator's schema says about how to call it. `run` takes the CPU tensors."""

    def __init__(self, op: Any, run: Callable[..., Any]) -> None:
        schema = _internals.schema(op)
        namespace, _, bare = schema.name.partition("::")
        self.name = schema.name
        self.run = run
        self.types = {argument.name: str(argument.type) for argument in schema.arguments}
        self.written = {argument.name for argument in schema.arguments if argument.is_write}
        # The schemas of c10d do not say what they write, and they write it later.
        # A blocked tensor waits for a collective. To wait for a message could deadlock, so there
        # it gives up its format.
        self.is_receive = schema.name.startswith("c10d::recv")
        self.is_collective = namespace == "c10d" and bare != "send"
        self.is_copy = bare in _COPIES
        self.run_with_numbers = _internals.kernel_for_numbers(op)
        # Unless it has a kernel for them, PyTorch has resolved the conjugate and negative bits.
        self.sees_lazy_bits = any(_internals.has_kernel(op.name(), key) for key in _LAZY_KEYS)
        keywords = [argument.name for argument in schema.arguments if argument.kwarg_only]
        # A simple operator takes its tensors by position, and writes to none but `self`.
        self.is_simple = not (
            namespace == "c10d"
            or "device" in self.types
            or self.written - ({"self"} if namespace == "aten" else set())
            or any("Tensor" in self.types[name] for name in keywords)
            or ("generator" in self.types and "generator" not in keywords)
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


class _HostCall:
    """The CPU tensors of one call, and how to take its writes and results back to the device."""

    def __init__(self, rules: _CallingRules) -> None:
        self.rules = rules
        self.device: torch.device | None = None
        self.misplaced: tuple[str, torch.device] | None = None  # an argument on another device
        # This has the logical values of each storage, and their size. Its views share the copy.
        self.opened: dict[Any, tuple[UntypedStorage, int]] = {}
        self.owners: dict[int, tuple[Tensor, Tensor]] = {}  # by the identity of the CPU tensor
        self.written: list[tuple[Tensor, Tensor]] = []

    def to_host(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self.to_host(name, item) for item in value]
        if not isinstance(value, Tensor):
            return value
        device = value.device
        host = value
        if device.type == "npu":
            self.device = self.device or device
            host = self._open(name, value)
        if device != self.device and not (value.is_cpu and self.rules.may_be_on_host(name, value)):
            self.misplaced = name, device
        self.owners[id(host)] = host, value
        return host

    def _open(self, name: str, tensor: Tensor) -> Tensor:
        _strict.check_dtype(self.rules.name, name, tensor.dtype)
        storage: Any = tensor.untyped_storage()
        if self.rules.is_receive and _storage.is_blocked(storage):
            _storage.lay_out(
                storage, storage._layout.cast(default_format(len(storage._layout.shape)))
            )
        if storage not in self.opened:
            values = _storage.logical(storage)
            self.opened[storage] = values, values.nbytes()
        host = _storage.values_of(tensor, self.opened[storage][0])
        if name in self.rules.written or (
            self.rules.is_collective and _storage.is_blocked(storage)
        ):
            self.written.append((tensor, host))
        return host

    def follow_moves(self) -> None:
        """Follows each storage that grew, which frees its old memory even if the kernel raises."""
        for storage, (values, size) in self.opened.items():
            if values.nbytes() != size and not _storage.is_blocked(storage):
                _storage.follow(storage, values)

    def write_back(self) -> None:
        """Makes what the kernel wrote, or resized, show in the device's tensors."""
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

    def to_device(self, value: Any, ledger: Ledger) -> Any:
        if isinstance(value, list | tuple):
            return [self.to_device(item, ledger) for item in value]
        if not isinstance(value, Tensor):
            return value
        if id(value) in self.owners:
            return self.owners[id(value)][1]
        _strict.check_dtype(self.rules.name, "the result", value.dtype)
        return adopt(value.resolve_neg(), ledger)


def _as_tensor(number: Any, dtype: torch.dtype) -> Tensor:
    exact = torch.tensor(number, dtype=torch.float64 if type(number) is float else None, device=CPU)
    return exact.to(dtype)


# A number as a kernel takes it beside float32. Zero is not cached, as that would lose its sign.
_as_float32 = lru_cache(1024)(partial(_as_tensor, dtype=torch.float32))


def _run_in_general(rules: _CallingRules, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs any operator on tensors of any format, which is slower than `quick` below."""
    call = _HostCall(rules)
    run = rules.run
    positional = list(rules.types)[: len(args)]
    given = dict(zip(positional, args, strict=True)) | kwargs
    hosts = {name: call.to_host(name, value) for name, value in given.items()}
    if call.misplaced and call.device and not rules.is_copy:
        raise mixed_devices(rules.name, call.device, *call.misplaced)
    ledger = ledger_of(given.get("device") or call.device, RuntimeError)
    if "device" in rules.types:
        hosts["device"] = CPU
    if "generator" in rules.types:
        hosts["generator"] = _generators.checked(given.get("generator"), ledger.index)
    for name, value in given.items():
        # C++ wrapped such a number in a tensor, and Python has unwrapped it.
        if "Tensor" in rules.types[name] and isinstance(value, int | float | complex):
            if rules.run_with_numbers:
                run = rules.run_with_numbers
            else:
                beside, _ = next(iter(call.owners.values()))
                hosts[name] = _as_tensor(value, torch.result_type(beside, value))
    try:
        result = run(*[hosts.pop(name) for name in positional], **hosts)
    finally:
        call.follow_moves()
    if rules.is_collective and call.written:
        _internals.unboxed_work(result[-1] if isinstance(result, tuple) else result).wait()
    call.write_back()
    return call.to_device(result, ledger)


def kernel_for(op: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the device's kernel for an operator, given the function for CPU tensors."""
    rules = _CallingRules(op, run)
    if not rules.is_simple:
        return lambda *args, **kwargs: _run_in_general(rules, args, kwargs)
    positions = [at for at, kind in enumerate(rules.types.values()) if "Tensor" in kind]
    is_in_place = bool(rules.written)
    is_random = "generator" in rules.types
    direct = rules.run
    sees_lazy_bits = rules.sees_lazy_bits

    def quick(*args: Any, **kwargs: Any) -> Any:
        """Runs it on plain tensors of one device. Each call in here adds to an operator's time."""
        if settings.strict:
            return _run_in_general(rules, args, kwargs)
        hosts = [*args]
        run = direct
        ledgers: list[Ledger | None] = []
        for at in positions:
            if at >= len(args) or (arg := args[at]) is None:
                continue
            if isinstance(arg, Tensor):
                hosts[at] = plain(arg, ledgers, sees_lazy_bits)
            elif type(arg) is list:
                hosts[at] = [plain(item, ledgers, sees_lazy_bits) for item in arg]
            elif (
                at == 1
                and type(arg) in (float, int)
                and arg
                and getattr(args[0], "dtype", None) is torch.float32
            ):
                hosts[at] = _as_float32(arg)
            elif not (run := rules.run_with_numbers):
                return _run_in_general(rules, args, kwargs)
        ledger = ledgers[0] if ledgers else None
        if ledger is None or ledgers.count(ledger) != len(ledgers):
            return _run_in_general(rules, args, kwargs)
        if is_random:
            kwargs["generator"] = _generators.checked(kwargs.get("generator"), ledger.index)
        result = run(*hosts, **kwargs)
        if is_in_place and result is hosts[0]:
            if result.shape != args[0].shape:  # a few grow `self`, such as `addbmm_`
                _storage.rebind(args[0].untyped_storage(), result.untyped_storage())
                _copy_geometry(result, args[0])
            return args[0]
        if type(result) is Tensor:
            return adopt(result, ledger)
        if isinstance(result, tuple | list):
            return [adopt(item, ledger) if type(item) is Tensor else item for item in result]
        return result

    return quick
