"""Two gradients that are large and nearly all zero. PyTorch computes them, in memory of ours.

Their time is that of their page faults: a tenth of a language model's step, once the rest is fast.
`cross_entropy` builds no such gradient on our kernels, but `nll_loss` does, and so does the stock
form of `cross_entropy` that the npu device and dispatch modes run.
"""

from typing import Any

import torch
from torch import Tensor

from ..dispatch import costs, routing
from ..dispatch.takeovers import CPU_LEAF, TakeOver
from ..runtime import memory

_FEWEST_ELEMENTS = costs.FRESH_PAGES.least(costs.IN_PYTHON)


def _nll_loss_backward(grad: Tensor, input: Tensor, *others: Any) -> Any:
    if routing.leave_to_torch(grad):
        return ""
    out = memory.empty(input.shape, input.dtype)
    return torch.ops.aten.nll_loss_backward.grad_input(grad, input, *others, grad_input=out)


def _embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Any:
    is_plain = grad.dtype is torch.float32 and grad.shape[:-1] == indices.shape and not by_frequency
    if not is_plain or padding >= rows or routing.leave_to_torch(grad):
        return ""
    table = memory.empty((rows, grad.shape[-1]), grad.dtype).zero_()
    try:
        table.index_add_(0, indices.flatten(), grad.reshape(indices.numel(), grad.shape[-1]))
    except (IndexError, RuntimeError):  # stock skips an index that is out of range
        return ""
    if padding >= 0:
        table[padding] = 0
    return table


def _has_few_logits(_: Tensor, input: Tensor, *__: Any) -> bool:
    return input.numel() < _FEWEST_ELEMENTS


def _has_small_table(grad: Tensor, _: Tensor, rows: int, *__: Any) -> bool:
    return rows * grad.shape[-1:].numel() < _FEWEST_ELEMENTS


_SHARED: Any = {"keys": CPU_LEAF, "reads_values": True, "is_explained": lambda *_: False}
TakeOver("nll_loss_backward", run=_nll_loss_backward, is_small=_has_few_logits, **_SHARED)
TakeOver("embedding_dense_backward", run=_embedding_backward, is_small=_has_small_table, **_SHARED)
