"""Micro-kernels whose packers round nothing: float32, bfloat16, and int8 widened to int16.

A packed block is `Panels`, and a packed strip is a `Matrix` of words.
"""

from .....jit import INT64, Operand, Value, constant, target
from ...arena import Arena
from ..matrices import Extent, Matrix, Panels, panel_columns
from ..packing import pack_panels, strip_or_copy, word_dtype
from ..prefetching import Region
from .record import Instruction, MicroKernel, Sample
from .register_tile import Scales, multiply_tiles


class StripPacker:
    """Leaves a strip in place if its rows are words already, and otherwise copies it."""

    def __init__(self, kernel: MicroKernel, arena: Arena, most: Extent) -> None:
        self._kr = kernel.kr
        self.buffer = arena.matrix(most.rows, most.depth // kernel.kr)

    def unrounded(self, source: Matrix, extent: Extent) -> Matrix:
        is_row_major = not isinstance(source.column_stride, Value)
        if is_row_major and source.start.dtype is word_dtype(self._kr):
            return source
        must_copy = constant(1, INT64) != source.column_stride
        must_copy |= source.row_stride % self._kr != 0
        steps = extent.depth // self._kr
        return strip_or_copy(source, self.buffer, extent.rows, steps, must_copy, self._kr)

    def pack(self, source: Matrix, extent: Extent, block: Panels) -> Matrix:
        return self.unrounded(source, extent)


class BlockPacker:
    """Copies a block into panels, unless its source has done so."""

    def __init__(self, kernel: MicroKernel, arena: Arena, most: Extent) -> None:
        self._kr = kernel.kr
        self._buffer = arena.take(most.depth // kernel.kr * most.columns)

    def panels(self, depth: Operand) -> Panels:
        return Panels.packed(self._buffer.view(word_dtype(self._kr)), depth // self._kr)

    block = panels  # what `pack` returned last, for a caller that cannot keep the value

    def pack(self, source: Matrix | Panels, extent: Extent, sample: Sample) -> Panels:
        if isinstance(source, Panels):
            return source
        panels = self.panels(extent.depth)
        pack_panels(source, panels, extent.depth // self._kr, extent.columns, self._kr)
        return panels


def _tile(
    kernel: MicroKernel,
    strip: Matrix,
    block: Panels,
    addend: Matrix,
    product: Matrix,
    extent: Extent,
    upcoming: Region,
    is_column_major: bool = False,
) -> None:
    sum_dtype = kernel.instruction.sum_dtype
    multiply_tiles(
        strip,
        block,
        addend.view(sum_dtype),
        product.view(sum_dtype),
        Scales(),
        extent,
        upcoming.in_bytes(),
        instruction=kernel.instruction,
        mr=kernel.mr,
        is_column_major=is_column_major,
    )


def micro_kernel(kind: str, instruction: Instruction, mr: int) -> MicroKernel:
    nr = panel_columns()
    lanes = target().lanes
    return MicroKernel(kind, instruction, mr, nr, lanes, StripPacker, BlockPacker, _tile)
