"""The input's gradient of a layer with quantised weights, which it reads where they lie.

    grad @ weight = ((grad @ ((codes - 128) * scales)) @ H) * balance

The gradient is not rounded to 8 bits, so the product runs in float32, or at "high" in int16.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ....jit import (
    FLOAT32,
    INT64,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    ceil_div,
    constant,
    kernel,
    loop,
    maximum,
    minimum,
    routine,
    target,
)
from ....runtime.recording import empty
from ....spec.epilogues import Epilogue
from ....spec.quantised import (
    BLOCK,
    GROUP,
    PANEL_ROWS,
    WORD_TERMS,
    ZERO_CODE,
    QuantisedForm,
    WeightFormat,
    count_blocks,
)
from ..arena import floats_on_stack
from ..copies import as_rows, contiguous_or_none, with_adjacent_columns
from ..gemm.blocked import BlockedLaunch, Workspace
from ..gemm.blocking import WIDEST_BLOCK
from ..gemm.matrices import Extent, Matrix, Panels, Position
from ..gemm.microkernels.int8_weights import QuantisedPanels, groups, line_vectors
from ..gemm.microkernels.record import MicroKernel
from ..gemm.packing import pack_panels
from ..gemm.partitions import ProductShape
from ..gemm.prefetching import Region
from ..gemm.sinks import Result
from ..gemm.skipping import multiply_live_rows, plan_live_rows
from ..gemm.sources import Source
from ..gemm.zero_rows import LiveRows, find_live_rows

__all__ = ["quantised_linear_backward"]

_MOST_TERMS = WIDEST_BLOCK + 3 * GROUP  # of the groups that a block of columns meets


@routine
def _decode_panel(
    panel: Pointer,
    values: Pointer,
    depth: Int,
    first_group: Int,
    stop_group: Int,
    *,
    format: WeightFormat,
) -> None:
    """Writes some groups of a panel's scaled codes as (terms, `PANEL_ROWS`)."""
    lanes = target().lanes
    for group in groups(line_vectors(panel), lanes, depth, format, (first_group, stop_group)):
        own = values + (group.number - first_group) * (GROUP * PANEL_ROWS)
        scales = group.scales()
        for word, codes, _ in group.codes():
            for vector, (words, scale) in enumerate(zip(codes, scales, strict=True)):
                for byte in range(WORD_TERMS):
                    code = (words >> 8 * byte & 0xFF) - ZERO_CODE
                    at = Span((word * WORD_TERMS + byte) * PANEL_ROWS + vector * lanes, lanes)
                    own[at] = code.to(FLOAT32) * scale


@dataclass(frozen=True, eq=False)
class _ScaledCodes(Source):
    """The matrix as a right operand, whose terms are its rows. It fills the packer's `panels`."""

    weights: QuantisedPanels
    depth: Value  # of the matrix, which has so many columns here
    format: WeightFormat
    panels: Callable[[Value], Panels]

    def _groups(self, at: Position, extent: Extent) -> tuple[Value, Value]:
        return at.column // GROUP, ceil_div(at.column + extent.columns, GROUP)

    def read(self, at: Position, extent: Extent) -> Panels:
        panels = self.panels(extent.depth)
        values = floats_on_stack(_MOST_TERMS * PANEL_ROWS)
        decoded = Matrix(values + at.column % GROUP * PANEL_ROWS, constant(1, INT64), PANEL_ROWS)
        end = at.k + extent.depth
        for top in loop(at.k - at.k % PANEL_ROWS, end, PANEL_ROWS):
            panel = self.weights.from_column(top).start
            _decode_panel(panel, values, self.depth, *self._groups(at, extent), format=self.format)
            first = maximum(top, at.k)
            count = minimum(top + PANEL_ROWS, end) - first
            pack_panels(
                decoded.corner(first - top), panels.from_step(first - at.k), count, extent.columns
            )
        return panels

    def region(self, at: Position, extent: Extent) -> Region:
        first, stop = self._groups(at, extent)
        group_bytes = self.format.panel_bytes(GROUP)
        start = self.weights.from_column(at.k).start + first * group_bytes
        runs = ceil_div(extent.depth, PANEL_ROWS)
        return Region(start, runs, (stop - first) * group_bytes, self.weights.panel_bytes)


@kernel
def _backward_kernel(
    team: Team,
    launch: BlockedLaunch,
    grad: Matrix,
    packed: Pointer,
    live: LiveRows,
    sums: Pointer,
    first_row: Int,
    depth: Int,
    *,
    micro_kernel: MicroKernel,
    format: WeightFormat,
) -> None:
    weights = QuantisedPanels.of(packed, depth, format).from_column(first_row)

    def codes(workspace: Workspace) -> Source:
        return _ScaledCodes(weights, depth, format, workspace.right_packer.panels)

    multiply_live_rows(team, launch, grad, live, sums, micro_kernel, codes)


def quantised_linear_backward(
    grad: Tensor,
    packed: Tensor,
    form: QuantisedForm,
    first: int,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
) -> Tensor:
    out = empty((*grad.shape[:-1], form.depth), grad.dtype)
    if not out.numel():
        return out
    rows = with_adjacent_columns(as_rows(grad))
    live = find_live_rows(rows)

    def operands(blocking: BlockedLaunch, sums: Tensor) -> tuple[object, ...]:
        return blocking, Matrix(rows, rows.stride(0)), packed, live, sums, first, form.depth

    shape = ProductShape(1, len(rows), count_blocks(form.depth) * BLOCK, form.rows - first)
    result = Result(None, contiguous_or_none(residual), out, epilogue)
    plan_live_rows(shape, live, result, _backward_kernel, operands, 1, packed, format=form.format)
    return out
