"""The table of the stock operators that we take over, and those for softmax and dropout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..dispatch import checks as check
from ..dispatch import routing
from ..ops import _dropout, _softmax
from ..runtime import internals
from ..spec import philox
from ._activations import ACTIVATIONS
from ._attention import ATTENTION
from ._elementwise import by_out_form, in_memory_order
from ._losses import LOSSES
from ._norms import NORMS
from ._products import PRODUCTS
from ._records import CPU_COMPOSITE, Override, fewer_than
from ._recurrent import RECURRENT
from ._zeros import ZEROS

_FEWEST_DROPOUT_ELEMENTS = 1 << 12


# Below these sizes PyTorch is done first, since a launch costs us 15 to 30 us more (Zen 3). The
# less arithmetic an element takes, the later our kernel makes up for that.
_SMALL_DROPOUT = fewer_than(_FEWEST_DROPOUT_ELEMENTS)
_SMALL_SOFTMAX = fewer_than(1 << 16)
_SMALL_SOFTMAX_BACKWARD = fewer_than(1 << 22)


def _softmax_forward(name: str, run: Callable[..., Tensor]) -> Override:
    def forward(x: Tensor, dim: int, half_to_float: bool) -> Any:
        return (
            "half_to_float is for CUDA"
            if half_to_float
            else routing.leave_to_torch(x) or run(x, dim)
        )

    return Override(name, forward, _SMALL_SOFTMAX, detour=by_out_form(name))


def _softmax_backward(
    name: str, run: Callable[..., Tensor], has_few: Callable[..., bool]
) -> Override:
    def is_small(grad: Tensor, output: Tensor, *_: Any) -> bool:
        return has_few(grad) and grad.shape == output.shape

    def backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Any:
        check.shape(grad.shape, output=output)
        if not grad.dtype == output.dtype == input_dtype:
            return "the dtypes differ"
        return routing.leave_to_torch(grad, output) or run(grad, output, dim, input_dtype)

    return Override(name, backward, is_small, detour=by_out_form(name), has_unchecked_stock=True)


def _native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not 0 <= p <= 1:
        return "nothing is dropped"
    # Autograd, which is above this operator, applies the mask to a tangent.
    if reason := routing.leave_to_torch(x, allows_dual=True):
        return reason
    backend, boost = routing.choose("native_dropout", x, allows_dual=True), philox.boost(p)
    bits = backend.draw_mask(philox.new_seed(x.device), x.numel(), p)
    output, mask = in_memory_order(lambda x: backend.dropout_forward(x, bits, boost), x)
    if mask.is_contiguous():
        return output, mask
    # The bits were used in the order of memory, but must follow the logical index, since a
    # checkpoint that offloads its inputs changes their strides. Bytes are the cheapest to reorder.
    mask = torch.empty_like(mask).copy_(mask.as_strided((x.numel(),), (1,)).view(x.shape))
    apply = backend.dropout_backward
    return in_memory_order(lambda mask, x: [apply(x, mask, boost)], mask, x)[0], mask


def _native_dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Any:
    if reason := routing.leave_to_torch(grad):
        return reason
    check.shape(grad.shape, mask=mask)
    run = _dropout.dropout_backward.run
    return in_memory_order(lambda mask, grad: [run(grad, mask, scale)], mask, grad)[0]


def _is_trivial_dropout(x: Tensor, p: float, train: bool) -> bool:
    return not train or (type(x) in routing.PLAIN_TYPES and x.numel() < _FEWEST_DROPOUT_ELEMENTS)


def _drops(x: Tensor, p: float, train: bool) -> bool:
    return train and 0 < p < 1 and x.is_cpu  # other devices have a fused operator of their own


def _stock_dropout(x: Tensor, p: float, train: bool) -> Any:
    """On a CPU, stock dropout is a Bernoulli draw and two products. This makes it the leaf."""
    if not _drops(x, p, train):
        return ""
    # Neither a dispatch mode nor forward-mode AD is a reason, since they would change the mask.
    if reason := routing.leave_to_torch(x, allows_dual=True):
        return reason
    if internals.has_dual_level():  # the leaf's backward pass would refuse a tangent
        return x * torch.native_dropout(x.detach(), p, True)[1] * philox.boost(p)
    return torch.native_dropout(x, p, True)[0]


OVERRIDES = (
    *PRODUCTS,
    _softmax_forward("_softmax", _softmax.softmax.run),
    _softmax_forward("_log_softmax", _softmax.log_softmax.run),
    _softmax_backward(
        "_softmax_backward_data", _softmax.softmax_backward.run, _SMALL_SOFTMAX_BACKWARD
    ),
    _softmax_backward(
        "_log_softmax_backward_data", _softmax.log_softmax_backward.run, _SMALL_SOFTMAX
    ),
    Override(
        "native_dropout",
        _native_dropout,
        _SMALL_DROPOUT,
        draws=lambda x, p, train: train is not False,
    ),
    Override("native_dropout_backward", _native_dropout_backward, _SMALL_DROPOUT),
    Override(
        "dropout",
        _stock_dropout,
        _is_trivial_dropout,
        (*CPU_COMPOSITE, internals.FUNCTORCH_KEY),
        draws=_drops,
    ),
    *ATTENTION,
    *ZEROS,
    *RECURRENT,
    *ACTIVATIONS,
    *LOSSES,
    *NORMS,
)
