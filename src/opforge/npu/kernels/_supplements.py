"""PyTorch's operators that the chip has and the CPU lacks, or lacks for some dtypes.

Each function runs on CPU tensors, and gets the CPU's kernel before the operator's arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...backends.reference.precision import widened
from ...dispatch import checks as check
from ..bindings import _internals

Function = Callable[..., Any]
ON_HOST: dict[str, Function] = {}


def _on_host(*names: str) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        ON_HOST.update(dict.fromkeys(names, function))
        return function

    return add


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None:
        check.dtype_of("the result", result, out=out)
    return result if out is None else out.resize_(result.shape).copy_(result)


@_on_host("histc", "histc.out")
def _histc(stock: Function, self: Tensor, *args: Any, **out: Tensor) -> Tensor:
    if self.dtype not in check.INDICES:
        return stock(self, *args, **out)
    return _into(out.get("out"), torch.histc(self.double(), *args).to(self.dtype))


@_on_host("put", "put_")
def _put(stock: Function, self: Tensor, index: Tensor, *args: Any) -> Tensor:
    return stock(self, index.long() if index.dtype is torch.int32 else index, *args)


@_on_host(*(f"grid_sampler_{axes}d{suffix}" for axes in (2, 3) for suffix in ("", "_backward")))
def _in_float32(stock: Function, *args: Any) -> Any:
    dtypes = {arg.dtype for arg in args if isinstance(arg, Tensor)}
    if len(dtypes) > 1 or (dtype := dtypes.pop()) not in check.HALVES:
        return stock(*args)
    found = stock(*(arg.float() if isinstance(arg, Tensor) else arg for arg in args))
    return (
        found.to(dtype)
        if isinstance(found, Tensor)
        else [result if result is None else result.to(dtype) for result in found]
    )


def _product_in(name: str) -> None:
    @_on_host(f"{name}.dtype", f"{name}.dtype_out")
    def product(_: Function, *args: Any, out: Tensor | None = None, **factors: Any) -> Tensor:
        *addend, left, right, dtype = args
        check.alike(self=left, mat2=right)
        if dtype is not left.dtype and not (dtype is torch.float32 and left.dtype in check.HALVES):
            raise check.ArgumentError(
                f"out_dtype must be that of the inputs, or float32 beside 16 bits, but got {dtype}"
            )
        if addend and addend[0].dtype not in (dtype, left.dtype):
            raise check.ArgumentError(
                f"self must be {dtype} or {left.dtype}, but got {addend[0].dtype}"
            )
        return _into(out, getattr(torch, name)(*map(widened, args[:-1]), **factors).to(dtype))


for _name in "mm", "bmm", "addmm", "baddbmm":
    _product_in(_name)


# The parts of `SyncBatchNorm`. A statistic has a value for each channel, in float32 or better.


def _other_axes(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(input: Tensor, **vectors: Tensor | None) -> list[Any]:
    check.shape(input.shape[1:2], **check.present(**vectors))
    return [
        vector if vector is None else widened(vector).reshape(-1, *[1] * (input.dim() - 2))
        for vector in vectors.values()
    ]


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return (variance + eps).rsqrt().where(variance + eps != 0, 0)


@_on_host("batch_norm_stats")
def _stats(_: Function, input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(widened(input), _other_axes(input), correction=0)
    return mean, _inverse_deviation(variance, eps)


@_on_host("batch_norm_elemt", "batch_norm_elemt.out")
def _normalise(
    _: Function,
    input: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    invstd: Any,
    eps: float,
    out: Any = None,
) -> Tensor:
    weight, bias, mean, invstd = _by_channel(
        input, weight=weight, bias=bias, mean=mean, invstd=invstd
    )
    result = (input - mean) * (invstd if weight is None else invstd * weight)
    return _into(out, (result if bias is None else result + bias).to(input.dtype))


@_on_host("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")
def _gather_stats(
    _: Function,
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Any,
    running_var: Any,
    *others: Any,
) -> tuple[Tensor, Tensor]:
    """Combines the statistics of the ranks, which are the rows of `means` and `invstds`."""
    momentum, eps, counts = others
    counts = (
        counts if isinstance(counts, Tensor) else torch.full(means.shape[:1], counts, device="cpu")
    )
    check.shape((counts.numel(), input.shape[1]), mean=means, invstd=invstds)
    _by_channel(input, running_mean=running_mean, running_var=running_var)
    total = counts.double().sum()
    is_used = counts.reshape(-1, 1) > 0
    shares = counts.reshape(-1, 1) / total
    mean = (shares * means).where(is_used, 0).sum(0)
    variance = (
        (shares * (invstds.double() ** -2 - eps + (means - mean) ** 2)).where(is_used, 0).sum(0)
    )
    for running, new in (running_mean, mean), (running_var, variance * total / (total - 1)):
        if running is not None:
            running.copy_((1 - momentum) * running.double() + momentum * new)
    return mean.to(means.dtype), _inverse_deviation(variance, eps).to(means.dtype)


@_on_host("batch_norm_backward_reduce")
def _backward_reduce(
    _: Function,
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Any,
    *needs: bool,
) -> list[Tensor | None]:
    check.shape(input.shape, grad_out=grad)
    centred = input - _by_channel(input, mean=mean, invstd=invstd)[0]
    grad = widened(grad)
    total, moment = (term.sum(_other_axes(input)) for term in (grad, grad * centred))
    dtype = mean.dtype if weight is None else weight.dtype
    results = total, moment, (moment * invstd).to(dtype), total.to(dtype, copy=True)
    return [
        result if is_needed else None
        for result, is_needed in zip(results, (needs[0], *needs), strict=True)
    ]


@_on_host("batch_norm_backward_elemt")
def _backward_elements(_: Function, grad: Tensor, input: Tensor, *others: Any) -> Tensor:
    check.shape(input.shape, grad_out=grad)
    names = ("mean", "invstd", "weight", "sum_dy", "sum_dy_xmu")
    count = others[-1].sum()
    mean, invstd, weight, total, moment = _by_channel(
        input, **dict(zip(names, others, strict=False))
    )
    result = grad - total / count - (input - mean) * invstd**2 * moment / count
    return (result * (invstd if weight is None else invstd * weight)).to(input.dtype)


def _dropout_in_place(self: Tensor, p: float, train: bool) -> Tensor:
    """Drops with the mask that the out-of-place form would draw."""
    return self.copy_(torch.dropout(self, p, train)) if train or not 0 <= p <= 1 else self


def _cdist(x1: Tensor, x2: Tensor, *options: Any) -> Tensor:
    """Computes 16-bit distances in float32, above autograd, since their gradients cancel too."""
    stock = _internals.operator("aten::cdist").decompose
    if x1.dtype in check.HALVES and x2.dtype is x1.dtype:
        return stock(x1.float(), x2.float(), *options).to(x1.dtype)
    return stock(x1, x2, *options)


def register(library: torch.library.Library) -> None:
    for name, kernel in ("aten::dropout_", _dropout_in_place), ("aten::cdist", _cdist):
        _internals.implement(library, name, kernel, "AutogradPrivateUse1", "PrivateUse1")
