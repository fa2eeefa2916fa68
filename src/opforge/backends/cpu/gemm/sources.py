"""Where the driver gets its operands from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from .matrices import Extent, Matrix, Position
from .prefetching import Region


class Source(ABC):
    """An operand of a product. A left one is (rows, depth), and a right one (depth, columns)."""

    @abstractmethod
    def read(self, at: Position, extent: Extent) -> Any:
        """Returns a part of the operand, either for a packer or in the packed form."""

    def region(self, at: Position, extent: Extent) -> Region:
        """Returns the memory that is worth fetching ahead of `read`."""
        return Region.empty()


@dataclass(frozen=True, eq=False)
class LeftMatrix(Source):
    matrix: Matrix

    def read(self, at: Position, extent: Extent) -> Matrix:
        return self.matrix.corner(at.row, at.k)

    def region(self, at: Position, extent: Extent) -> Region:
        return Region.of(self.read(at, extent), extent.rows, extent.depth)


@dataclass(frozen=True, eq=False)
class RightMatrix(Source):
    matrix: Matrix

    def read(self, at: Position, extent: Extent) -> Matrix:
        return self.matrix.corner(at.k, at.column)

    def region(self, at: Position, extent: Extent) -> Region:
        return Region.of(self.read(at, extent), extent.depth, extent.columns)


@dataclass(frozen=True, eq=False)
class PackedStrip(Source):
    """A left operand that is packed already, for a product that blocks neither rows nor depth."""

    strip: Any

    def read(self, at: Position, extent: Extent) -> Any:
        return self.strip
