"""Activations."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ..dispatch import routing
from ..ops import _activations
from ._elementwise import by_out_form, in_memory_order
from ._records import CPU_LEAF, Override, fewer_than


def _attempt(run: Callable[..., Tensor], *tensors: Tensor) -> Any:
    if reason := routing.leave_to_torch(*tensors):
        return reason
    return in_memory_order(lambda *each: [run(*each)], *tensors)[0]


def _forward(op: str, activation: str, x: Tensor) -> Any:
    return _attempt(partial(_activations.named(activation).forward, op), x)


def _backward(op: str, activation: str, grad: Tensor, x: Tensor) -> Any:
    if grad.shape != x.shape or grad.dtype != x.dtype:
        return "the shapes or the dtypes differ"
    return _attempt(partial(_activations.named(activation).backward, op), grad, x)


def _gelu(run: Callable[..., Any], op: str, *tensors: Tensor, approximate: str = "none") -> Any:
    return run(op, _activations.gelu_for(approximate), *tensors)


def _override(op: str, run: Callable[..., Any], fewest: int) -> Override:
    form = "grad_input" if op.endswith("_backward") else "out"
    return Override(op, run, fewer_than(fewest), CPU_LEAF, by_out_form(op, form))


# Below these sizes PyTorch is done first (Zen 3). Its `tanh_backward` runs as fast as memory does.
ACTIVATIONS = [
    _override("gelu", partial(_gelu, _forward, "gelu"), 1 << 16),
    _override("gelu_backward", partial(_gelu, _backward, "gelu_backward"), 1 << 15),
    _override("silu", partial(_forward, "silu", "silu"), 1 << 17),
    _override("silu_backward", partial(_backward, "silu_backward", "silu"), 1 << 17),
    _override("tanh", partial(_forward, "tanh", "tanh"), 1 << 15),
]
