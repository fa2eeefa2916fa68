"""Vector maths in float32. The tests measure each stated error across the whole float range."""

import math
from collections.abc import Sequence
from typing import TypeVar

from .targets import target
from .values import (
    FLOAT32,
    INT32,
    Operand,
    Value,
    call,
    constant,
    type_suffix,
    typed,
    unify,
    where,
)


def _intrinsic(name: str, *operands: Operand) -> Value:
    values = unify(*operands)
    kind = values[0].element, values[0].lanes
    name = f"llvm.{name}.{type_suffix(*kind)}"
    return Value(call(name, typed(*kind), *(value.ir for value in values)))


def fma(left: Operand, right: Operand, addend: Operand) -> Value:
    """Returns left * right + addend, rounded once where the target can fuse them."""
    return _intrinsic("fmuladd", left, right, addend)


_ROUNDER = 1.5 * 2.0**23  # floats are 1 apart here, so adding it leaves an integer in the low bits


def nearest(x: Value) -> Value:
    """Returns the closest int32, for |x| < 2^22. Ties go to the even one."""
    return (x + _ROUNDER).view(INT32) - constant(_ROUNDER, FLOAT32).view(INT32)


def magnitude(x: Value) -> Value:
    return _intrinsic("fabs", x)


def sqrt(x: Value) -> Value:
    return _intrinsic("sqrt", x)


def maximum(kept: Value, other: Operand) -> Value:
    """Returns the larger of the two, or `kept` if either is NaN."""
    return where(kept < other, other, kept)


def minimum(kept: Value, other: Operand) -> Value:
    """Returns the smaller of the two, or `kept` if either is NaN."""
    return where(kept > other, other, kept)


Count = TypeVar("Count", int, Value)


def ceil_div(count: Count, size: Count | int) -> Count:
    return (count + (size - 1)) // size


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. The constant term is first in `coefficients`."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(x, total, coefficient)
    return total


# The high part has nine bits, so its product with any exponent is exact even without an FMA.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH

# Minimax fits of relative error on |r| <= ln(2)/2: e^r to 1.1e-7, and (e^r - 1)/r to 1.3e-8.
_EXP = (1.0, 1.0, 0.499992281, 0.166671157, 0.0418905504, 0.00831247773)
_EXPM1 = (1.0, 0.49999997, 0.166665435, 0.0416672006, 0.00836658012, 0.00138825097)


def _split_exponent(
    x: Value, shift: int, *, roughly: bool = False, times: float = 1.0
) -> tuple[Value, Value]:
    """Writes x as n ln(2) + r, and returns r and 2^(n + shift), which is 0 at 2^-127.

    With `times`, which is a power of two, the equation is times * x = n ln(2) + times * r.
    """
    # Next to 1.5 * 2^23 floats are integers, so the sum's low bits are the biased exponent.
    magic = 1.5 * 2**23 + 127 + shift
    rounded = fma(x, times / math.log(2), magic)
    n = rounded - magic
    if roughly and target().name != "generic":  # with a true FMA, this is off by 2e-9 n
        r = fma(n, -math.log(2) / times, x)
    else:
        r = fma(n, -_LN2_LOW / times, fma(n, -_LN2_HIGH / times, x))
    return r, (rounded.view(INT32) << 23).view(FLOAT32)


def _normal_exp(x: Value) -> Value:
    """Returns e^x, or exactly 0 below x = -86.99, so that the result is never subnormal."""
    # 2^n itself would overflow at n = 128, where e^x may not: use 2^(n - 1) and double the rest.
    r, scale = _split_exponent(minimum(maximum(x, -87.3), 88.9), shift=-1)
    return polynomial(r, [2 * coefficient for coefficient in _EXP]) * scale


def exp(x: Value) -> Value:
    """Returns e^x, within a relative 3e-7. It underflows and overflows as float32 does."""
    is_tiny = x < -80.0  # and adding 32 to such an x is exact
    return _normal_exp(where(is_tiny, x + 32.0, x)) * where(is_tiny, math.exp(-32), 1.0)


def exp_nonpositive(x: Value, *, subnormal: bool = False) -> Value:
    """Returns e^x for x <= 0, within a relative 5e-7, in about half the instructions of `exp`.

    Unless it may be `subnormal`, it is 0 below x = -87.68. That suits a term of a far larger sum,
    since Intel's cores take a hundred cycles over each product with a subnormal number.
    """
    shift = 24 if subnormal else 0  # which the last product takes back, and so rounds only once
    least = -(127 + shift) * math.log(2)
    r, scale = _split_exponent(maximum(x, least), shift=shift, roughly=True)
    return polynomial(r, [coefficient * 2.0**-shift for coefficient in _EXP]) * scale


def sigmoid(x: Value) -> Value:
    """Returns 1/(1 + e^-x), within a relative 3.5e-7 wherever that is a normal float."""
    return 1.0 / (1.0 + _normal_exp(-x))


def tanh(x: Value) -> Value:
    """Returns tanh(x), within a relative 3.5e-7. It uses e^2x - 1, so nothing cancels near 0."""
    r, scale = _split_exponent(minimum(maximum(x + x, -20.0), 20.0), shift=0)
    expm1 = fma(polynomial(r, _EXPM1), r * scale, scale - 1.0)
    return expm1 / (expm1 + 2.0)


def _clamped_magnitude(x: Value) -> Value:
    """Returns |x|, limited to where e^(-x^2/2) is 2^-127."""
    return minimum(magnitude(x), 13.27)


def normal_pdf(x: Value) -> Value:
    """Returns e^(-x^2/2) / sqrt(2 pi), within a relative 3e-7 + 4e-8 x^2, and 0 past |x| = 13.25.

    The second term is the rounding of x^2, and less than the effect of half a unit in x itself.
    """
    t = _clamped_magnitude(x)
    r, scale = _split_exponent(t * t, shift=0, roughly=True, times=-0.5)
    series = [term * (-0.5) ** power / math.sqrt(2 * math.pi) for power, term in enumerate(_EXP)]
    return polynomial(r, series) * scale


# Mills' ratio, the normal tail over the density, as a quotient of these: a minimax fit of relative
# error on 0 <= t <= 13.3, to 3.5e-7 (1 + t^2/10). No term is negative, so nothing cancels, and the
# leading ones are 1, which saves a product each.
_MILLS_NUMERATOR = (27.9948483, 20.6772785, 6.90745449, 1.0)
_MILLS_DENOMINATOR = (22.3366642, 34.3197594, 21.729557, 6.90550137, 1.0)


def normal_cdf(x: Value) -> Value:
    """Returns (1 + erf(x / sqrt(2))) / 2, within a relative 8e-7 + 7e-8 x^2 down to x = -12.9.

    The smaller tail is computed directly, so negative x keep their digits. The result is 0 below
    x = -13.25.
    """
    t = _clamped_magnitude(x)
    tail = normal_pdf(x) * (polynomial(t, _MILLS_NUMERATOR) / polynomial(t, _MILLS_DENOMINATOR))
    return where(x.view(INT32) < 0, tail, 1.0 - tail)


def log(x: Value) -> Value:
    """Returns ln(x) for positive normal x, within a relative 3e-7. Infinity and NaN give NaN."""
    # Write x as 2^n m with m in [sqrt(1/2), sqrt(2)); then ln(m) = 2 atanh((m - 1)/(m + 1)).
    root_half, one = 0x3F3504F3, 0x3F800000
    bits = x.view(INT32) + (one - root_half)
    n = ((bits >> 23) - 127).to(FLOAT32)
    m = ((bits & 0x7FFFFF) + root_half).view(FLOAT32)
    s = (m - 1.0) / (m + 1.0)
    series = polynomial(s * s, [2 / odd for odd in (1, 3, 5, 7, 9)])
    return fma(n, math.log(2), fma(s, series, x - x))
