import math
from collections.abc import Callable

import torch
from torch import Tensor

from opforge.npu.device._strict import suits_fused_softmax
from opforge.npu.plugin._missing import lacking

from .npu_functional import dropout_with_byte_mask

__all__ = ["dropout_with_byte_mask", "fuse_add_softmax_dropout", "matmul_transpose"]
__getattr__ = lacking(__name__)


def fuse_add_softmax_dropout(
    training: bool,
    dropout: Callable[[Tensor], Tensor],
    attn_mask: Tensor,
    attn_scores: Tensor,
    attn_head_size: float,
    p: float = 0.5,
    dim: int = -1,
) -> Tensor:
    """Returns dropout(softmax(attn_scores / sqrt(attn_head_size) + attn_mask)).

    At shapes that the chip cannot fuse, `dropout` stands in for `p` and `training`.
    """
    alpha = 1 / math.sqrt(attn_head_size)
    if not suits_fused_softmax(attn_scores):
        return dropout(torch.add(attn_mask, attn_scores, alpha=alpha).softmax(dim))
    prob = p if training else 0.0
    return torch.ops.npu.npu_dropout_with_add_softmax(attn_scores, attn_mask, alpha, prob, dim)[2]


def matmul_transpose(tensor1: Tensor, tensor2: Tensor) -> Tensor:
    return tensor1 @ tensor2.transpose(-2, -1)
