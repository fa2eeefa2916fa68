"""A convolution as the tiled product of its patches, with a batch for each group."""

from typing import Any

import torch
from torch import Tensor

from ....jit import INT64, Int, Pointer, Team, Variable, constant, kernel, when
from ....runtime.recording import View
from ....spec.convolution import Windows
from ....spec.epilogues import Epilogue
from ..axes import merged_axes
from ..copies import as_rows, contiguous
from ..gemm.matrices import Matrix, Strides
from ..gemm.plans import multiply_into
from ..gemm.sinks import Result, Sink, parts_kernel
from ..gemm.sources import Left, Right
from ..gemm.splits import Box, Boxes, Sizes
from ..gemm.tiled import Blocking, multiply_boxes
from ..gemm.tiling import gains_by_rounding, plan_tiled
from ..tuning import may_round
from .grids import Correlation, Grid, PixelList, Slide, geometry_of, is_even, is_pointwise
from .patches import LeftPatches, Patches, RightPatches, Rows

OPERATION = "conv"  # as PyTorch's precision settings call it


@kernel
def _direct_kernel(
    team: Team,
    scratch: Pointer,
    input: Pointer,
    filters: Pointer,
    bias: Pointer | None,
    residual: Pointer | None,
    out: Pointer,
    indices: Pointer,
    length: Pointer,
    boxes: Boxes,
    blocking: Blocking,
    grid: Grid,
    out_grid: Grid,
    down: Slide,
    across: Slide,
    channels: Int,
    filter_strides: Strides,
    *,
    integers: bool,
    epilogue: Epilogue,
) -> None:
    """out = patches @ filters, where those are (groups, terms, outputs).

    If `indices` and their `length` exist, it computes only those pixels.
    """
    rows, count = Rows(out_grid, indices), Variable(boxes.rows)
    with when(length.exists):
        count.set(length[0])
    boxes = boxes._replace(rows=count.get())
    sink = Sink(bias, residual, out, boxes.batches * boxes.columns, epilogue, rows)

    def parts(box: Box, strip: Matrix, block: Pointer) -> tuple[LeftPatches, Right, Sink]:
        patches = Patches(input + box.batch * channels, grid, out_grid, down, across, channels)
        right, first = (
            Right(filter_strides.matrix(filters, box.batch), block),
            box.batch * boxes.columns,
        )
        return LeftPatches(patches, rows, strip), right, sink.moved(first, first)

    multiply_boxes(team, scratch, boxes, blocking, parts, False, integers)


@kernel
def _direct_gradient_kernel(
    team: Team,
    scratch: Pointer,
    grad: Pointer,
    input: Pointer,
    sums: Pointer,
    boxes: Boxes,
    blocking: Blocking,
    grid: Grid,
    out_grid: Grid,
    down: Slide,
    across: Slide,
    channels: Int,
    *,
    integers: bool,
) -> None:
    """sums = grad.T @ patches, as (depth_parts, groups, outputs, terms). `grad` has even pixels."""
    sink = Sink(None, None, sums, boxes.columns, ())

    def parts(box: Box, strip: Matrix, block: Pointer) -> tuple[Left, RightPatches, Sink]:
        left = Matrix(grad + box.batch * boxes.rows, constant(1, INT64), out_grid.column_stride)
        patches = Patches(input + box.batch * channels, grid, out_grid, down, across, channels)
        own = sink.moved(box.slab * boxes.rows * boxes.columns)
        return Left(left, strip), RightPatches(patches, block), own

    multiply_boxes(team, scratch, boxes, blocking, parts, False, integers)


def _as_matrices(filters: Tensor) -> Tensor:
    """(groups, terms, outputs), with one of the last two adjacent. Copied only if need be."""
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


def correlate(work: Correlation, only: PixelList | None = None) -> None:
    """Plans a correlation, or `only` some pixels of one whose windows have several taps."""
    (input, filters, windows, result), matrices = work, _as_matrices(work.filters)
    (groups, terms, outputs), out = matrices.shape, result.out
    if groups == 1 and is_pointwise(input, out, windows) and is_even(input) and out.is_contiguous():
        bias, residual, _, epilogue = result
        multiply_into(out, as_rows(input), matrices[0], bias, epilogue, residual, OPERATION)
        return
    sizes = Sizes(groups, out.shape[:3].numel(), outputs, terms)
    may_be_rounded = may_round(OPERATION)
    dtypes = torch.float32, input.dtype, filters.dtype, *result.dtypes, torch.int32, torch.int64
    for each in {False, may_be_rounded}:  # so that no later size has to wait for the compiler
        _direct_kernel.build(*dtypes, integers=each, epilogue=result.epilogue)
    integers = may_be_rounded and gains_by_rounding(sizes, splits_depth=False)

    def launch(threads: int, room: Tensor, _: Result, tiling: tuple[int, ...]) -> None:
        indices, length = only or (None, None)
        listed = View(indices, torch.int32), View(length, torch.int64)
        tensors = room, input, matrices, *result[:3], *listed
        numbers = *tiling, *work.geometry, filters.shape[4], *matrices.stride()
        _direct_kernel(threads, *tensors, *numbers, integers=integers, epilogue=result.epilogue)

    layout: Any = {"place_bytes": filters.itemsize, "splits_depth": False}
    plan_tiled(
        sizes, result, launch, integers=integers, is_even=is_even(out) and not only, **layout
    )


def filters_gradient(sums: Tensor, grad: Tensor, input: Tensor, windows: Windows) -> None:
    """`sums` is contiguous float32, in the shape of the filters. `grad` has even pixels."""
    groups, outputs, *_, channels = sums.shape
    if groups == 1 and is_pointwise(input, grad, windows) and is_even(input):
        multiply_into(sums, as_rows(grad).t(), as_rows(input), operation=OPERATION)
        return
    sizes = Sizes(groups, outputs, sums.shape[2:].numel(), grad.shape[:3].numel())
    may_be_rounded, wide = may_round(OPERATION), torch.float32
    for each in {False, may_be_rounded}:
        _direct_gradient_kernel.build(wide, grad.dtype, input.dtype, wide, integers=each)
    parts_kernel.build(wide, wide, None, None, wide, epilogue=())
    integers = may_be_rounded and gains_by_rounding(sizes)

    def launch(threads: int, room: Tensor, own: Result, tiling: tuple[int, ...]) -> None:
        numbers = *tiling, *geometry_of(input, grad, windows), channels
        _direct_gradient_kernel(threads, room, grad, input, own.out, *numbers, integers=integers)

    result = Result(None, None, sums)
    plan_tiled(sizes, result, launch, integers=integers, place_bytes=input.itemsize)
