"""Decides which operators cross to the host whole, and puts our CPU kernels in their way."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

import torch

from ...aten._kernels import is_small_call, on_stock
from ...dispatch import takeovers
from ...dispatch.checks import HALVES
from ...dispatch.operators import OPERATORS, Operator
from ..bindings import _internals
from . import _hccl, _supplements
from ._allocation import KERNELS
from ._crossing import kernel_for

_ON_HOST = _supplements.ON_HOST | _hccl.ON_HOST
_COMPOSITE_KEYS = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
# These stay with their composite kernels. Their schemas do not admit that they return views or CPU
# tensors, or read more than values.
_STAYING = {
    f"aten::{name}"
    for name in (
        *("_unsafe_view", "unsafe_split.Tensor", "unsafe_split_with_sizes", "lift"),
        *("_has_same_storage_numel", "_new_zeros_with_same_feature_meta"),
        *("is_pinned", "_pin_memory", "_pack_padded_sequence"),
    )
}
# In 16 bits, the CPU's versions of these round more often than the chip's, and to other dtypes.
_IN_16_BITS = {
    "native_layer_norm": "opforge::_layer_norm",
    "native_layer_norm_backward": "opforge::native_layer_norm_backward",
    "_log_softmax_backward_data": "opforge::_log_softmax_backward_data",
    "_log_softmax_backward_data.out": "opforge::_log_softmax_backward_data.out",
}


def _crosses_whole(name: str) -> bool:
    """Returns whether the operator needs a kernel of its own that runs it on the host.

    Composite kernels win over a fallback, and many of them have no way for this device.

    Views only touch metadata, and factories and draws have to reach the device's own allocator and
    generator. So those composites stay.
    """
    if name in _STAYING:
        return False
    if _internals.has_kernel(name, "CPU") or name.removeprefix("aten::") in _ON_HOST:
        return True
    if not any(_internals.has_kernel(name, key) for key in _COMPOSITE_KEYS):
        return False
    op = _internals.operator(name)
    return not (
        op.is_view
        or {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded} & set(op.tags)
        or "Device?" in str(_internals.schema(op))
    )


def _on_our_kernel(operator: Operator, stock: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that runs the operator as `accelerate()` would, even if that is off."""

    def run(*args: Any, **kwargs: Any) -> Any:
        result = takeovers.attempt(operator, args, kwargs, is_small_call(operator, args))
        if type(result) is not str:
            return result
        return on_stock(operator, result, partial(stock, *args, **kwargs), args, kwargs)

    return run


def _by_precision(narrow: Callable[..., Any], wide: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        is_narrow = args[0].dtype in HALVES or (
            type(args[-1]) is torch.dtype and args[-1] in HALVES
        )
        return (narrow if is_narrow else wide)(*args, **kwargs)

    return run


def is_lacking(name: str) -> bool:
    """Returns whether neither we nor the CPU have a kernel for this operator."""
    is_ours = name in KERNELS or name.removeprefix("aten::") in _ON_HOST
    return not (is_ours or _internals.has_computed_kernel(name, "CPU"))


def _lacking(name: str, *_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        f"opforge's npu device does not provide {name}; docs/npu.md says which operators it lacks"
    )


@cache
def _kernel(op: Any) -> Callable[..., Any]:
    """Returns the device's kernel for an operator: the CPU's, within whatever it needs here."""
    run = _internals.cpu_kernel(op)
    name = op.name().removeprefix("aten::")
    ours = OPERATORS.get(op.name()) if op.namespace == "aten" else None
    if is_lacking(op.name()):
        run = partial(_lacking, op.name())
    if name in _ON_HOST:
        run = partial(_ON_HOST[name], run)
    if ours and not ours.is_composite:
        run = _on_our_kernel(ours, run)
    if name in _IN_16_BITS:
        run = _by_precision(_internals.operator(_IN_16_BITS[name]), run)
    return kernel_for(op, run)


def register(libraries: dict[str, torch.library.Library]) -> None:
    for namespace in "aten", "c10d", "opforge":
        for name in _internals.operator_names(namespace):
            if name not in KERNELS and _crosses_whole(name):
                _internals.implement(libraries[namespace], name, _kernel(_internals.operator(name)))
    libraries["_"].fallback(lambda op, *args, **kwargs: _kernel(op)(*args, **kwargs), "PrivateUse1")
