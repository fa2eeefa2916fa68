"""The two products of a linear layer's backward pass, without the gradient's rows of zeros.

Those are rows of the result for the input's gradient, and terms of the sum for the weight's.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ....jit import Int, Pointer, Split, Team, blocks, kernel, loop, vectors
from ....runtime.recording import empty, only_if
from ....spec.epilogues import Epilogue
from ....spec.quantised import BLOCK
from ..arena import floats_on_stack
from ..tuning import ELEMENT_WORK, STEP_VECTORS, split_for
from .blocked import BlockedLaunch, Workspace, granules
from .blocking import float_kernel, float_kernels, plan_blocked
from .gathering import LeftRows, LeftTerms, ListedRows, RightTerms
from .matrices import Matrix
from .microkernels.int8_weights import block_spans, rotated
from .microkernels.record import MicroKernel
from .partitions import ProductShape, own_partitions
from .sinks import Result, Sink, SinkTensors
from .sources import RightMatrix, Source
from .zero_rows import LiveRows, find_live_rows

# The search takes some microseconds, and reads each dead row once.
_LEAST_WORK = 1 << 25
_LEAST_SIDE = 128
_MOST_SUMS = 1 << 23  # of the live rows, which wait in scratch


def multiply_live_rows(
    team: Team,
    launch: BlockedLaunch,
    left: Matrix,
    live: LiveRows,
    sums: Pointer,
    micro_kernel: MicroKernel,
    right_source: Callable[[Workspace], Source],
) -> None:
    """Emits a kernel's product of the live rows, whose `sums` it stores one after another."""
    shape = launch.partitioning.shape._replace(rows=live.count[0])
    workspace = Workspace(micro_kernel, launch.sizes, launch.scratch.of_thread(team.thread))
    rows = LeftRows(ListedRows(left, live.indices, shape.rows), workspace.left_packer.buffer)
    driver = workspace.driver(
        rows, right_source(workspace), Sink(None, None, sums, shape.columns, ())
    )
    partitioning = launch.partitioning._replace(shape=shape)
    for partition in own_partitions(team, partitioning, granules(micro_kernel)):
        driver.multiply(partition)


@kernel
def _live_rows_kernel(
    team: Team,
    launch: BlockedLaunch,
    left: Matrix,
    right: Matrix,
    live: LiveRows,
    sums: Pointer,
    *,
    micro_kernel: MicroKernel,
) -> None:
    multiply_live_rows(team, launch, left, live, sums, micro_kernel, lambda _: RightMatrix(right))


@kernel
def _spread_kernel(
    team: Team,
    sums: Matrix,
    places: Pointer,
    balance: Pointer | None,
    result: SinkTensors,
    rows: Int,
    columns: Int,
    *,
    epilogue: Epilogue,
) -> None:
    """Gives each row its sums. With a `balance`, they leave a quantised matrix's basis."""
    sink = Sink(*result, columns, epilogue)
    block = floats_on_stack(BLOCK)
    for row in loop(*team.share(rows)):
        own = sums.row(places[row])
        for first, width in blocks(0, columns, BLOCK if balance else columns):
            if balance:
                terms = rotated([own[at] for at in block_spans(first)])
                for at, term in zip(block_spans(0), terms, strict=True):
                    block[at] = term * (balance.view(torch.float32) + first)[at]
            for at in vectors(0, width, joined=STEP_VECTORS):
                sink.put(block[at] if balance else own[at], row * columns, first, at)


def plan_live_rows(
    shape: ProductShape,
    live: LiveRows,
    result: Result,
    product: kernel,
    operands: Callable[[BlockedLaunch, Tensor], tuple[object, ...]],
    itemsize: int,
    balance: Tensor | None = None,
    **constants: object,
) -> None:
    """Plans a kernel that calls `multiply_live_rows`, given its `operands` around the sums."""
    sums = empty((shape.rows, shape.columns), torch.float32)
    micro_kernel = float_kernel(shape, "matmul", splits_depth=False)

    def launch(split: Split, blocking: BlockedLaunch, _: Result) -> None:
        arguments = operands(blocking, sums)
        for candidate in float_kernels("matmul"):  # so that no later size has to wait
            product.build_for(*arguments, micro_kernel=candidate, **constants)
        product(split, *arguments, micro_kernel=micro_kernel, **constants)

    plan_blocked(
        micro_kernel,
        shape,
        Result(None, None, sums),
        launch,
        itemsize=itemsize,
        splits_depth=False,
        may_shrink=True,
    )
    _spread_kernel(
        split_for(sums.numel() * ELEMENT_WORK // 2),
        Matrix(sums, shape.columns),
        live.places,
        balance,
        result.tensors,
        shape.rows,
        result.out.numel() // shape.rows,
        epilogue=result.epilogue,
    )


@kernel
def _live_terms_kernel(
    team: Team,
    launch: BlockedLaunch,
    left: Matrix,
    right: Matrix,
    live: LiveRows,
    out: Pointer,
    *,
    micro_kernel: MicroKernel,
) -> None:
    """Computes out = left[live].T @ right[live]."""
    shape = launch.partitioning.shape._replace(depth=live.count[0])
    workspace = Workspace(micro_kernel, launch.sizes, launch.scratch.of_thread(team.thread))
    driver = workspace.driver(
        LeftTerms(ListedRows(left, live.indices, shape.depth), workspace.left_packer.buffer),
        RightTerms(ListedRows(right, live.indices, shape.depth), workspace.right_packer.panels),
        Sink(None, None, out, shape.columns, ()),
    )
    partitioning = launch.partitioning._replace(shape=shape)
    for partition in own_partitions(team, partitioning, granules(micro_kernel)):
        driver.multiply(partition)


def _matrix(rows: Tensor) -> Matrix:
    return Matrix(rows, rows.stride(0))


def _plan_live_terms(
    shape: ProductShape, left: Tensor, right: Tensor, live: LiveRows, result: Result
) -> None:
    micro_kernel = float_kernel(shape, "matmul", splits_depth=False)

    def launch(split: Split, blocking: BlockedLaunch, _: Result) -> None:
        arguments = blocking, _matrix(left), _matrix(right), live, result.out
        for candidate in float_kernels("matmul"):
            _live_terms_kernel.build_for(*arguments, micro_kernel=candidate)
        _live_terms_kernel(split, *arguments, micro_kernel=micro_kernel)

    plan_blocked(
        micro_kernel,
        shape,
        result,
        launch,
        itemsize=right.itemsize,
        splits_depth=False,
        may_shrink=True,
    )


def plan_skipping(
    left: Tensor, right: Tensor, result: Result, plan_dense: Callable[[], None]
) -> None:
    """Plans a product so that it skips rows of zeros if it finds enough, or else `plan_dense`.

    Only those that lie as a backward pass has them are searched. A forward one would be in vain.
    """
    shape = ProductShape(1, len(left), right.shape[1], len(right))
    _, rows, columns, depth = shape
    is_large = rows * columns * depth >= _LEAST_WORK and min(shape[1:]) >= _LEAST_SIDE
    if not is_large or right.stride(1) != 1 or result.bias is not None:
        return plan_dense()
    if left.stride(1) == 1 and rows * columns <= _MOST_SUMS:
        live = find_live_rows(left)

        def operands(blocking: BlockedLaunch, sums: Tensor) -> tuple[object, ...]:
            return blocking, _matrix(left), _matrix(right), live, sums

        with only_if(live.are_few):
            plan_live_rows(shape, live, result, _live_rows_kernel, operands, right.itemsize)
    elif left.stride(0) == 1 and not result.epilogue:
        live = find_live_rows(left.T, right)
        with only_if(live.are_few):
            _plan_live_terms(shape, left.T, right, live, result)
    else:
        return plan_dense()
    with only_if(live.are_most):
        plan_dense()
