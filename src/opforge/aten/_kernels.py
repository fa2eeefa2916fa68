"""The functions that the dispatcher calls in place of PyTorch's kernels."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from .. import native
from ..dispatch import costs, explaining, routing
from ..dispatch.takeovers import TakeOver
from ..runtime import gate, internals
from ..runtime.errors import KernelError
from ._journal import Journal


def is_small_call(take_over: TakeOver, args: Any) -> bool:
    try:
        return bool(take_over.is_small and take_over.is_small(*args))
    except KernelError as error:  # the size to beat may depend on the kernels
        routing.give_up(error)
        return False


def on_stock(
    take_over: TakeOver, reason: str, run: Callable[[], Any], args: Any, kwargs: Any
) -> Any:
    """Runs PyTorch's kernel, and records why."""
    if not explaining.recorders:
        return run()
    is_explained = take_over.is_explained
    if reason and is_explained and not is_explained(*args, **kwargs):
        reason = ""
    with explaining.running(take_over.name.partition(".")[0], "torch", reason):
        return run()


def _before_functorch(take_over: TakeOver, journal: Journal) -> Callable[..., Any]:
    """Takes nothing but the draws that `torch.func.vjp` repeats for a checkpoint."""
    stock = torch.library.get_kernel(f"aten::{take_over.name}", internals.FUNCTORCH_KEY)
    own_key = internals.key_set(internals.FUNCTORCH_KEY)

    @internals.hidden_from_dynamo
    def kernel(_: Any, *args: Any) -> Any:
        if not torch.compiler.is_compiling():  # where sizes may be symbolic
            result = journal.attempt(args, {}, is_small_call(take_over, args), False)
            if type(result) is not str:
                return result
        return stock.call_boxed(own_key, *args)

    return kernel


def _in_place_of_stock(take_over: TakeOver, journal: Journal, site: native.Site) -> Any:
    name, key, draws, fallback = take_over.name, site.key, take_over.draws, take_over.fallback
    is_above_autograd, closers = key.startswith("Autograd"), gate.closers
    if key == "BackendSelect":  # every device passes this key, so a call has to go on from it
        brief = unlocked = internals.past_backend_select(name)
    else:
        brief = unlocked = internals.boxed(site.stock, key)
        if is_above_autograd:
            unlocked = internals.boxed_decomposition(name)

    def stock(reason: str, keys: Any, args: Any, kwargs: Any) -> Any:
        if reason is costs.TOO_SMALL:
            return brief(keys, *args, **kwargs)
        if fallback and key == "CPU":
            with suppress(RuntimeError):  # the plain form may allow it, or else has the usual words
                if (result := fallback(*args, **kwargs)) is not None:
                    return result
        return unlocked(keys, *args, **kwargs)

    @internals.hidden_from_dynamo
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        publish, is_enabled = site.publisher(keys, args, kwargs), explaining.is_accelerated
        is_small = is_small_call(take_over, args)
        if is_small and not closers.value and not journal.took_small:  # all that a tiny call pays
            if publish:
                publish(None)
            return brief(keys, *args, **kwargs)
        if (draws and draws(*args)) or (is_above_autograd and internals.needs_grad(*args)):
            result = journal.attempt(args, kwargs, is_small, is_enabled)
        elif is_enabled:
            result = take_over.attempt(args, kwargs, is_small, publish)
        else:
            result = ""
            if publish:
                publish(None)
        if type(result) is not str:
            return result
        return on_stock(take_over, result, partial(stock, result, keys, args, kwargs), args, kwargs)

    return kernel


def register(library: Any, take_over: TakeOver, journal: Journal, key: str) -> None:
    """The key must still have PyTorch's kernel."""
    name = f"aten::{take_over.name}"
    if key == internals.FUNCTORCH_KEY:
        library.impl(take_over.name, _before_functorch(take_over, journal), key, with_keyset=True)
        return
    # After BackendSelect, a call on ordinary CPU tensors would reach the CPU's kernel.
    site = native.Site(
        name, key, torch.library.get_kernel(name, key.replace("BackendSelect", "CPU"))
    )
    library.impl(
        take_over.name, _in_place_of_stock(take_over, journal, site), key, with_keyset=True
    )
    if not key.endswith("CUDA"):
        site.registered()
