"""The stock operators that we take over. Each returns its result, or a reason to let PyTorch.

A leaf is replaced below autograd, which stays PyTorch's own. A composite is replaced above it too,
since PyTorch would otherwise differentiate the pieces that it is made of.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import internals, philox, reference, routing
from ..ops import _checks as check
from ..ops import _dropout, _gru, _layer_norm, _linear, _replay, _softmax

aten = torch.ops.aten


class Override(NamedTuple):
    name: str
    run: Callable[..., Any]
    keys: tuple[str, ...]
    with_out: Any  # PyTorch's own `out=` form, which we leave alone
    has_unchecked_stock: bool  # PyTorch's kernel would read out of bounds where ours raises


OVERRIDES: list[Override] = []


_LEAF = ("CPU",)
# Inference mode skips the autograd keys. BackendSelect is the next that every call passes; a
# kernel under CPU would stop torch.export from decomposing the operator.
_COMPOSITE = "AutogradCPU", "BackendSelect"


def _override(
    name: str,
    keys: tuple[str, ...] = _LEAF,
    *,
    with_out: Any = None,
    has_unchecked_stock: bool = False,
) -> Callable[[Any], Any]:
    def register(run: Any) -> Any:
        OVERRIDES.append(Override(name, run, keys, with_out, has_unchecked_stock))
        return run

    return register


# Below these sizes PyTorch is done before our Python is (Zen 3, where a launch takes 10 to 20 us).
_FEWEST_ELEMENTS = 1 << 15
_FEWEST_DROPOUT_ELEMENTS = 1 << 12


def _declined(size: int, fewest: int, *tensors: Tensor | None) -> str | None:
    if not routing.is_worth_a_launch(size, fewest):
        return "too small to gain"
    return routing.leave_to_torch(*tensors)


def _matmul(name: str, rank: int, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    if left.dim() != rank or right.dim() != rank:
        return "an operand has the wrong rank"
    work = _linear.product_work(left.shape[-2], right)
    if reason := _declined(work, _linear.FEWEST_MULTIPLY_ADDS, left, right, bias):
        return reason
    if not routing.is_forced() and routing.cpu().has_matrix_unit(left.dtype):
        return "PyTorch multiplies this dtype natively on this CPU"
    check.alike(left=left, right=right, **check.present(bias=bias))
    check.shape((*left.shape[:-2], left.shape[-1], right.shape[-1]), right=right)
    backend = routing.choose(name, left, right, bias)
    if backend is reference:
        with routing.reference_only(""):  # or its own product would come back here
            return backend.matmul(left, right, bias)
    return backend.matmul(left, right, bias)


@_override("mm", with_out=aten.mm.out)
def _mm(left: Tensor, right: Tensor) -> Any:
    return _matmul("mm", 2, left, right)


@_override("bmm", with_out=aten.bmm.out)
def _bmm(left: Tensor, right: Tensor) -> Any:
    return _matmul("bmm", 3, left, right)


@_override("addmm", with_out=aten.addmm.out)
def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if beta != 1 or alpha != 1 or bias.shape != right.shape[1:]:
        return "the addend is scaled, or is not a bias"
    return _matmul("addmm", 2, left, right, bias)


def _softmax_forward(run: Callable[..., Tensor], x: Tensor, dim: int, half_to_float: bool) -> Any:
    if half_to_float:
        return "half_to_float is for CUDA"
    return _declined(x.numel(), _FEWEST_ELEMENTS, x) or run(x, dim)


def _softmax_backward(
    run: Callable[..., Tensor], grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype
) -> Any:
    if grad.shape != output.shape:
        check.shape(grad.shape, output=output)
    if not grad.dtype == output.dtype == input_dtype:
        return "the dtypes differ"
    reason = _declined(grad.numel(), _FEWEST_ELEMENTS, grad, output)
    return reason or run(grad, output, dim, input_dtype)


_override("_softmax", with_out=aten._softmax.out)(partial(_softmax_forward, _softmax.softmax.run))
_override("_log_softmax", with_out=aten._log_softmax.out)(
    partial(_softmax_forward, _softmax.log_softmax.run)
)
_override(
    "_softmax_backward_data", with_out=aten._softmax_backward_data.out, has_unchecked_stock=True
)(partial(_softmax_backward, _softmax.softmax_backward.run))
_override(
    "_log_softmax_backward_data",
    with_out=aten._log_softmax_backward_data.out,
    has_unchecked_stock=True,
)(partial(_softmax_backward, _softmax.log_softmax_backward.run))


@_override("native_layer_norm")
def _layer_norm_forward(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    if reason := _declined(x.numel(), _FEWEST_ELEMENTS, x, weight, bias):
        return reason
    dtypes = {each.dtype for each in (weight, bias) if each is not None} or {x.dtype}
    if len(dtypes) > 1 or not x.numel():
        return "the input is empty, or the parameters' dtypes differ"
    output, mean, rstd = _layer_norm.layer_norm.run(x, shape, weight, bias, eps)
    # Stock's statistics have the parameters' dtype, and its own backward insists on that.
    (dtype,) = dtypes
    return output, mean.to(dtype), rstd.to(dtype)


@_override("native_layer_norm_backward")
def _layer_norm_backward(grad: Tensor, x: Tensor, shape: Sequence[int], *others: Any) -> Any:
    reason = _declined(x.numel(), _FEWEST_ELEMENTS, grad, x, *others[:4])
    return reason or _layer_norm.layer_norm_backward.run(grad, x, shape, *others)


def _in_memory_order(run: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
    """Runs an elementwise function so that its results have the first tensor's layout."""
    first = tensors[0]
    order = sorted(range(first.dim()), key=first.stride, reverse=True)
    if first.is_contiguous() or 0 in first.stride():
        return run(*tensors)
    back = sorted(range(first.dim()), key=order.__getitem__)
    return [each.permute(back) for each in run(*(each.permute(order) for each in tensors))]


@_override("native_dropout")
def _native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not 0 <= p <= 1:
        return "nothing is dropped"
    if reason := _declined(x.numel(), _FEWEST_DROPOUT_ELEMENTS, x):
        return reason
    seed = philox.new_seed(x.device)
    return tuple(_in_memory_order(lambda x: _dropout.seeded_dropout.run(x, seed, p), x))


@_override("native_dropout_backward")
def _native_dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Any:
    if reason := _declined(grad.numel(), _FEWEST_DROPOUT_ELEMENTS, grad):
        return reason
    check.shape(grad.shape, mask=mask)
    run = _dropout.dropout_backward.run
    return _in_memory_order(lambda mask, grad: [run(grad, mask, scale)], mask, grad)[0]


@_override("dropout", _COMPOSITE[:1])  # inference has no use for it
def _stock_dropout(x: Tensor, p: float, train: bool) -> Any:
    """On a CPU, stock dropout is a Bernoulli draw and two products. This makes it the leaf."""
    if not (train and 0 < p < 1):
        return ""  # no work, so nothing to explain
    # A dispatch mode is no reason: a checkpoint must draw the same mask with one as without.
    reason = routing.leave_to_torch(x) or _declined(x.numel(), _FEWEST_DROPOUT_ELEMENTS)
    return reason or torch.native_dropout(x, p, True)[0]


def _recurrent_declined(*tensors: Tensor | None) -> str | None:
    if torch.is_autocast_enabled("cpu"):
        return "autocast picks the dtypes"
    if internals.is_observed():
        return "a transform, a tracer or a dispatch mode is active"
    return routing.leave_to_torch(*tensors)


@_override("gru.input", _COMPOSITE)
def _gru_padded(x: Tensor, hx: Tensor, params: Sequence[Tensor], *flags: Any) -> Any:
    return (
        _replay.attempt(flags, (x, hx, *params))
        or _recurrent_declined(x, hx, *params)
        or _gru.run_layers(x, None, hx, params, flags)
    )


@_override("gru.data", _COMPOSITE)
def _gru_packed(x: Tensor, sizes: Tensor, hx: Tensor, params: Sequence[Tensor], *flags: Any) -> Any:
    return _recurrent_declined(x, hx, *params) or _gru.run_layers(x, sizes, hx, params, flags)


@_override("gru_cell", _COMPOSITE)
def _gru_cell(*tensors: Any) -> Any:
    """The dispatcher leaves out absent biases at the end of the arguments."""
    if len(tensors) == 5 or (len(tensors) == 6 and tensors[4] is None):
        return "only one bias is given"
    if (result := _replay.attempt(None, tensors)) is not None:
        return result
    return _recurrent_declined(*tensors) or _gru.run_cell(tensors)
