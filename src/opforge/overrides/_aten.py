"""The stock operators that we take over. Each returns its result, or a reason to let PyTorch.

A leaf is replaced below autograd, which stays PyTorch's own. A composite is replaced above it,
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

# Inference mode skips the autograd keys. BackendSelect is the next that every call passes; a
# kernel under CPU would stop torch.export from decomposing the operator.
_COMPOSITE = "AutogradCPU", "BackendSelect"


class Override(NamedTuple):
    name: str
    run: Callable[..., Any]
    is_small: Callable[..., bool] | None = None  # asked first, and of every call, so it is brief
    keys: tuple[str, ...] = ("CPU",)
    with_out: Any = None  # PyTorch's own `out=` form, which we leave alone
    has_unchecked_stock: bool = False  # PyTorch's kernel would read out of bounds where ours raises


# Below these sizes PyTorch is done before our Python is (Zen 3, where a launch takes 20 us).
_FEWEST_ELEMENTS = 1 << 15
_FEWEST_DROPOUT_ELEMENTS = 1 << 12


def _has_few_elements(first: Tensor, *_: Any) -> bool:
    return first.numel() < _FEWEST_ELEMENTS


def _drops_little(first: Tensor, *_: Any) -> bool:
    return first.numel() < _FEWEST_DROPOUT_ELEMENTS


def _is_small_product(left: Tensor, right: Tensor) -> bool:
    return left.dim() < 2 or _linear.is_small(left.size(-2), right)


def _matmul(name: str, rank: int, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    if left.dim() != rank or right.dim() != rank:
        return "an operand has the wrong rank"
    if reason := routing.leave_to_torch(left, right, bias):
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


def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if beta != 1 or alpha != 1 or bias.shape != right.shape[1:]:
        return "the addend is scaled, or is not a bias"
    return _matmul("addmm", 2, left, right, bias)


def _softmax_forward(name: str, run: Callable[..., Tensor]) -> Override:
    def forward(x: Tensor, dim: int, half_to_float: bool) -> Any:
        return (
            "half_to_float is for CUDA"
            if half_to_float
            else routing.leave_to_torch(x) or run(x, dim)
        )

    return Override(name, forward, _has_few_elements, with_out=getattr(aten, name).out)


def _softmax_backward(name: str, run: Callable[..., Tensor]) -> Override:
    def is_small(grad: Tensor, output: Tensor, *_: Any) -> bool:
        return _has_few_elements(grad) and grad.shape == output.shape

    def backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Any:
        check.shape(grad.shape, output=output)
        if not grad.dtype == output.dtype == input_dtype:
            return "the dtypes differ"
        return routing.leave_to_torch(grad, output) or run(grad, output, dim, input_dtype)

    return Override(
        name, backward, is_small, with_out=getattr(aten, name).out, has_unchecked_stock=True
    )


def _layer_norm_forward(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    if reason := routing.leave_to_torch(x, weight, bias):
        return reason
    dtypes = {each.dtype for each in (weight, bias) if each is not None} or {x.dtype}
    if len(dtypes) > 1 or not x.numel():
        return "the input is empty, or the parameters' dtypes differ"
    output, mean, rstd = _layer_norm.layer_norm.run(x, shape, weight, bias, eps)
    # Stock's statistics have the parameters' dtype, and its own backward insists on that.
    (dtype,) = dtypes
    return (output, mean, rstd) if dtype is mean.dtype else (output, mean.to(dtype), rstd.to(dtype))


def _layer_norm_backward(grad: Tensor, x: Tensor, shape: Sequence[int], *others: Any) -> Any:
    reason = routing.leave_to_torch(grad, x, *others[:4])
    return reason or _layer_norm.layer_norm_backward.run(grad, x, shape, *others)


def _in_memory_order(run: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
    """Runs an elementwise function so that its results have the first tensor's layout."""
    first = tensors[0]
    if first.is_contiguous() or 0 in first.stride():
        return run(*tensors)
    order = sorted(range(first.dim()), key=first.stride, reverse=True)
    back = sorted(range(first.dim()), key=order.__getitem__)
    return [each.permute(back) for each in run(*(each.permute(order) for each in tensors))]


def _native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not 0 <= p <= 1:
        return "nothing is dropped"
    if reason := routing.leave_to_torch(x):
        return reason
    seed = philox.new_seed(x.device)
    return tuple(_in_memory_order(lambda x: _dropout.seeded_dropout.run(x, seed, p), x))


def _native_dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Any:
    if reason := routing.leave_to_torch(grad):
        return reason
    check.shape(grad.shape, mask=mask)
    run = _dropout.dropout_backward.run
    return _in_memory_order(lambda mask, grad: [run(grad, mask, scale)], mask, grad)[0]


def _stock_dropout(x: Tensor, p: float, train: bool) -> Any:
    """On a CPU, stock dropout is a Bernoulli draw and two products. This makes it the leaf."""
    if not (train and 0 < p < 1):
        return ""  # no work, so nothing to explain
    if type(x) in routing.PLAIN_TYPES and _drops_little(x) and not routing.is_forced():
        return routing.TOO_SMALL
    # A dispatch mode is no reason: a checkpoint must draw the same mask with one as without.
    return routing.leave_to_torch(x) or torch.native_dropout(x, p, True)[0]


def _recurrent_declined(*tensors: Tensor | None) -> str | None:
    if routing.is_autocast_enabled(tensors[0]):
        return routing.AUTOCAST
    if internals.is_observed():
        return "a transform, a tracer or a dispatch mode is active"
    return routing.leave_to_torch(*tensors)


def _gru_padded(x: Tensor, hx: Tensor, params: Sequence[Tensor], *flags: Any) -> Any:
    return (
        _replay.attempt(flags, (x, hx, *params))
        or _recurrent_declined(x, hx, *params)
        or _gru.run_layers(x, None, hx, params, flags)
    )


def _gru_packed(x: Tensor, sizes: Tensor, hx: Tensor, params: Sequence[Tensor], *flags: Any) -> Any:
    return _recurrent_declined(x, hx, *params) or _gru.run_layers(x, sizes, hx, params, flags)


def _gru_cell(*tensors: Any) -> Any:
    """The dispatcher leaves out absent biases at the end of the arguments."""
    if len(tensors) == 5 or (len(tensors) == 6 and tensors[4] is None):
        return "only one bias is given"
    if (result := _replay.attempt(None, tensors)) is not None:
        return result
    return _recurrent_declined(*tensors) or _gru.run_cell(tensors)


OVERRIDES = (
    Override("mm", partial(_matmul, "mm", 2), _is_small_product, with_out=aten.mm.out),
    Override("bmm", partial(_matmul, "bmm", 3), _is_small_product, with_out=aten.bmm.out),
    Override("addmm", _addmm, lambda _, *pair: _is_small_product(*pair), with_out=aten.addmm.out),
    _softmax_forward("_softmax", _softmax.softmax.run),
    _softmax_forward("_log_softmax", _softmax.log_softmax.run),
    _softmax_backward("_softmax_backward_data", _softmax.softmax_backward.run),
    _softmax_backward("_log_softmax_backward_data", _softmax.log_softmax_backward.run),
    Override("native_layer_norm", _layer_norm_forward, _has_few_elements),
    Override("native_layer_norm_backward", _layer_norm_backward, _has_few_elements),
    Override("native_dropout", _native_dropout, _drops_little),
    Override("native_dropout_backward", _native_dropout_backward, _drops_little),
    Override("dropout", _stock_dropout, keys=("AutogradCPU",)),  # inference has no use for it
    Override("gru.input", _gru_padded, keys=_COMPOSITE),
    Override("gru.data", _gru_packed, keys=_COMPOSITE),
    Override("gru_cell", _gru_cell, keys=_COMPOSITE),
)
