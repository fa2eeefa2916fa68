"""Products of a few rows with a weight matrix as `nn.Linear` stores it, with no packing."""

from ....jit import (
    INT64,
    Int,
    Pointer,
    Value,
    Variable,
    ceil_div,
    combine_all,
    constant,
    fma,
    four_sums,
    largest_fit,
    loop,
    maximum,
    minimum,
    repeat_while,
    routine,
    split,
    target,
    vectors,
    zeros,
)
from ..tuning import LINE_FLOATS
from .matrices import Matrix

_COLUMNS = 4
_AHEAD = 384  # terms, at least, by which each stream is fetched ahead


def _tile(
    left: Matrix, weights: list[Pointer], height: int, depth: Value, ahead: Value
) -> list[Value]:
    """For each of `height` rows, its four dot products with `weights` as one vector."""
    chains = 2 if height == 1 else 1  # to hide an FMA's latency
    sums = [
        [[Variable(zeros(target().lanes)) for _ in range(chains)] for _ in weights]
        for _ in range(height)
    ]
    for at in vectors(0, depth, unroll=2 if height < 3 else 1):
        inputs = [left.row(row)[at.whole] for row in range(height)]
        for column, weight_row in enumerate(weights):
            if at.slot * at.lanes % LINE_FLOATS == 0 and at.count is None:
                (weight_row + ahead + at.offset).prefetch()
            weight = weight_row[at]
            for value, row_sums in zip(inputs, sums, strict=True):
                total = row_sums[column][at.slot % chains]
                total.set(fma(value, weight, total))
    return [four_sums([combine_all(partials) for partials in row_sums]) for row_sums in sums]


@routine
def _dots(
    left: Pointer,
    right: Pointer,
    product: Pointer,
    rows: Int,
    columns: Int,
    depth: Int,
    left_stride: Int,
    right_stride: Int,
    product_stride: Int,
    vector_stride: Int,
) -> None:
    lanes = target().lanes
    # A row takes 4 sums and 1 operand, and the weights take 1 more register.
    heights = range(min((target().registers - 1) // (_COLUMNS + 1), 4), 0, -1)
    # A tile's columns lie far apart, so that each is one long stream. Four short rows that share a
    # page arrive at half the speed (Zen 3).
    apart = ceil_div(columns, _COLUMNS)
    ahead = ceil_div(constant(_AHEAD, INT64), maximum(depth, 1)) * right_stride
    for first in loop(0, apart):
        # Past the last column the loads repeat it, and the results land in the padding.
        own = [first + step * apart for step in range(_COLUMNS)]
        weights = [right + minimum(column, columns - 1) * right_stride for column in own]
        places = [column // lanes * vector_stride + column % lanes for column in own]
        for row in repeat_while(next_row := Variable(0), rows):
            for height in largest_fit(rows - row, heights):
                strip = Matrix(left, left_stride).corner(row)
                for step, sums in enumerate(_tile(strip, weights, height, depth, ahead)):
                    for place, total in zip(places, split(sums, _COLUMNS), strict=True):
                        (product + (row + step) * product_stride)[place] += total
                next_row.set(row + height)


def dots(
    left: Matrix,
    right: Matrix,
    product: Matrix,
    sizes: tuple[Value, Value, Value],
    vector_stride: int,
) -> None:
    """product += left @ right^T. `sizes` are (rows, columns, depth); `right` is (columns, depth).

    The rows of `left` must be padded with zeros to whole vectors. Those of the product must be
    padded too, with anything, and their vectors lie `vector_stride` apart.
    """
    strides = left.row_stride, right.row_stride, product.row_stride, vector_stride
    _dots(left.start, right.start, product.start, *sizes, *strides)
