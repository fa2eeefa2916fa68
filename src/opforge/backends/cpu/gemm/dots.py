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
    loop,
    maximum,
    minimum,
    routine,
    split,
    target,
    vectors,
    zeros,
)
from ..tuning import LINE_FLOATS
from .matrices import Extent, Matrix
from .microkernels.register_tile import tile_heights

_COLUMNS = 4
_AHEAD = 384  # terms, at least, by which each stream is fetched ahead


def _tile(
    left: Matrix, weights: list[Pointer], height: int, depth: Value, ahead: Value
) -> list[Value]:
    """Returns for each of `height` rows its four dot products with `weights`, as one vector."""
    chains = 2 if height == 1 else 1  # to hide an FMA's latency
    sums = [
        [[Variable(zeros(target().lanes)) for _ in range(chains)] for _ in weights]
        for _ in range(height)
    ]
    # With the narrowest vectors, a step takes a whole cache line, and so asks for each only once.
    unroll = 4 if target().name == "neon" else 2 if height < 3 else 1
    for at in vectors(0, depth, unroll=unroll):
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
def add_dots(
    left: Matrix, weights: Matrix, product: Matrix, extent: Extent, vector_stride: Int
) -> None:
    """Computes product += left @ weights.T. All three are row-major.

    The rows of `left` must be padded with zeros to whole vectors. Those of the product must be
    padded too, with anything, and their vectors lie `vector_stride` apart.
    """
    lanes = target().lanes
    rows, columns, depth = extent
    # A row takes 4 sums and 1 operand, and the weights take 1 more register.
    mr = min((target().registers - 1) // (_COLUMNS + 1), 4)
    # A tile's columns lie far apart, so that each is one long stream. Four short rows that share a
    # page arrive at half the speed (Zen 3).
    apart = ceil_div(columns, _COLUMNS)
    ahead = ceil_div(constant(_AHEAD, INT64), maximum(depth, 1)) * weights.row_stride
    for first in loop(0, apart):
        # Past the last column the loads repeat it, and the results land in the padding.
        own = [first + step * apart for step in range(_COLUMNS)]
        streams = [weights.row(minimum(column, columns - 1)) for column in own]
        offsets = [column // lanes * vector_stride + column % lanes for column in own]
        for row, height in tile_heights(rows, mr):
            strip = left.row_major().corner(row)
            for step, sums in enumerate(_tile(strip, streams, height, depth, ahead)):
                for offset, total in zip(offsets, split(sums, _COLUMNS), strict=True):
                    product.row(row + step)[offset] += total
