"""What a function needs to work with other native code: addresses, calls and atomics.

Every argument and result is one int64. On the platforms that we run on, narrower integers and
pointers travel in the same registers.
"""

import torch
from llvmlite import ir

from .pointers import Pointer
from .values import ADDRESS, INT64, Operand, Value, builder, unify

Word = Operand | Pointer


def word(value: Word) -> Value:
    if isinstance(value, Pointer):
        return Value(builder().ptrtoint(value.ir, INT64))
    return unify(value)[0].to(INT64)


def at_address(address: Value, dtype: torch.dtype = torch.int64) -> Pointer:
    return Pointer(builder().inttoptr(address.ir, ADDRESS), dtype)


def on_stack(words: int, alignment: int = 8) -> Pointer:
    """Allocates int64 words that last until the function returns."""
    slots = ir.IRBuilder()
    slots.position_at_start(builder().function.entry_basic_block)
    room = slots.alloca(INT64, words)
    room.align = alignment
    room.type = ADDRESS  # untyped, so that any dtype can be stored there
    return Pointer(room, torch.int64)


def imported(name: str) -> Pointer:
    """Returns a pointer to the address that `provide` was given for this name."""
    module = builder().module
    if name not in module.globals:
        ir.GlobalVariable(module, INT64, name)
    return Pointer(module.globals[name], torch.int64)


def call_address(address: Value, *arguments: Word, tail: str | bool = False) -> Value:
    """Calls a native function, which must not throw, since our frames cannot be unwound."""
    signature = ir.FunctionType(INT64, [INT64] * len(arguments))
    callee = builder().inttoptr(address.ir, signature.as_pointer())
    words = [word(argument).ir for argument in arguments]
    return Value(builder().call(callee, words, tail=tail))


def leave(result: Word) -> None:
    """Returns from the function. It must be the last thing in its branch."""
    builder().ret(word(result).ir)


def jump(address: Value, *arguments: Word) -> Value:
    """Tail-calls a function that has the caller's own parameters. Return its result at once.

    The callee takes the place of the caller's frame, so it may throw.
    """
    return call_address(address, *arguments, tail="musttail")


def atomic(operation: str, pointer: Pointer, operand: Operand) -> Value:
    """Applies "add", "max" or "xchg" to an int64, in one order for all. Returns the old value."""
    return Value(builder().atomic_rmw(operation, pointer.ir, word(operand).ir, "seq_cst"))


def load_published(pointer: Pointer) -> Value:
    """Reads an int64, and sees all that its writer wrote before it."""
    return Value(builder().load_atomic(pointer.ir, "acquire", 8, typ=INT64))
