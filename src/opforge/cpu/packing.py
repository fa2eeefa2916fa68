"""Copies a matrix into the layout that products read: float32, in zero-padded panels."""

from ..jit import (
    Int,
    Operand,
    Pointer,
    Span,
    Value,
    concatenate,
    either,
    loop,
    minimum,
    routine,
    target,
    transpose_groups,
    vectors,
)
from .tuning import PANEL_VECTORS, panel_columns

_ROWS = 4  # copied at a time, which is also the side of a transposed block


@routine
def pack(
    source: Pointer,
    destination: Pointer,
    rows: Int,
    columns: Int,
    row_stride: Int,
    column_stride: Int,
    packed_row_stride: Int,
    packed_vector_stride: Int,
    packed_panel_stride: Int,
) -> None:
    """Copies (rows, columns), of which one stride must be 1, and pads each row to whole vectors.

    Vector v of a row goes to panel v // PANEL_VECTORS, at place v % PANEL_VECTORS.
    """
    lanes = target().lanes

    def place(row: Operand, column: Value) -> Pointer:
        vector = column // lanes
        within = vector % PANEL_VECTORS * packed_vector_stride
        return (
            destination
            + vector // PANEL_VECTORS * packed_panel_stride
            + within
            + packed_row_stride * row
        )

    for by_rows in either(column_stride == 1):
        if by_rows:
            for row in loop(0, rows, _ROWS):
                # Past the last row the copy repeats it, which is harmless and needs no branch.
                steps = [minimum(rows - row - 1, step) for step in range(_ROWS)]
                for at in vectors(0, columns):
                    first = place(row, at.offset)
                    for step in steps:
                        value = (source + (row + step) * row_stride)[at]
                        first[Span(step * packed_row_stride, lanes)] = value
            continue
        for column in loop(0, columns, lanes):
            first = place(0, column)
            # Past the last column the loads repeat it, and `exists` zeroes them.
            sources = [
                source + minimum(column + lane, columns - 1) * column_stride
                for lane in range(lanes)
            ]
            exists = Span(column, lanes, minimum(columns - column, lanes))
            whole_rows = rows - rows % _ROWS
            for full in either(columns - column >= lanes):
                for row in loop(0, whole_rows, _ROWS):
                    # Loads put each run of four in its group, so only 4 x 4 shuffles are left.
                    runs = [each[Span(row, _ROWS)] for each in sources]
                    loaded = [concatenate(runs[lane::_ROWS]) for lane in range(_ROWS)]
                    for step, value in enumerate(transpose_groups(loaded)):
                        value = value if full else exists.fill(value, 0.0)
                        first[Span((row + step) * packed_row_stride, lanes)] = value
            for row in loop(whole_rows, rows):
                value = concatenate([each[row] for each in sources])
                first[Span(row * packed_row_stride, lanes)] = exists.fill(value, 0.0)


def pack_rows(
    source: Pointer,
    destination: Pointer,
    rows: Operand,
    columns: Operand,
    strides: tuple[Operand, Operand],
    packed_row_stride: Operand,
) -> None:
    """Packs into plain rows, as the left operand of a product is read."""
    layout = packed_row_stride, target().lanes, panel_columns()
    pack(source, destination, rows, columns, *strides, *layout)


def pack_panels(
    source: Pointer,
    destination: Pointer,
    rows: Operand,
    columns: Operand,
    strides: tuple[Operand, Operand],
    panel_stride: Operand,
) -> None:
    """Packs into panels of (rows, `panel_columns()`), as the right operand is read."""
    layout = panel_columns(), target().lanes, panel_stride
    pack(source, destination, rows, columns, *strides, *layout)
