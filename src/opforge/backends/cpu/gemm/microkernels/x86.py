"""The dot-product instructions of x86."""

import torch

from .....jit import INT8, INT16, INT32, Value, constant, unify
from .....jit.values import call, typed
from .record import Instruction


def _as(element: object, terms: int, left: Value, right: Value) -> list[object]:
    """Returns both operands as LLVM vectors with `terms` elements in each lane."""
    return [words.view(element, terms * words.lanes).ir for words in unify(left, right)]


def _vdpbf16ps(left: Value, right: Value, sums: Value) -> Value:
    """Adds pairs of bfloat16 products. It takes subnormal numbers as zero."""
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return Value(call(name, sums.ir.type, sums.ir, *_as(INT32, 1, left, right)))


def _vpdpwssd(left: Value, right: Value, sums: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpwssd.{32 * sums.lanes}"
    return Value(call(name, sums.ir.type, sums.ir, *_as(INT16, 2, left, right)))


def _vpmaddwd(left: Value, right: Value, sums: Value) -> Value:
    name = "avx512.pmaddw.d.512" if sums.lanes == 16 else "avx2.pmadd.wd"
    return sums + Value(call(f"llvm.x86.{name}", sums.ir.type, *_as(INT16, 2, left, right)))


def _vpdpbusd(left: Value, right: Value, sums: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.lanes}"
    return Value(call(name, sums.ir.type, sums.ir, *_as(INT8, 4, right, left)))


def _vpmaddubsw(left: Value, right: Value, sums: Value) -> Value:
    name = "avx512.pmaddubs.w.512" if sums.lanes == 16 else "avx2.pmadd.ub.sw"
    halves = call(f"llvm.x86.{name}", typed(INT16, 2 * sums.lanes), *_as(INT8, 4, right, left))
    ones = constant(0x10001, INT32)
    return _vpmaddwd(Value(halves).view(INT32, sums.lanes), ones, sums)


_INT16 = torch.int16, torch.int16, torch.int32
_INT8 = torch.int8, torch.uint8, torch.int32

VDPBF16PS = Instruction("vdpbf16ps", _vdpbf16ps, 2, torch.bfloat16, torch.bfloat16, torch.float32)
VPDPWSSD = Instruction("vpdpwssd", _vpdpwssd, 2, *_INT16)
VPMADDWD = Instruction("vpmaddwd", _vpmaddwd, 2, *_INT16, is_native=False)
VPDPBUSD = Instruction("vpdpbusd", _vpdpbusd, 4, *_INT8)
VPMADDUBSW = Instruction("vpmaddubsw", _vpmaddubsw, 4, *_INT8, is_native=False, saturates=True)
