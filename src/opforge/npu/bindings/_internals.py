"""Every private torch call of the npu device, in one place to check against a new torch."""

import ctypes
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils import _device, backend_registration

from ...runtime.internals import find_overload, hidden_from_dynamo
from . import _abi
from ._answers import answering

_C: Any = torch._C
_CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)

DEVICE_TYPE = _C._autograd.DeviceType.PrivateUse1.value
Generator = _C.Generator
DefaultDevice = _device.DeviceContext  # behind `with torch.device(...)` and `set_default_device`
has_kernel = _C._dispatch_has_kernel_for_dispatch_key  # (qualified name, key)
has_computed_kernel = _C._dispatch_has_computed_kernel_for_dispatch_key  # composite ones count
parse_schema = _C.parse_schema
borrowed_storage = _C._construct_storage_from_data_pointer  # (address, device, bytes)
restrided = _C._dynamo.guards._reinterpret_tensor  # `as_strided`, unchecked and undispatched


# Registration

_patched_tables: list[Any] = []  # C++ holds on to them
_python_halves = _C._acc.PrivateUse1Hooks(), _C._acc.DeviceGuard()


# Pinned memory is ordinary memory from an allocator that nothing else uses, and is known by it.
_pinned_allocator = _abi.function(_abi.SPARE_ALLOCATOR)


def _override(instance: int, methods: dict[int, Any]) -> None:
    """Gives a C++ object a copy of its table of virtual methods, with some of them replaced."""
    word = ctypes.sizeof(ctypes.c_void_p)
    pointer = ctypes.c_void_p.from_address(instance)
    kind = ctypes.c_void_p * (2 + _abi.TABLE_WORDS)  # two words about its class come first
    table = kind.from_buffer_copy(kind.from_address((pointer.value or 0) - 2 * word))
    for place, method in methods.items():
        table[2 + place] = ctypes.cast(method, ctypes.c_void_p)
    _patched_tables.append(table)
    pointer.value = ctypes.addressof(table) + 2 * word


def _answer_natively() -> None:
    """Takes Python out of the device guard and the hooks that torch has just registered."""
    guards = (ctypes.c_void_p * (DEVICE_TYPE + 1)).in_dll(_abi.libraries(), _abi.GUARDS)
    _override(
        guards[DEVICE_TYPE],
        dict.fromkeys(_abi.GUARD_METHODS.values(), answering(DEVICE_TYPE, with_index=True))
        # Autograd keeps room for the streams of one device, which is all that C++ counts.
        | dict.fromkeys(_abi.STREAM_METHODS.values(), answering(DEVICE_TYPE)),
    )
    _override(
        _abi.function(_abi.HOOKS)(),
        dict.fromkeys(_abi.HOOK_METHODS.values(), answering(1))
        | dict.fromkeys(_abi.PINNED_METHOD.values(), _pinned_allocator),
    )


def is_pinned(tensor: Tensor, device: torch.device | None = None) -> bool:
    return _abi.allocator_of(tensor) == _pinned_allocator()


def _on_this_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    return wrapper


def register_device(module: ModuleType, index_of: Callable[[Any], int]) -> None:
    """Names torch's spare device type "npu", with `module` as `torch.npu`."""
    # The engine counts devices at its first run. Finding none, it starts no threads for them,
    # which would be missing in a forked child. So every backward has to run on its caller's.
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), device="cpu", requires_grad=True).backward()
    utilities: Any = ModuleType("_utils")
    utilities._get_device_index = lambda device, *_, **__: index_of(device)
    vars(module).update(
        _initialized=True,  # or checkpointing would not restore the generator
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,
        _lazy_call=lambda function, **_: function(),
        _utils=utilities,
    )
    backend_registration._setup_privateuseone_for_python_backend("npu", module, *_python_halves)
    _answer_natively()
    backend_registration._generate_storage_methods_for_privateuse1_backend("npu")
    run_backward = _on_this_thread(torch.autograd.graph._engine_run_backward)
    for owner in torch.autograd, torch.autograd.graph:
        vars(owner)["_engine_run_backward"] = run_backward


def serve_accelerator(**functions: Callable[..., Any]) -> None:
    """Replaces what `torch.accelerator` calls, which in C++ knows only the device's type."""
    for name, function in functions.items():
        setattr(_C, f"_accelerator_{name}", function)


def keep_from_inductor() -> None:
    """Runs graphs that touch the device on aot_eager, as Inductor has no code generator for it."""
    inductor = torch._TorchCompileInductorWrapper.__call__

    def compile_graph(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        values = (node.meta.get("example_value") for node in graph.graph.nodes)
        if any(isinstance(value, Tensor) and value.device.type == "npu" for value in values):
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return inductor(self, graph, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = compile_graph  # type: ignore[method-assign, assignment]


def print_from_host() -> None:
    """Prints tensors from the CPU, as printing computes in float64, which strict mode refuses."""
    render = torch._tensor_str._tensor_str
    torch._tensor_str._tensor_str = lambda tensor, indent: render(
        tensor.cpu() if tensor.device.type == "npu" else tensor, indent
    )


def factories() -> list[str]:
    """Returns the functions of `torch` that the default device applies to, by their identity."""
    names = (function.__name__ for function in _device._device_constructors())
    return [name for name in names if getattr(torch, name, None) in _device._device_constructors()]


def script_as(function: Callable[..., Any], name: str) -> None:
    """Tells TorchScript that a wrapper is the aten operator that it wraps."""
    torch.jit._builtins._register_builtin(function, f"aten::{name}")


def share_overflow(scaler: torch.amp.GradScaler, optimizer: Any, skips: bool) -> None:
    """Unscales an optimizer's gradients, and lets any optimizer's overflow skip its step."""
    states = scaler._per_optimizer_states
    if states[id(optimizer)]["stage"] is torch.amp.grad_scaler.OptState.READY:
        scaler.unscale_(optimizer)
    flags = [flag for state in states.values() for flag in state["found_inf_per_device"].values()]
    has_overflow = skips and any(map(bool, flags))
    for flag in states[id(optimizer)]["found_inf_per_device"].values():
        flag.fill_(has_overflow)


def end_step_unchanged(scaler: torch.amp.GradScaler) -> None:
    """Does what `update` does, apart from changing the scale."""
    scaler._per_optimizer_states.clear()


# Operators


def operator_names(namespace: str) -> list[str]:
    """Returns qualified names, such as "aten::add.Tensor"."""
    return [name for name in _C._dispatch_get_all_op_names() if name.startswith(f"{namespace}::")]


def operator(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    return find_overload(getattr(torch.ops, namespace), rest)


def schema(op: Any) -> Any:
    return op._schema


def cpu_kernel(op: Any) -> Callable[..., Any]:
    """Returns the CPU's kernel itself, for a call that is past autograd, autocast and profiler."""
    return functools.partial(op._handle.redispatch_boxed, _CPU_KEYS)


def kernel_for_numbers(op: Any) -> Any:
    """Returns the form of the operator that takes a Python number for a tensor, if it has one."""
    namespace, _, bare = op._schema.name.partition("::")
    return op._op if namespace == "aten" and _C._should_allow_numbers_as_tensors(bare) else None


def implement(library: torch.library.Library, name: str, kernel: Any, *keys: str) -> None:
    """Does as `library.impl`, without the bookkeeping that would take a second for all of aten."""
    handle: Any = library.m
    if hasattr(function := getattr(kernel, "func", kernel), "__code__"):
        hidden_from_dynamo(function)
    for key in keys or ("PrivateUse1",):
        handle.impl(name, key, kernel, False)


def without_autocast() -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1))


def identity(generator: Any) -> int:
    """Returns a number that is the same for every Python object that stands for one generator."""
    return generator._cdata


def process_groups() -> dict[str, Any]:
    return {
        name: group for group, name in torch.distributed.distributed_c10d._world.pg_names.items()
    }


def backend_of(group: Any) -> Any:
    device = torch.device("npu")
    return group._get_backend(device) if device in group._device_types else None


def unboxed_work(work: Any) -> Any:
    return _C._distributed_c10d.Work.unbox(work)


# Tensors and storages

_to_capsule, _from_capsule = _C._to_dlpack, _C._from_dlpack
_EXTENSION_DEVICE = 12  # DLPack's name for the spare device


def relabelled(host: Tensor, index: int) -> Tensor:
    """Returns the same memory as a tensor on `npu:index`, whose storage keeps `host` alive."""
    capsule = _to_capsule(host)
    _abi.device_of(capsule)[:] = _EXTENSION_DEVICE, index
    return _from_capsule(capsule)


def repoint(storage: UntypedStorage, host: UntypedStorage) -> None:
    """Makes every tensor on `storage` read `host`, which the caller has to keep alive."""
    _abi.swap_memory(storage, borrowed_storage(host.data_ptr(), storage.device, host.nbytes()))


def copy_lazy_bits(source: Tensor, target: Tensor) -> None:
    _C._set_conj(target, source.is_conj())
    _C._set_neg(target, source.is_neg())


def is_fake(tensor: Tensor) -> bool:
    return torch._subclasses.fake_tensor.is_fake(tensor)


def intercept_pickling(describe: Callable[[Tensor], tuple[UntypedStorage, dict] | None]) -> None:
    """Lets `describe` give a storage to save in place of a tensor's own, and attributes to add."""
    reduce = Tensor._reduce_ex_internal

    def reduce_with_state(self: Tensor, proto: int) -> Any:
        rebuild, arguments = reduce(self, proto)
        saved = arguments[0]
        if not torch.is_storage(saved) or (found := describe(self)) is None:
            return rebuild, arguments
        storage: Any = found[0]
        if isinstance(saved, torch.TypedStorage):
            storage = torch.TypedStorage(wrap_storage=storage, dtype=saved.dtype, _internal=True)
        rebuilt = rebuild, Tensor, (storage, *arguments[1:]), found[1]
        return torch._tensor._rebuild_from_type_v2, rebuilt

    Tensor._reduce_ex_internal = reduce_with_state  # type: ignore[method-assign]
