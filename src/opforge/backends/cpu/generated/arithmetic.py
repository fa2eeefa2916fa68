"""The operators of a formula, with PyTorch's results for NaN, infinity and signed zeros."""

import math
import operator
from collections.abc import Callable
from functools import partial

import torch

from ....jit import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    Value,
    cos,
    exp,
    fma,
    log,
    magnitude,
    normal_cdf,
    sigmoid,
    sin,
    sqrt,
    where,
)
from ....jit.formats import narrow, widen
from ..pointwise.activations import ACTIVATIONS, activated, slope_of

ELEMENTS = {torch.bool: BOOL, torch.int32: INT32, torch.int64: INT64, torch.float32: FLOAT32}

_LEAST_NORMAL = 2.0**-126
# erf(x) / x in x^2, from its Taylor series. Below 1/2 the next term is under 2e-8.
_ERF = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]


def cast(x: Value, dtype: torch.dtype) -> Value:
    """Converts a value as `Tensor.to` would. A 16-bit float is rounded, and stays float32."""
    if dtype is torch.bool:
        return x if x.element == BOOL else x != 0
    if dtype.is_floating_point:
        return widen(narrow(x.to(FLOAT32), dtype), dtype)
    if x.is_float:  # out of range, LLVM leaves it undefined, and x86 gives the least integer
        least = torch.iinfo(dtype).min
        return where(magnitude(x) < float(-least), x, float(least)).to(ELEMENTS[dtype])
    if x.element == INT32 and dtype is torch.int64:
        return (x.to(INT64) ^ 1 << 31) - (1 << 31)
    return x.to(ELEMENTS[dtype])


def larger(a: Value, b: Value) -> Value:
    """Returns the larger value, `b` if they are equal, and NaN if either is NaN."""
    return where((a > b) | (a != a), a, b)


def _log(x: Value) -> Value:
    is_tiny = x < _LEAST_NORMAL
    inner = log(where(is_tiny, x * 2.0**32, x)) - where(is_tiny, 32 * math.log(2), 0.0)
    return where(x > 0.0, where(x == math.inf, x, inner), where(x == 0.0, -math.inf, math.nan))


def _erf(x: Value) -> Value:
    series = x * 0.0 + _ERF[-1]
    for coefficient in reversed(_ERF[:-1]):
        series = fma(series, x * x, coefficient)
    return where(magnitude(x) < 0.5, x * series, fma(normal_cdf(x * math.sqrt(2)), 2.0, -1.0))


def _floor(x: Value) -> Value:
    """Rounds down. LLVM's own would call a library on a CPU without SSE4."""
    if not x.is_float:
        return x
    has_fraction = magnitude(x) < 2.0**23
    whole = where(has_fraction, x, 0.0).to(INT32).to(FLOAT32)
    return where(has_fraction & (whole != x), where(whole > x, whole - 1.0, whole), x)


def _activation_backward(activation: str, grad: Value, x: Value) -> Value:
    return grad * slope_of(x, activation)


_PYTHON_OPERATORS = "add", "sub", "mul", "truediv", "neg", "and_", "or_", "xor", "invert"
OPERATORS: dict[str, Callable[..., Value]] = {
    **{
        name: getattr(operator, name)
        for name in (*_PYTHON_OPERATORS, "lt", "le", "gt", "ge", "eq", "ne")
    },
    **{name: partial(activated, activation=name) for name in ACTIVATIONS},
    **{
        f"{name}_backward": partial(_activation_backward, name)
        for name in ("gelu", "gelu_tanh", "silu")
    },
    "abs": lambda x: magnitude(x) if x.is_float else where(x < 0, -x, x),
    "floor": _floor,
    "maximum": larger,
    "minimum": lambda a, b: where((a < b) | (a != a), a, b),
    "where": where,
    "sqrt": sqrt,
    "exp": exp,
    "log": _log,
    "erf": _erf,
    "sin": sin,
    "cos": cos,
    "sigmoid": sigmoid,
}
