"""Products of a few rows with a weight matrix as `nn.Linear` stores it, with no packing."""

from ..jit import (
    Int,
    Pointer,
    Span,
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

_COLUMNS = 4


@routine
def dots(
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
    """product += left @ right^T, for left (rows, depth) and right (columns, depth).

    The rows of `left` must be padded with zeros to whole vectors. Those of the product must be
    padded too, with anything, and their vectors lie `vector_stride` apart.
    """
    lanes = target().lanes
    # 4 sums and 1 operand for each row, and 1 register for the right operand.
    heights = range(min((target().registers - 1) // (_COLUMNS + 1), 4), 0, -1)
    for column in loop(0, columns, _COLUMNS):
        weights = [
            right + minimum(column + at, columns - 1) * right_stride for at in range(_COLUMNS)
        ]
        target_span = Span(column // lanes * vector_stride + column % lanes, _COLUMNS)
        next_row = Variable(0)
        for row in repeat_while(next_row, rows):
            for height in largest_fit(rows - row, heights):
                chains = 2 if height == 1 else 1
                sums = [
                    [[Variable(zeros(lanes)) for _ in range(chains)] for _ in weights]
                    for _ in range(height)
                ]
                for at in vectors(0, depth, unroll=2):
                    inputs = [
                        (left + (row + step) * left_stride)[at.whole] for step in range(height)
                    ]
                    for place, weight_row in enumerate(weights):
                        if at.slot == 1:
                            (weight_row + _COLUMNS * right_stride + at.offset).prefetch()
                        weight = weight_row[at]
                        for value, row_sums in zip(inputs, sums, strict=True):
                            total = row_sums[place][at.slot % chains]
                            total.set(fma(value, weight, total))
                for step, row_sums in enumerate(sums):
                    totals = four_sums([combine_all(partials) for partials in row_sums])
                    (product + (row + step) * product_stride)[target_span] += totals
                next_row.set(row + height)
