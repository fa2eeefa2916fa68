"""Scale, add, softmax and dropout in one pass.

The `npu_` operators hand their caller a mask of bytes. `add_softmax_dropout` keeps one of bits.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..dispatch import checks as check
from ..dispatch.operators import composite, primitive
from ..dispatch.router import Router
from ..spec import philox
from ._dropout import check_seed

_BYTE_MASK_ALIGNMENT = 128


def _name(byte_mask: bool) -> str:
    return "npu_dropout_with_add_softmax" if byte_mask else "add_softmax_dropout"


def _broadcast(names: tuple[str, str], scores: Tensor, bias: Tensor) -> Tensor:
    """`scores`, expanded to the shape of its sum with `bias`."""
    if check.covers(scores.shape, bias):
        return scores
    try:
        return torch.broadcast_tensors(scores, bias)[0]
    except RuntimeError:
        raise check.ArgumentError(
            f"{names[1]} of shape {tuple(bias.shape)} does not broadcast with "
            f"{names[0]} of shape {tuple(scores.shape)}"
        ) from None


@Router
def _route_forward(
    scores: Tensor, bias: Tensor | None, seed: Tensor | None, dim: int
) -> tuple[Any, int]:
    check.floats(scores=scores, **check.present(bias=bias))
    if bias is not None and not check.covers(scores.shape, bias):
        check.shape(scores.shape, bias=bias)
    if seed is not None:
        check_seed(seed, scores)
    return [scores, bias], check.axis(dim, scores)


@Router
def _route_backward(
    grad: Tensor, mask: Tensor | None, softmax_out: Tensor, dim: int, byte_mask: bool
) -> tuple[Any, int]:
    check.alike(grad=grad, softmax_out=softmax_out)
    check.shape(grad.shape, softmax_out=softmax_out)
    if mask is not None:
        size = grad.numel() if byte_mask else philox.mask_bytes(grad.numel())
        check.buffer("mask", mask, torch.uint8, size, grad)
    return [grad, softmax_out], check.axis(dim, grad)


@primitive(
    "_add_softmax_dropout(Tensor scores, Tensor? bias, Tensor? seed, float scale,"
    " float p, int dim, bool byte_mask) -> (Tensor, Tensor, Tensor)"
)
def _forward(
    scores: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    scale: float,
    p: float,
    dim: int,
    byte_mask: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns (mask, probabilities, output). With no seed nothing is dropped, and no bits kept."""
    backend, dim = _route_forward(_name(byte_mask), scores, bias, seed, dim)
    numel = scores.numel()
    bits = None if seed is None else backend.draw_mask(seed, numel, p)
    size = (numel + _BYTE_MASK_ALIGNMENT - 1) // _BYTE_MASK_ALIGNMENT * _BYTE_MASK_ALIGNMENT
    probabilities, output, mask = backend.add_softmax_dropout_forward(
        scores, bias, bits, scale, philox.boost(p), dim, size if byte_mask else None
    )
    if not byte_mask:
        mask = scores.new_empty(0, dtype=torch.uint8) if bits is None else bits
    return mask, probabilities, output


@primitive(
    "_add_softmax_dropout_backward(Tensor grad, Tensor? mask, Tensor softmax_out, float scale,"
    " float p, int dim, bool byte_mask, bool needs_bias) -> (Tensor, Tensor)"
)
def _backward(
    grad: Tensor,
    mask: Tensor | None,
    softmax_out: Tensor,
    scale: float,
    p: float,
    dim: int,
    byte_mask: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor | None]:
    name = _name(byte_mask) + "_backward"
    backend, dim = _route_backward(name, grad, mask, softmax_out, dim, byte_mask)
    return backend.add_softmax_dropout_backward(
        grad, softmax_out, mask, not byte_mask, scale, philox.boost(p), dim, needs_bias
    )


class _AddSoftmaxDropout(torch.autograd.Function):
    """The probabilities are differentiable here, since a second derivative flows through them."""

    @staticmethod
    def forward(
        ctx: Any,
        scores: Tensor,
        bias: Tensor | None,
        seed: Tensor | None,
        *options: Any,
    ) -> Any:
        mask, probabilities, output = _forward(scores, bias, seed, *options)
        ctx.save_for_backward(None if seed is None else mask, probabilities)
        ctx.set_materialize_grads(False)
        ctx.options, ctx.bias_shape = options, None if bias is None else bias.shape
        return mask, probabilities, output

    @staticmethod
    def backward(ctx: Any, _: None, grad_probabilities: Tensor | None, grad: Tensor | None) -> Any:
        (mask, probabilities), needs_bias = ctx.saved_tensors, ctx.needs_input_grad[1]
        shares = [
            _backward(each, its_mask, probabilities, *ctx.options, needs_bias)
            for each, its_mask in ((grad, mask), (grad_probabilities, None))
            if each is not None
        ]
        grad_scores = grad_bias = None
        if shares:
            grad_scores = reduce(torch.add, (share[0] for share in shares))
        if shares and needs_bias:
            grad_bias = reduce(torch.add, (share[1] for share in shares)).sum_to_size(
                ctx.bias_shape
            )
        return grad_scores, grad_bias, *[None] * (1 + len(ctx.options))


_forward.with_grad = _AddSoftmaxDropout.apply


def _seeded(
    scores: Tensor,
    bias: Tensor | None,
    scale: float,
    p: float,
    dim: int,
    *,
    byte_mask: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    check.axis(dim, scores)  # before the generator moves
    seed = philox.new_seed(scores.device) if p > 0 else None
    return _forward(scores, bias, seed, scale, p, dim, byte_mask)


@composite(
    "npu_dropout_with_add_softmax(Tensor self, Tensor x1, Scalar alpha, float prob, int dim)"
    " -> (Tensor, Tensor, Tensor)",
    torch.Tag.nondeterministic_seeded,
)
def npu_forward(self: Tensor, x1: Tensor, alpha: float, prob: float, dim: int) -> Any:
    check.alike(self=self, x1=x1)
    check.probability("prob", prob, may_be_one=False)
    scores = _broadcast(("self", "x1"), self, x1)
    mask, probabilities, output = _seeded(
        scores, x1, check.real("alpha", alpha), prob, dim, byte_mask=True
    )
    return mask, probabilities.detach(), output


@composite(
    "npu_dropout_with_add_softmax_backward(Tensor grad, Tensor mask, Tensor softmax_out,"
    " Scalar alpha, float prob, int dim) -> (Tensor, Tensor)"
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
        scores = _broadcast(("scores", "bias"), scores, bias)
    return _seeded(scores, bias, scale, p, dim)[2]
