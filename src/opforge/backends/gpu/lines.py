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
    """The block of (outers, block, columns) elements that a program takes at a time."""

    outers: int
    block: int
    columns: int
    vector: int  # divides the length of the axis that is adjacent in memory
    is_whole: bool  # the block covers the width
    warps: int

    def count(self, extents: Extents) -> int:
        """Returns how many tiles cover all lines."""
        return ceil_div(extents.outer, self.outers) * ceil_div(extents.inner, self.columns)


@lru_cache(maxsize=1024)
def tile_for(width: int, inner: int, itemsize: int, budget: Budget) -> Tile:
    """Picks a tile, whatever the outer size. `budget` is the kernel's, for rows in wide vectors."""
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
    outers = elements // (block * columns)
    return Tile(outers, block, columns, vector, is_whole, budget.warps(elements))


def launch_over_lines(kernel: Any, extents: Extents, budget: Budget, *arguments: Any) -> None:
    """Launches a kernel with these arguments, then the extents and its `Tile`.

    The first argument must be a tensor.
    """
    first = arguments[0]
    tile = tile_for(extents.width, extents.inner, first.itemsize, budget)
    launch(kernel, first, tile.count(extents), tile.warps, *arguments, *extents, tile)


class Lines(NamedTuple):
    """The lines of one tile."""

    outers: Block  # their outer indices, as (outers, 1, 1), which is the shape of a row reduction
    first_column: Int
    outer: Int
    width: Int
    inner: Int
    stop: Int  # where a loop over blocks stops


@triton.jit
def lines_of(tile: Int, outer: Int, width: Int, inner: Int, TILE: tl.constexpr) -> Lines:
    # Rounding down changes nothing, but shows the compiler that it may use vectors.
    if TILE.columns == 1:
        width = width // TILE.vector * TILE.vector
        inner = 1
        outer_tile = tile
        first_column = 0
    else:
        inner = inner // TILE.vector * TILE.vector
        strips = (inner - 1) // TILE.columns + 1
        outer_tile = tile // strips
        first_column = (tile % strips).to(inner.dtype) * TILE.columns
    outers = outer_tile.to(outer.dtype) * TILE.outers + tl.arange(0, TILE.outers)[:, None, None]
    stop = 1 if TILE.is_whole else width.to(tl.int64)
    return Lines(outers, first_column, outer, width, inner, stop)


@triton.jit
def block_at(
    start: Int, lines: Lines, TILE: tl.constexpr, outers: Block = None, EVERY: tl.constexpr = 1
) -> Blocks:
    """Returns the 64-bit offsets of a block of the lines, and which of them exist.

    `outers` replaces the lines' own outer indices. `EVERY` keeps only every so many offsets along
    the axis that is adjacent in memory.
    """
    if TILE.columns == 1:
        positions = tl.arange(0, TILE.block // EVERY) * EVERY
        columns = tl.arange(0, 1)
    else:
        positions = tl.arange(0, TILE.block)
        columns = tl.arange(0, TILE.columns // EVERY) * EVERY
    positions = start + positions[None, :, None]
    columns = lines.first_column + columns[None, None, :]
    inside = (lines.outers < lines.outer) & (positions < lines.width) & (columns < lines.inner)
    if outers is None:
        outers = lines.outers
    return (outers.to(tl.int64) * lines.width + positions) * lines.inner + columns, inside


@triton.jit
def features_at(start: Int, lines: Lines, TILE: tl.constexpr) -> Blocks:
    """Returns the offsets of a block of a (width,) tensor, and which of them exist."""
    features = start + tl.arange(0, TILE.block)[None, :, None]
    return features, features < lines.width


@triton.jit
def weights_at(start: Int, weight: Pointer, lines: Lines, TILE: tl.constexpr) -> Block:
    """Loads a block of a (width,) tensor, or returns 1 if that is None."""
    if weight is None:
        return 1.0
    else:
        features, exist = features_at(start, lines, TILE)
        return load(weight + features, exist)


@triton.jit
def per_line(value: tl.constexpr, TILE: tl.constexpr) -> Block:
    return tl.full((TILE.outers, 1, TILE.columns), value, tl.float32)


@triton.jit
def line_sum(terms: Block) -> Block:
    return tl.sum(terms, 1, keep_dims=True)
