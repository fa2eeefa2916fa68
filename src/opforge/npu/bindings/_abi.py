"""The layouts of torch's C++ objects that the device relies on, and the check that they hold."""

import ctypes
import re
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

GUARDS = "_ZN3c104impl26device_guard_impl_registryE"
HOOKS = "_ZN2at6detail19getPrivateUse1HooksEv"
SPARE_ALLOCATOR = "_ZN3c1028GetDefaultMobileCPUAllocatorEv"
_CPU_ALLOCATOR = "_ZN3c1015GetCPUAllocatorEv"

# The places of virtual methods, in the order of their headers.
GUARD_METHODS = {"type": 0, "exchangeDevice": 1, "getDevice": 2}
STREAM_METHODS = {"getStream": 5, "getNewStream": 8, "exchangeStream": 9}
HOOK_METHODS = {"isBuilt": 2, "isAvailable": 3, "hasPrimaryContext": 4}
PINNED_METHOD = {"getPinnedMemoryAllocator": 12}
TABLE_WORDS = 32  # at least as many as either class has
_HEADERS = {
    "c10/core/impl/DeviceGuardImplInterface.h": GUARD_METHODS | STREAM_METHODS,
    "ATen/detail/AcceleratorHooksInterface.h": HOOK_METHODS | PINNED_METHOD,
}

# The words of a `c10::StorageImpl`. The first five are its `DataPtr` and its size.
_MEMORY_FIELDS = range(2, 7)
_ALLOCATOR_FIELD = 8 if torch.__version__ < "2.13" else 9
_DLPACK_CPU = [1, 0]
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def libraries() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)


def function(symbol: str) -> Any:
    """Returns a C++ function that takes nothing and returns a pointer."""
    return ctypes.CFUNCTYPE(ctypes.c_void_p)((symbol, libraries()))


def _fields(storage: UntypedStorage) -> Any:
    return ctypes.cast(storage._cdata, ctypes.POINTER(ctypes.c_void_p))


def allocator_of(tensor: Tensor) -> int:
    return _fields(tensor.untyped_storage())[_ALLOCATOR_FIELD]


def swap_memory(first: UntypedStorage, second: UntypedStorage) -> None:
    """Swaps the data pointers and the sizes of two storages."""
    one, other = _fields(first), _fields(second)
    for at in _MEMORY_FIELDS:
        one[at], other[at] = other[at], one[at]


def device_of(capsule: Any) -> Any:
    """Returns the type and index of a DLPack tensor's device, which follow its data pointer."""
    return (ctypes.c_int32 * 2).from_address(_capsule_address(capsule, b"dltensor") + 8)


def _virtual_methods(header: Path) -> list[str]:
    """Returns a header's virtual methods in order. A destructor takes two slots."""
    names = re.findall(r"^  virtual [^(]*?([~\w]+)\(", header.read_text("utf-8"), re.MULTILINE)
    return [slot for name in names for slot in [name] * (2 if name.startswith("~") else 1)]


def mismatch() -> str | None:
    """Returns the part of this build of torch that is not as we need it. It changes nothing."""
    for symbol in GUARDS, HOOKS, SPARE_ALLOCATOR, _CPU_ALLOCATOR:
        if not hasattr(libraries(), symbol):
            return f"the symbol {symbol}"
    for name, methods in _HEADERS.items():
        # An image may have been stripped of the headers. The version then has to speak for them.
        if (header := Path(torch.__file__).parent / "include" / name).exists():
            table = _virtual_methods(header)
            if len(table) > TABLE_WORDS or any(
                table[at : at + 1] != [method] for method, at in methods.items()
            ):
                return f"the virtual methods of {name}"
    probe = torch.empty(3, device="cpu")
    memory = [_fields(probe.untyped_storage())[at] for at in _MEMORY_FIELDS]
    expected = probe.data_ptr(), probe.nbytes, function(_CPU_ALLOCATOR)()
    if (memory[0], memory[-1], allocator_of(probe)) != expected:
        return "the fields of a storage"
    capsule = torch.utils.dlpack.to_dlpack(probe)
    return None if device_of(capsule)[:] == _DLPACK_CPU else "the fields of a DLPack tensor"
