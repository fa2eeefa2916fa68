"""Softmax along any axis, alone or fused with a scale, a bias and dropout."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from .. import memory
from ..jit import Float, Int, Pointer, Span, Team, Value, exp, kernel
from .dropout import dropped, is_kept
from .lines import Extents, lines
from .tuning import padded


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
    *,
    strips: bool,
) -> None:
    """probabilities = softmax(scale * scores + bias), and output = dropout(probabilities).

    Tensors are (outer, width, inner), except that `bias` has fewer slabs: `bias_slabs`, (outer,),
    says which one each slab of the scores takes. With no `bits`, nothing is dropped.
    """
    for line in lines(team, outer, width, inner, strips):
        x, s = scores + line.start, probabilities + line.start
        y = output and output + line.start
        if bias and bias_slabs:
            addend = bias + bias_slabs[line.outer] * width * inner + line.column

        def logit(at: Span) -> Value:
            return x[at] * scale + addend[at] if bias else x[at] * scale

        # Exponentials wait in float32 for their sum. A 16-bit strip has no room, and redoes them.
        held = s if s.dtype is torch.float32 else scratch and scratch + team.index * scratch_stride
        peak = line.max(logit)

        @line.sum
        def total(at: Span) -> Value:
            line.prefetch_next(at, x, s, y)
            weight = exp(logit(at) - peak)
            if held:
                held[at] = weight
            return weight

        inverse = 1.0 / total
        for at in line:
            s[at] = probability = (held[at] if held else exp(logit(at) - peak)) * inverse
            if bits:
                kept = is_kept(bits, line.start, at, packed=True)
                probability = dropped(probability, kept, boost)
                if byte_mask:
                    (byte_mask + line.start)[at] = kept
            if y:
                y[at] = probability


@kernel
def _softmax_backward_kernel(
    team: Team,
    grad_output: Pointer,
    probabilities: Pointer,
    mask: Pointer | None,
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
) -> None:
    """With g = dropout(grad_output): grad_bias = s (g - sum(g s)), grad_scores = scale * that.

    Tensors are (outer, width, inner). The mask has a bit an element if `packed`, or else a byte.
    """
    for line in lines(team, outer, width, inner, strips):
        dy, s, dx = grad_output + line.start, probabilities + line.start, grad_scores + line.start

        def g(at: Span) -> Value:
            return dropped(dy[at], is_kept(mask, line.start, at, packed), boost) if mask else dy[at]

        total = line.sum(lambda at: g(at) * s[at])
        for at in line:
            line.prefetch_next(at, dy, s)
            grad_logit = s[at] * (g(at) - total)
            dx[at] = grad_logit * scale
            if grad_bias:
                (grad_bias + line.start)[at] = grad_logit


@lru_cache(maxsize=16)
def _slab_table(bias: tuple[int, ...], scores: tuple[int, ...]) -> Tensor:
    return torch.arange(math.prod(bias), device="cpu").view(bias).expand(scores).contiguous()


def _bias_slabs(bias: Tensor, shape: torch.Size, dim: int) -> tuple[Tensor, Tensor]:
    """Splits a broadcast bias into its distinct slabs and the one that each outer index takes."""
    sizes = (*[1] * len(shape), *bias.shape)[bias.dim() :]
    if sizes[dim:] != shape[dim:] or not bias.is_contiguous():
        bias = bias.expand(shape)
        for axis in range(dim):
            if bias.stride(axis) == 0 and shape[axis] > 1:
                bias = bias.narrow(axis, 0, 1)
        bias, sizes = bias.contiguous(), bias.shape
    return bias, _slab_table(sizes[:dim], shape[:dim])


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
) -> None:
    extents = Extents.around(scores, dim)
    threads, strips = extents.threads(), extents.inner != 1
    stride = padded(extents.width)
    needs_scratch = probabilities.dtype is not torch.float32 and not strips
    _softmax_forward_kernel(
        threads,
        scores.contiguous(),
        *((None, None) if bias is None else _bias_slabs(bias, scores.shape, dim)),
        bits,
        probabilities,
        output,
        byte_mask,
        memory.workspace(threads * stride) if needs_scratch else None,
        *extents,
        stride,
        scale,
        boost,
        strips=strips,
    )


def softmax_forward(logits: Tensor, dim: int) -> Tensor:
    probabilities = memory.empty(logits.shape, logits.dtype)
    _launch_forward(logits, dim, probabilities)
    return probabilities


def softmax_backward(grad: Tensor, probabilities: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    extents = Extents.around(grad, dim)
    grad_input = memory.empty(grad.shape, dtype)
    tensors = grad.contiguous(), probabilities.contiguous(), None, grad_input, None
    _softmax_backward_kernel(
        extents.threads(), *tensors, *extents, 1.0, 1.0, strips=extents.inner != 1, packed=False
    )
    return grad_input


def add_softmax_dropout_forward(
    scores: Tensor,
    bias: Tensor | None,
    bits: Tensor | None,
    scale: float,
    boost: float,
    dim: int,
    byte_mask_size: int | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    probabilities, output = (memory.empty(scores.shape, scores.dtype) for _ in range(2))
    byte_mask = None
    if byte_mask_size is not None:
        byte_mask = memory.empty((byte_mask_size,), torch.uint8)
        if byte_mask_size > scores.numel():
            byte_mask[scores.numel() :] = 0
        if bits is None:
            byte_mask[: scores.numel()] = 1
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
    extents = Extents.around(grad, dim)
    grad_scores = memory.empty(grad.shape, grad.dtype)
    grad_bias = memory.empty(grad.shape, grad.dtype) if needs_bias else None
    _softmax_backward_kernel(
        extents.threads(),
        grad.contiguous(),
        probabilities.contiguous(),
        None if mask is None else mask.contiguous(),
        grad_scores,
        grad_bias,
        *extents,
        scale,
        boost,
        strips=extents.inner != 1,
        packed=packed,
    )
    return grad_scores, grad_bias
