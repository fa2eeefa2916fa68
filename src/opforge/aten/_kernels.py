"""The functions that the dispatcher calls in place of PyTorch's kernels."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from .. import native
from ..dispatch import costs, explaining, routing, takeovers
from ..dispatch.operators import Operator
from ..runtime import gate, internals
from ..runtime.errors import KernelError
from ._journal import Journal


def is_small_call(operator: Operator, args: Any) -> bool:
    try:
        return bool(operator.is_small and operator.is_small(*args))
    except KernelError as error:  # the size to beat may depend on the kernels
        routing.give_up(error)
        return False


def on_stock(
    operator: Operator, reason: str, run: Callable[[], Any], args: Any, kwargs: Any
) -> Any:
    """Runs PyTorch's kernel, and records why."""
    if not explaining.recorders:
        return run()
    is_explained = operator.is_explained
    if reason and is_explained and not is_explained(*args, **kwargs):
        reason = ""
    with explaining.running(operator.__name__, "torch", reason):
        return run()


def _before_functorch(operator: Operator, journal: Journal) -> Callable[..., Any]:
    """Returns a kernel that takes only the draws that `torch.func.vjp` repeats for a checkpoint."""
    stock = torch.library.get_kernel(operator.name, internals.FUNCTORCH_KEY)
    own_key = internals.key_set(internals.FUNCTORCH_KEY)

    @internals.hidden_from_dynamo
    def kernel(_: Any, *args: Any) -> Any:
        if not torch.compiler.is_compiling():  # where sizes may be symbolic
            result = journal.attempt(args, {}, is_small_call(operator, args), False)
            if type(result) is not str:
                return result
        return stock.call_boxed(own_key, *args)

    return kernel


def _in_place_of_stock(operator: Operator, journal: Journal, site: native.Site) -> Any:
    """Returns the kernel for one dispatch key, which runs ours or else PyTorch's."""
    name = operator.short_name
    key = site.key
    is_above_autograd = key.startswith("Autograd")
    closers = gate.closers
    draws, fallback = operator.draws, operator.fallback
    # PyTorch's kernel has two ways in: the quickest, and one that releases the GIL where it can.
    if key == "BackendSelect":  # every device passes this key, so a call has to go on from it
        quickest = without_gil = internals.past_backend_select(name)
    else:
        quickest = without_gil = internals.boxed(site.stock, key)
        if is_above_autograd:
            without_gil = internals.boxed_decomposition(name)

    def stock(reason: str, keys: Any, args: Any, kwargs: Any) -> Any:
        if reason is costs.TOO_SMALL:
            return quickest(keys, *args, **kwargs)
        if fallback and key == "CPU":
            with suppress(RuntimeError):  # the plain form may allow it, or else has the usual words
                if (result := fallback(*args, **kwargs)) is not None:
                    return result
        return without_gil(keys, *args, **kwargs)

    @internals.hidden_from_dynamo
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        publish = site.publisher(keys, args, kwargs)
        is_enabled = explaining.is_accelerated
        is_small = is_small_call(operator, args)
        if is_small and not closers.value and not journal.took_small:  # all that a tiny call pays
            if publish:
                publish(None)
            return quickest(keys, *args, **kwargs)
        if (draws and draws(*args)) or (is_above_autograd and internals.needs_grad(*args)):
            result = journal.attempt(args, kwargs, is_small, is_enabled)
        elif is_enabled:
            result = takeovers.attempt(operator, args, kwargs, is_small, publish)
        else:
            result = ""
            if publish:
                publish(None)
        if type(result) is not str:
            return result
        return on_stock(operator, result, partial(stock, result, keys, args, kwargs), args, kwargs)

    return kernel


def register(library: Any, operator: Operator, journal: Journal, key: str) -> None:
    """Registers our kernel under a key that still has PyTorch's."""
    name = operator.short_name
    if key == internals.FUNCTORCH_KEY:
        library.impl(name, _before_functorch(operator, journal), key, with_keyset=True)
        return
    # After BackendSelect, a call on ordinary CPU tensors would reach the CPU's kernel.
    stock = torch.library.get_kernel(operator.name, key.replace("BackendSelect", "CPU"))
    site = native.Site(operator.name, key, stock)
    library.impl(name, _in_place_of_stock(operator, journal, site), key, with_keyset=True)
    if not key.endswith("CUDA"):
        site.registered()
