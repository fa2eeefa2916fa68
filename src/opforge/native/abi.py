"""The parts of torch's binary interface that native code relies on, and the probe that checks them.

IValue          (payload, tag), 16 bytes. A tensor's payload is its TensorImpl, so the value's
                address is also a handle for torch's C interface.
Stack, List     (begin, end) of IValues. In a list, they follow the vtable and the counts.
String          (characters, length), likewise.
KernelFunction  (functor, boxed function, ...). The dispatcher has one for each key.
"""

import ctypes
from typing import Any, NamedTuple

import torch

from ..runtime import internals
from ..runtime.errors import KernelError

KEYS = "CPU", "AutogradCPU", "BackendSelect"  # at which a kernel may be served natively
VALUE_WORDS = 2  # of an IValue
OBJECT_HEADER_WORDS = 2  # the vtable and the counts, before a list's or a string's own fields
CPU_DEVICE = 0  # in DeviceType
ONEDNN = 2  # in Float32Backend
OPERATIONS = 1, 2, 3  # in Float32Op: convolutions, recurrent layers and products

# Those of the C interface return an error code. The others cannot fail.
SYMBOLS = {
    **{
        name: f"aoti_torch_{name}"
        for name in (
            *("get_dim", "get_sizes", "get_strides", "get_dtype", "get_data_ptr"),
            *("get_storage_size", "empty_strided", "delete_tensor_object"),
            *("int64_to_ivalue", "delete_c10_value_object", "grad_mode_is_enabled"),
        )
    },
    "get_num_threads": "torch_get_num_threads",
    "is_profiled": "_ZN2at12hasCallbacksEv",
    "is_autocast_enabled": "_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE",
    "context": "_ZN2at13globalContextEv",
    "precision": "_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE",
    "is_onednn_enabled": "_ZNK2at7Context17userEnabledMkldnnEv",
    "requires_grad": "_ZNK3c1010TensorImpl13requires_gradEv",
    "tangent": "_ZNK3c1010TensorImpl8_fw_gradEmRKN2at10TensorBaseE",
    "undefined": "_ZN3c1019UndefinedTensorImpl10_singletonE",  # no function, but a TensorImpl
}
_PROBE = "probe(Tensor a, Tensor? b, int c, float d, bool e, int[] f, str g) -> ()"
_MOST_TABLE_WORDS = 2048
_MOST_TENSOR_WORDS = 26

_library = ctypes.CDLL(torch._C.__file__)


class Abi(NamedTuple):
    """The tags of IValues, and where a tensor has its dispatch keys."""

    tensor: int
    none: int
    integer: int
    floating: int
    boolean: int
    sequence: int
    string: int
    keys_word: int
    plain_keys: int  # all that an ordinary CPU tensor, or a call on such tensors, may have


class Findings(NamedTuple):
    """What the probe has learnt about this build of torch."""

    abi: Abi
    python_kernel: int  # the boxed function of every kernel that is written in Python
    table_words: dict[str, int]  # where an operator has the KernelFunction of each key


def address_of(name: str) -> int:
    return ctypes.cast(_library[SYMBOLS[name]], ctypes.c_void_p).value or 0


def dtype_code(dtype: torch.dtype) -> int:
    return _library[f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}"]()


def words(address: int) -> Any:
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))


def contents(bound: Any) -> Any:
    """Returns the words of the C++ object behind a pybind11 one, which must be kept alive."""
    return words(words(id(bound) + object.__basicsize__)[0])


def operator_words(name: str) -> Any:
    handle = internals.operator_handle(name)
    return words(contents(handle)[0])


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise KernelError(f"torch {torch.__version__} lays out {what} in an unknown way")


def _tags(kernel: Any, tensor: torch.Tensor) -> list[int]:
    """Has torch box one value of each kind, and reads them back."""
    seen: list[int] = []

    @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
    def look(functor: int, operator: int, keys: int, stack: int) -> None:
        begin, end = words(stack)[:2]
        if end - begin == 7 * 8 * VALUE_WORDS:
            values = words(begin)
            items, text = (words(values[at])[OBJECT_HEADER_WORDS:4] for at in (10, 12))
            if (values[0], values[4], items[1] - items[0], text[1]) == (handle, 77, 48, 5):
                seen.extend(tag & 0xFFFFFFFF for tag in values[1:14:2])

    handle = internals.tensor_address(tensor)
    contents(kernel)[1] = ctypes.cast(look, ctypes.c_void_p).value
    kernel.call_boxed(internals.key_set("CPU"), tensor, None, 77, 0.5, True, [1, 2, 3], "probe")
    _expect(len(set(seen)) == 7, "boxed values")
    return seen


def probe() -> Findings:
    """Finds torch's layouts by looking at an operator of its own, whose kernels it knows."""
    library = torch.library.Library("_opforge", "DEF")
    name = "_opforge::probe"
    try:
        library.define(_PROBE)
        operator = operator_words(name)
        table_words = {}
        for key in KEYS:
            library.impl("probe", lambda *_: None, key, with_keyset=True)
            kernel = torch.library.get_kernel(name, key)
            pair = contents(kernel)[:2]
            places = (at for at in range(_MOST_TABLE_WORDS) if operator[at : at + 2] == pair)
            table_words[key] = next(places, 0)
            _expect(table_words[key] > 0, "its dispatch table")
        tensor = internals.empty_strided((1,), (1,), torch.float32)
        tags = _tags(kernel, tensor)
    finally:
        internals.unregister(library)
    fields = words(internals.tensor_address(tensor))[:_MOST_TENSOR_WORDS]
    _expect(internals.keys_of(tensor) in fields, "tensors")
    plain = internals.key_set(*KEYS, "ADInplaceOrView", "AutocastCPU").raw_repr()
    layout = Abi._make([*tags, fields.index(internals.keys_of(tensor)), plain])
    return Findings(layout, pair[1], table_words)
