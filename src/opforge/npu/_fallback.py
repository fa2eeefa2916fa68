"""Decides which operators cross to the host whole, and puts our CPU kernels in their way."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from .. import routing
from ..ops._checks import ArgumentError
from ..overrides._aten import OVERRIDES, Override
from . import _internals
from ._crossing import kernel_for
from ._kernels import KERNELS

_COMPOSITE_KEYS = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
# Their schemas do not admit that they return views, or look at more than values.
_SECRET_VIEWS = {
    f"aten::{name}"
    for name in (
        "_unsafe_view",
        "unsafe_split.Tensor",
        "unsafe_split_with_sizes",
        "lift",
        "_has_same_storage_numel",
        "_new_zeros_with_same_feature_meta",
        "is_pinned",
        "_pin_memory",
    )
}


def _crosses_whole(name: str) -> bool:
    """Composite kernels win over a fallback, and many of them have no way for this device.

    Views only touch metadata, and factories and draws have to reach the device's own allocator
    and generator. So those composites stay.
    """
    if _internals.has_kernel(name, "CPU"):
        return True
    if name in _SECRET_VIEWS or not any(
        _internals.has_kernel(name, key) for key in _COMPOSITE_KEYS
    ):
        return False
    op = _internals.operator(name)
    return not (
        op.is_view
        or {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded} & set(op.tags)
        or "Device?" in str(_internals.schema(op))
    )


def _on_our_kernel(override: Override, stock: Callable[..., Any]) -> Callable[..., Any]:
    """As under `accelerate()`, whether or not that is on."""
    name, is_small = override.name, override.is_small

    def run(*args: Any, **kwargs: Any) -> Any:
        if is_small and is_small(*args) and not routing.is_forced():
            routing.record(name, "torch", routing.TOO_SMALL)
        elif not routing.is_pinned():
            try:
                result = override.run(*args, **kwargs)
            except ArgumentError:
                if override.has_unchecked_stock:
                    raise
            else:
                if type(result) is not str:
                    return result
                routing.record(name, "torch", result)
        return stock(*args, **kwargs)

    return run


@cache
def _kernel(op: Any) -> Callable[..., Any]:
    for override in OVERRIDES:
        if "CPU" in override.keys and op.name() == f"aten::{override.name}":
            return kernel_for(op, _on_our_kernel(override, _internals.cpu_kernel(op)))
    return kernel_for(op)


def register(libraries: dict[str, torch.library.Library]) -> None:
    for namespace in "aten", "c10d", "opforge":
        for name in _internals.operator_names(namespace):
            if name not in KERNELS and _crosses_whole(name):
                _internals.implement(libraries[namespace], name, _kernel(_internals.operator(name)))
    libraries["_"].fallback(lambda op, *args, **kwargs: _kernel(op)(*args, **kwargs), "PrivateUse1")
