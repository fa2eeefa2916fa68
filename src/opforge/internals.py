"""Every private torch call above the kernels, in one place to check against a new torch."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]
_functorch_is_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing

_KEY = torch._C.DispatchKey
_PLAIN_KEYS = torch._C.DispatchKeySet(_KEY.CPU).add(_KEY.AutogradCPU).raw_repr()


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is differentiating or batching this code."""
    return _functorch_is_active() or forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether something follows the operators that run, and would miss a kernel's raw writes."""
    return (
        torch.compiler.is_compiling() or _dispatch_modes() > 0 or _is_tracing() or is_transformed()
    )


def continue_below_autograd(overload: Any, keys: Any, direct: Callable[..., Any], args: Any) -> Any:
    """Goes on with a dispatch, straight to `direct` if only the CPU key is left."""
    with torch._C._AutoDispatchBelowAutograd():
        if keys.raw_repr() == _PLAIN_KEYS:
            return direct(*args)
        return overload.redispatch(keys & torch._C._after_autograd_keyset, *args)


def hidden_from_dynamo(function: Function) -> Function:
    """Like `torch.compiler.disable`, without the second that importing Dynamo takes."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def version(tensor: torch.Tensor) -> int:
    """Counts in-place writes, except those through `.data` or to an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def refresh_flat_weights(module: torch.nn.RNNBase) -> list[Any]:
    """A recurrent module's weights in `aten::gru`'s order, after any hook has replaced them."""
    module._update_flat_weights()
    return module._flat_weights


def schema(overload: Any) -> str:
    return str(overload._schema)
