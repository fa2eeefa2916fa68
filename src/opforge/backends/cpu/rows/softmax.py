"""Softmax along any axis, alone or fused with a scale, a bias or a mask, and dropout."""

import torch
from torch import Tensor

from ....jit import Float, Int, Pointer, Team, Value, exp_nonpositive, fma, kernel, where
from ....runtime import recording
from ....runtime.recording import empty
from ....spec.extents import Extents
from ..copies import (
    contiguous,
    fill,
)
from ..pointwise.dropout import is_kept, noise, unpack_mask
from ..tuning import STEP_VECTORS, padded
from .biases import Spread, bias_along, distinct_slabs
from .lines import Line, line_threads, lines
from .steps import Scratch, Step

__all__ = [
    "add_softmax_dropout_backward",
    "add_softmax_dropout_forward",
    "masked_softmax_backward",
    "masked_softmax_forward",
    "softmax_backward",
    "softmax_forward",
]


def _dropped(
    value: Value, line: Line, at: Step, mask: Pointer | None, boost: Value, packed: bool
) -> Value:
    if mask is None:
        return value
    return value * at.join(
        lambda row, span: noise(is_kept(mask, line.start(row), span, packed), boost)
    )


@kernel
def _softmax_forward_kernel(
    team: Team,
    scores: Pointer,
    bias: Pointer | None,
    bias_slabs: Pointer | None,
    bits: Pointer | None,
    probabilities: Pointer,
    output: Pointer | None,
    byte_mask: Pointer | None,
    scratch: Pointer | None,
    outer: Int,
    width: Int,
    inner: Int,
    scratch_stride: Int,
    scale: Float,
    boost: Float,
    filler: Float,
    *,
    strips: bool,
    spread: Spread,
) -> None:
    """probabilities = softmax(scale * scores + bias), and output = dropout(probabilities).

    Tensors are (outer, width, inner), except for the bias, which `distinct_slabs` describes.
    With no `bits`, nothing is dropped.
    A boolean bias is not added: where it is true, the logit is `filler`.
    """
    for line in lines(team, outer, width, inner, strips, scores.dtype):
        x, s, y = line.of(scores), line.of(probabilities), line.of(output) if output else None
        addend = bias and bias_slabs and bias_along(line, bias, bias_slabs, spread)

        def logit(at: Step) -> Value:
            if bias and addend and bias.dtype is torch.bool:
                return where(addend(at) != 0, filler, x[at] * scale)
            return fma(x[at], scale, addend(at)) if addend else x[at] * scale

        # Exponentials wait in float32 for their sum. A 16-bit strip has no room, and redoes them.
        held = s if probabilities.dtype is torch.float32 else None
        if scratch:
            own = scratch + team.index * scratch_stride
            held = Scratch([own + row * width for row in range(len(line.outers))])
        # A mask takes longer to apply again than its logits take to store.
        masked = held if bias and bias.dtype is torch.bool else None

        @line.max
        def peak(at: Step) -> Value:
            value = logit(at)
            if masked:
                masked[at] = value
            return value

        @line.sum
        def total(at: Step) -> Value:
            line.prefetch(at, x, s, y)
            weight = exp_nonpositive((masked[at] if masked else logit(at)) - peak, subnormal=True)
            if held:
                held[at] = weight
            return weight

        inverse = 1.0 / total
        for at in line:
            weight = held[at] if held else exp_nonpositive(logit(at) - peak, subnormal=True)
            s[at] = probability = weight * inverse
            if y:
                y[at] = _dropped(probability, line, at, bits, boost, packed=True)
    if bits and byte_mask:
        unpack_mask(team, bits, byte_mask, outer * width * inner)


@kernel
def _softmax_backward_kernel(
    team: Team,
    grad_output: Pointer,
    probabilities: Pointer,
    mask: Pointer | None,
    filled: Pointer | None,
    filled_slabs: Pointer | None,
    grad_scores: Pointer,
    grad_bias: Pointer | None,
    outer: Int,
    width: Int,
    inner: Int,
    scale: Float,
    boost: Float,
    *,
    strips: bool,
    packed: bool,
    spread: Spread,
) -> None:
    """With g = dropout(grad_output): grad_bias = s (g - sum(g s)), grad_scores = scale * that.

    Tensors are (outer, width, inner). The mask has a bit an element if `packed`, or else a byte.
    `filled` is the forward kernel's boolean bias, and where it is true the scores had no part.
    """
    for line in lines(team, outer, width, inner, strips, probabilities.dtype):
        dy, s, dx = line.of(grad_output), line.of(probabilities), line.of(grad_scores)
        dz = line.of(grad_bias) if grad_bias else None
        flags = filled and filled_slabs and bias_along(line, filled, filled_slabs, spread)

        def g(at: Step) -> Value:
            return _dropped(dy[at], line, at, mask, boost, packed)

        @line.sum
        def total(at: Step) -> Value:
            line.prefetch(at, dy, s, dx, dz, half=0)
            return g(at) * s[at]

        for at in line:
            line.prefetch(at, dy, s, dx, dz, half=1)
            grad_logit = s[at] * (g(at) - total)
            dx[at] = where(flags(at) != 0, 0.0, grad_logit * scale) if flags else grad_logit * scale
            if dz:
                dz[at] = grad_logit


def _launch_forward(
    scores: Tensor,
    dim: int,
    probabilities: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    bits: Tensor | None = None,
    boost: float = 1.0,
    output: Tensor | None = None,
    byte_mask: Tensor | None = None,
    filler: float = 0.0,
) -> None:
    extents = Extents.around(scores.shape, dim)
    threads, strips = line_threads(extents), extents.inner != 1
    stride = padded(STEP_VECTORS * extents.width)
    needs_scratch = probabilities.dtype is not torch.float32 and not strips
    slabs, spread = None, Spread()
    if bias is not None:
        bias, slabs, spread = distinct_slabs(bias, scores.shape, dim)
    _softmax_forward_kernel(
        threads,
        contiguous(scores),
        bias,
        slabs,
        bits,
        probabilities,
        output,
        byte_mask,
        recording.scratch(threads * stride) if needs_scratch else None,
        *extents,
        stride,
        scale,
        boost,
        filler,
        strips=strips,
        spread=spread,
    )


def _launch_backward(
    grad: Tensor,
    probabilities: Tensor,
    dim: int,
    grad_scores: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    packed: bool = False,
    boost: float = 1.0,
    filled: Tensor | None = None,
    grad_bias: Tensor | None = None,
) -> None:
    extents = Extents.around(grad.shape, dim)
    slabs, spread = None, Spread()
    if filled is not None:
        filled, slabs, spread = distinct_slabs(filled, grad.shape, dim)
    _softmax_backward_kernel(
        line_threads(extents),
        contiguous(grad),
        contiguous(probabilities),
        None if mask is None else contiguous(mask),
        filled,
        slabs,
        grad_scores,
        grad_bias,
        *extents,
        scale,
        boost,
        strips=extents.inner != 1,
        packed=packed,
        spread=spread,
    )


def softmax_forward(logits: Tensor, dim: int) -> Tensor:
    probabilities = empty(logits.shape, logits.dtype)
    _launch_forward(logits, dim, probabilities)
    return probabilities


def softmax_backward(grad: Tensor, probabilities: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad_input = empty(grad.shape, dtype)
    _launch_backward(grad, probabilities, dim, grad_input)
    return grad_input


def masked_softmax_forward(scores: Tensor, mask: Tensor, scale: float, filler: float) -> Tensor:
    probabilities = empty(scores.shape, scores.dtype)
    _launch_forward(scores, scores.dim() - 1, probabilities, bias=mask, scale=scale, filler=filler)
    return probabilities


def masked_softmax_backward(
    grad: Tensor, probabilities: Tensor, mask: Tensor, scale: float
) -> Tensor:
    grad_scores = empty(grad.shape, grad.dtype)
    _launch_backward(grad, probabilities, grad.dim() - 1, grad_scores, scale=scale, filled=mask)
    return grad_scores


def add_softmax_dropout_forward(
    scores: Tensor,
    bias: Tensor | None,
    bits: Tensor | None,
    scale: float,
    boost: float,
    dim: int,
    byte_mask_size: int | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    probabilities, output = (empty(scores.shape, scores.dtype) for _ in range(2))
    byte_mask = None
    if byte_mask_size is not None:
        byte_mask = empty((byte_mask_size,), torch.uint8)
        fill(byte_mask[scores.numel() :], 0)
        if bits is None:
            fill(byte_mask[: scores.numel()], 1)
    _launch_forward(
        scores,
        dim,
        probabilities,
        bias=bias,
        scale=scale,
        bits=bits,
        boost=boost,
        output=output,
        byte_mask=None if bits is None else byte_mask,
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
    grad_scores = empty(grad.shape, grad.dtype)
    grad_bias = empty(grad.shape, grad.dtype) if needs_bias else None
    _launch_backward(
        grad,
        probabilities,
        dim,
        grad_scores,
        scale=scale,
        mask=mask,
        packed=packed,
        boost=boost,
        grad_bias=grad_bias,
    )
    return grad_scores, grad_bias
