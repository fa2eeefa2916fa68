"""The table of micro-kernels, and the choice among its kinds for a product."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch

from .....jit import Target, target
from .....runtime import internals
from .....spec.quantised import WeightFormat
from ...tuning import is_fast
from . import arm, exact, int8, int16, portable, x86
from .record import Instruction, MicroKernel

_f32 = partial(exact.micro_kernel, "f32")
_bf16 = partial(exact.micro_kernel, "bf16")


def _int16(instruction: Instruction, mr: int) -> MicroKernel:
    return int16.micro_kernel(instruction, mr, fallback=select(torch.float32))


def _int8(nr: int, streaming_mr: int) -> Callable[[Instruction, int], MicroKernel]:
    return partial(int8.micro_kernel, nr=nr, streaming_mr=streaming_mr)


class _Row(NamedTuple):
    isa: str  # the name of a target
    feature: str  # that the target must also have, if any
    instruction: Instruction
    mr: int
    build: Callable[[Instruction, int], MicroKernel]


# The first row that the target can run, and whose instruction takes the dtype, is chosen, unless
# the profile avoids it. MR is as large as the registers allow, and an instruction that is not
# native needs some for its own steps.
# The rows in plain arithmetic also let tests run each set's tile shapes on any CPU.
TABLE = (
    _Row("avx512", "", portable.FMA, 8, _f32),
    _Row("avx512", "avx512bf16", x86.VDPBF16PS, 8, _bf16),
    _Row("avx512", "", portable.DOT_BF16, 8, _bf16),
    _Row("avx512", "avx512vnni", x86.VPDPWSSD, 8, _int16),
    _Row("avx512", "avx512bw", x86.VPMADDWD, 8, _int16),
    _Row("avx512", "", portable.DOT_INT16, 8, _int16),
    _Row("avx512", "avx512vnni", x86.VPDPBUSD, 6, _int8(nr=64, streaming_mr=8)),
    _Row("avx512", "avx512bw", x86.VPMADDUBSW, 6, _int8(nr=64, streaming_mr=8)),
    _Row("avx512", "", portable.DOT_INT8, 6, _int8(nr=64, streaming_mr=8)),
    _Row("avx2", "", portable.FMA, 4, _f32),
    _Row("avx2", "", portable.DOT_BF16, 4, _bf16),
    _Row("avx2", "avxvnni", x86.VPDPWSSD, 4, _int16),
    _Row("avx2", "avx2", x86.VPMADDWD, 3, _int16),
    _Row("avx2", "", portable.DOT_INT16, 3, _int16),
    _Row("avx2", "avxvnni", x86.VPDPBUSD, 6, _int8(nr=16, streaming_mr=3)),
    _Row("avx2", "avx2", x86.VPMADDUBSW, 4, _int8(nr=16, streaming_mr=3)),
    _Row("avx2", "", portable.DOT_INT8, 4, _int8(nr=16, streaming_mr=3)),
    _Row("neon", "", portable.FMA, 8, _f32),
    _Row("neon", "", portable.DOT_BF16, 8, _bf16),
    _Row("neon", "", portable.DOT_INT16, 8, _int16),
    _Row("neon", "i8mm", arm.SMMLA, 6, _int8(nr=16, streaming_mr=3)),
    _Row("neon", "dotprod", arm.SDOT, 4, _int8(nr=16, streaming_mr=3)),
    _Row("neon", "neon", arm.SMULL, 3, _int8(nr=16, streaming_mr=2)),
    _Row("neon", "", portable.DOT_INT8, 2, _int8(nr=16, streaming_mr=2)),
    _Row("generic", "", portable.FMA, 4, _f32),
    _Row("generic", "", portable.DOT_BF16, 4, _bf16),
    _Row("generic", "", portable.DOT_INT16, 3, _int16),
    _Row("generic", "", portable.DOT_INT8, 2, _int8(nr=16, streaming_mr=1)),
)


def _runnable_rows(chosen: Target, dtype: torch.dtype) -> list[_Row]:
    return [
        row
        for row in TABLE
        if (row.isa, row.instruction.left_dtype) == (chosen.name, dtype)
        and (not row.feature or chosen.has(row.feature))
    ]


def rival_instructions(dtype: torch.dtype) -> list[str]:
    """Returns the names of the target's own instructions for a dtype, in the table's order."""
    return [row.instruction.name for row in _runnable_rows(target(), dtype) if row.feature]


@cache
def _select(chosen: Target, dtype: torch.dtype) -> MicroKernel:
    rows = _runnable_rows(chosen, dtype)
    row = next((row for row in rows if row.instruction.name not in chosen.tuning.avoided), rows[-1])
    return row.build(row.instruction, row.mr)


def select(dtype: torch.dtype) -> MicroKernel:
    """Returns the current target's best micro-kernel that multiplies in this dtype."""
    return _select(target(), dtype)


def for_weights(format: WeightFormat) -> MicroKernel:
    return select(torch.int8)._replace(weights=format)


def exact_int8() -> MicroKernel:
    """Returns a micro-kernel that widens two int8 operands to int16, and keeps int32 sums."""
    widened = select(torch.int16)
    return exact.micro_kernel("int8_exact", widened.instruction, widened.mr)


def for_operands(left: torch.dtype, right: torch.dtype, depth: int) -> MicroKernel:
    """Returns the fastest micro-kernel with float32 sums that rounds neither operand."""
    if left is right is torch.bfloat16 and is_fast("bf16"):
        paired = select(torch.bfloat16)
        if depth % paired.kr == 0:
            return paired
    return select(torch.float32)


def allowed_int16(operation: str = "matmul") -> MicroKernel | None:
    """Returns the int16 micro-kernel if it pays on this CPU and the precision setting allows it.

    Every dtype needs the setting: a block shares one scale, so its small elements lose digits that
    even bfloat16 keeps.
    """
    is_allowed = internals.allows_rounding(operation) and is_fast("int16")
    return select(torch.int16) if is_allowed else None
