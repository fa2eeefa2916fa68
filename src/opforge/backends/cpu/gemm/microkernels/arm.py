"""The int8 instructions of Arm. All of them take signed bytes on both sides."""

import torch

from .....jit import INT8, INT16, INT32, Value, split, unify
from .....jit.values import call, typed
from .record import Instruction


def _bytes(left: Value, right: Value) -> list[Value]:
    return [words.view(INT8, 16) for words in unify(left, right)]


def _sdot(left: Value, right: Value, sums: Value) -> Value:
    operands = [vector.ir for vector in _bytes(right, left)]
    return Value(call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.ir.type, sums.ir, *operands))


def _smmla(left: Value, right: Value, sums: Value) -> Value:
    operands = [vector.ir for vector in _bytes(left, right)]
    return Value(call("llvm.aarch64.neon.smmla.v4i32.v16i8", sums.ir.type, sums.ir, *operands))


def _smull(left: Value, right: Value, sums: Value) -> Value:
    """Adds up the products in pairs, twice. A pair fits an int16, since no input is -128."""
    halves = zip(*(split(vector, 2) for vector in _bytes(left, right)), strict=True)
    products = [
        call("llvm.aarch64.neon.smull.v8i16", typed(INT16, 8), first.ir, second.ir)
        for first, second in halves
    ]
    pairs = call("llvm.aarch64.neon.addp.v8i16", typed(INT16, 8), *products)
    return sums + Value(call("llvm.aarch64.neon.saddlp.v4i32.v8i16", typed(INT32, 4), pairs))


_INT8 = torch.int8, torch.int8, torch.int32

SDOT = Instruction("sdot", _sdot, 4, *_INT8)
SMMLA = Instruction("smmla", _smmla, 8, *_INT8, dot=SDOT)
SMULL = Instruction("smull", _smull, 4, *_INT8, is_native=False)
