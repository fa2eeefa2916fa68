"""The micro-kernel that rounds floats to int16 as it packs them, or else multiplies the floats.

`int16_scaling.py` has the method. Each packer first makes the float32 form of its operand, and
keeps it. If a block or a strip turns out to be unfit for int16, the tile falls back to those.
"""

from typing import NamedTuple

import torch

from .....jit import FLOAT32, Operand, Pointer, Value, either, where
from ...arena import Arena
from ..matrices import Extent, Matrix, Panels
from ..prefetching import Region
from . import exact
from .int16_scaling import BlockScratch, RoundedBlock, count_steps, round_block, round_strip
from .record import Instruction, LeftPacker, MicroKernel, Sample
from .register_tile import Scales, multiply_tiles


class Int16Block(NamedTuple):
    floats: Panels
    rounded: RoundedBlock
    is_fit: Pointer  # to 1.0 or 0.0, in memory since an earlier launch may have packed the block

    def from_column(self, column: Value) -> "Int16Block":
        words, lengths, scales = self.rounded
        rounded = RoundedBlock(words.from_column(column), lengths, scales + column)
        return Int16Block(self.floats.from_column(column), rounded, self.is_fit)


class Int16Strip(NamedTuple):
    floats: Matrix
    words: Matrix
    scales: Pointer
    is_fit: Value  # whether both it and its block are


class StripRounder(LeftPacker):
    """The left packer for strips that are row-major float32 already."""

    def __init__(self, arena: Arena, most: Extent) -> None:
        self._words = arena.matrix(most.rows, count_steps(most.depth))
        self._scales = arena.take(most.rows)

    def pack(self, source: Matrix, extent: Extent, block: Int16Block) -> Int16Strip:
        floats = self.unrounded(source, extent)
        words = self._words.view(torch.int32)
        is_fit = block.is_fit[0] != 0.0
        rows = where(is_fit, extent.rows, 0)
        lengths = block.rounded.lengths
        is_fit &= round_strip(floats, words, lengths, self._scales, rows, extent.depth) != 0
        return Int16Strip(floats, words, self._scales, is_fit)


class _Int16StripPacker(StripRounder):
    def __init__(self, kernel: MicroKernel, arena: Arena, most: Extent) -> None:
        super().__init__(arena, most)
        assert kernel.fallback
        self._floats = exact.StripPacker(kernel.fallback, arena, most)
        self.buffer = self._floats.buffer

    def unrounded(self, source: Matrix, extent: Extent) -> Matrix:
        return self._floats.unrounded(source, extent)


class BlockRounder:
    """The right packer for blocks that are float32 panels already."""

    def __init__(self, arena: Arena, most: Extent) -> None:
        steps = count_steps(most.depth)
        self._words = arena.take(steps * most.columns)
        self._lengths = arena.take(2 * steps)
        self._scales = arena.take(most.columns)
        self._scratch = BlockScratch(arena.take(2 * steps), arena.take(most.columns))
        self._is_fit = arena.take(1)

    def beside(self, floats: Panels, depth: Operand) -> Int16Block:
        """Returns the block that was packed last, given its float32 form."""
        words = Panels.packed(self._words.view(torch.int32), count_steps(depth))
        return Int16Block(floats, RoundedBlock(words, self._lengths, self._scales), self._is_fit)

    def pack(self, source: Panels, extent: Extent, sample: Sample) -> Int16Block:
        block = self.beside(source, extent.depth)
        left, rows = sample()
        is_fit = round_block(source, left, block.rounded, self._scratch, extent._replace(rows=rows))
        block.is_fit[0] = is_fit.to(FLOAT32)
        return block


class _Int16BlockPacker(BlockRounder):
    def __init__(self, kernel: MicroKernel, arena: Arena, most: Extent) -> None:
        super().__init__(arena, most)
        assert kernel.fallback
        self._floats = exact.BlockPacker(kernel.fallback, arena, most)
        self.panels = self._floats.panels

    def block(self, depth: Operand) -> Int16Block:
        return self.beside(self.panels(depth), depth)

    def pack(self, source: Matrix | Panels, extent: Extent, sample: Sample) -> Int16Block:
        return super().pack(self._floats.pack(source, extent, sample), extent, sample)


def _tile(
    kernel: MicroKernel,
    strip: Int16Strip,
    block: Int16Block,
    addend: Matrix,
    product: Matrix,
    extent: Extent,
    upcoming: Region,
) -> None:
    assert kernel.fallback
    for is_fit in either(strip.is_fit):
        if not is_fit:
            kernel.fallback.multiply(strip.floats, block.floats, addend, product, extent, upcoming)
            continue
        multiply_tiles(
            strip.words,
            block.rounded.words,
            addend,
            product,
            Scales(strip.scales, block.rounded.scales),
            extent._replace(depth=count_steps(extent.depth) * kernel.kr),
            upcoming.in_bytes(),
            instruction=kernel.instruction,
            mr=kernel.mr,
            is_column_major=False,
        )


def micro_kernel(instruction: Instruction, mr: int, fallback: MicroKernel) -> MicroKernel:
    return fallback._replace(
        kind="int16",
        instruction=instruction,
        mr=mr,
        left_packer=_Int16StripPacker,
        right_packer=_Int16BlockPacker,
        tile=_tile,
        fallback=fallback,
    )
