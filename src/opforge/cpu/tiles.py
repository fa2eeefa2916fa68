"""The register-tiled product that linear layers and the GRU share."""

from ..jit import (
    CACHE_LINE,
    INT64,
    Int,
    Operand,
    Pointer,
    Span,
    Value,
    Variable,
    blocks,
    ceil_div,
    combine_all,
    constant,
    fma,
    largest_fit,
    loop,
    maximum,
    minimum,
    repeat_while,
    routine,
    target,
    where,
    zeros,
)
from .tuning import BLOCK_FLOATS, PANEL_VECTORS, panel_columns, tile_rows

_UNROLL = 4


def _tile(
    left: list[Pointer], right: Pointer, right_stride: Value, depth: Value, width: int
) -> list[list[Value]]:
    """Multiplies rows of the left operand by `width` vectors of the right, in registers."""
    lanes = target().lanes
    # A small tile has too few sums to hide an FMA's latency, so alternate terms get their own.
    chains = max(n for n in (1, 2, 4) if n == 1 or n * len(left) * width <= 12)
    sums = [[[Variable(zeros(lanes)) for _ in range(chains)] for _ in range(width)] for _ in left]

    def accumulate(k: Value, chain: int) -> None:
        columns = [(right + k * right_stride)[Span(at * lanes, lanes)] for at in range(width)]
        for row, row_sums in zip(left, sums, strict=True):
            factor = row[k]
            for column, partials in zip(columns, row_sums, strict=True):
                partials[chain].set(fma(factor, column, partials[chain]))

    unrolled = depth - depth % _UNROLL
    for k in loop(0, unrolled, _UNROLL):
        for step in range(_UNROLL):
            accumulate(k + step, step % chains)
    for k in loop(unrolled, depth):
        accumulate(k, 0)
    return [[combine_all(partials) for partials in row_sums] for row_sums in sums]


@routine
def multiply(
    left: Pointer,
    right: Pointer,
    addend: Pointer,
    product: Pointer,
    rows: Int,
    vectors: Int,
    depth: Int,
    left_stride: Int,
    right_stride: Int,
    panel_stride: Int,
    addend_stride: Int,
    product_stride: Int,
) -> None:
    """product = addend + left @ right, for left (rows, depth) and right (depth, vectors * lanes).

    Columns are adjacent, and a stride is the distance between rows, but `right` is cut into
    panels of PANEL_VECTORS vectors that lie `panel_stride` apart. The addend is typically the
    product itself, or a bias with stride 0.
    """
    lanes = target().lanes
    heights = sorted({tile_rows(), 4, 3, 2, 1}, reverse=True)
    next_row = Variable(0)
    for row in repeat_while(next_row, rows):
        for height in largest_fit(rows - row, heights):
            strip = [left + (row + step) * left_stride for step in range(height)]
            for panel in loop(0, ceil_div(vectors, PANEL_VECTORS)):
                vector = panel * PANEL_VECTORS
                for width in largest_fit(vectors - vector, range(PANEL_VECTORS, 0, -1)):
                    corner = product + row * product_stride + vector * lanes
                    for step in range(height):
                        for column in range(0, width * lanes, CACHE_LINE // 4):
                            (corner + step * product_stride + column).prefetch()
                    tile = _tile(strip, right + panel * panel_stride, right_stride, depth, width)
                    for step, sums in enumerate(tile):
                        before = addend + (row + step) * addend_stride + vector * lanes
                        for at, total in enumerate(sums):
                            span = Span(at * lanes, lanes)
                            (corner + step * product_stride)[span] = before[span] + total
            next_row.set(row + height)


def multiply_packed(
    left: tuple[Pointer, Operand],
    right: Pointer,
    addend: tuple[Pointer, Operand],
    product: tuple[Pointer, Operand],
    rows: Value,
    vectors: Value,
    depth: Value,
    block_vectors: Value,
    backwards: Value | None = None,
) -> None:
    """`multiply` for a whole packed matrix, in blocks that fit L2. Pairs are (address, stride).

    Going `backwards` through the blocks at every other call starts on those that are still cached.
    """
    lanes, panel = target().lanes, panel_columns()
    for done, count in blocks(0, vectors, block_vectors):
        first = done
        if backwards is not None:
            # Blocks must still begin at a panel, so a short last panel counts as a whole one.
            end = ceil_div(vectors, PANEL_VECTORS) * PANEL_VECTORS - done
            first = where(backwards, maximum(end - block_vectors, 0), done)
            count = where(backwards, minimum(end, vectors) - first, count)
        multiply(
            left[0],
            right + first * lanes * depth,
            addend[0] + first * lanes,
            product[0] + first * lanes,
            *(rows, count, depth),
            *(left[1], panel, depth * panel, addend[1], product[1]),
        )


def block_vectors(depth: Value) -> Value:
    """The width of a block for `multiply_packed`: whole panels, in half the usual room."""
    panels = constant(BLOCK_FLOATS // 2 // panel_columns(), INT64) // maximum(depth, 1)
    return maximum(panels, 1) * PANEL_VECTORS
