"""Tiles of an (outer, width, inner) tensor, for kernels that reduce along its middle axis.

A line is a row if inner is 1, and otherwise a column. A program takes several short lines or one
long one, and a kernel writes its formula once, as passes over the blocks of its lines. When one
block is the whole line the loops vanish, the compiler merges the passes' loads and what they
compute alike, and the line is read once.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ...spec.extents import Extents
from . import tuning
from .devices import launch
from .language import Block, Blocks, Int, Pointer, load
from .tuning import Budget, ceil_div, power_of_two

SIZES = "outer", "width", "inner"  # no kernel is compiled for their values, only for its `Tile`


class Tile(NamedTuple):
    """A program's (slabs, block, columns) of the tensor at a time, and how it may access them."""

    slabs: int
    block: int
    columns: int
    vector: int  # divides the length of the axis that is adjacent in memory
    is_whole: bool  # the block covers the width
    warps: int

    def count(self, extents: Extents) -> int:
        """How many cover all lines."""
        return ceil_div(extents.outer, self.slabs) * ceil_div(extents.inner, self.columns)


@lru_cache(maxsize=1024)
def tile_for(width: int, inner: int, itemsize: int, budget: Budget) -> Tile:
    """`budget` is the kernel's own, for rows in wide vectors. The number of slabs has no say."""
    vector = math.gcd((width if inner == 1 else inner) or 1, tuning.VECTOR_BYTES // itemsize)
    if vector < tuning.NARROW_VECTOR:
        budget = tuning.NARROW_ROWS if inner == 1 else tuning.NARROW_STRIPS
    elif inner > 1:
        budget = tuning.STRIPS
    block = power_of_two(width)
    columns = min(power_of_two(inner), max(tuning.STRIP_COLUMNS, budget.least // block))
    is_whole = block * columns <= budget.held
    elements = max(block * columns, budget.least) if is_whole else budget.looped
    block = min(block, elements // columns)
    slabs = elements // (block * columns)
    return Tile(slabs, block, columns, vector, is_whole, budget.warps(elements))


def launch_over_lines(kernel: Any, extents: Extents, budget: Budget, *arguments: Any) -> None:
    """The kernel takes these arguments, the first a tensor, and then the extents and its `Tile`."""
    first = arguments[0]
    tile = tile_for(extents.width, extents.inner, first.itemsize, budget)
    launch(kernel, first, tile.count(extents), tile.warps, *arguments, *extents, tile)


class Lines(NamedTuple):
    """Those of one tile."""

    slabs: Block  # (slabs, 1, 1), as a reduction along rows is shaped
    first_column: Int
    outer: Int
    width: Int
    inner: Int
    reach: Int  # where a loop over blocks stops


@triton.jit
def lines_of(tile: Int, outer: Int, width: Int, inner: Int, TILE: tl.constexpr) -> Lines:
    # Rounding down changes nothing, but shows the compiler that it may use vectors.
    if TILE.columns == 1:
        width, inner, slab, first_column = width // TILE.vector * TILE.vector, 1, tile, 0
    else:
        inner = inner // TILE.vector * TILE.vector
        strips = (inner - 1) // TILE.columns + 1
        slab, first_column = tile // strips, (tile % strips).to(inner.dtype) * TILE.columns
    slabs = slab.to(outer.dtype) * TILE.slabs + tl.arange(0, TILE.slabs)[:, None, None]
    reach = 1 if TILE.is_whole else width.to(tl.int64)
    return Lines(slabs, first_column, outer, width, inner, reach)


@triton.jit
def block_at(
    start: Int, lines: Lines, TILE: tl.constexpr, slabs: Block = None, EVERY: tl.constexpr = 1
) -> Blocks:
    """The 64-bit offsets of a block of the lines, and which of them exist.

    `slabs` takes them from elsewhere. `EVERY` thins them along the axis that is adjacent in memory.
    """
    if TILE.columns == 1:
        places, columns = tl.arange(0, TILE.block // EVERY) * EVERY, tl.arange(0, 1)
    else:
        places, columns = tl.arange(0, TILE.block), tl.arange(0, TILE.columns // EVERY) * EVERY
    places, columns = start + places[None, :, None], lines.first_column + columns[None, None, :]
    inside = (lines.slabs < lines.outer) & (places < lines.width) & (columns < lines.inner)
    if slabs is None:
        slabs = lines.slabs
    return (slabs.to(tl.int64) * lines.width + places) * lines.inner + columns, inside


@triton.jit
def features_at(start: Int, lines: Lines, TILE: tl.constexpr) -> Blocks:
    """The offsets of a block of a (width,) tensor, and which of them exist."""
    features = start + tl.arange(0, TILE.block)[None, :, None]
    return features, features < lines.width


@triton.jit
def weights_at(start: Int, weight: Pointer, lines: Lines, TILE: tl.constexpr) -> Block:
    """A block of a (width,) tensor, or 1 if that is None."""
    if weight is None:
        return 1.0
    else:
        features, exist = features_at(start, lines, TILE)
        return load(weight + features, exist)


@triton.jit
def per_line(value: tl.constexpr, TILE: tl.constexpr) -> Block:
    return tl.full((TILE.slabs, 1, TILE.columns), value, tl.float32)


@triton.jit
def line_sum(terms: Block) -> Block:
    return tl.sum(terms, 1, keep_dims=True)
