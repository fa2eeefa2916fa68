"""Layer norm."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..dispatch import checks as check
from ..dispatch import routing
from ..dispatch.operators import primitive
from ..dispatch.router import Launch, Router


def _check(input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None) -> None:
    parameters = check.present(weight=weight, bias=bias)
    check.floats(input=input, **parameters)
    if not shape:
        raise check.ArgumentError("normalized_shape must have at least one size")
    if input.shape[-len(shape) :] != tuple(shape):
        sizes = ", ".join(map(str, shape))
        raise check.ArgumentError(
            f"Given normalized_shape=[{sizes}], expected input with shape [*, {sizes}], "
            f"but got input of size{list(input.shape)}"
        )
    check.shape(shape, **parameters)
    check.dtype_of("input", input, or_float32=True, **parameters)


def _check_forward(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, _: float
) -> tuple[Sequence[Tensor | None], None]:
    _check(input, shape, weight, bias)
    return [input, weight, bias], None


def _prepare_forward(_: None, input: Tensor, shape: Sequence[int], *others: Any) -> Launch:
    run = routing.cpu().prepare_layer_norm_forward(input, len(shape), *others)
    return lambda input, _, weight, bias, __: run(input, weight, bias)


_route_forward = Router(_check_forward, _prepare_forward)
repeat_forward = partial(_route_forward.repeat, "native_layer_norm")


def forward_anew(input: Tensor, shape: Sequence[int], *others: Any) -> tuple[Tensor, ...]:
    """The long way, for a call that `repeat_forward` has passed up."""
    backend, _ = _route_forward("native_layer_norm", input, shape, *others)
    return backend.layer_norm_forward(input, len(shape), *others)


@primitive(
    "_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps)"
    " -> (Tensor, Tensor, Tensor)"
)
def layer_norm(*args: Any) -> tuple[Tensor, ...]:
    return repeat_forward(*args) or forward_anew(*args)


def check_statistics(input: Tensor, axes: int, **statistics: Tensor) -> None:
    rows = math.prod(input.shape[:-axes])
    for name, statistic in statistics.items():
        if statistic.numel() != rows:
            raise check.ArgumentError(
                f"{name} must have one element for each of the {rows} rows, "
                f"but got shape {tuple(statistic.shape)}"
            )


def _check_backward(
    grad_out: Tensor,
    input: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> tuple[Sequence[Tensor | None], tuple[torch.dtype | None, ...]]:
    """Finds the dtype of each gradient that is wanted."""
    _check(input, shape, weight, bias)
    check.floats(input=input, grad_out=grad_out, mean=mean, rstd=rstd)
    check.dtype_of("input", input, grad_out=grad_out)
    check.shape(input.shape, grad_out=grad_out)
    check_statistics(input, len(shape), mean=mean, rstd=rstd)
    if len(output_mask) != 3:
        raise check.ArgumentError(f"output_mask must have 3 entries, but got {len(output_mask)}")
    dtypes = tuple(
        (input if owner is None else owner).dtype if wanted else None
        for owner, wanted in zip((input, weight, bias), output_mask, strict=True)
    )
    # Statistics of any dtype will be cast, so float64 ones do not rule the kernels out.
    statistics = [each for each in (mean, rstd) if each.dtype is not torch.float64]
    return [grad_out, input, weight, *statistics], dtypes


def _prepare_backward(dtypes: Any, *args: Any) -> Launch | None:
    grad, input, shape, mean, rstd, weight, *_ = args
    if not mean.dtype == rstd.dtype == torch.float32:
        return None
    prepare = routing.cpu().prepare_layer_norm_backward
    run = prepare(grad, input, len(shape), mean, rstd, weight, dtypes)
    return lambda grad, input, _, mean, rstd, weight, *__: run(grad, input, mean, rstd, weight)


route_backward = Router(_check_backward, _prepare_backward)


def backward_anew(name: str, *args: Any) -> Sequence[Any]:
    """The long way, for a call that `route_backward.repeat` has passed up."""
    backend, dtypes = route_backward(name, *args)
    grad_out, input, shape, mean, rstd, weight, *_ = args
    if input.dtype is not torch.float64 and not mean.dtype == rstd.dtype == torch.float32:
        mean, rstd = mean.float(), rstd.float()
    return backend.layer_norm_backward(grad_out, input, len(shape), mean, rstd, weight, dtypes)


@primitive(
    "native_layer_norm_backward(Tensor grad_out, Tensor input, SymInt[] normalized_shape,"
    " Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, bool[3] output_mask)"
    " -> (Tensor, Tensor, Tensor)"
)
def layer_norm_backward(*args: Any, name: str = "native_layer_norm_backward") -> Sequence[Any]:
    return route_backward.repeat(name, *args) or backward_anew(name, *args)


@primitive(
    "npu_layernorm_grad(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor mean,"
    " Tensor rstd, Tensor? weight, Tensor? bias) -> (Tensor, Tensor, Tensor)"
)
def npu_layernorm_grad(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    return layer_norm_backward.run(*args, (True, True, True), name="npu_layernorm_grad")


# It has no derivative.
npu_layernorm_grad.with_grad = torch.no_grad()(npu_layernorm_grad.overload.__call__)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Any:
        output, mean, rstd = layer_norm(input, shape, weight, bias, eps)
        ctx.save_for_backward(input, mean, rstd, weight, bias)
        ctx.mark_non_differentiable(mean, rstd)
        ctx.shape = shape
        return output, mean, rstd

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> Any:
        input, *others = ctx.saved_tensors
        needs = [ctx.needs_input_grad[place] for place in (0, 2, 3)]
        grad_input, *grad_parameters = layer_norm_backward(grad, input, ctx.shape, *others, needs)
        return grad_input, None, *grad_parameters, None


layer_norm.with_grad = _LayerNorm.apply


def _output_alone(norm: Callable[..., Sequence[Tensor]]) -> Callable[..., Tensor]:
    def run(
        input: Tensor,
        shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        return norm(input, shape, weight, bias, eps)[0]

    return run


npu_layer_norm_eval = primitive(
    "npu_layer_norm_eval(Tensor input, int[] normalized_shape, Tensor? weight=None,"
    " Tensor? bias=None, float eps=1e-05) -> Tensor"
)(_output_alone(layer_norm.run))
# Its namesake has no derivative. Dropping the gradient in silence would be worse than having one.
npu_layer_norm_eval.with_grad = _output_alone(layer_norm.with_grad)
