"""The blocked product with weights that a loaded program has packed once, and their packing."""

import math

import torch
from torch import Tensor

from ....jit import Int, Pointer, Split, Team, ceil_div, kernel, when
from ....runtime.recording import empty
from ....spec.epilogues import Epilogue
from ..copies import all_contiguous
from ..tuning import ELEMENT_WORK, LINE_FLOATS, threads_for
from .blocked import BlockedLaunch, Workspace, granules
from .blocking import float_kernel, float_kernels, plan_blocked
from .matrices import Extent, MatrixBatch, Panels, panel_columns
from .microkernels.record import MicroKernel
from .packing import pack_panels
from .partitions import ProductShape, own_partitions
from .plans import as_batch
from .sinks import Result, Sink, SinkTensors, add_parts_kernel
from .sources import LeftMatrix, RightPanels

__all__ = ["packed_matmul", "packed_shape", "packed_weights"]


def packed_shape(depth: int, columns: int) -> tuple[int, int, int]:
    """Returns the shape of a packed matrix, which is (panels, depth, the columns of a panel)."""
    return ceil_div(columns, panel_columns()), depth, panel_columns()


@kernel
def _pack_kernel(team: Team, right: MatrixBatch, panels: Pointer, depth: Int, columns: Int) -> None:
    first, stop = team.share(columns, panel_columns())
    with when(first < stop):
        own = Panels.packed(panels, depth).from_column(first)
        pack_panels(right.matrix(0).corner(0, first), own, depth, stop - first)


def packed_weights(right: Tensor) -> Tensor:
    """Packs the right operand of a product. Beyond its last vector, the result is undefined."""
    panels = empty(packed_shape(*right.shape), torch.float32)
    _pack_kernel(threads_for(right.numel() * ELEMENT_WORK), as_batch(right), panels, *right.shape)
    return panels


def panel_granule() -> int:
    """Returns the multiple of columns at which threads may cut packed weights."""
    return math.lcm(panel_columns(), LINE_FLOATS)


def packed_granules(micro_kernel: MicroKernel) -> Extent:
    return granules(micro_kernel)._replace(columns=panel_granule())


@kernel
def _packed_gemm_kernel(
    team: Team,
    launch: BlockedLaunch,
    left: MatrixBatch,
    panels: Pointer,
    result: SinkTensors,
    *,
    micro_kernel: MicroKernel,
    epilogue: Epilogue,
) -> None:
    shape = launch.partitioning.shape
    workspace = Workspace(micro_kernel, launch.sizes, launch.scratch.of_thread(team.thread))
    sink = Sink(*result, shape.columns, epilogue)
    for partition in own_partitions(team, launch.partitioning, packed_granules(micro_kernel)):
        driver = workspace.driver(
            LeftMatrix(left.matrix(0)),
            RightPanels(Panels.packed(panels, shape.depth)),
            sink.moved(partition.result_index * shape.rows * shape.columns),
        )
        driver.multiply(partition)


def multiply_packed(left: Tensor, panels: Tensor, result: Result, operation: str) -> None:
    """Plans a float32 product into a contiguous result, whose last axis is its columns."""
    wide = torch.float32
    for candidate in float_kernels(operation):  # so that no later size has to wait for the compiler
        for dtypes, steps in (result.dtypes, result.epilogue), ((None, None, wide), ()):
            _packed_gemm_kernel.build(
                wide, wide, wide, *dtypes, micro_kernel=candidate, epilogue=steps
            )
    add_parts_kernel.build(wide, wide, *result.dtypes, epilogue=result.epilogue)
    rows, depth = left.shape
    shape = ProductShape(1, rows, result.out.shape[-1], depth)
    micro_kernel = float_kernel(shape, operation)
    matrix = as_batch(left)

    def launch(split: Split, blocking: BlockedLaunch, own: Result) -> None:
        constants = {"micro_kernel": micro_kernel, "epilogue": own.epilogue}
        _packed_gemm_kernel(split, blocking, matrix, panels, own.tensors, **constants)

    plan_blocked(micro_kernel, shape, result, launch, itemsize=4, column_granule=panel_granule())


def packed_matmul(
    left: Tensor,
    panels: Tensor,
    columns: int,
    bias: Tensor | None,
    epilogue: Epilogue,
    residual: Tensor | None,
) -> Tensor:
    out = empty((len(left), columns), left.dtype)
    bias, residual = all_contiguous((bias, residual))
    multiply_packed(left, panels, Result(bias, residual, out, epilogue), "matmul")
    return out
