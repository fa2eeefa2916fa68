"""Matrix products of any shape and layout: chooses between the blocked and the thin kernels."""

from collections.abc import Hashable
from functools import cache, partial

import torch
from torch import Tensor

from ....jit import Split, target
from ....spec.epilogues import Epilogue
from ..copies import all_contiguous, contiguous, with_adjacent_columns
from .blocked import BlockedLaunch, gemm_kernel
from .blocking import float_kernel, float_kernels, plan_blocked, product_split
from .matrices import Extent, Matrix, MatrixBatch
from .microkernels.record import MicroKernel
from .microkernels.table import allowed_int16, for_operands
from .partitions import ProductShape
from .sinks import Result, add_parts_kernel
from .skipping import plan_skipping
from .thin import MOST_OUTER_TERMS, outer_kernel, thin_kernel
from .thin_plans import LEAST_THIN_DEPTH, most_thin_rows, plan_thin

# The cost model asks these.
__all__ = ["may_use_int16", "multiplies_in_int16", "multiplies_natively"]

# Rows of these lengths repay their loops, and the terms that make them stay in L1.
_OUTER_COLUMNS = range(128, 2049)


def as_batch(matrices: Tensor) -> MatrixBatch:
    """Describes one or more matrices, after copying them if they have no stride of 1."""
    if 1 not in matrices.stride()[-2:]:
        if matrices.shape[-1] != 1:
            matrices = contiguous(matrices)
        return MatrixBatch(matrices, *(0, *matrices.stride()[:-1], 1)[-3:])
    return MatrixBatch(matrices, *(0, *matrices.stride())[-3:])


def _shape(left: Tensor, right: Tensor) -> ProductShape:
    batches, rows, depth = (1, *left.shape)[-3:]
    return ProductShape(batches, rows, right.shape[-1], depth)


def _micro_kernel(left: Tensor, right: Tensor, operation: str = "matmul") -> MicroKernel:
    """Returns the micro-kernel of a blocked product, under the precision set for `operation`."""
    shape = _shape(left, right)
    exact = for_operands(left.dtype, right.dtype, shape.depth)
    return float_kernel(shape, operation) if exact.kind == "f32" and 0 not in shape else exact


def multiplies_natively(dtype: torch.dtype, depth: int) -> bool:
    """Says whether a product of this dtype runs on an instruction that takes it unwidened."""
    return for_operands(dtype, dtype, depth).instruction.left_dtype is dtype


def may_use_int16(operation: str) -> bool:
    return allowed_int16(operation) is not None


def multiplies_in_int16(left: Tensor, right: Tensor) -> bool:
    return _micro_kernel(left, right).kind == "int16"


def _plan_blocked(left: MatrixBatch, right: MatrixBatch, result: Result, operation: str) -> None:
    micro_kernel = _micro_kernel(left.start, right.start, operation)

    def launch(split: Split, blocking: BlockedLaunch, own: Result) -> None:
        constants = {"micro_kernel": micro_kernel, "epilogue": own.epilogue}
        gemm_kernel(split, blocking, left, right, own.tensors, **constants)

    shape = _shape(left.start, right.start)
    plan_blocked(micro_kernel, shape, result, launch, itemsize=right.start.itemsize)


@cache
def _build_every_route(
    left: torch.dtype,
    right: torch.dtype,
    sink: tuple[torch.dtype | None, ...],
    epilogue: Epilogue,
    operation: str,
    *settings: Hashable,
) -> None:
    """Compiles all the kernels among which sizes choose, so that no later size has to wait.

    The `settings` only key the cache.
    """
    wide = torch.float32
    micro_kernels = {*float_kernels(operation), for_operands(left, right, depth=0)}
    for dtypes, steps in (sink, epilogue), ((None, None, wide), ()):
        for micro_kernel in micro_kernels:
            gemm_kernel.build(wide, left, right, *dtypes, micro_kernel=micro_kernel, epilogue=steps)
        for operands in (left, right), (right, left):
            thin_kernel.build(wide, *operands, *dtypes, epilogue=steps)
    outer_kernel.build(left, right, sink[0], sink[-1])
    add_parts_kernel.build(wide, wide, *sink, epilogue=epilogue)


def multiply_into(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    epilogue: Epilogue = (),
    residual: Tensor | None = None,
    operation: str = "matmul",
) -> Tensor:
    """Plans out = epilogue(left @ right + bias), for two matrices or two equal batches of them.

    `out` is contiguous, and may split its rows over more axes. Each tensor may have its own dtype.
    """
    batches, rows, columns, depth = shape = _shape(left, right)
    if not out.numel():
        return out
    bias, residual = all_contiguous((bias, residual))
    result = Result(bias, residual, out, epilogue)
    settings = target(), may_use_int16(operation)
    _build_every_route(left.dtype, right.dtype, result.dtypes, epilogue, operation, *settings)
    if not depth:
        result.add_up(result.in_parts(0), columns)
        return out

    a, b = as_batch(left), as_batch(right)
    split = product_split(shape)
    has_few_rows = rows <= most_thin_rows(shape, b)
    # A few columns are a few rows of the transpose.
    transposed = ProductShape(batches, columns, rows, depth)
    has_few_columns = columns <= most_thin_rows(transposed, a.transposed())
    has_few_columns &= columns == 1 or depth >= LEAST_THIN_DEPTH
    is_outer = depth == 1 < columns and b.column_stride == 1
    is_outer |= depth <= MOST_OUTER_TERMS and not has_few_rows and columns in _OUTER_COLUMNS
    if is_outer and batches == 1 and not epilogue:
        terms = with_adjacent_columns(right.view(depth, columns))
        operands = Matrix(a.start, a.row_stride, a.column_stride), Matrix(terms, terms.stride(0))
        outer_kernel(split, *operands, bias, out, Extent(rows, columns, depth))
    elif has_few_columns and (columns < rows or not has_few_rows):
        plan_thin(split, transposed, b.transposed(), a.transposed(), result, is_transposed=True)
    elif has_few_rows:
        plan_thin(split, shape, a, b, result)
    elif left.dim() == 2 and operation == "matmul" and _micro_kernel(left, right).kind != "bf16":
        plan_skipping(left, right, result, partial(_plan_blocked, a, b, result, operation))
    else:
        _plan_blocked(a, b, result, operation)
    return out
