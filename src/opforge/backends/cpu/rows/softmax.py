"""Softmax along any axis, alone or fused with a scale, a bias or a mask, and dropout."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....jit import (
    Address,
    Float,
    Int,
    Pointer,
    Span,
    Team,
    Value,
    exp_nonpositive,
    fma,
    kernel,
    unify,
    where,
)
from ....runtime.recording import empty
from ....spec.extents import Extents
from .. import tuning
from ..arena import ThreadScratch
from ..copies import contiguous, contiguous_or_none, fill
from ..pointwise.dropout import dropout_factor, is_kept, unpack_mask
from ..tuning import STEP_VECTORS, padded
from .biases import Bias, BiasAxes, bias_along, compact_bias
from .lines import Line, line_split, lines
from .steps import LineStep, ScratchTrack

__all__ = [
    "add_softmax_dropout_backward",
    "add_softmax_dropout_forward",
    "masked_softmax_backward",
    "masked_softmax_forward",
    "softmax_backward",
    "softmax_forward",
]


class _Dropout(NamedTuple):
    """The dropout of the probabilities. With no mask, nothing is dropped."""

    mask: Address = None
    boost: Float = 1.0

    def apply(self, value: Value, line: Line, at: LineStep, packed: bool) -> Value:
        if self.mask is None:
            return value

        def factors(row: int, span: Span) -> Value:
            return dropout_factor(is_kept(self.mask, line.start(row), span, packed), self.boost)

        return value * at.join(factors)


class _SoftmaxResults(NamedTuple):
    probabilities: Address
    output: Address = None  # the probabilities after dropout
    byte_mask: Address = None  # the dropout mask, with a byte for each element


_NO_DROPOUT = _Dropout()
_NO_SCRATCH = ThreadScratch(None, 0)


@kernel
def _softmax_forward_kernel(
    team: Team,
    scores: Pointer,
    bias: Bias,
    dropout: _Dropout,
    results: _SoftmaxResults,
    scratch: ThreadScratch,
    extents: Extents,
    scale: Float,
    filler: Float,
    streams: Int,
    *,
    strips: bool,
    bias_axes: BiasAxes,
) -> None:
    """Computes probabilities = softmax(scale * scores + bias), and output = dropout(probabilities).

    The scores and the results are (outer, width, inner), and the dropout mask has a bit for each
    element. A boolean bias is not added: where it is true, the logit is `filler`. `scratch` has
    float32 room for one line of each thread, if the result has only 16 bits or it `streams`.
    """
    is_boolean = bias.values and bias.values.dtype is torch.bool
    for line in lines(team, extents, strips, scores.dtype, streams):
        x, s = line.of(scores), line.of(results.probabilities)
        y = results.output and line.of(results.output)
        addend = bias_along(line, bias, bias_axes)

        def logit(at: LineStep) -> Value:
            if addend and is_boolean:
                return where(addend(at) != 0, filler, x[at] * scale)
            return fma(x[at], scale, addend(at)) if addend else x[at] * scale

        # Exponentials wait in float32 for their sum. A 16-bit strip has no room, and redoes them.
        held = s if results.probabilities.dtype is torch.float32 else None
        if scratch.start:
            first = scratch.of_thread(team.thread)
            rows = [first + row * line.width for row in range(len(line.outers))]
            held = line.unless_streamed(held, first) or ScratchTrack(rows)
        # A mask takes longer to apply again than its logits take to store.
        masked = held if is_boolean else None

        @line.max
        def peak(at: LineStep) -> Value:
            value = logit(at)
            if masked:
                masked[at] = value
            return value

        fetched = x, *(line.unless_streamed(own, x.rows[0]) for own in (s, y))

        @line.sum
        def total(at: LineStep) -> Value:
            line.prefetch(at, *fetched)
            weight = exp_nonpositive((masked[at] if masked else logit(at)) - peak, subnormal=True)
            if held:
                held[at] = weight
            return weight

        inverse = 1.0 / total
        for at in line.writing(s, y):
            weight = held[at] if held else exp_nonpositive(logit(at) - peak, subnormal=True)
            s[at] = probability = weight * inverse
            if y:
                y[at] = dropout.apply(probability, line, at, packed=True)
    if dropout.mask and results.byte_mask:
        outer, width, inner = unify(*extents)
        unpack_mask(team, dropout.mask, results.byte_mask, outer * width * inner)


@kernel
def _softmax_backward_kernel(
    team: Team,
    grad_output: Pointer,
    probabilities: Pointer,
    dropout: _Dropout,
    filled: Bias,
    grad_scores: Pointer,
    grad_bias: Pointer | None,
    extents: Extents,
    scale: Float,
    streams: Int,
    *,
    strips: bool,
    packed: bool,
    bias_axes: BiasAxes,
) -> None:
    """Computes grad_bias = s (g - sum(g s)), and grad_scores = scale * grad_bias.

    Here s is the probabilities, and g = dropout(grad_output). Tensors are (outer, width, inner).
    The dropout mask has a bit for each element if `packed`, or else a byte. `filled` is the forward
    kernel's boolean bias, and where it is true the scores had no part.
    """
    for line in lines(team, extents, strips, probabilities.dtype, streams):
        dy, s, dx = line.of(grad_output), line.of(probabilities), line.of(grad_scores)
        dz = line.of(grad_bias) if grad_bias else None
        flags = bias_along(line, filled, bias_axes)
        fetched = dy, s, *(line.unless_streamed(own, s.rows[0]) for own in (dx, dz))

        def g(at: LineStep) -> Value:
            return dropout.apply(dy[at], line, at, packed)

        @line.sum
        def total(at: LineStep) -> Value:
            line.prefetch(at, *fetched, half=0)
            return g(at) * s[at]

        for at in line.writing(dx, dz):
            line.prefetch(at, *fetched, half=1)
            grad_logit = s[at] * (g(at) - total)
            dx[at] = where(flags(at) != 0, 0.0, grad_logit * scale) if flags else grad_logit * scale
            if dz:
                dz[at] = grad_logit


def _launch_forward(
    scores: Tensor,
    dim: int,
    results: _SoftmaxResults,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    dropout: _Dropout = _NO_DROPOUT,
    filler: float = 0.0,
) -> None:
    extents = Extents.around(scores.shape, dim)
    split = line_split(extents)
    strips = extents.inner != 1
    streams = tuning.streams(results.probabilities.nbytes * (1 + (results.output is not None)))
    scratch = _NO_SCRATCH
    if not strips:
        is_needed = streams or results.probabilities.dtype is not torch.float32
        words = padded(STEP_VECTORS * extents.width)  # for a bundle
        scratch = ThreadScratch.allocate(split.threads, words * is_needed)
    compact, bias_axes = compact_bias(bias, scores.shape, dim)
    _softmax_forward_kernel(
        split,
        contiguous(scores),
        compact,
        dropout,
        results,
        scratch,
        extents,
        scale,
        filler,
        streams,
        strips=strips,
        bias_axes=bias_axes,
    )


def _launch_backward(
    grad: Tensor,
    probabilities: Tensor,
    dim: int,
    grad_scores: Tensor,
    *,
    scale: float = 1.0,
    dropout: _Dropout = _NO_DROPOUT,
    packed: bool = False,
    filled: Tensor | None = None,
    grad_bias: Tensor | None = None,
) -> None:
    extents = Extents.around(grad.shape, dim)
    compact, bias_axes = compact_bias(filled, grad.shape, dim)
    _softmax_backward_kernel(
        line_split(extents),
        contiguous(grad),
        contiguous(probabilities),
        dropout,
        compact,
        grad_scores,
        grad_bias,
        extents,
        scale,
        tuning.streams(grad_scores.nbytes * (1 + (grad_bias is not None))),
        strips=extents.inner != 1,
        packed=packed,
        bias_axes=bias_axes,
    )


def softmax_forward(logits: Tensor, dim: int) -> Tensor:
    probabilities = empty(logits.shape, logits.dtype)
    _launch_forward(logits, dim, _SoftmaxResults(probabilities))
    return probabilities


def softmax_backward(grad: Tensor, probabilities: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad_input = empty(grad.shape, dtype)
    _launch_backward(grad, probabilities, dim, grad_input)
    return grad_input


def masked_softmax_forward(scores: Tensor, mask: Tensor, scale: float, filler: float) -> Tensor:
    probabilities = empty(scores.shape, scores.dtype)
    results = _SoftmaxResults(probabilities)
    _launch_forward(scores, scores.dim() - 1, results, bias=mask, scale=scale, filler=filler)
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
    results = _SoftmaxResults(probabilities, output, None if bits is None else byte_mask)
    _launch_forward(scores, dim, results, bias=bias, scale=scale, dropout=_Dropout(bits, boost))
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
        dropout=_Dropout(contiguous_or_none(mask), boost),
        packed=packed,
        grad_bias=grad_bias,
    )
    return grad_scores, grad_bias
