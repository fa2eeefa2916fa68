"""Plain dropout."""

from typing import Any

import torch
from torch import Tensor

from ..dispatch import checks as check
from ..dispatch import routing
from ..dispatch.operators import primitive
from ..spec import philox


def check_seed(seed: Tensor, beside: Tensor) -> None:
    check.buffer("seed", seed, torch.int64, 2, beside)
    check.shape((2,), seed=seed)


# The seed is an argument, so that a compiled graph neither freezes it nor merges two calls.
@primitive("_dropout(Tensor input, Tensor seed, float p) -> (Tensor, Tensor)")
def seeded_dropout(input: Tensor, seed: Tensor, p: float) -> tuple[Tensor, Tensor]:
    check.floats(input=input)
    check_seed(seed, input)
    check.probability("p", p)
    backend = routing.choose("native_dropout", input)
    return backend.dropout_forward(
        input, backend.draw_mask(seed, input.numel(), p), philox.boost(p)
    )


@primitive("_dropout_backward(Tensor grad_output, Tensor mask, float scale) -> Tensor")
def dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    check.floats(grad_output=grad_output)
    check.buffer("mask", mask, torch.bool, 0, grad_output)
    check.shape(grad_output.shape, mask=mask)
    backend = routing.choose("native_dropout_backward", grad_output)
    return backend.dropout_backward(grad_output, mask, scale)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, seed: Tensor, p: float) -> tuple[Tensor, Tensor]:
        output, mask = seeded_dropout(input, seed, p)
        ctx.save_for_backward(mask)
        ctx.set_materialize_grads(False)
        ctx.boost = philox.boost(p)
        return output, mask

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Any:
        if grad is not None:
            grad = dropout_backward(grad, *ctx.saved_tensors, ctx.boost)
        return grad, None, None


seeded_dropout.with_grad = _Dropout.apply


def dropout(input: Tensor, p: float) -> Tensor:
    return seeded_dropout(input, philox.new_seed(input.device), p)[0]
