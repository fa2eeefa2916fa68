"""Multiply-adds that every target has: the fused one, and dot products in plain arithmetic."""

from functools import partial

import torch

from .....jit import INT16, INT32, Value, fma, shuffle, unify
from .....jit.formats import widen_pairs
from .record import Instruction


def _dot_bf16(left: Value, right: Value, sums: Value) -> Value:
    (left_low, left_high), (right_low, right_high) = map(widen_pairs, unify(left, right))
    return fma(left_low, right_low, fma(left_high, right_high, sums))


def _dot_int16(left: Value, right: Value, sums: Value) -> Value:
    terms = 2 * sums.lanes
    unsigned = [words.view(INT16, terms).to(INT32) for words in unify(left, right)]
    first, second = ((halves ^ 0x8000) - 0x8000 for halves in unsigned)
    even, odd = (shuffle([first * second], range(half, terms, 2)) for half in (0, 1))
    return sums + even + odd


def _dot_int8(left: Value, right: Value, sums: Value) -> Value:
    operands = [words.view(INT16, 2 * sums.lanes) for words in unify(left, right)]
    for shift in 0, 8:
        inputs, codes = (halves >> shift & 0xFF for halves in operands)
        signed = (inputs ^ 0x80) - 0x80
        sums = _dot_int16(codes.view(INT32, sums.lanes), signed.view(INT32, sums.lanes), sums)
    return sums


_emulated = partial(Instruction, is_native=False)

FMA = Instruction("fma", fma, 1, torch.float32, torch.float32, torch.float32)
DOT_BF16 = _emulated("emulated_bf16", _dot_bf16, 2, torch.bfloat16, torch.bfloat16, torch.float32)
DOT_INT16 = _emulated("emulated_int16", _dot_int16, 2, torch.int16, torch.int16, torch.int32)
DOT_INT8 = _emulated("emulated_int8", _dot_int8, 4, torch.int8, torch.uint8, torch.int32)
