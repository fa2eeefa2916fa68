"""Softmax along any axis, alone or fused with a scale, a bias or a mask, and dropout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..extents import Extents
from . import devices
from .devices import dense
from .dropout import dropped, is_kept
from .language import Block, Blocks, Float, Int, Ints, Pointer, exp, load, loop, store
from .lines import SIZES, Lines, block_at, launch_over_lines, line_sum, lines_of, per_line
from .tuning import ONE_VALUE, TWO_VALUES

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _bias_slabs(slabs: Block, runs: Ints) -> Block:
    """`runs` is as `_compact` gives it."""
    found = slabs * 0
    for run in tl.static_range(0, len(runs) - 1, 2):
        found += slabs % runs[run + 1] * runs[run]
        slabs //= runs[run + 1]
    return found + slabs * runs[len(runs) - 1]


@triton.jit
def logits_at(
    start: Int,
    scores: Pointer,
    bias: Pointer,
    runs: Ints,
    scale: Float,
    lines: Lines,
    TILE: tl.constexpr,
) -> Block:
    """scale * scores + bias, and -inf past the lines' end. The scale and the bias may be None."""
    at, inside = block_at(start, lines, TILE)
    logits = load(scores + at, inside)
    if scale is not None:
        logits *= scale
    if bias is not None:
        logits += load(
            bias + block_at(start, lines, TILE, _bias_slabs(lines.slabs, runs))[0], inside
        )
    return tl.where(inside, logits, -float("inf"))


@triton.jit
def peak_and_total(
    scores: Pointer, bias: Pointer, runs: Ints, scale: Float, lines: Lines, TILE: tl.constexpr
) -> Blocks:
    """Each line's largest logit and its sum of exp(logit - peak), in one pass."""
    # The peak starts finite, or a first block that is all -inf would make the sum NaN.
    peak, total = per_line(_LOWEST, TILE), per_line(0, TILE)
    for start in loop(0, lines.reach, TILE.block):
        logits = logits_at(start, scores, bias, runs, scale, lines, TILE)
        earlier, peak = peak, tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        total = total * exp(earlier - peak) + line_sum(exp(logits - peak))
    return peak, total


@triton.jit(do_not_specialize=SIZES)
def _softmax_forward_kernel(
    scores: Pointer,
    bias: Pointer,
    runs: Ints,
    bits: Pointer,
    probabilities: Pointer,
    output: Pointer,
    byte_mask: Pointer,
    scale: Float,
    boost: Float,
    outer: Int,
    width: Int,
    inner: Int,
    TILE: tl.constexpr,
) -> None:
    """probabilities = softmax(scale * scores + bias), and output = dropout(probabilities).

    Tensors are (outer, width, inner), except that `bias` has fewer slabs. All but the scores and
    the probabilities may be None. With no `bits`, nothing is dropped.
    """
    lines = lines_of(tl.program_id(0), outer, width, inner, TILE)
    peak, total = peak_and_total(scores, bias, runs, scale, lines, TILE)
    inverse = 1 / total
    for start in loop(0, lines.reach, TILE.block):
        at, inside = block_at(start, lines, TILE)
        s = exp(logits_at(start, scores, bias, runs, scale, lines, TILE) - peak) * inverse
        y = s
        if bits is not None:
            kept = is_kept(bits, start, lines, TILE, True)
            y = dropped(s, kept, boost)
            if byte_mask is not None:
                tl.store(byte_mask + at, kept, inside)
        store(probabilities + at, s, inside)
        if output is not None:
            store(output + at, y, inside)


@triton.jit
def _kept_grad(
    start: Int,
    grad: Pointer,
    mask: Pointer,
    boost: Float,
    lines: Lines,
    TILE: tl.constexpr,
    PACKED: tl.constexpr,
) -> Block:
    at, inside = block_at(start, lines, TILE)
    g = load(grad + at, inside)
    if mask is not None:
        g = dropped(g, is_kept(mask, start, lines, TILE, PACKED), boost)
    return g


@triton.jit(do_not_specialize=SIZES)
def _softmax_backward_kernel(
    grad_output: Pointer,
    probabilities: Pointer,
    mask: Pointer,
    grad_scores: Pointer,
    grad_bias: Pointer,
    scale: Float,
    boost: Float,
    outer: Int,
    width: Int,
    inner: Int,
    TILE: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    """With g = dropout(grad_output): grad_bias = s (g - sum(g s)), grad_scores = scale * that.

    Tensors are (outer, width, inner). The mask has a bit an element if `PACKED`, or else a byte.
    It and `grad_bias` may be None.
    """
    lines, total = lines_of(tl.program_id(0), outer, width, inner, TILE), per_line(0, TILE)
    for start in loop(0, lines.reach, TILE.block):
        at, inside = block_at(start, lines, TILE)
        g = _kept_grad(start, grad_output, mask, boost, lines, TILE, PACKED)
        total += line_sum(g * load(probabilities + at, inside))
    for start in loop(0, lines.reach, TILE.block):
        at, inside = block_at(start, lines, TILE)
        g = _kept_grad(start, grad_output, mask, boost, lines, TILE, PACKED)
        grad_logits = load(probabilities + at, inside) * (g - total)
        store(grad_scores + at, grad_logits * scale, inside)
        if grad_bias is not None:
            store(grad_bias + at, grad_logits, inside)


def _compact(bias: Tensor, shape: torch.Size, dim: int) -> tuple[Tensor, tuple[int, ...]]:
    """A broadcast bias's distinct slabs, and how to find the one for each slab of the scores.

    Adjacent outer axes that are all broadcast, or all not, make a run. Each run, innermost first,
    gives its stride in slabs and its size. The outermost needs no size.
    """
    bias, slabs = bias.expand(shape), 1
    runs: list[int] = []
    for axis in reversed(range(dim)):
        if (size := shape[axis]) <= 1:
            continue
        is_broadcast = bias.stride(axis) == 0
        if runs and (runs[-2] == 0) == is_broadcast:
            runs[-1] *= size
        else:
            runs += 0 if is_broadcast else slabs, size
        if is_broadcast:
            bias = bias.narrow(axis, 0, 1)
        else:
            slabs *= size
    return bias.contiguous(), tuple(runs[:-1]) or (0,)


def softmax_forward(logits: Tensor, dim: int) -> Tensor:
    probabilities = devices.empty(logits, logits.shape)
    arguments = logits.contiguous(), None, None, None, probabilities, None, None, None, None
    launch_over_lines(
        _softmax_forward_kernel, Extents.around(logits.shape, dim), ONE_VALUE, *arguments
    )
    return probabilities


def softmax_backward(grad: Tensor, probabilities: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad_input = devices.empty(grad, grad.shape, dtype)
    arguments = *dense(grad, probabilities), None, grad_input, None, 1.0, None
    launch_over_lines(
        _softmax_backward_kernel,
        Extents.around(grad.shape, dim),
        TWO_VALUES,
        *arguments,
        PACKED=False,
    )
    return grad_input


def masked_softmax_forward(scores: Tensor, mask: Tensor, scale: float, filler: float) -> Tensor:
    logits = (scores.float() * scale).masked_fill_(mask, filler)
    return softmax_forward(logits, scores.dim() - 1).to(scores.dtype)


def masked_softmax_backward(
    grad: Tensor, probabilities: Tensor, mask: Tensor, scale: float
) -> Tensor:
    options = False, scale, 1.0, grad.dim() - 1, False
    return add_softmax_dropout_backward(grad, probabilities, None, *options)[0].masked_fill_(
        mask, 0
    )


def add_softmax_dropout_forward(
    scores: Tensor,
    bias: Tensor | None,
    bits: Tensor | None,
    scale: float,
    boost: float,
    dim: int,
    byte_mask_size: int | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    probabilities, output = (devices.empty(scores, scores.shape) for _ in range(2))
    byte_mask = None
    if byte_mask_size is not None:
        byte_mask = devices.empty(scores, (byte_mask_size,), torch.uint8)
        byte_mask[scores.numel() :].zero_()
        if bits is None:
            byte_mask[: scores.numel()].fill_(1)
    launch_over_lines(
        _softmax_forward_kernel,
        Extents.around(scores.shape, dim),
        TWO_VALUES,
        scores.contiguous(),
        *((None, None) if bias is None else _compact(bias, scores.shape, dim)),
        bits,
        probabilities,
        output,
        None if bits is None else byte_mask,
        scale,
        boost,
    )
    return probabilities, output, byte_mask


def add_softmax_dropout_backward(
    grad: Tensor,
    probabilities: Tensor,
    mask: Tensor | None,
    packed: bool,
    scale: float,
    boost: float,
    dim: int,
    needs_bias: bool,
) -> tuple[Tensor, Tensor | None]:
    grad_scores = devices.empty(grad, grad.shape)
    grad_bias = devices.empty(grad, grad.shape) if needs_bias else None
    arguments = *dense(grad, probabilities, mask), grad_scores, grad_bias, scale, boost
    launch_over_lines(
        _softmax_backward_kernel,
        Extents.around(grad.shape, dim),
        TWO_VALUES,
        *arguments,
        PACKED=packed,
    )
    return grad_scores, grad_bias
