"""Puts our kernels in front of PyTorch's, and takes them away again."""

import threading
import warnings
from collections.abc import Callable

import torch

from .. import native
from ..dispatch import explaining, routing, takeovers
from ..dispatch.operators import declared_in
from ..runtime import internals, memory
from . import _functions, _kernels
from ._journal import Journal

_lock = threading.RLock()
_journals: dict[str, Journal] = {}
_registered: dict[str, tuple[torch.library.Library, set[str]]] = {}  # with the keys, by operator


def _register(wants: Callable[[str], bool]) -> None:
    """Registers our kernels under the dispatch keys that are wanted and do not have them yet."""
    if missing := internals.describe_missing():
        routing.give_up(missing)
        return
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operator in declared_in("aten"):
                name = operator.short_name
                if name not in _registered:
                    _registered[name] = torch.library.Library("aten", "IMPL"), set()
                library, keys = _registered[name]
                journal = _journals.setdefault(name, Journal(operator))
                for key in filter(wants, takeovers.keys_of(operator)):
                    if key not in keys:
                        _kernels.register(library, operator, journal, key)
                        keys.add(key)
    except Exception as error:  # a private function or an operator of torch's has changed
        routing.give_up(f"torch {torch.__version__} refused a kernel: {error!r}")


def _is_for_cuda(key: str) -> bool:
    return key.endswith("CUDA")


def _register_for_cuda() -> None:
    """Registers for CUDA once `backend("triton")` is entered, as nothing else takes its calls."""
    with _lock:
        is_wanted = explaining.is_accelerated and "triton" in routing.forcing
        if is_wanted and torch.backends.cuda.is_built() and routing.has_triton():
            _register(_is_for_cuda)


routing.before_triton.append(_register_for_cuda)


def switch(enabled: bool, *, others_are_idle: bool = False) -> bool:
    """Turns acceleration on or off, and returns whether it was on.

    Unless `others_are_idle`, other threads may be computing, and graphs may await a backward pass.
    """
    with _lock:
        before = explaining.is_accelerated
        explaining.set_accelerated(enabled)
        _functions.switch(enabled)
        if enabled and not before:
            _register(lambda key: not _is_for_cuda(key))
            _register_for_cuda()
        elif not enabled:
            memory.release()  # first, since that ends a thread
            # Torch cannot remove a kernel that another thread may be in, and a recomputation needs
            # those of its first pass. Such kernels stay, switched off.
            for name in list(_registered):
                is_in_use = threading.active_count() > 1 or _journals[name].is_needed()
                if others_are_idle or not is_in_use:
                    internals.unregister(_registered.pop(name)[0], name)
        if not (enabled and before):
            native.clear()
    return before


class _Accelerated:
    """A context manager that puts back the state from before `accelerate()`."""

    def __init__(self, before: bool) -> None:
        self._before = before

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        switch(self._before)


def accelerate() -> _Accelerated:
    """Runs unmodified models on our kernels, in every thread, from now until `restore()`.

    As a context manager, it puts back the earlier state on the way out.
    """
    return _Accelerated(switch(True))


def restore() -> None:
    """Gives stock PyTorch again, bit for bit."""
    switch(False)
