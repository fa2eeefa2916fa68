"""Winograd's methods for 3 x 3 filters, as formulas over vectors of channels.

F(m x m, 3 x 3) makes a *tile* of m x m outputs from (m + 2) x (m + 2) inputs, with one product for
each input. Along one axis, multiplying polynomials of 3 and m coefficients is evaluating both at
m + 2 *points*, multiplying there, and interpolating. A correlation is the transpose of that. With E
for evaluation and I for interpolation, and since each is linear in each operand:

    outputs           = E.T ((I.T inputs) * (E filter))
    filter's gradient = E.T ((I.T inputs) * (E outputs' gradient))

F(2 x 2) takes 16 products in place of 36. Its points are 0, +-1 and infinity, so every constant is
a power of two, and no input reaches an output whose window lacks it.

F(4 x 4) takes 36 in place of 144. Its points are 0, +-2/3, +-3/2 and infinity. Every input of a
tile reaches all its outputs, whose error of about 1e-6 is therefore relative to the whole tile.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ....jit import Value, fma

TAPS = 3

Vectors = Sequence[Value]

_MAGNITUDES = 2 / 3, 3 / 2  # of the points of F(4 x 4) that have both signs. Their product is 1
# I.T leaves out a factor for each: one over the product of its distances to the other points.
_NORMS = [1 / (2 * t * t * (t * t - 1 / (t * t))) for t in _MAGNITUDES]


def _weighted_sum(values: Vectors, weights: Sequence[float]) -> Value:
    total = values[0] if weights[0] == 1 else values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total = total + value if weight == 1 else fma(value, weight, total)
    return total


class Method(NamedTuple):
    """F(side x side, 3 x 3). Its transforms each take one row or column of a tile."""

    side: int

    @property
    def points(self) -> int:
        return self.side + TAPS - 1

    @property
    def products(self) -> int:
        return self.points * self.points

    def interpolate_transposed(self, d: Vectors) -> Vectors:
        """Gives each point the coefficients of the polynomial that is 0 at all the others."""
        if self.side == 2:
            return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]
        middle = -math.fsum(t * t for t in _MAGNITUDES)
        first, last = (fma(d[i + 2], middle, d[i] + d[i + 4]) for i in (0, 1))
        results: list[Value] = []
        for t in _MAGNITUDES:
            even = fma(d[2], -1 / (t * t), d[4])
            odd = fma(d[1], -1 / (t * t), d[3])
            results += fma(odd, t, even), fma(odd, -t, even)
        return first, *results, last

    def evaluate(self, coefficients: Vectors) -> Vectors:
        """Evaluates a polynomial at the points. A filter also takes what I.T leaves out."""
        if self.side == 2:
            first, middle, last = coefficients
            even = (first + last) * 0.5
            return first, fma(middle, 0.5, even), fma(middle, -0.5, even), last
        count = len(coefficients)
        results: list[Value] = []
        for t, norm in zip(_MAGNITUDES, _NORMS if count == TAPS else (1, 1), strict=True):
            even = _weighted_sum(coefficients[::2], [norm, norm * t * t])
            odd = _weighted_sum(coefficients[1::2], [1, t * t][: count // 2])
            results += fma(odd, norm * t, even), fma(odd, -norm * t, even)
        return coefficients[0], *results, coefficients[-1]

    def evaluate_transposed(self, m: Vectors, count: int) -> Vectors:
        """Turns the sums at the points into `count` outputs, or into a filter's gradient."""
        if self.side == 2:
            return m[0] + m[1] + m[2], m[1] - m[2] + m[3]
        norms = _NORMS if count == TAPS else (1, 1)
        even = [m[1] + m[2], m[3] + m[4]]
        odd = [m[1] - m[2], m[3] - m[4]]
        results = []
        for power in range(count):
            # The point 0 counts only for the lowest power, and infinity only for the highest.
            end = [m[0]] if power == 0 else [m[-1]] if power == count - 1 else []
            weights = [norm * t**power for t, norm in zip(_MAGNITUDES, norms, strict=True)]
            terms = end + (odd if power % 2 else even)
            results.append(_weighted_sum(terms, [1] * len(end) + weights))
        return results


F2, F4 = Method(2), Method(4)


def on_both_axes(
    transform: Callable[[Vectors], Vectors], side: int, read: Callable[[int, int], Value]
) -> Iterator[tuple[int, int, Value]]:
    """Transforms a square, and yields (row, column, value), a column at a time."""
    rows = [transform([read(i, j) for j in range(side)]) for i in range(side)]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(transform(column)):
            yield i, j, value
