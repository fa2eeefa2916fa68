"""Layer norm over the rows of a contiguous tensor. RMS norm is the same without the means."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.extents import Extents
from . import devices, tuning
from .devices import dense, launch
from .language import Block, Blocks, Float, Int, Pointer, Pointers, load, loop, rounded, store
from .lines import (
    SIZES,
    Lines,
    Tile,
    block_at,
    features_at,
    launch_over_lines,
    line_sum,
    lines_of,
    per_line,
    tile_for,
    weights_at,
)
from .tuning import FIVE_VALUES, SUM_COLUMNS, SUM_ROWS, SUM_WARPS, TWO_VALUES, ceil_div


@triton.jit
def _input_at(
    at: Block, inside: Block, input: Pointer, residual: Pointer, summed: Pointer
) -> Block:
    """Loads what is normalised: the input, or its sum with the residual, rounded as if stored."""
    x = load(input + at, inside)
    if residual is not None:
        x = rounded(x + load(residual + at, inside), summed.dtype.element_ty).to(tl.float32)
    return x


@triton.jit(do_not_specialize=SIZES)
def _layer_norm_forward_kernel(
    input: Pointer,
    residual: Pointer,
    weight: Pointer,
    bias: Pointer,
    output: Pointer,
    summed: Pointer,
    means: Pointer,
    rstds: Pointer,
    eps: Float,
    outer: Int,
    width: Int,
    inner: Int,
    TILE: tl.constexpr,
) -> None:
    """Normalises the rows of an (outer, width) input.

    The statistics are (outer,), and the parameters (width,). The parameters and the means may be
    None. So may the residual, with its `summed`.
    """
    lines = lines_of(tl.program_id(0), outer, width, inner, TILE)
    estimate = per_line(0, TILE)
    correction = per_line(0, TILE)
    mean_square = per_line(0, TILE)
    if means is not None:
        for start in loop(0, lines.stop, TILE.block):
            at, inside = block_at(start, lines, TILE)
            estimate += line_sum(_input_at(at, inside, input, residual, summed))
        estimate /= width
    # Far from zero the mean's own rounding shows, so a correction is summed beside the squares.
    for start in loop(0, lines.stop, TILE.block):
        at, inside = block_at(start, lines, TILE)
        deviation = tl.where(inside, _input_at(at, inside, input, residual, summed) - estimate, 0)
        if means is not None:
            correction += line_sum(deviation) / width
        mean_square += line_sum(deviation * deviation) / width
    variance = mean_square - correction * correction
    rstd = tl.rsqrt(tl.where(variance < 0, 0, variance) + eps)
    for start in loop(0, lines.stop, TILE.block):
        at, inside = block_at(start, lines, TILE)
        features, exist = features_at(start, lines, TILE)
        x = _input_at(at, inside, input, residual, summed)
        y = (x - estimate - correction) * rstd * weights_at(start, weight, lines, TILE)
        if bias is not None:
            y += load(bias + features, exist)
        store(output + at, y, inside)
        if summed is not None:
            store(summed + at, x, inside)
    if means is not None:
        store(means + lines.outers, estimate + correction, lines.outers < lines.outer)
    store(rstds + lines.outers, rstd, lines.outers < lines.outer)


@triton.jit
def _factors(start: Int, saved: Pointers, lines: Lines, TILE: tl.constexpr) -> Blocks:
    """Returns a block's dy and xh = (x - mean) rstd, and its rows' rstd."""
    grad_output, input, rstds = saved[:3]
    at, inside = block_at(start, lines, TILE)
    x = load(input + at, inside)
    rstd = load(rstds + lines.outers, lines.outers < lines.outer)
    if len(saved) == 4:
        x -= load(saved[3] + lines.outers, lines.outers < lines.outer)
    return load(grad_output + at, inside), tl.where(inside, x * rstd, 0), rstd


@triton.jit(do_not_specialize=SIZES)
def _row_sums_kernel(
    row_sums: Pointer,
    saved: Pointers,
    weight: Pointer,
    outer: Int,
    width: Int,
    inner: Int,
    TILE: tl.constexpr,
) -> None:
    """Writes sum(q) and sum(q xh) to `row_sums`, (outer, 2), for rows too long for registers."""
    lines = lines_of(tl.program_id(0), outer, width, inner, TILE)
    sum_q = per_line(0, TILE)
    sum_q_xh = per_line(0, TILE)
    for start in loop(0, lines.stop, TILE.block):
        dy, xh, _ = _factors(start, saved, lines, TILE)
        q = dy * weights_at(start, weight, lines, TILE)
        sum_q = sum_q + line_sum(q)
        sum_q_xh = sum_q_xh + line_sum(q * xh)
    store(row_sums + 2 * lines.outers, sum_q, lines.outers < lines.outer)
    store(row_sums + 2 * lines.outers + 1, sum_q_xh, lines.outers < lines.outer)


@triton.jit(do_not_specialize=["parts", *SIZES])
def _layer_norm_backward_kernel(
    saved: Pointers,
    weight: Pointer,
    row_sums: Pointer,
    grad_summed: Pointer,
    grad_input: Pointer,
    weight_partials: Pointer,
    bias_partials: Pointer,
    parts: Int,
    outer: Int,
    width: Int,
    inner: Int,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes dx = rstd (q - mean(q) - xh mean(q xh)), for xh = (x - mean) rstd, q = dy weight.

    `saved` has dy and x, (outer, width), then rstd and the mean. Without the mean, mean(q) drops
    out. A program takes one block of columns in one of `parts` parts of the rows, and the partials,
    (parts, width), receive its sums of dy xh and of dy. `grad_summed` is added to dx. It, the
    weight and any result may be None, and `row_sums` is None for whole rows.
    """
    part = tl.program_id(0) % parts
    start = 0
    if not TILE.is_whole:
        start = (tl.program_id(0) // parts).to(tl.int64) * TILE.block
    first = lines_of(part, outer, width, inner, TILE)
    w = weights_at(start, weight, first, TILE)
    weight_sums = tl.full((TILE.outers, TILE.block, 1), 0, tl.float32)
    bias_sums = weight_sums
    for tile in loop(part.to(tl.int64), (outer - 1) // TILE.outers + 1, parts, num_stages=STAGES):
        lines = lines_of(tile, outer, width, inner, TILE)
        dy, xh, rstd = _factors(start, saved, lines, TILE)
        weight_sums = weight_sums + dy * xh
        bias_sums = bias_sums + dy
        if grad_input is not None:
            q = dy * w
            if TILE.is_whole:
                sum_q = line_sum(q)
                sum_q_xh = line_sum(q * xh)
            else:
                sum_q = load(row_sums + 2 * lines.outers, lines.outers < lines.outer)
                sum_q_xh = load(row_sums + 2 * lines.outers + 1, lines.outers < lines.outer)
            at, inside = block_at(start, lines, TILE)
            if len(saved) == 4:
                q -= sum_q / width
            dx = rstd * (q - xh * (sum_q_xh / width))
            if grad_summed is not None:
                dx += load(grad_summed + at, inside)
            store(grad_input + at, dx, inside)
    # A sum that is not stored is never computed, and so takes no registers.
    features, exist = features_at(start, first, TILE)
    own = part.to(tl.int64) * first.width + features
    if weight_partials is not None:
        store(weight_partials + own, tl.sum(weight_sums, 0, keep_dims=True), exist)
    if bias_partials is not None:
        store(bias_partials + own, tl.sum(bias_sums, 0, keep_dims=True), exist)


@triton.jit(do_not_specialize=["parts"])
def _parameter_sums_kernel(
    partials: Pointers,
    grads: Pointers,
    parts: Int,
    width: Int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds up each (parts, width) tensor into its gradient, always in the same order."""
    features = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    for which in tl.static_range(len(grads)):
        sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for first in loop(0, parts, ROWS):
            rows = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
            inside = (rows < parts) & (features < width)
            sums += load(partials[which] + rows * width + features, inside)
        store(grads[which] + features, tl.sum(sums, 0), features < width)


def layer_norm_forward(
    input: Tensor,
    axes: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    centres: bool = True,
) -> tuple[Tensor, ...]:
    dtype = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
    output = devices.empty(input, input.shape, dtype)
    summed = None if residual is None else devices.empty(input, input.shape, dtype)
    reduced = (*input.shape[: input.dim() - axes], *[1] * axes)
    mean = devices.empty(input, reduced, torch.float32) if centres else None
    rstd = devices.empty(input, reduced, torch.float32)
    arguments = *dense(input, residual, weight, bias), output, summed, mean, rstd, eps
    launch_over_lines(
        _layer_norm_forward_kernel, Extents.of_rows(input.shape, axes), TWO_VALUES, *arguments
    )
    return tuple(result for result in (output, mean, rstd, summed) if result is not None)


def _row_sums(
    saved: tuple[Tensor, ...], weight: Tensor | None, extents: Extents, tile: Tile
) -> Tensor:
    sums = devices.empty(saved[0], (extents.outer, 2), torch.float32)
    launch(
        _row_sums_kernel, sums, tile.count(extents), tile.warps, sums, saved, weight, *extents, tile
    )
    return sums


def _add_up(partials: Sequence[Tensor | None], grads: Sequence[Tensor | None]) -> None:
    wanted = [
        tuple(tensor for tensor in group if tensor is not None) for group in (partials, grads)
    ]
    if wanted[0]:
        parts, width = (first := wanted[0][0]).shape
        arguments = *wanted, parts, width, SUM_ROWS, SUM_COLUMNS
        launch(_parameter_sums_kernel, first, ceil_div(width, SUM_COLUMNS), SUM_WARPS, *arguments)


def layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    axes: int,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    dtypes: tuple[torch.dtype | None, ...],
    grad_summed: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    shapes = input.shape, *[input.shape[-axes:]] * 2
    grad_input, grad_weight, grad_bias = (
        None if dtype is None else devices.empty(input, shape, dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    )
    saved = tuple(dense(grad, input, rstd, *([] if mean is None else [mean])))
    weight, grad_summed = dense(weight, grad_summed)
    extents = Extents.of_rows(input.shape, axes)
    capacity = devices.capacity_of(input.device)
    tile = tile_for(extents.width, 1, input.itemsize, FIVE_VALUES)

    is_light = tile.is_whole and tile.vector >= tuning.NARROW_VECTOR
    per_processor = (tuning.NORM_WARPS if is_light else tuning.HEAVY_NORM_WARPS) // tile.warps
    blocks = max(ceil_div(extents.width, tile.block), 1)
    parts = min(max(capacity.processors * per_processor // blocks, 1), tile.count(extents))
    streams = [tensor for tensor in (grad, input, grad_summed) if tensor is not None]
    stage_bytes = (
        per_processor * tile.outers * tile.block * sum(tensor.itemsize for tensor in streams)
    )
    stages = 1 + (capacity.shared_bytes - tuning.SPARE_SHARED_BYTES) // stage_bytes

    partials = [
        None if dtype is None else devices.empty(input, (parts, extents.width), torch.float32)
        for dtype in dtypes[1:]
    ]
    needs_sums = grad_input is not None and not tile.is_whole
    launch(
        _layer_norm_backward_kernel,
        input,
        parts * blocks,
        tile.warps,
        saved,
        weight,
        _row_sums(saved, weight, extents, tile) if needs_sums else None,
        grad_summed,
        grad_input,
        *partials,
        parts,
        *extents,
        tile,
        min(stages, tuning.NORM_STAGES),
        per_processor=per_processor,
    )
    _add_up(partials, (grad_weight, grad_bias))
    return grad_input, grad_weight, grad_bias
