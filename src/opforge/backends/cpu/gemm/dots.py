"""Products of a few rows with a weight matrix as `nn.Linear` stores it, with no packing."""

from ....jit import (
    Int,
    Pointer,
    Span,
    Value,
    Variable,
    combine_all,
    fma,
    four_sums,
    largest_fit,
    loop,
    minimum,
    repeat_while,
    routine,
    target,
    vectors,
    zeros,
)
from ..tuning import LINE_FLOATS
from .matrices import Matrix

_COLUMNS = 4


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
    for column in loop(0, columns, _COLUMNS):
        # Past the last column the loads repeat it, and the results land in the padding.
        weights = [
            right + minimum(column + step, columns - 1) * right_stride for step in range(_COLUMNS)
        ]
        at, next_row = Span(column // lanes * vector_stride + column % lanes, _COLUMNS), Variable(0)
        for row in repeat_while(next_row, rows):
            for height in largest_fit(rows - row, heights):
                strip = Matrix(left, left_stride).corner(row)
                for step, sums in enumerate(
                    _tile(strip, weights, height, depth, _COLUMNS * right_stride)
                ):
                    (product + (row + step) * product_stride)[at] += sums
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
