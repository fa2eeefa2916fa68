"""How an override is described.

A leaf is replaced below autograd, which stays PyTorch's own. A composite is replaced above it,
since PyTorch would otherwise differentiate the pieces that it is made of.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..dispatch import routing
from ..dispatch.checks import ArgumentError
from ..runtime.errors import KernelError

LEAF = "CPU", "CUDA"
CPU_LEAF = ("CPU",)
# Inference mode skips the autograd keys. BackendSelect is the next that every call passes; a
# kernel under CPU would stop torch.export from decomposing the operator.
COMPOSITE = "AutogradCPU", "AutogradCUDA", "BackendSelect"
CPU_COMPOSITE = "AutogradCPU", "BackendSelect"


class Override(NamedTuple):
    name: str
    run: Callable[..., Any]  # returns its result, or a reason to let PyTorch; "" if none to tell
    is_small: Callable[..., bool] | None = None  # asked first, and of every call, so it is brief
    keys: tuple[str, ...] = LEAF
    # A leaf's stock kernel can only be called with the GIL held, which stalls other threads. This
    # reaches the same code through another operator, and may raise where the kernel would not.
    detour: Callable[..., Any] | None = None
    has_unchecked_stock: bool = False  # PyTorch's kernel would read out of bounds where ours raises
    is_explained: bool = True
    draws: Callable[..., bool] | None = None  # whether we and stock would draw different numbers

    def _explain(self, reason: str) -> None:
        if reason and self.is_explained:
            routing.record(self.name.partition(".")[0], "torch", reason)

    def attempt(self, args: Any, kwargs: Any, is_small: bool = False) -> Any:
        """Our result, or None if the call is PyTorch's."""
        if routing.is_pinned():
            return None
        try:
            declines = is_small and not routing.is_forced()
            result = routing.TOO_SMALL if declines else self.run(*args, **kwargs)
        except ArgumentError:
            if self.has_unchecked_stock:
                raise
            result = routing.UNUSUAL  # PyTorch knows which, and says so
        except KernelError as error:
            result = routing.give_up(error)
        if type(result) is not str:
            return result
        self._explain(result)
        return None


def fewer_than(elements: int) -> Callable[..., bool]:
    """An `is_small` that goes by the first argument."""
    return lambda first, *_: first.numel() < elements
