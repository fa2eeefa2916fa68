"""What the kernels add to Triton: float32 loads and stores, maths, and mends for the interpreter.

Arithmetic is always in float32. Sixteen-bit values exist only in memory and as operands of `dot`.
"""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import triton
import triton.language as tl

from .devices import IS_INTERPRETED

# Triton would take `int` to mean 32 bits. Under these names an integer is as wide as it has to be.
Pointer: TypeAlias = tl.tensor
Int: TypeAlias = tl.tensor
Float: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Pointers: TypeAlias = tl.tuple
Ints: TypeAlias = tl.tuple
Blocks: TypeAlias = tl.tuple

_IS_INTERPRETED = tl.constexpr(IS_INTERPRETED)
_LOG2_E = tl.constexpr(math.log2(math.e))


def _interpreted_loop(start: Any, stop: Any, step: Any, **_: Any) -> Iterator[Any]:
    """Stands in for `range`, which takes no run-time bound in Triton 3.6's interpreter.

    That fault appears with NumPy 2.4.
    """
    while start < stop:
        yield start
        start += step


loop = _interpreted_loop if IS_INTERPRETED else tl.range


@triton.jit
def rounded(value: Block, dtype: tl.constexpr) -> Block:
    """Rounds to nearest, ties to even. The interpreter's own conversion to bfloat16 truncates."""
    if _IS_INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        nearest = tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return nearest.to(tl.uint16).to(dtype, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def load(pointers: Block, mask: Block) -> Block:
    """Loads elements as float32, with zeros where the mask is false."""
    return tl.load(pointers, mask, other=0).to(tl.float32)


@triton.jit
def store(pointers: Block, value: Block, mask: Block) -> None:
    tl.store(pointers, rounded(value, pointers.dtype.element_ty), mask)


@triton.jit
def dot(left: Block, right: Block, total: Block) -> Block:
    """Returns total + left @ right, computed on tensor cores.

    Triton's default for float32 is TF32, with 11 bits. Three TF32 products, of the operands' high
    and low parts, keep 21.
    """
    if _IS_INTERPRETED and left.dtype == tl.bfloat16:  # it would multiply their bits as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="tf32x3")


@triton.jit
def exp(x: Block) -> Block:
    """Returns e^x within 2 + |x| ulp, and 0 below 2^-126, which suits a term of a larger sum.

    `tl.exp` keeps the subnormal results, for three instructions more.
    """
    return tl.exp2(x * _LOG2_E)


@triton.jit
def sigmoid(x: Block) -> Block:
    return 1 / (1 + exp(-x))


@triton.jit
def tanh(x: Block) -> Block:
    """Returns tanh(x) within a relative 2e-6. Near 0 the sigmoid cancels, so it uses a series."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 16, series, 2 * sigmoid(2 * x) - 1)
