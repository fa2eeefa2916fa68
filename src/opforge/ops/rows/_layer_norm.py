"""Layer norm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import Backend
from ...dispatch import checks as check
from ...dispatch import costs
from ...dispatch.declaring import declare
from ...dispatch.derivatives import Grads
from ...dispatch.planning import Declined

_BIAS = 6  # its position among the backward's arguments, where it is never read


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


def check_statistics(input: Tensor, axes: int, **statistics: Tensor) -> None:
    rows = math.prod(input.shape[:-axes])
    for name, statistic in statistics.items():
        if statistic.numel() != rows:
            raise check.ArgumentError(
                f"{name} must have one element for each of the {rows} rows, "
                f"but got shape {tuple(statistic.shape)}"
            )


@declare(
    "opforge::_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias,"
    " float eps) -> (Tensor, Tensor, Tensor)",
    label="native_layer_norm",
)
def layer_norm(
    backend: Backend,
    input: Tensor,
    shape: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, ...]:
    _check(input, shape, weight, bias)
    return backend.layer_norm_forward(input, len(shape), weight, bias, eps)


@declare(
    "opforge::npu_layer_norm_eval(Tensor input, int[] normalized_shape, Tensor? weight=None,"
    " Tensor? bias=None, float eps=1e-05) -> Tensor",
    label="native_layer_norm",
)
def npu_layer_norm_eval(backend: Backend, *args: Any) -> Tensor:
    return layer_norm.body(backend, *args)[0]


def _backward(
    backend: Backend,
    grad_out: Tensor,
    input: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool] = (True, True, True),
) -> Sequence[Tensor | None]:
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
    if input.dtype is not torch.float64 and not mean.dtype == rstd.dtype == torch.float32:
        mean, rstd = backend.converted(mean, torch.float32), backend.converted(rstd, torch.float32)
    return backend.layer_norm_backward(grad_out, input, len(shape), mean, rstd, weight, dtypes)


def _with_any_statistics(name: str) -> Any:
    """Returns a function for `_backward` that casts float64 statistics, which no kernel takes."""
    planned = declare(f"internal::{name}", unread=_BIAS)(_backward)

    def run(grad: Tensor, input: Tensor, shape: Any, mean: Any, rstd: Any, *others: Any) -> Any:
        dtypes = [getattr(tensor, "dtype", None) for tensor in (input, mean, rstd)]
        if torch.float64 in dtypes[1:] and dtypes[0] is not torch.float64:
            check.floats_in_memory(mean=mean, rstd=rstd)
            mean, rstd = mean.float(), rstd.float()
        return planned(grad, input, shape, mean, rstd, *others)

    return run


layer_norm_backward = declare(
    "opforge::native_layer_norm_backward(Tensor grad_out, Tensor input, SymInt[] normalized_shape,"
    " Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, bool[3] output_mask)"
    " -> (Tensor, Tensor, Tensor)"
)(_with_any_statistics("native_layer_norm_backward"))
npu_layernorm_grad = declare(
    "opforge::npu_layernorm_grad(Tensor grad_out, Tensor input, int[] normalized_shape,"
    " Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias) -> (Tensor, Tensor, Tensor)"
)(_with_any_statistics("npu_layernorm_grad"))


@layer_norm.derivative("output", "mean", "rstd")
def _grads(
    grad_output: Tensor,
    input: Tensor,
    normalized_shape: Any,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    needs: set[str],
) -> Grads:
    names = "input", "weight", "bias"
    args = input, normalized_shape, mean, rstd, weight, bias
    grads = layer_norm_backward(grad_output, *args, [name in needs for name in names])
    return dict(zip(names, grads, strict=True))


# Neither has a derivative in `torch_npu`. We give the second one, rather than cut a graph unseen.
npu_layernorm_grad.register_autograd(torch.no_grad()(npu_layernorm_grad.overload.__call__))
npu_layer_norm_eval.register_autograd(lambda *args: layer_norm.with_grad(*args)[0])


@declare("aten::native_layer_norm", is_small=costs.by_size("layer_norm"))
def _stock(backend: Backend, x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    dtypes = {tensor.dtype for tensor in (weight, bias) if tensor is not None} or {x.dtype}
    if len(dtypes) > 1 or not x.numel():
        raise Declined("the input is empty, or the parameters' dtypes differ")
    output, *statistics = layer_norm.body(backend, x, shape, weight, bias, eps)
    # On a CPU, stock's statistics have the parameters' dtype, and its backward insists on that.
    if not x.is_cuda and (dtype := dtypes.pop()) is not statistics[0].dtype:
        statistics = [backend.converted(statistic, dtype) for statistic in statistics]
    return output, *statistics


declare("aten::native_layer_norm_backward", is_small=costs.by_size("layer_norm"), unread=_BIAS)(
    _backward
)
