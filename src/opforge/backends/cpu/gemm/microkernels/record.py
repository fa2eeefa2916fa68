"""What a micro-kernel is: an instruction, the shape of its register tile, and two packers."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from .....jit import Value
from .....spec.quantised import WeightFormat
from ...arena import Arena
from ..matrices import Extent, Matrix
from ..prefetching import Region

# Returns the first rows of the left operand as floats, and their number. It is traced only if a
# packer calls it.
Sample = Callable[[], tuple[Matrix, Value]]


class Instruction(NamedTuple):
    """A multiply-add on vectors of 32-bit words, each of which holds `kr` terms of an operand.

    `emit(left, right, sums)` adds the products of each lane's terms to that lane's sum.

    An instruction with a `dot` multiplies matrices instead. Each operand has the `kr` terms of two
    rows or columns, and the sums are their 2 x 2 product, row by row.
    """

    name: str
    emit: Callable[[Value, Value, Value], Value]
    kr: int
    left_dtype: torch.dtype
    right_dtype: torch.dtype
    sum_dtype: torch.dtype
    is_native: bool = True  # False if it takes several machine instructions
    saturates: bool = False  # whether two neighbouring products must add up to an int16
    dot: "Instruction | None" = None  # for operands that are not worth bringing into pairs

    def __repr__(self) -> str:
        return self.name


class LeftPacker(Protocol):
    """Brings strips of the left operand into the form that the tile reads."""

    def unrounded(self, source: Matrix, extent: Extent) -> Matrix:
        """Returns the strip with adjacent columns, before anything is rounded to integers."""
        return source

    def pack(self, source: Matrix, extent: Extent, block: Any) -> Any:
        """Returns the packed strip. How it is rounded may depend on the packed right `block`."""


class RightPacker(Protocol):
    """Does the same for blocks of the right operand."""

    def pack(self, source: Any, extent: Extent, sample: Sample) -> Any:
        """Returns the packed block, whose method `from_column` gives its later panels."""


class MicroKernel(NamedTuple):
    """All that the driver needs to know about one way of multiplying.

    The packers are built as `packer(kernel, arena, most)`, and take from the arena what they need
    for operands of at most the `Extent` that is given.
    """

    kind: str
    instruction: Instruction
    mr: int  # the rows of the register tile
    nr: int  # its columns
    column_granule: int  # the tile reads and writes whole multiples of this many columns
    left_packer: Callable[["MicroKernel", Arena, Extent], LeftPacker]
    right_packer: Callable[["MicroKernel", Arena, Extent], RightPacker]
    tile: Callable[..., None]  # see `multiply`
    fallback: "MicroKernel | None" = None  # for the blocks that its packers refuse to round
    weights: WeightFormat | None = None  # if the right operand is a quantised matrix
    streaming_mr: int = 0  # up to so many rows, a second tile streams one panel at a time

    def __repr__(self) -> str:
        """Returns the name by which the kernel cache knows it, such as `f32_fma_4x24`."""
        operands = f"int{self.weights.number}" if self.weights else self.kind
        return f"{operands}_{self.instruction.name}_{self.mr}x{self.nr}"

    @property
    def kr(self) -> int:
        return self.instruction.kr

    @property
    def row_granule(self) -> int:
        """The multiple of rows at which a product is cut. It suits the fallback's tile."""
        return (self.fallback or self).mr

    @property
    def depth_granule(self) -> int:
        """The number of terms in a word of the first copy that the right packer makes.

        A depth, and each block of it, must be a multiple of this.
        """
        return 1 if self.weights else (self.fallback or self).kr

    def multiply(
        self,
        strip: Any,
        block: Any,
        addend: Matrix,
        product: Matrix,
        extent: Extent,
        upcoming: Region,
        **options: bool,
    ) -> None:
        """Computes product = addend + strip @ block, for operands that its packers have returned.

        It covers the extent with register tiles, as BLIS's macro-kernel does. The addend and the
        product have adjacent columns, and 32-bit elements. The addend is typically the product
        itself, or a bias with a row stride of 0. Meanwhile `upcoming` is fetched into L2.
        The only option is `is_column_major`, for a strip of the tiles in `exact.py`.
        """
        self.tile(self, strip, block, addend, product, extent, upcoming, **options)
