"""Machine code for the few questions that C++ asks about the device.

Torch lets Python answer them, but asks inside `noexcept` functions and destructors, where a signal
or a hook's pending exception aborts the process. Nor does it ask Python for the current index.
"""

import ctypes

from ...jit import returning_pair

_libc = ctypes.CDLL(None)
_index_key = ctypes.c_ulong()  # of the current index, among a thread's own values
_libc.pthread_key_create(ctypes.byref(_index_key), None)


def set_index(index: int) -> None:
    _libc.pthread_setspecific(_index_key, ctypes.c_void_p(index))


def answering(low_byte: int, *, with_index: bool = False) -> int:
    """Returns the address of a function whose result is `low_byte`, an index, and then zeros.

    The index is this thread's current one, or 0 without `with_index`.

    A caller reads what it expects: a bool or a device type, a `c10::Device`, or that device's
    default `c10::Stream`.
    """
    index = ctypes.cast(_libc.pthread_getspecific, ctypes.c_void_p).value or 0, _index_key.value
    return returning_pair(
        f"answer_{low_byte}_{with_index}", low_byte, index if with_index else None
    )
