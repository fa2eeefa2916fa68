"""Machine code for the few questions that C++ asks about the device.

Torch lets Python answer them, but asks inside `noexcept` functions and destructors, where a signal
or a hook's pending exception aborts the process. Nor does it ask Python for the current index.
"""

import ctypes

from llvmlite import ir

from ..jit import compiler, target

_WORD = ir.IntType(64)
_libc = ctypes.CDLL(None)
_index_key = ctypes.c_ulong()  # of the current index, among a thread's own values
_libc.pthread_key_create(ctypes.byref(_index_key), None)


def set_index(index: int) -> None:
    _libc.pthread_setspecific(_index_key, ctypes.c_void_p(index))


def answering(low_byte: int, *, with_index: bool = False) -> int:
    """The address of a function that ignores its arguments, and returns two words in registers.

    The first has `low_byte`, then this thread's index or 0. The second is 0. A caller reads what it
    expects: a bool or a device type, a `c10::Device`, or that device's default `c10::Stream`.
    """
    name, pair = f"answer_{low_byte}_{with_index}", ir.LiteralStructType([_WORD, _WORD])
    module, first = ir.Module(), _WORD(low_byte)
    code = ir.IRBuilder(ir.Function(module, ir.FunctionType(pair, []), name).append_basic_block())
    if with_index:
        read = ir.Function(module, ir.FunctionType(_WORD, [_WORD]), "read")
        first = code.or_(code.shl(code.call(read, [_WORD(_index_key.value)]), _WORD(8)), first)
    code.ret(code.insert_value(pair(None), first, 0))
    imports = {"read": ctypes.cast(_libc.pthread_getspecific, ctypes.c_void_p).value or 0}
    return compiler.link(compiler.object_code(module, target()), name, imports)
