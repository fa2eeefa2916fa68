"""Defines an operator in `torch.ops.opforge`, with the kernels that PyTorch's dispatcher calls."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import native
from ..runtime import internals
from ..runtime.errors import KernelError
from . import routing
from .operators import Operator

_library = torch.library.Library("opforge", "DEF")


def define(operator: Operator) -> None:
    _library.define(operator.text.removeprefix("opforge::"), tags=operator.tags)
    operator.overload = internals.find_overload(torch.ops.opforge, operator.short_name)
    (_register_composite if operator.is_composite else _register_leaf)(operator)


def _register_composite(operator: Operator) -> None:
    """Registers one kernel. The derivative and the fake kernel come from the operators it calls."""
    function = operator.function
    complete = operator.signature.complete

    @internals.hidden_from_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return function(*complete(args, kwargs))

    # In front of torch.func, the function sees the transforms as a caller in Python would.
    for key in internals.known_keys("CompositeImplicitAutograd", internals.FUNCTORCH_KEY):
        _library.impl(operator.short_name, kernel, key)


def _register_leaf(operator: Operator) -> None:
    """Registers the kernels of an operator that is one node in a graph."""
    complete = operator.signature.complete

    def register(key: str, kernel: Any, site: native.Site | None = None) -> None:
        _library.impl(operator.short_name, partial(kernel, operator, site), key, with_keyset=True)

    for key in internals.known_keys("CompositeExplicitAutograd", "FuncTorchBatched", "Batched"):
        register(key, _compute)
    register("Autograd", _differentiate)
    if operator.has_body and native.IS_SUPPORTED:  # then native code can serve a repeated call
        for key, kernel in ("CPU", _compute), ("AutogradCPU", _differentiate):
            site = native.Site(operator.name, key)
            register(key, kernel, site)
            site.registered()
    torch.library.register_fake(
        operator.overload, lambda *args: operator.fake(*complete(args, {})), lib=_library
    )


def _run_or_recover(
    operator: Operator, args: tuple[Any, ...], publish: native.Publish | None
) -> Any:
    """Runs the operator, and runs it again on the reference if a kernel cannot be built."""
    try:
        return operator.planned.call(args, publish) if publish else operator.run(*args)
    except KernelError as error:
        with routing.recover(error):
            return operator.run(*args)


@internals.hidden_from_dynamo
def _compute(operator: Operator, site: native.Site | None, keys: Any, *args: Any) -> Any:
    """Serves a call below autograd."""
    publish = site.publisher(keys, args, {}) if site else None
    return _run_or_recover(operator, operator.signature.complete(args, {}), publish)


@internals.hidden_from_dynamo
def _differentiate(operator: Operator, site: native.Site | None, keys: Any, *given: Any) -> Any:
    """Serves a call at autograd's dispatch key."""
    args = operator.signature.complete(given, {})
    if internals.is_transformed():
        is_dual = internals.is_only_dual() and internals.needs_grad(*args)
        if is_dual and internals.saving_hooks():
            return _with_tangents(operator, args)
        return operator.run(*args)  # is routed to the reference, which the transform can follow
    if internals.needs_grad(*args):
        return operator.with_grad(*args)
    publish = site.publisher(keys, args, {}) if site else None
    direct = partial(_run_or_recover, operator, args, publish)
    return internals.continue_below_autograd(operator.overload, keys, direct, args)


def _with_tangents(operator: Operator, args: Sequence[Any]) -> Any:
    """Runs under forward-mode AD, but shows saved-tensor hooks only what a plain call would save.

    A checkpoint may run only one of its two passes under it, and pairs their tensors by order.
    """
    operator.with_grad(*map(_primal, args))
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda kept: kept):
        return operator.run(*args)


def _primal(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_primal, value))
    return forward_ad.unpack_dual(value).primal if isinstance(value, Tensor) else value
