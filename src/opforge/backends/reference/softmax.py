"""Softmax along any axis, alone or fused with a scale, a bias or a mask, and dropout."""

import torch
from torch import Tensor

from .dropout import dropped, unpack_mask
from .precision import rounded, widened

__all__ = [
    "add_softmax_dropout_backward",
    "add_softmax_dropout_forward",
    "masked_softmax_backward",
    "masked_softmax_forward",
    "softmax_backward",
    "softmax_forward",
]


def below_peak(logits: Tensor, dim: int) -> Tensor:
    return logits - logits.detach().amax(dim, keepdim=True) if logits.numel() else logits


def _softmax(logits: Tensor, dim: int) -> Tensor:
    weights = below_peak(logits, dim).exp()
    return weights / weights.sum(dim, keepdim=True)


def _grad_logits(grad: Tensor, probabilities: Tensor, dim: int) -> Tensor:
    return probabilities * (grad - (grad * probabilities).sum(dim, keepdim=True))


def softmax_forward(logits: Tensor, dim: int) -> Tensor:
    return rounded(_softmax(widened(logits), dim), logits.dtype)


def softmax_backward(grad: Tensor, probabilities: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return rounded(_grad_logits(widened(grad), widened(probabilities), dim), dtype)


def masked_softmax_forward(scores: Tensor, mask: Tensor, scale: float, filler: float) -> Tensor:
    """Returns the softmax of scale * scores along the last axis.

    The boolean `mask` broadcasts to the scores. Where it is true, the logit is `filler`.
    """
    return rounded(_softmax(torch.where(mask, filler, scale * widened(scores)), -1), scores.dtype)


def masked_softmax_backward(
    grad: Tensor, probabilities: Tensor, mask: Tensor, scale: float
) -> Tensor:
    grad_logits = _grad_logits(widened(grad), widened(probabilities), -1)
    return rounded(torch.where(mask, 0, scale * grad_logits), grad.dtype)


def add_softmax_dropout_forward(
    scores: Tensor,
    bias: Tensor | None,
    bits: Tensor | None,
    scale: float,
    boost: float,
    dim: int,
    byte_mask_size: int | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the probabilities, the output, and the mask as that many bytes if it is asked for.

    `bias` broadcasts to `scores`. With no `bits`, nothing is dropped.
    """
    logits = scale * widened(scores)
    probabilities = _softmax(logits if bias is None else logits + widened(bias), dim)
    if bits is None:
        kept = torch.ones(scores.shape, dtype=torch.bool, device=scores.device)
    else:
        kept = unpack_mask(bits, scores.shape)
    output = dropped(probabilities, kept, boost)
    byte_mask = None
    if byte_mask_size is not None:
        padding = 0, byte_mask_size - kept.numel()
        byte_mask = torch.nn.functional.pad(kept.flatten().to(torch.uint8), padding)
    return rounded(probabilities, scores.dtype), rounded(output, scores.dtype), byte_mask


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
    """Returns full-size gradients for the scores and the bias. A `packed` mask holds bits."""
    dtype = grad.dtype
    shape = grad.shape
    grad = widened(grad)
    if mask is not None:
        kept = (
            unpack_mask(mask, shape) if packed else mask.flatten()[: grad.numel()].view(shape) != 0
        )
        grad = dropped(grad, kept, boost)
    grad_logits = _grad_logits(grad, widened(probabilities), dim)
    return rounded(scale * grad_logits, dtype), rounded(grad_logits, dtype) if needs_bias else None
