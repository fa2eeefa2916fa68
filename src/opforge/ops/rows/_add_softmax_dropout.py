"""Scale, add, softmax and dropout in one pass.

The `npu_` operators hand their caller a mask of bytes. `add_softmax_dropout` keeps one of bits.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads
from ...spec import philox

_BYTE_MASK_ALIGNMENT = 128


def _label(byte_mask: bool) -> str:
    return "npu_dropout_with_add_softmax" if byte_mask else "add_softmax_dropout"


@declare(
    "opforge::_add_softmax_dropout(Tensor scores, Tensor? bias, Tensor? seed, float scale,"
    " float p, int dim, bool byte_mask) -> (Tensor, Tensor, Tensor)",
    label=lambda *args: _label(args[-1]),
)
def _forward(
    backend: Backend,
    scores: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    scale: float,
    p: float,
    dim: int,
    byte_mask: bool,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Returns (mask, probabilities, output). With no seed nothing is dropped, and no bits kept."""
    check.floats(scores=scores, **check.present(bias=bias))
    if bias is not None and not check.covers(scores.shape, bias):
        check.shape(scores.shape, bias=bias)
    if seed is not None:
        check.seed(seed, scores)
    dim = check.axis(dim, scores)
    numel = scores.numel()
    bits = None if seed is None else backend.draw_mask(seed, numel, p)
    size = (numel + _BYTE_MASK_ALIGNMENT - 1) // _BYTE_MASK_ALIGNMENT * _BYTE_MASK_ALIGNMENT
    probabilities, output, mask = backend.add_softmax_dropout_forward(
        scores, bias, bits, scale, philox.boost(p), dim, size if byte_mask else None
    )
    if not byte_mask:
        mask = backend.zeros_like(scores.new_empty(0, dtype=torch.uint8)) if bits is None else bits
    return mask, probabilities, output


@declare(
    "opforge::_add_softmax_dropout_backward(Tensor grad, Tensor? mask, Tensor softmax_out,"
    " float scale, float p, int dim, bool byte_mask, bool needs_bias) -> (Tensor, Tensor)",
    label=lambda *args: _label(args[-2]) + "_backward",
)
def _backward(
    backend: Backend,
    grad: Tensor,
    mask: Tensor | None,
    softmax_out: Tensor,
    scale: float,
    p: float,
    dim: int,
    byte_mask: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor | None]:
    check.alike(grad=grad, softmax_out=softmax_out)
    check.shape(grad.shape, softmax_out=softmax_out)
    if mask is not None:
        size = grad.numel() if byte_mask else philox.mask_bytes(grad.numel())
        check.buffer("mask", mask, torch.uint8, size, grad)
    dim = check.axis(dim, grad)
    return backend.add_softmax_dropout_backward(
        grad, softmax_out, mask, not byte_mask, scale, philox.boost(p), dim, needs_bias
    )


@_forward.derivative("mask", "probabilities", "output")
def _grads(
    grad_output: Tensor | None,
    grad_probabilities: Tensor | None,  # a second derivative flows through them
    mask: Tensor,
    probabilities: Tensor,
    seed_shape: Any,
    bias_shape: Any,
    scale: float,
    p: float,
    dim: int,
    byte_mask: bool,
    needs: set[str],
) -> Grads:
    options = scale, p, dim, byte_mask, "bias" in needs
    terms = (grad_output, None if seed_shape is None else mask), (grad_probabilities, None)
    shares = [_backward(*term, probabilities, *options) for term in terms if term[0] is not None]
    of_scores, of_bias = zip(*shares, strict=True)
    grad_bias = reduce(torch.add, of_bias).sum_to_size(bias_shape) if "bias" in needs else None
    return {"scores": reduce(torch.add, of_scores), "bias": grad_bias}


def _seeded(
    scores: Tensor,
    bias: Tensor | None,
    scale: float,
    p: float,
    dim: int,
    *,
    byte_mask: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Calls `_forward` with a new seed from PyTorch's generator, if anything is to be dropped."""
    check.axis(dim, scores)  # before the generator moves
    seed = philox.new_seed(scores.device) if p > 0 else None
    return _forward(scores, bias, seed, scale, p, dim, byte_mask)


@declare(
    "opforge::npu_dropout_with_add_softmax(Tensor self, Tensor x1, Scalar alpha, float prob,"
    " int dim) -> (Tensor, Tensor, Tensor)",
    is_composite=True,
    tags=[torch.Tag.nondeterministic_seeded],
)
def npu_forward(self: Tensor, x1: Tensor, alpha: float, prob: float, dim: int) -> Any:
    check.alike(self=self, x1=x1)
    check.probability("prob", prob, may_be_one=False)
    scores = check.broadcast(("self", "x1"), self, x1)
    mask, probabilities, output = _seeded(
        scores, x1, check.real("alpha", alpha), prob, dim, byte_mask=True
    )
    return mask, probabilities.detach(), output


@declare(
    "opforge::npu_dropout_with_add_softmax_backward(Tensor grad, Tensor mask, Tensor softmax_out,"
    " Scalar alpha, float prob, int dim) -> (Tensor, Tensor)",
    is_composite=True,
)
def npu_backward(
    grad: Tensor, mask: Tensor, softmax_out: Tensor, alpha: float, prob: float, dim: int
) -> Any:
    check.floats(grad=grad)
    check.same_device("mask", mask, "grad", grad)
    check.probability("prob", prob, may_be_one=False)
    return _backward(grad, mask, softmax_out, check.real("alpha", alpha), prob, dim, True, True)


def add_softmax_dropout(
    scores: Tensor, bias: Tensor | None, scale: float, p: float, dim: int
) -> Tensor:
    check.floats(scores=scores, **check.present(bias=bias))
    if bias is not None:
        scores = check.broadcast(("scores", "bias"), scores, bias)
    return _seeded(scores, bias, scale, p, dim)[2]
