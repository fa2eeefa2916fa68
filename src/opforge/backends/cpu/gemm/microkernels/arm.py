"""The dot-product instructions of Arm."""

import torch

from .....jit import INT8, Value, unify
from .....jit.values import call
from .record import Instruction


def _sdot(left: Value, right: Value, sums: Value) -> Value:
    operands = [words.view(INT8, 4 * sums.lanes).ir for words in unify(right, left)]
    return Value(call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.ir.type, sums.ir, *operands))


SDOT = Instruction("sdot", _sdot, 4, torch.int8, torch.int8, torch.int32)
