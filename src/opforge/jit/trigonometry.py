"""Sine and cosine in float32. They work in float64, and so hold for arguments of any size."""

import math
from collections.abc import Sequence

from .control import when
from .lanes import combine_all, fold
from .maths import magnitude, maximum, polynomial
from .values import FLOAT32, FLOAT64, Value, Variable, where

# The first 203 bits of 1 / (2 pi), in pieces so short that float64 holds a product with a float32.
_PIECE_BITS = 29
_PIECE_COUNT = 7
_INVERSE_TURN = 0x145F306DC9C882A53F84EAFA3EA69BB81B6C52B3278872083FC
_PIECES = [
    (_INVERSE_TURN >> _PIECE_BITS * (_PIECE_COUNT - place))
    % (1 << _PIECE_BITS)
    * 2.0 ** (-_PIECE_BITS * place)
    for place in range(1, _PIECE_COUNT + 1)
]
_SHORT_PIECES = _PIECES[0], math.fsum(_PIECES[1:])
_LARGEST_SHORT = 2.0**20  # up to which those two are enough
_INTEGERS = 2.0**52  # from here on, every float64 is one

# sin(2 pi t) / t in t^2, from its Taylor series. For |t| <= 1/4 the next term is under 7e-10.
_SINE = [(-1) ** n * math.tau ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(7)]


def _fraction(y: Value) -> Value:
    """Returns y less an integer, exactly. That is the nearest one for |y| < 2^51."""
    return y - ((y + 1.5 * _INTEGERS) - 1.5 * _INTEGERS)


def _turns(x: Value, pieces: Sequence[float]) -> Value:
    """Returns x / (2 pi) less some whole turns, for a float64 x >= 0. Infinity gives NaN."""
    products = [x * piece for piece in pieces]
    return combine_all([where(y < _INTEGERS, _fraction(y), y - y) for y in products])


def _shifted_sine(x: Value, shift: float) -> Value:
    """Returns sin(|x| + 2 pi shift)."""
    size = magnitude(x)
    wide = size.to(FLOAT64)
    turns = Variable(_fraction(wide * _SHORT_PIECES[0]) + wide * _SHORT_PIECES[1])
    with when(fold(where(size == size, size, 0.0), maximum) > _LARGEST_SHORT):
        turns.set(where(size > _LARGEST_SHORT, _turns(wide, _PIECES), turns))
    t = _fraction(turns + shift)
    t = where(t > 0.25, 0.5 - t, where(t < -0.25, -0.5 - t, t))
    return (t * polynomial(t * t, _SINE)).to(FLOAT32)


def sin(x: Value) -> Value:
    """Returns sin(x), within a relative 3e-7."""
    of_size = _shifted_sine(x, 0.0)
    return where(x == 0.0, x, where(x < 0.0, -of_size, of_size))


def cos(x: Value) -> Value:
    """Returns cos(x), within a relative 3e-7."""
    return _shifted_sine(x, 0.25)
