"""What the two kernels for the gradient of 3 x 3 filters share.

Both compute a product of (outputs, depth) by (depth, channels) for each tap, where the depth runs
over pieces of the images. The direct product starts over if any sum is not finite.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from ....jit import (
    Address,
    Span,
    Split,
    Team,
    Value,
    Variable,
    blocks,
    kernel,
    loop,
    target,
    vectors,
    zeros,
)
from ....runtime.recording import empty, only_if
from ..arena import ThreadScratch
from ..copies import zeroed
from ..gemm.matrices import Extent, Range
from ..gemm.partitions import Partitioning, own_partitions
from ..rows.sums import sum_rows_into
from ..tuning import LINE_FLOATS, affordable, even_block, padded
from . import direct
from .grids import Geometry
from .methods import TAPS
from .problems import FilterGradient
from .screening import flag_unless_finite

# Yields (row of the tap, column of the tap, sums), given a block's row and a span of its channels.
TapSums = Callable[[Value, Span], Iterable[tuple[int, int, Value]]]


class FilterBlock(NamedTuple):
    """The outputs and channels whose sums a thread holds at one time, over a range of the depth."""

    first_output: Value
    outputs: Value
    first_channel: Value
    channels: Value
    depth: Range
    depth_part: Value


class GradientLaunch(NamedTuple):
    """The arguments that both kernels take."""

    scratch: ThreadScratch
    failed: Address  # see `screening.py`
    grad: Address
    input: Address
    sums: Address  # (depth parts, outputs, taps, channels)
    geometry: Geometry
    partitioning: Partitioning

    def own_blocks(self, team: Team, outputs: Value, channels: Value) -> Iterator[FilterBlock]:
        """Yields this thread's blocks, which have at most so many outputs and channels."""
        granules = Extent(LINE_FLOATS, LINE_FLOATS, 1)
        for partition in own_partitions(team, self.partitioning, granules):
            for output, height in blocks(*partition.rows, outputs):
                for channel, width in blocks(*partition.columns, channels):
                    part = partition.result_index
                    yield FilterBlock(output, height, channel, width, partition.depth, part)

    def store(self, block: FilterBlock, tap_sums: TapSums) -> None:
        """Stores a block's sums, and checks that they are finite."""
        _, outputs, channels, _ = self.partitioning.shape
        total = Variable(zeros(target().lanes))
        for row in loop(0, block.outputs):
            first_tap = (block.depth_part * outputs + block.first_output + row) * (TAPS * TAPS)
            for at in vectors(0, block.channels):
                for i, j, value in tap_sums(row, at):
                    tap = first_tap + i * TAPS + j
                    (self.sums + tap * channels + block.first_channel)[at] = value
                    total += at.fill(value, 0.0)
        flag_unless_finite(self.failed, total)


def block_side(size: int, limit: int, threads: int) -> int:
    """Returns the outputs or the channels of a block, for a partition that has `size` of them."""
    return even_block(padded(size), affordable(limit, threads), LINE_FLOATS)


def build_gradient(code: kernel, work: FilterGradient) -> None:
    """Compiles the kernel even if this size does without it, so that no later one has to wait."""
    code.build(torch.float32, torch.int64, work.grad.dtype, work.input.dtype, torch.float32)


def plan_gradient(
    code: kernel,
    work: FilterGradient,
    split: Split,
    partitioning: Partitioning,
    sizes: tuple[int, ...],
    scratch_words: int,
) -> None:
    """Launches a kernel with its record of block `sizes`, and adds up the parts of the depth."""
    sums, grad, input, windows = work
    parts = partitioning.parts.depth
    failed = zeroed((1,), torch.int64)
    partial = sums if parts == 1 else empty((parts, sums.numel()), torch.float32)
    split = split.within(partitioning.total)
    scratch = ThreadScratch.allocate(split.threads, scratch_words)
    geometry = Geometry.of(input, grad, windows)
    launch = GradientLaunch(scratch, failed, grad, input, partial, geometry, partitioning)
    code(split, launch, sizes)
    if partial is not sums:
        sum_rows_into(sums, partial)
    with only_if(failed):
        direct.filters_gradient(work)
