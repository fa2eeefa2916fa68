"""One launch for a product whose rows, or whose depth, are cut into groups of any sizes.

The kernel reads the sizes, so a plan serves every way in which tokens are routed to experts.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ....jit import (
    INT64,
    Int,
    Pointer,
    Team,
    Value,
    Variable,
    blocks,
    ceil_div,
    constant,
    either,
    kernel,
    loop,
    maximum,
    minimum,
    target,
    vectors,
    when,
    where,
    zeros,
)
from ....runtime.recording import View, empty, scratch
from ..copies import all_contiguous, fill
from ..tuning import (
    LINE_FLOATS,
    in_pairs,
    may_round,
    padded,
    repays_rounding,
    threads_for,
    tile_rows,
)
from .matrices import Matrix, Strides
from .plans import most_thin_rows, takes_dots, thin_blocking, with_unit_stride
from .sinks import Sink
from .sources import Left, Right
from .splits import Box, Sizes
from .thin import Thin, ThinBlocking
from .tiled import Blocking, multiply_box
from .tiles import bursts_for
from .tiling import blocking_for

__all__ = ["grouped_product"]

_MATRIX_ROWS = 8  # fetching or storing a group's matrix takes as long as multiplying this many rows

Range = tuple[Value, Value]


def _groups(ends: Pointer, count: Value, total: Value) -> Iterator[tuple[Value, Range]]:
    """Each group and its range, which lies within `total` whatever `ends` holds."""
    start = Variable(0)
    for group in loop(0, count):
        stop = minimum(maximum(start.get(), ends[group].to(INT64)), total)
        yield group, (start.get(), stop)
        start.set(stop)


def _own_boxes(
    team: Team, ends: Pointer, count: Value, sizes: tuple[Value, Value, Value], by_depth: Value
) -> Iterator[Box]:
    """The groups' costs are laid end to end, and each thread takes an equal stretch.

    A group that several threads share is cut along the longer axis of its result.
    """
    (rows, columns, depth), zero = sizes, constant(0, INT64)
    total, whole, done = where(by_depth, depth, rows), Variable(0), Variable(0)

    def cost(start: Value, stop: Value) -> Value:
        return where((stop > start) | by_depth, stop - start + _MATRIX_ROWS, 0)

    def part(start: Value, stop: Value, granule: int) -> Range:
        granules = ceil_div(stop - start, granule)
        first, last = (minimum(start + granules * it // own * granule, stop) for it in stretch)
        return first, last

    def unless(condition: Value, usual: Range, other: Range) -> Range:
        return where(condition, other[0], usual[0]), where(condition, other[1], usual[1])

    for _, extent in _groups(ends, count, total):
        whole += cost(*extent)
    for group, extent in _groups(ends, count, total):
        own = cost(*extent) * team.size
        stretch = [minimum(maximum((team.index + it) * whole - done, 0), own) for it in (0, 1)]
        done += own
        with when(stretch[0] < stretch[1]):
            down, across = unless(by_depth, extent, (zero, rows)), (zero, columns)
            is_tall = down[1] - down[0] > columns
            down = unless(is_tall, down, part(*down, tile_rows()))
            across = unless(is_tall, part(*across, LINE_FLOATS), across)
            slab, deep = where(by_depth, group, 0), unless(by_depth, (zero, depth), extent)
            yield Box(group, slab, down, across, deep)


def _clear(out: Matrix, rows: Range, columns: Range) -> None:
    for row in loop(*rows):
        for at in vectors(*columns):
            out.row(row)[at] = zeros(at.lanes)


@kernel
def _grouped_kernel(
    team: Team,
    scratch: Pointer,
    ends: Pointer,
    failed: Pointer,
    left: Pointer,
    right: Pointer,
    bias: Pointer | None,
    out: Pointer,
    count: Int,
    rows: Int,
    columns: Int,
    depth: Int,
    splits_depth: Int,
    thin_rows: Int,
    blocking: Blocking,
    thin: ThinBlocking,
    left_strides: Strides,
    right_strides: Strides,
    *,
    pairs: bool,
    integers: bool,
) -> None:
    """The reference has the shapes. Unless `ends` are running totals, it sets `failed`."""
    own = scratch + team.index * maximum(blocking.scratch_stride, thin.scratch_stride)
    by_depth, is_exact, zero = splits_depth != 0, left.dtype is torch.int8, constant(0, INT64)
    covered = Variable(0)
    for group, (_, stop) in _groups(ends, count, where(by_depth, depth, rows)):
        covered.set(stop)
        with when(failed.exists & (stop != ends[group].to(INT64))):
            failed[0] = constant(1, INT64)
    spare = team.share(where(by_depth, 0, rows - covered))
    _clear(Matrix(out, columns).corner(covered.get()), spare, (zero, columns))

    for box in _own_boxes(team, ends, count, (rows, columns, depth), by_depth):
        a, b = left_strides.matrix(left, zero), right_strides.matrix(right, box.batch)
        sink = Sink(bias, None, out, columns, ()).moved(
            box.slab * rows * columns, box.batch * columns
        )
        top, height = box.rows[0], box.rows[1] - box.rows[0]

        def parts(_: Box, strip: Matrix, block: Pointer) -> tuple[Left, Right, Sink]:
            return Left(a, strip, pairs), Right(b, block, pairs), sink

        with when(box.depth[0] == box.depth[1]):
            _clear(Matrix(sink.out, columns), box.rows, box.columns)
        with when((box.depth[0] < box.depth[1]) & (height > 0)):
            for is_few in [False] if is_exact else either(height <= thin_rows):
                if is_few:
                    product = Thin(own, thin, a.corner(top), b, height, depth)
                    for column, width in blocks(*box.columns, thin.columns):
                        sink.start(own, column, width)
                        product.add(column, width, box.depth, product.sums)
                        sink.finish(product.sums, top, column, height, width)
                    continue
                pace = bursts_for(height, right.dtype.itemsize * (1 + pairs))
                paced = blocking._replace(bursts=where(blocking.bursts > 0, pace, 0))
                places = box._replace(depth=(box.depth[0], box.depth[1] // (1 + pairs)))
                kind = torch.int32 if is_exact else torch.float32
                multiply_box(own, places, paced, parts, pairs, integers, kind)


def grouped_product(
    left: Tensor,
    right: Tensor,
    ends: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    failed: Tensor | None = None,
) -> Tensor:
    (rows, depth), columns, count = left.shape, right.shape[-1], len(ends)
    by_depth, is_exact = right.dim() == 2, left.dtype is torch.int8
    out = empty((count, rows, columns) if by_depth else (rows, columns), dtype)
    if not (out.numel() and count and depth):
        return fill(out)
    (left, left_strides), (right, right_strides) = map(with_unit_stride, (left, right))
    pairs = is_exact or (in_pairs(left.dtype, depth) and right.dtype is left.dtype and not by_depth)
    # The blocks suit a group of the mean size, and serve any other.
    total, matrix = (depth, rows * columns) if by_depth else (rows, depth * columns)
    threads = threads_for(
        (total + _MATRIX_ROWS * (count if by_depth else min(count, rows))) * matrix
    )
    mean = ceil_div(total, count)
    height, places = (rows, mean) if by_depth else (mean, depth // (1 + pairs))
    may_use_int16 = not pairs and right.is_floating_point() and may_round()
    integers = may_use_int16 and repays_rounding(
        height // ceil_div(threads, count), columns, places
    )
    is_staged = dtype.itemsize < 4 or columns % target().lanes != 0
    # Where the groups cut the depth, any of them may have all of it.
    box = Sizes(1, height, padded(columns), depth if by_depth else places)
    blocking = blocking_for(box, threads, is_staged, integers, right.itemsize * (1 + pairs))

    group = Sizes(1, height, columns, depth)
    thin_rows = 0 if by_depth else most_thin_rows(group, right_strides)
    usual = Sizes(1, max(min(height, thin_rows), 1), padded(columns), depth)
    thin = thin_blocking(usual, right_strides, takes_dots(group, right_strides), thin_rows)

    ends, bias = all_contiguous((ends, bias))  # type: ignore[assignment]
    room = scratch(threads * max(blocking[-1], thin[-1]))
    tensors = (
        room,
        ends,
        View(failed, torch.int64),
        left,
        right,
        bias,
        View(out, torch.float32) if is_exact else out,
    )
    if may_use_int16:  # so that no later size has to wait for the compiler
        dtypes = [None if each is None else each.dtype for each in tensors]
        _grouped_kernel.build(*dtypes, pairs=pairs, integers=not integers)
    _grouped_kernel(
        *(threads, *tensors, count, rows, columns, depth, by_depth, thin_rows),
        *(*blocking, *thin, *left_strides, *right_strides),
        pairs=pairs,
        integers=integers,
    )
    return out
