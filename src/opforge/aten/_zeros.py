"""The gradient of `nll_loss`, which is nearly all zero. PyTorch computes it, in memory of ours.

Its time is that of its page faults. `cross_entropy` builds no such gradient on our kernels, but its
stock form does, which the npu device and dispatch modes run.
"""

from typing import Any

import torch
from torch import Tensor

from ..dispatch import costs, routing
from ..dispatch.declaring import declare
from ..runtime import memory

_FEWEST_ELEMENTS = costs.least_size("fresh_pages", costs.IN_PYTHON)


def _has_few_logits(_: Tensor, input: Tensor, *__: Any) -> bool:
    return input.numel() < _FEWEST_ELEMENTS


@declare(
    "aten::nll_loss_backward",
    cpu_only=True,
    is_small=_has_few_logits,
    reads_values=True,
    is_explained=lambda *_: False,
)
def _nll_loss_backward(grad: Tensor, input: Tensor, *others: Any) -> Any:
    if routing.leave_to_torch(grad):
        return ""
    out = memory.empty(input.shape, input.dtype)
    return torch.ops.aten.nll_loss_backward.grad_input(grad, input, *others, grad_input=out)
