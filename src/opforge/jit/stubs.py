"""Functions too small to be kernels, for native code to call where it must not enter Python."""

from llvmlite import ir

from ..runtime.threads import build_lock
from . import compiler
from .failures import attempting
from .targets import target
from .values import INT64


@attempting("build a stub")
def returning_pair(name: str, low_byte: int, above: tuple[int, int] | None = None) -> int:
    """Returns the address of a function that ignores its arguments and returns two words.

    They come back in registers. The first has `low_byte`, and the second is 0. `above` is the
    address of a function from a word to a word, and its argument. Its result then fills the rest of
    the first word.
    """
    pair = ir.LiteralStructType([INT64, INT64])
    module = ir.Module()
    first = INT64(low_byte)
    code = ir.IRBuilder(ir.Function(module, ir.FunctionType(pair, []), name).append_basic_block())
    if above:
        read = ir.Function(module, ir.FunctionType(INT64, [INT64]), "read")
        first = code.or_(code.shl(code.call(read, [INT64(above[1])]), INT64(8)), first)
    code.ret(code.insert_value(pair(None), first, 0))
    imports = {"read": above[0]} if above else {}
    with build_lock:
        return compiler.link(compiler.object_code(module, target()), name, imports)
