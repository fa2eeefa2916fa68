"""One launch for a product whose rows, or whose depth, are cut into groups of any sizes.

The kernel reads the sizes, so a plan serves every way in which tokens are routed to experts.
"""

import torch
from torch import Tensor

from ....jit import (
    INT64,
    Pointer,
    Team,
    Variable,
    blocks,
    ceil_div,
    constant,
    either,
    kernel,
    loop,
    vectors,
    when,
    where,
    zeros,
)
from ....runtime.recording import Reinterpreted, empty
from ..arena import ThreadScratch
from ..copies import all_contiguous, fill
from ..tuning import int16_pays, padded, split_for
from .blocked import BlockSizes, Workspace, granules
from .blocking import block_sizes
from .groups import GroupCosts, Groups, own_partitions, split_groups
from .matrices import Extent, Matrix, MatrixBatch, Range
from .microkernels.record import MicroKernel
from .microkernels.table import allowed_int16, exact_int8, for_operands, select
from .partitions import ProductShape
from .plans import as_batch
from .prefetching import bursts_for
from .sinks import Sink, SinkTensors
from .sources import LeftMatrix, RightMatrix
from .thin import ThinBlocks, ThinProduct, ThinWorkspace
from .thin_plans import most_thin_rows, takes_dots, thin_blocks

__all__ = ["grouped_product"]

_COSTS = GroupCosts(matrix_rows=8, row_weight=1)


def _clear(out: Matrix, rows: Range, columns: Range) -> None:
    for row in loop(*rows):
        for at in vectors(*columns):
            out.row(row)[at] = zeros(at.lanes)


@kernel
def _grouped_kernel(
    team: Team,
    scratch: ThreadScratch,
    groups: Groups,
    failed: Pointer,
    left: MatrixBatch,
    right: MatrixBatch,
    result: SinkTensors,
    extent: Extent,
    sizes: BlockSizes,
    thin: ThinBlocks,
    *,
    micro_kernel: MicroKernel,
) -> None:
    """Computes what the reference does, and sets `failed` unless `ends` are running totals."""
    rows, columns, depth = extent
    own = scratch.of_thread(team.thread)
    covered = Variable(0)
    for group, (_, stop) in groups.ranges(extent):
        covered.set(stop)
        with when(failed.exists & (stop != groups.ends[group].to(INT64))):
            failed[0] = constant(1, INT64)
    unused_rows = team.share(where(groups.cuts_depth != 0, 0, rows - covered))
    all_columns = constant(0, INT64), columns
    _clear(Matrix(result.out, columns).corner(covered.get()), unused_rows, all_columns)

    for partition in own_partitions(team, groups, extent, granules(micro_kernel), _COSTS):
        a, b = left.matrix(0), right.matrix(partition.batch)
        first_element = partition.result_index * rows * columns
        sink = Sink(*result, columns, ()).moved(first_element, partition.batch * columns)
        top, bottom = partition.rows
        height = bottom - top
        has_terms = partition.depth[0] < partition.depth[1]
        with when(~has_terms):
            _clear(Matrix(sink.out, columns), partition.rows, partition.columns)
        with when(has_terms & (height > 0)):
            is_exact = a.start.dtype is torch.int8  # for which there is no thin kernel
            for is_thin in [False] if is_exact else either(height <= thin.most_rows):
                if is_thin:
                    buffers = ThinWorkspace(thin, own)
                    product = ThinProduct(buffers, a.corner(top), b, height, depth)
                    for column, width in blocks(*partition.columns, thin.nc):
                        sink.start(buffers.bias_row, column, width)
                        product.multiply(column, width, partition.depth, buffers.sums)
                        sink.finish(buffers.sums, top, column, height, width)
                    continue
                word_bytes = b.start.dtype.itemsize * micro_kernel.depth_granule
                bursts = bursts_for(height // micro_kernel.row_granule, word_bytes)
                paced = sizes._replace(bursts=where(sizes.bursts > 0, bursts, 0))
                workspace = Workspace(micro_kernel, paced, own)
                workspace.driver(LeftMatrix(a), RightMatrix(b), sink).multiply(partition)


def _candidates(left: Tensor, right: Tensor) -> list[MicroKernel]:
    """Returns the micro-kernel that rounds nothing, and after it int16's if that is allowed."""
    if left.dtype is torch.int8:
        return [exact_int8()]
    cuts_depth = right.dim() == 2  # into groups that may have an odd number of terms
    exact = select(torch.float32)
    if not cuts_depth:
        exact = for_operands(left.dtype, right.dtype, left.shape[1])
    int16 = allowed_int16() if exact.kind == "f32" and right.is_floating_point() else None
    return [exact, int16] if int16 else [exact]


def grouped_product(
    left: Tensor,
    right: Tensor,
    ends: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    failed: Tensor | None = None,
) -> Tensor:
    rows, columns, depth = extent = Extent(len(left), right.shape[-1], left.shape[1])
    count = len(ends)
    cuts_depth = right.dim() == 2
    out = empty((count, rows, columns) if cuts_depth else (rows, columns), dtype)
    if not (out.numel() and count and depth):
        return fill(out)
    a, b = as_batch(left), as_batch(right)

    # The blocks suit a group of the mean size, and serve any other.
    if cuts_depth:
        work = (depth + _COSTS.matrix_rows * count) * rows * columns
        mean = extent._replace(depth=ceil_div(depth, count))
    else:
        work = (rows + _COSTS.matrix_rows * min(count, rows)) * depth * columns
        mean = extent._replace(rows=ceil_div(rows, count))
    split = split_groups(split_for(work), count)
    threads = split.threads
    candidates = _candidates(left, right)
    repays = int16_pays(mean.rows // ceil_div(threads, count), columns, mean.depth)
    micro_kernel = candidates[-1 if repays else 0]
    is_staged = dtype.itemsize < 4 or columns % micro_kernel.column_granule != 0
    # Where the groups cut the depth, any of them may have all of it.
    usual = Extent(mean.rows, padded(columns), depth)
    sizes = block_sizes(micro_kernel, usual, threads, is_staged, right.itemsize)

    group = ProductShape(1, mean.rows, columns, depth)
    thin_rows = 0 if cuts_depth else most_thin_rows(group, b)
    usual = usual._replace(rows=max(min(mean.rows, thin_rows), 1))
    thin = thin_blocks(usual, b, takes_dots(group, b), thin_rows)

    words = max(Workspace(micro_kernel, sizes).size, ThinWorkspace(thin).size)
    own_ends, own_bias = all_contiguous((ends, bias))
    # The sink moves exact int32 sums as if they were floats, which keeps their bits.
    sums = Reinterpreted(out, torch.float32) if dtype is torch.int32 else out
    arguments = (
        ThreadScratch.allocate(threads, words),
        Groups(own_ends, count, cuts_depth),
        Reinterpreted(failed, torch.int64),
        a,
        b,
        SinkTensors(own_bias, None, sums),
        extent,
        sizes,
        thin,
    )
    for candidate in candidates:  # so that no later size has to wait for the compiler
        _grouped_kernel.build_for(*arguments, micro_kernel=candidate)
    _grouped_kernel(split, *arguments, micro_kernel=micro_kernel)
    return out
