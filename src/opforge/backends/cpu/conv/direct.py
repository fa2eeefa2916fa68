"""A convolution as the tiled product of its patches, with a batch for each group."""

import torch
from torch import Tensor

from ....jit import INT64, Pointer, Split, Team, Variable, constant, kernel, when
from ....runtime.recording import Reinterpreted
from ....spec.convolution import Windows
from ....spec.epilogues import Epilogue
from ..axes import merged_axes
from ..copies import as_rows, contiguous
from ..gemm.blocked import BlockedLaunch, Workspace, granules
from ..gemm.blocking import float_kernel, float_kernels, plan_blocked
from ..gemm.matrices import Matrix, MatrixBatch, Panels
from ..gemm.microkernels.record import MicroKernel
from ..gemm.partitions import ProductShape, own_partitions
from ..gemm.plans import multiply_into
from ..gemm.prepacked import multiply_packed, packed_granules, panel_granule
from ..gemm.sinks import Result, Sink, SinkTensors, add_parts_kernel
from ..gemm.sources import LeftMatrix, RightMatrix, RightPanels, Source
from ..tuning import LINE_FLOATS
from .grids import Geometry, PixelList, is_even, is_pointwise
from .patches import LeftPatches, Patches, PixelRows, RightPatches
from .problems import Correlation, FilterGradient

OPERATION = "conv"  # as PyTorch's precision settings call it


@kernel
def _direct_kernel(
    team: Team,
    launch: BlockedLaunch,
    patches: Patches,
    filters: MatrixBatch,
    result: SinkTensors,
    only: PixelList,
    *,
    micro_kernel: MicroKernel,
    epilogue: Epilogue,
    is_packed: bool,
) -> None:
    """Computes out = patches @ filters, where the filters are (groups, terms, outputs) or panels.

    If the tensors of `only` exist, it computes only those pixels.
    """
    shape = launch.partitioning.shape
    pixels = Variable(shape.rows)
    with when(only.length.exists):
        pixels.set(only.length[0])
    partitioning = launch.partitioning._replace(shape=shape._replace(rows=pixels.get()))
    rows = PixelRows(patches.geometry.out_grid, only.indices)
    sink = Sink(*result, shape.batches * shape.columns, epilogue, rows)
    workspace = Workspace(micro_kernel, launch.sizes, launch.scratch.of_thread(team.thread))
    cuts = packed_granules(micro_kernel) if is_packed else granules(micro_kernel)
    for partition in own_partitions(team, partitioning, cuts):
        first_output = partition.batch * shape.columns
        right: Source = RightMatrix(filters.matrix(partition.batch))
        if is_packed:
            right = RightPanels(Panels.packed(filters.start, shape.depth))
        driver = workspace.driver(
            LeftPatches(patches.of_group(partition.batch), rows, workspace.left_packer.buffer),
            right,
            sink.moved(first_output, first_output),
        )
        driver.multiply(partition)


@kernel
def _direct_gradient_kernel(
    team: Team,
    launch: BlockedLaunch,
    grad: Pointer,
    patches: Patches,
    sums: Pointer,
    *,
    micro_kernel: MicroKernel,
) -> None:
    """Computes sums = grad.T @ patches, as (depth parts, groups, outputs, terms).

    The pixels of `grad` are evenly spaced.
    """
    shape = launch.partitioning.shape
    grads = Matrix(grad, constant(1, INT64), patches.geometry.out_grid.column_stride)
    sink = Sink(None, None, sums, shape.columns, ())
    workspace = Workspace(micro_kernel, launch.sizes, launch.scratch.of_thread(team.thread))
    for partition in own_partitions(team, launch.partitioning, granules(micro_kernel)):
        driver = workspace.driver(
            LeftMatrix(grads.corner(partition.batch * shape.rows)),
            RightPatches(patches.of_group(partition.batch), workspace.right_packer.panels),
            sink.moved(partition.result_index * shape.rows * shape.columns),
        )
        driver.multiply(partition)


def _as_matrices(filters: Tensor) -> Tensor:
    """Returns (groups, terms, outputs) with one of the last two adjacent, as a view if it can."""
    groups, outputs = filters.shape[:2]
    *others, terms = merged_axes(filters.shape[2:], [filters.stride()[2:]], 1)
    if not others and 1 in (terms.strides[0], filters.stride(1)):
        return filters.as_strided(
            (groups, terms.size, outputs), (filters.stride(0), *terms.strides, filters.stride(1))
        )
    if filters.stride(1) == 1:
        return contiguous(filters.movedim(1, 4)).view(groups, -1, outputs)
    matrices = contiguous(filters)
    size = matrices.numel() // (groups * outputs)
    return matrices.as_strided((groups, size, outputs), (size * outputs, 1, size))


def _is_plain_product(input: Tensor, out: Tensor, windows: Windows) -> bool:
    return is_pointwise(input, out, windows) and is_even(input) and out.is_contiguous()


def _multiply_patches(
    input: Tensor,
    filters: Tensor,
    windows: Windows,
    result: Result,
    only: PixelList | None,
    is_packed: bool,
) -> None:
    out = result.out
    constants = {"epilogue": result.epilogue, "is_packed": is_packed}
    dtypes = torch.float32, input.dtype, filters.dtype, *result.dtypes, torch.int32, torch.int64
    for candidate in float_kernels(OPERATION):  # so that no later size has to wait for the compiler
        _direct_kernel.build(*dtypes, micro_kernel=candidate, **constants)
    groups = 1 if is_packed else len(filters)
    shape = ProductShape(groups, out.shape[:3].numel(), out.shape[3] // groups, filters.shape[1])
    micro_kernel = float_kernel(shape, OPERATION, splits_depth=False)

    def launch(split: Split, blocking: BlockedLaunch, _: Result) -> None:
        _direct_kernel(
            split,
            blocking,
            Patches(input, Geometry.of(input, out, windows), input.shape[3] // groups),
            MatrixBatch(filters, *filters.stride()),
            result.tensors,
            only or PixelList(Reinterpreted(None, torch.int32), Reinterpreted(None, torch.int64)),
            micro_kernel=micro_kernel,
            **constants,
        )

    plan_blocked(
        micro_kernel,
        shape,
        result,
        launch,
        itemsize=filters.itemsize,
        splits_depth=False,
        has_even_rows=is_even(out) and not only,
        column_granule=panel_granule() if is_packed else LINE_FLOATS,
        may_shrink=only is not None,
    )


def correlate(work: Correlation, only: PixelList | None = None) -> None:
    """Plans a correlation, or `only` some pixels of one whose windows have several taps."""
    input, filters, windows, result = work
    matrices = _as_matrices(filters)
    if len(matrices) == 1 and _is_plain_product(input, result.out, windows):
        bias, residual, out, epilogue = result
        multiply_into(out, as_rows(input), matrices[0], bias, epilogue, residual, OPERATION)
    else:
        _multiply_patches(input, matrices, windows, result, only, is_packed=False)


def correlate_packed(panels: Tensor, windows: Windows, input: Tensor, result: Result) -> None:
    """Plans a correlation of one group, whose filters were packed as (terms, outputs)."""
    if _is_plain_product(input, result.out, windows):
        multiply_packed(as_rows(input), panels, result, OPERATION)
    else:
        _multiply_patches(input, panels, windows, result, None, is_packed=True)


def filters_gradient(work: FilterGradient) -> None:
    sums, grad, input, windows = work
    groups, outputs, *_, channels = sums.shape
    if groups == 1 and is_pointwise(input, grad, windows) and is_even(input):
        multiply_into(sums, as_rows(grad).t(), as_rows(input), operation=OPERATION)
        return
    result = Result(None, None, sums)
    add_parts_kernel.build(torch.float32, torch.float32, *result.dtypes, epilogue=())
    dtypes = torch.float32, grad.dtype, input.dtype, torch.float32
    for candidate in float_kernels(OPERATION):
        _direct_gradient_kernel.build(*dtypes, micro_kernel=candidate)
    shape = ProductShape(groups, outputs, sums.shape[2:].numel(), grad.shape[:3].numel())
    micro_kernel = float_kernel(shape, OPERATION)
    patches = Patches(input, Geometry.of(input, grad, windows), channels)

    def launch(split: Split, blocking: BlockedLaunch, own: Result) -> None:
        _direct_gradient_kernel(split, blocking, grad, patches, own.out, micro_kernel=micro_kernel)

    plan_blocked(micro_kernel, shape, result, launch, itemsize=input.itemsize)
