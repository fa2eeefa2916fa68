"""Softmax along any axis, alone or fused with a scale, a bias or a mask, and dropout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.extents import Extents
from . import devices
from .devices import dense
from .dropout import dropped, is_kept
from .language import Block, Blocks, Float, Int, Ints, Pointer, exp, load, loop, store
from .lines import SIZES, Lines, block_at, launch_over_lines, line_sum, lines_of, per_line
from .tuning import ONE_VALUE, TWO_VALUES, Budget

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _bias_outers(outers: Block, runs: Ints) -> Block:
    """Returns the bias's outer index for each of the scores'. `runs` comes from `_compact`."""
    found = outers * 0
    for run in tl.static_range(0, len(runs) - 1, 2):
        found += outers % runs[run + 1] * runs[run]
        outers //= runs[run + 1]
    return found + outers * runs[len(runs) - 1]


@triton.jit
def _bias_at(start: Int, bias: Pointer, runs: Ints, lines: Lines, TILE: tl.constexpr) -> Block:
    """Loads a block of the bias, in its own dtype."""
    at, inside = block_at(start, lines, TILE, _bias_outers(lines.outers, runs))
    return tl.load(bias + at, inside, other=0)


@triton.jit
def logits_at(
    start: Int,
    lines: Lines,
    TILE: tl.constexpr,
    scores: Pointer,
    scale: Float = None,
    bias: Pointer = None,
    runs: Ints = None,
    filler: Float = None,
) -> Block:
    """Returns a block of scale * scores + bias, with -inf past the lines' end.

    With a `filler`, the bias is boolean, and says where the filler takes a logit's place.
    """
    at, inside = block_at(start, lines, TILE)
    logits = load(scores + at, inside)
    if scale is not None:
        logits *= scale
    if filler is not None:
        logits = tl.where(_bias_at(start, bias, runs, lines, TILE), filler, logits)
    elif bias is not None:
        logits += _bias_at(start, bias, runs, lines, TILE).to(tl.float32)
    return tl.where(inside, logits, -float("inf"))


@triton.jit
def peak_and_total(
    lines: Lines,
    TILE: tl.constexpr,
    scores: Pointer,
    scale: Float = None,
    bias: Pointer = None,
    runs: Ints = None,
    filler: Float = None,
) -> Blocks:
    """Returns each line's largest logit and its sum of exp(logit - peak), from one pass."""
    # The peak starts finite, or a first block that is all -inf would make the sum NaN.
    peak = per_line(_LOWEST, TILE)
    total = per_line(0, TILE)
    for start in loop(0, lines.stop, TILE.block):
        logits = logits_at(start, lines, TILE, scores, scale, bias, runs, filler)
        earlier = peak
        peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        total = total * exp(earlier - peak) + line_sum(exp(logits - peak))
    return peak, total


@triton.jit(do_not_specialize=SIZES)
def _softmax_forward_kernel(
    probabilities: Pointer,
    scores: Pointer,
    scale: Float,
    bias: Pointer,
    runs: Ints,
    filler: Float,
    bits: Pointer,
    output: Pointer,
    byte_mask: Pointer,
    boost: Float,
    outer: Int,
    width: Int,
    inner: Int,
    TILE: tl.constexpr,
) -> None:
    """Computes probabilities = softmax(logits_at(...)), and output = dropout(probabilities).

    Tensors are (outer, width, inner), but a bias may have a smaller outer size. All but the scores
    and the probabilities may be None. With no `bits`, nothing is dropped.
    """
    lines = lines_of(tl.program_id(0), outer, width, inner, TILE)
    peak, total = peak_and_total(lines, TILE, scores, scale, bias, runs, filler)
    inverse = 1 / total
    for start in loop(0, lines.stop, TILE.block):
        at, inside = block_at(start, lines, TILE)
        logits = logits_at(start, lines, TILE, scores, scale, bias, runs, filler)
        s = tl.exp(logits - peak) * inverse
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
    hidden: Pointer,
    runs: Ints,
    scale: Float,
    boost: Float,
    PACKED: tl.constexpr,
    outer: Int,
    width: Int,
    inner: Int,
    TILE: tl.constexpr,
) -> None:
    """Computes grad_bias = s (g - sum(g s)), and grad_scores = scale * grad_bias.

    Here s is the probabilities, and g = dropout(grad_output). Tensors are (outer, width, inner).
    The mask has a bit an element if `PACKED`, or else a byte. Where `hidden`, a boolean bias, is
    true, the gradient is 0. Both masks and `grad_bias` may be None.
    """
    lines = lines_of(tl.program_id(0), outer, width, inner, TILE)
    total = per_line(0, TILE)
    for start in loop(0, lines.stop, TILE.block):
        at, inside = block_at(start, lines, TILE)
        g = _kept_grad(start, grad_output, mask, boost, lines, TILE, PACKED)
        total += line_sum(g * load(probabilities + at, inside))
    for start in loop(0, lines.stop, TILE.block):
        at, inside = block_at(start, lines, TILE)
        g = _kept_grad(start, grad_output, mask, boost, lines, TILE, PACKED)
        grad_logits = load(probabilities + at, inside) * (g - total)
        grad = grad_logits * scale
        if hidden is not None:
            grad = tl.where(_bias_at(start, hidden, runs, lines, TILE), 0, grad)
        store(grad_scores + at, grad, inside)
        if grad_bias is not None:
            store(grad_bias + at, grad_logits, inside)


def _compact(bias: Tensor | None, shape: torch.Size, dim: int) -> tuple[Pointer, Ints]:
    """Returns a broadcast bias without its repeats, and the runs that index it.

    Adjacent outer axes that are all broadcast, or all not, make a run. Each run, innermost first,
    gives its stride along the bias's outer axis, and its size. The outermost needs no size.
    """
    if bias is None:
        return None, None
    bias = bias.expand(shape)
    outers = 1
    runs: list[int] = []
    for axis in reversed(range(dim)):
        if (size := shape[axis]) <= 1:
            continue
        is_broadcast = bias.stride(axis) == 0
        if runs and (runs[-2] == 0) == is_broadcast:
            runs[-1] *= size
        else:
            runs += 0 if is_broadcast else outers, size
        if is_broadcast:
            bias = bias.narrow(axis, 0, 1)
        else:
            outers *= size
    return bias.contiguous(), tuple(runs[:-1]) or (0,)


def _softmax(
    scores: Tensor,
    dim: int,
    budget: Budget,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    filler: float | None = None,
    bits: Tensor | None = None,
    output: Tensor | None = None,
    byte_mask: Tensor | None = None,
    boost: float | None = None,
) -> Tensor:
    probabilities = devices.empty(scores, scores.shape)
    launch_over_lines(
        _softmax_forward_kernel,
        Extents.around(scores.shape, dim),
        budget,
        probabilities,
        scores.contiguous(),
        scale,
        *_compact(bias, scores.shape, dim),
        filler,
        bits,
        output,
        byte_mask,
        boost,
    )
    return probabilities


def softmax_forward(logits: Tensor, dim: int) -> Tensor:
    return _softmax(logits, dim, ONE_VALUE)


def masked_softmax_forward(scores: Tensor, mask: Tensor, scale: float, filler: float) -> Tensor:
    return _softmax(scores, scores.dim() - 1, TWO_VALUES, scale=scale, bias=mask, filler=filler)


def add_softmax_dropout_forward(
    scores: Tensor,
    bias: Tensor | None,
    bits: Tensor | None,
    scale: float,
    boost: float,
    dim: int,
    byte_mask_size: int | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    output = devices.empty(scores, scores.shape)
    byte_mask = None
    if byte_mask_size is not None:
        byte_mask = devices.empty(scores, (byte_mask_size,), torch.uint8)
        byte_mask[scores.numel() :].zero_()
        if bits is None:
            byte_mask[: scores.numel()].fill_(1)
    probabilities = _softmax(
        scores,
        dim,
        TWO_VALUES,
        scale=scale,
        bias=bias,
        bits=bits,
        output=output,
        byte_mask=None if bits is None else byte_mask,
        boost=boost,
    )
    return probabilities, output, byte_mask


def _grad_scores(
    grad: Tensor,
    probabilities: Tensor,
    dim: int,
    *,
    dtype: torch.dtype | None = None,
    scale: float = 1.0,
    hidden: Tensor | None = None,
    mask: Tensor | None = None,
    packed: bool = False,
    boost: float | None = None,
    grad_bias: Tensor | None = None,
) -> Tensor:
    grad_scores = devices.empty(grad, grad.shape, dtype)
    launch_over_lines(
        _softmax_backward_kernel,
        Extents.around(grad.shape, dim),
        TWO_VALUES,
        *dense(grad, probabilities, mask),
        grad_scores,
        grad_bias,
        *_compact(hidden, grad.shape, dim),
        scale,
        boost,
        packed,
    )
    return grad_scores


def softmax_backward(grad: Tensor, probabilities: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return _grad_scores(grad, probabilities, dim, dtype=dtype)


def masked_softmax_backward(
    grad: Tensor, probabilities: Tensor, mask: Tensor, scale: float
) -> Tensor:
    return _grad_scores(grad, probabilities, grad.dim() - 1, scale=scale, hidden=mask)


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
    grad_bias = devices.empty(grad, grad.shape) if needs_bias else None
    grad_scores = _grad_scores(
        grad,
        probabilities,
        dim,
        scale=scale,
        mask=mask,
        packed=packed,
        boost=boost,
        grad_bias=grad_bias,
    )
    return grad_scores, grad_bias
