"""How an override is described.

A leaf is replaced below autograd, which stays PyTorch's own. A composite is replaced above it,
since PyTorch would otherwise differentiate the pieces that it is made of.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

LEAF = "CPU", "CUDA"
CPU_LEAF = ("CPU",)
# Inference mode skips the autograd keys. BackendSelect is the next that every call passes; a
# kernel under CPU would stop torch.export from decomposing the operator.
COMPOSITE = "AutogradCPU", "AutogradCUDA", "BackendSelect"
TRAINING_COMPOSITE = ("AutogradCPU",)  # inference has no use for it, and CUDA has its own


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
