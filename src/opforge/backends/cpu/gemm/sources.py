"""Where the driver gets its operands from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from ....jit import ceil_div
from .matrices import Extent, Matrix, Panels, Position, panel_columns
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
class RightPanels(Source):
    """A right operand that is packed already. Unless KR is 1, its depth is not cut into blocks."""

    panels: Panels
    kr: int = 1

    def read(self, at: Position, extent: Extent) -> Panels:
        return self.panels.from_column(at.column).from_step(at.k)

    def region(self, at: Position, extent: Extent) -> Region:
        start, row_stride, panel_stride = self.read(at, extent)
        size = start.dtype.itemsize
        runs = ceil_div(extent.columns, panel_columns())
        return Region(start, runs, extent.depth // self.kr * row_stride * size, panel_stride * size)


@dataclass(frozen=True, eq=False)
class PackedStrip(Source):
    """A left operand that is packed already, for a product that blocks neither rows nor depth."""

    strip: Any

    def read(self, at: Position, extent: Extent) -> Any:
        return self.strip
