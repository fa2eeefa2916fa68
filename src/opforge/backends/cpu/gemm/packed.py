"""A right operand that is packed once and multiplied many times, as a recurrent layer's is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....jit import (
    CACHE_LINE,
    FLOAT32,
    INT64,
    Int,
    Pointer,
    Team,
    Value,
    blocks,
    ceil_div,
    constant,
    either,
    kernel,
    loop,
    maximum,
    minimum,
    target,
    where,
)
from ....jit.foreign import on_stack
from ....runtime.recording import View, scratch
from ..tuning import (
    BLOCK_FLOATS,
    ELEMENT_WORK,
    LINE_FLOATS,
    PANEL_VECTORS,
    deepest_rounded_block,
    padded,
    panel_columns,
    threads_for,
)
from .matrices import Matrix, Panels
from .quantising import Quantised, places
from .sources import strip_stride
from .tiles import Region, multiply

_STRIP_ROWS = 64  # that are rounded at a time


class PackedMatrix:
    """A whole right operand, packed as (panels, depth, `panel_columns()`)."""

    def __init__(self, start: Pointer, vectors: Value, depth: Value, pairs: bool = False) -> None:
        self._start, self._vectors, self._depth, self._pairs = start, vectors, depth, pairs
        # Two blocks must fit where a GEMM keeps one, since the next is fetched meanwhile.
        panels = constant(BLOCK_FLOATS // 2 // panel_columns(), INT64) // maximum(depth, 1)
        self._block = maximum(panels, 1) * PANEL_VECTORS

    def multiply(
        self,
        left: Matrix,
        addend: Matrix,
        product: Matrix,
        rows: Value,
        turn: Value,
        scales: tuple[Pointer, Pointer] | None = None,
    ) -> None:
        """Odd turns take the blocks backwards, and so start on those that are still cached."""
        lanes, panel = target().lanes, panel_columns()
        vectors, depth, size = self._vectors, self._depth, self._block * lanes * self._depth
        backwards = turn % 2 == 1
        for done in loop(0, vectors, self._block):
            # Blocks must begin at a panel either way, so a short last panel counts as a whole one.
            end = where(
                backwards,
                ceil_div(vectors, PANEL_VECTORS) * PANEL_VECTORS - done,
                done + self._block,
            )
            first = maximum(end - self._block, 0)
            block, has_next = self._start + first * lanes * depth, done + self._block < vectors
            multiply(
                left,
                Panels(block, panel, depth * panel),
                addend.corner(0, first * lanes),
                product.corner(0, first * lanes),
                (rows, minimum(end, vectors) - first, depth),
                Region(block + where(backwards, -size, size), has_next.to(INT64), 4 * size, 0),
                self._pairs,
                scales=scales and (scales[0], scales[1] + first * lanes),
            )


class _RoundedLayout:
    """A packed matrix in int16: for each block of its depth, the buffers of a `Quantised`.

    Their one row scale says whether the block is fit for int16.
    """

    def __init__(self, vectors: Any, depth: Any) -> None:
        self.depth = depth
        self._columns = padded(ceil_div(vectors, PANEL_VECTORS) * panel_columns())
        fewest, granule = ceil_div(depth, deepest_rounded_block()), 2 * LINE_FLOATS
        self.block_depth = ceil_div(depth, fewest * granule) * granule
        self.blocks = ceil_div(depth, self.block_depth)
        self._block_floats = sum(Quantised.sizes(1, self.block_depth, self._columns))
        self.size = self.blocks * self._block_floats

    def block(
        self, floats: Pointer, rounded: Pointer, index: Value
    ) -> tuple[Panels, Quantised, Value]:
        """In both forms, and its depth."""
        k, panel = index * self.block_depth, panel_columns()
        quantised, _ = Quantised.at(
            rounded + index * self._block_floats, 1, self.block_depth, self._columns
        )
        return (
            Panels(floats + k * panel, panel, self.depth * panel),
            quantised,
            minimum(self.depth - k, self.block_depth),
        )


@kernel
def _round_kernel(
    team: Team, floats: Pointer, rounded: Pointer, count: Int, stride: Int, vectors: Int, depth: Int
) -> None:
    layout, no_rows = _RoundedLayout(vectors, depth), constant(0, INT64)
    for task in loop(*team.share(count * layout.blocks)):
        matrix, index = task // layout.blocks, task % layout.blocks
        block, own, terms = layout.block(
            floats + matrix * stride, rounded + matrix * layout.size, index
        )
        own.row_scales[0] = own.take_right(block, Matrix(floats, 0), no_rows, terms, vectors).to(
            FLOAT32
        )


def round_packed(
    floats: Tensor, count: int, stride: int, vectors: int, depth: int, repays: bool
) -> View:
    """For `count` packed matrices that lie `stride` apart. Unless it `repays`, the address 0."""
    _round_kernel.build(torch.float32, torch.float32)
    if not (repays and depth):
        return View(None, torch.float32)
    layout = _RoundedLayout(vectors, depth)
    rounded = scratch(count * layout.size)
    threads = min(threads_for(rounded.numel() * ELEMENT_WORK), count * layout.blocks)
    _round_kernel(threads, floats, rounded, count, stride, vectors, depth)
    return View(rounded, torch.float32)


class _RoundedMatrix:
    """`PackedMatrix` in int16, for `vectors` of its columns from `first`, which begins a panel."""

    def __init__(
        self,
        floats: Pointer,
        rounded: Pointer,
        layout: _RoundedLayout,
        first: Value,
        vectors: Value,
    ) -> None:
        self._starts, self._layout, self._first, self._vectors = (
            (floats, rounded),
            layout,
            first,
            vectors,
        )
        stride = strip_stride(places(deepest_rounded_block()))
        strip = on_stack(_STRIP_ROWS * (stride + 1) // 2, CACHE_LINE).view(torch.float32)
        self._strip = Matrix(strip, stride)

    def multiply(
        self, left: Matrix, addend: Matrix, product: Matrix, rows: Value, turn: Value
    ) -> None:
        layout, first, vectors = self._layout, self._first, self._vectors
        for done in loop(0, layout.blocks):
            index = where(turn % 2 == 1, layout.blocks - 1 - done, done)
            block, shared, depth = layout.block(*self._starts, index)
            own = shared.from_column(first, depth)._replace(
                left=self._strip, row_scales=self._strip.row(_STRIP_ROWS)
            )
            words = PackedMatrix(own.right, vectors, places(depth))
            for row, height in blocks(0, rows, _STRIP_ROWS):
                strip, after = left.corner(row, index * layout.block_depth), product.corner(row)
                before = after.unless(done == 0, addend.corner(row))
                for rounds in either(
                    own.take_left(strip, height, depth, shared.row_scales[0] != 0.0)
                ):
                    if rounds:
                        words.multiply(
                            own.left,
                            before,
                            after,
                            height,
                            turn,
                            (own.row_scales, own.column_scales),
                        )
                    else:
                        floats = block._replace(start=block.start + first * layout.depth)
                        multiply(
                            strip,
                            floats,
                            before,
                            after,
                            (height, vectors, depth),
                            Region(floats.start, 0, 0, 0),
                        )


def multiplier(
    floats: Pointer,
    rounded: Pointer | None,
    index: Value,
    whole: tuple[Value, Value],
    part: tuple[Value, Value],
    pairs: bool = False,
) -> Callable[..., None]:
    """`PackedMatrix.multiply` for a `part` (first column, vectors) of a `whole` (vectors, depth).

    `rounded` is from `round_packed`. If it exists, it has this matrix at `index`.
    """

    def multiply_by(*arguments: Any) -> None:
        for rounds in either(rounded.exists) if rounded else [False]:
            if rounded and rounds:
                layout = _RoundedLayout(*whole)
                _RoundedMatrix(floats, rounded + index * layout.size, layout, *part).multiply(
                    *arguments
                )
            else:
                PackedMatrix(floats + part[0] * whole[1], part[1], whole[1], pairs).multiply(
                    *arguments
                )

    return multiply_by
